"""A slot is a file in memory that holds one rank's piece of one snapshot, or nothing.

Its first page says where the piece's label is. That is cleared before any byte of the piece changes and written last,
so a worker can die at any instruction and leave either a whole piece or none.
"""

import json
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kubetrain.session.snapshots.packing import Packing
from kubetrain.state.plan import Mark
from kubetrain.state.staging import pin

_STAMP = struct.Struct("<qq")
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class Label(NamedTuple):
    """All that a slot says of its bytes."""

    mark: Mark
    ranks: int
    names: int
    """A digest of the state's names. Pieces are of one snapshot only if all three of these are the same."""
    rank: int
    """Whose piece it is."""
    state: dict[str, Any]
    """What that rank adds to the state's JSON."""
    checksums: dict[str, list[int]]
    """Of each file's chunks."""
    index: bytes  # type: ignore[assignment]

    def to_bytes(self) -> bytes:
        data = json.dumps(self[:-1]).encode() + b"\n" + self.index
        return data + zlib.crc32(data).to_bytes(4, "little")

    @staticmethod
    def parse(data: bytes) -> "Label | None":
        if not data or zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
            return None
        text, _, index = data[:-4].partition(b"\n")
        mark, ranks, names, rank, state, checksums = json.loads(text)
        return Label(Mark(*mark), ranks, names, rank, state, checksums, index)

    def packing(self) -> Packing:
        return Packing.from_index(self.index)


class Slot:
    def __init__(self, path: Path) -> None:
        self._path, self.data = path, _NOTHING
        """Empty until it is mapped."""
        self._unpin: Callable[[], object] = lambda: None
        self.mark: Mark | None = None
        self.frozen = 0
        """A digest of the frozen weights that this process has put at its start."""

    @property
    def size(self) -> int:
        return self._path.stat().st_size

    def read_label(self) -> Label | None:
        with self._path.open("rb") as file:
            start, length = _STAMP.unpack(file.read(_STAMP.size).ljust(_STAMP.size, b"\0"))
            is_inside = 0 <= start <= start + length <= self.size
            label = Label.parse(os.pread(file.fileno(), length, start)) if is_inside else None
        self.mark = label.mark if label else None
        return label

    def mapped(self) -> Tensor:
        """Its bytes, for reading."""
        if not len(self.data):
            self._map(self.size - mmap.PAGESIZE, 0)
        return self.data

    def reserve(self, size: int, device: torch.device | None) -> None:
        """What it holds stays. All its pages are made now, and pinned for a GPU."""
        with self._path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, mmap.PAGESIZE + size)
        self._map(size, mmap.MAP_POPULATE)
        if device and device.type == "cuda":
            self._unpin = pin(self, self.data, device)

    def void(self) -> None:
        if self.size:
            self._write(0, bytes(_STAMP.size))
        self.mark = None

    def seal(self, mark: Mark, size: int, label: bytes) -> None:
        """Once its first `size` bytes are the piece."""
        self._write(start := mmap.PAGESIZE + size, label)
        self._write(0, _STAMP.pack(start, len(label)))
        self.mark = mark

    def release(self) -> None:
        """Give the memory back. Nothing may use its bytes any more."""
        self._unpin()
        self.data, self.mark, self.frozen = _NOTHING, None, 0
        os.truncate(self._path, 0)

    def _map(self, size: int, flags: int) -> None:
        self._unpin()
        with self._path.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | flags, offset=mmap.PAGESIZE)
        memory.madvise(mmap.MADV_DONTFORK)
        self.data = torch.frombuffer(memory, dtype=torch.uint8)

    def _write(self, start: int, data: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(start)
            file.write(data)


class WorkerMemory:
    """One worker's slots, in pairs: the first for its own pieces, and the others for those that it mirrors."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.slots = [Slot(each) for each in paths]
        self.pairs = list(zip(self.slots[::2], self.slots[1::2], strict=True))

    @property
    def size(self) -> int:
        return sum(each.size for each in self.slots)

    def keep_only(self, *marks: Mark | None) -> None:
        for slot in self.slots:
            if slot.mark and slot.mark not in marks:
                slot.void()

    def release(self) -> None:
        for slot in self.slots:
            slot.release()
