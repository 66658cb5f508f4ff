"""Tensors that stay in their files, and are read a slab at a time."""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from kubetrain.api.link import pulse
from kubetrain.state.shards import Box, Shard

SLAB_ELEMENTS = 2**22


class LazyTensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, box: Box) -> Tensor:
        """On the host. Ask for one slab at a time."""


def slabs(box: Box, shape: tuple[int, ...], most: int = SLAB_ELEMENTS, dimension: int = 0) -> Iterator[Box]:
    """The box in its own order. From a slab's first element to its last, the whole tensor has at most so many."""
    if not shape or not box.numel:
        yield from [box] if box.numel else []
        return
    width, first = math.prod(shape[dimension + 1 :]), box.offsets[dimension]
    end, step = first + box.sizes[dimension], max(most // width, 1)
    for start in range(first, end, step):
        rows = box.narrowed(dimension, start, min(start + step, end))
        yield from slabs(rows, shape, most, dimension + 1) if width > most else [rows]


def fill(shard: Shard, source: LazyTensor) -> None:
    for slab in slabs(shard.box, shard.shape):
        shard.values[slab.within(shard.box)].copy_(source.read(slab))
        pulse.tick()


def read_whole(source: LazyTensor) -> Tensor:
    whole = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    fill(Shard("", source.shape, Box.of_whole(source.shape), whole), source)
    return whole
