"""Where a rank's shards lie in a slot.

A piece is up to four files, end to end: frozen weights apart from the rest, so that they can stay where they are, and
DTensors' shards apart from plain tensors, which every rank needs back. A file is cut into chunks of whole shards,
each with a checksum. All of that follows from the manifest, so only bytes travel between ranks.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kubetrain.state.manifest import CRC_BYTES, Manifest, Record, Tiling
from kubetrain.state.shards import Box, Shard
from kubetrain.state.staging import padded

CHUNK_BYTES = 64 * 2**20
"""A larger shard is a chunk by itself."""


class Chunk(NamedTuple):
    start: int
    """In its file."""
    size: int
    records: list[Record]
    """Their offsets count from the chunk's start, and their sizes are those of the values."""


def chunks_in(manifest: Manifest, file: str) -> Iterator[Chunk]:
    start, size, records = 0, 0, list[Record]()
    for record in manifest.records_in(file):
        length = record.size - CRC_BYTES
        if records and size + length > CHUNK_BYTES:
            yield Chunk(start, size, records)
            start, size, records = start + size, 0, []
        records.append(record._replace(offset=size, size=length))
        size += padded(length)
    yield Chunk(start, size, records)


def checksum_of_chunk(data: Tensor) -> int:
    """It finds a flipped bit or a lost page at the speed of memory, on the host and on a GPU."""
    return int(data.view(torch.int64).sum())


class Packing:
    def __init__(self, rank: int, shards: Sequence[Shard], frozen: Collection[str], sharded: Collection[str]) -> None:
        """`frozen` and `sharded` are keys."""
        tiling_of = functools.cache(_tiling_of)
        kinds = dict.fromkeys(frozen, "frozen")
        files = {
            key: f"{kinds.get(key, 'live')}-{'shards' if key in sharded else 'plain'}-{rank}" for key, *_ in shards
        }
        tilings = {each.key: tiling_of(files[each.key], each.values.dtype, each.shape, each.box) for each in shards}
        self._lay_out(Manifest(0, "", {}, tilings))

    @staticmethod
    def from_index(index: bytes) -> "Packing":
        packing = Packing(0, (), (), ())
        packing._lay_out(Manifest.from_index(index))
        return packing

    def shards_in(self, data: Tensor) -> dict[str, Shard]:
        """Each with its values in a slot's bytes."""
        shards = {}
        for key, tiling in self.manifest.tensors.items():
            box, start = self._places.get(key, (Box((0,), (0,)), 0))
            values = data[start : start + box.numel * tiling.dtype.itemsize].view(tiling.dtype).view(box.sizes)
            shards[key] = Shard(key, tiling.shape, box, values)
        return shards

    def _lay_out(self, manifest: Manifest) -> None:
        self.manifest, self.index = manifest, manifest.to_index()
        self.spans: dict[str, list[slice]] = {}
        """Those of each file's chunks, in the slot."""
        self.size = self.frozen_size = 0
        self._places: dict[str, tuple[Box, int]] = {}
        for file in sorted(manifest.files):
            for chunk in chunks_in(manifest, file):
                self._places |= {each.key: (each.box, self.size + each.offset) for each in chunk.records}
                self.spans.setdefault(file, []).append(slice(self.size, self.size + chunk.size))
                self.size += chunk.size
            self.frozen_size = self.size if file.startswith("frozen") else self.frozen_size


def _tiling_of(file: str, dtype: torch.dtype, shape: tuple[int, ...], box: Box) -> Tiling:
    return Tiling(dtype, shape, ((file, box),) if box.numel else ())
