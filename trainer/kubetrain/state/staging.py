"""Copies this rank's share of the state into one reused buffer. That copy is the only pause that a save causes."""

import logging
import mmap
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from kubetrain.state.shards import is_cut_in_rows, is_distributed, own_elements

_ALIGNMENT = 64
_FOR_ALL_DEVICES = 1  # This is cudaHostRegisterPortable.

log = logging.getLogger("kubetrain")


class Share(NamedTuple):
    """A run of a flattened tensor that this rank writes."""

    key: str
    shape: tuple[int, ...]
    start: int
    values: Tensor


class Staged(NamedTuple):
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    data: memoryview


def shares_of(tensors: Mapping[str, Tensor], replicated: Collection[str], rank: int, ranks: int) -> list[Share]:
    """Shards are written by who holds them, `replicated` tensors by the least loaded rank, and the rest by rank 0."""
    shares, loads = [], [0] * ranks
    for key, tensor in tensors.items():
        tensor, shape = tensor.detach(), tuple(tensor.shape)
        if is_cut_in_rows(tensor):
            if not any(tensor.device_mesh.get_coordinate()[:-1]):  # type: ignore[attr-defined]
                shares.append(Share(key, shape, own_elements(shape, tensor).start, tensor.to_local()))  # type: ignore[attr-defined]
            continue
        if is_distributed(tensor):
            tensor = tensor.full_tensor()  # type: ignore[attr-defined]
        writer = 0
        if key in replicated:
            writer = loads.index(min(loads))
            loads[writer] += tensor.nbytes
        if writer == rank:
            shares.append(Share(key, shape, 0, tensor))
    return shares


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def room_for(shares: list[Share]) -> int:
    return sum(_padded(share.values.nbytes) for share in shares)


class Stage:
    def __init__(self, device: torch.device) -> None:
        self._device, self._buffer = device, memoryview(b"")
        self._unpin: Callable[[], object] = lambda: None

    def reserve(self, size: int) -> None:
        """Fresh pages cost ten times as much to fill as used ones, so this can be called ahead of the first save."""
        if size > len(self._buffer):
            self._unpin()
            self._buffer = memoryview(b"")
            size += 2**20  # An extension's state may grow a little from save to save.
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            if hasattr(mmap, "MADV_DONTFORK"):
                memory.madvise(mmap.MADV_DONTFORK)  # Or each loader worker would keep an old copy alive.
            pages = torch.frombuffer(memory, dtype=torch.uint8)
            pages[:: mmap.PAGESIZE].zero_()
            if self._device.type == "cuda" and _pin(pages, self._device):
                self._unpin = unpin = weakref.finalize(self, _unpin, pages)
                unpin.atexit = False
            self._buffer = memoryview(memory)

    def copy(self, shares: list[Share]) -> list[Staged]:
        self.reserve(room_for(shares))
        staged, offset = [], 0
        for key, shape, start, values in shares:
            data = self._buffer[offset : offset + values.nbytes]
            if len(data):
                target = torch.frombuffer(data, dtype=values.dtype).view(values.shape)
                target.copy_(values, non_blocking=values.is_cuda)
            staged.append(Staged(key, values.dtype, shape, start, data))
            offset += _padded(values.nbytes)
        for device in {share.values.device for share in shares if share.values.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return staged


def _pin(pages: Tensor, device: torch.device) -> bool:
    """A GPU copies several times as fast into pinned memory. torch's own would be rounded up to a power of two."""

    def register() -> int:
        with torch.cuda.device(device):
            return int(torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), pages.nbytes, _FOR_ALL_DEVICES))

    # CUDA remembers an error for each thread, and torch would raise it after that thread's next kernel.
    with ThreadPoolExecutor(1) as thread:
        if error := thread.submit(register).result():
            log.warning(f"Memory for checkpoints could not be pinned (CUDA error {error}), so saves pause for longer.")
    return not error


def _unpin(pages: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())
