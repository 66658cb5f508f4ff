"""Copies this rank's share of the state into one reused buffer. That copy is the only pause that a save causes."""

import mmap
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kubetrain.checkpoints.shards import is_cut_in_rows, is_distributed, own_elements

_ALIGNMENT = 64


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
    def __init__(self) -> None:
        self._buffer = memoryview(b"")

    def reserve(self, size: int) -> None:
        """Fresh pages cost ten times as much to fill as used ones, so this can be called ahead of the first save."""
        if size > len(self._buffer):
            self.release()
            size += 2**20  # An extension's state may grow a little from save to save.
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            if hasattr(mmap, "MADV_DONTFORK"):
                memory.madvise(mmap.MADV_DONTFORK)  # Or each loader worker would keep an old copy alive.
            torch.frombuffer(memory, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()
            self._buffer = memoryview(memory)

    def release(self) -> None:
        self._buffer = memoryview(b"")

    def copy(self, shares: list[Share]) -> list[Staged]:
        self.reserve(room_for(shares))
        staged, offset = [], 0
        for key, shape, start, values in shares:
            data = self._buffer[offset : offset + values.nbytes]
            if len(data):
                torch.frombuffer(data, dtype=values.dtype).view(values.shape).copy_(values)
            staged.append(Staged(key, values.dtype, shape, start, data))
            offset += _padded(values.nbytes)
        return staged
