"""A checksum of a tensor that is the sum of those of its boxes, however it is cut.

Each element's bits are multiplied by a number for its index along each dimension, and all is added modulo 2**64. It
tells whether weights have changed, and is no defence against a forger. It is part of the checkpoint format.
"""

import functools
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from kubetrain.distributed.world import World
from kubetrain.state.lazy import LazyTensor, slabs
from kubetrain.state.shards import Box, Shard

MODULUS = 2**64
_WORDS = {1: torch.uint8, 2: torch.int16}
_SHIFTS = (0, 16, 32, 48)


def checksum_of(shard: Shard) -> int:
    values = shard.values if (on_gpu := shard.values.is_cuda) else shard.values.cpu()
    total = values.new_zeros((), dtype=torch.int64)
    for slab in slabs(shard.box, shard.shape, 2**24 if on_gpu else 2**17):
        # A list of the sums would scatter small blocks over the heap, and no slab's memory could be used again.
        total += _of_slab(values[slab.within(shard.box)], slab)
    return int(total) % MODULUS


def checksum_of_stored(tensor: LazyTensor) -> int:
    parts = slabs(Box.of_whole(tensor.shape), tensor.shape)
    return sum(checksum_of(Shard("", tensor.shape, each, tensor.read(each))) for each in parts) % MODULUS


def summed(world: World, checksums: Sequence[int]) -> list[int]:
    """Over the ranks. Sixteen bits at a time keep the sums exact."""
    parts = iter(world.sum([each >> shift & 0xFFFF for each in checksums for shift in _SHIFTS]) if checksums else ())
    return [sum(int(next(parts)) << shift for shift in _SHIFTS) % MODULUS for _ in checksums]


def _of_slab(values: Tensor, slab: Box) -> Tensor:
    words = values.resolve_conj().resolve_neg().contiguous().unsqueeze(-1)
    words = words.view(_WORDS.get(values.itemsize, torch.int32))
    folded = (words.squeeze(-1) if words.shape[-1] == 1 else words).to(torch.int64)
    for dimension, start in reversed(list(enumerate((*slab.offsets, 0)[: folded.ndim]))):
        folded = folded.mul_(_factors(dimension, start, folded.shape[-1], folded.device)).sum(-1)
    return folded


@functools.lru_cache(maxsize=8)
def _factors(dimension: int, start: int, count: int, device: torch.device) -> Tensor:
    """Odd numbers, from SplitMix64."""
    numbers = numpy.arange(start + 1, start + count + 1, dtype=numpy.uint64) + numpy.uint64(dimension << 48)
    for shift, factor in ((63, 0x9E3779B97F4A7C15), (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> numpy.uint64(shift))) * numpy.uint64(factor)
    return torch.from_numpy(((numbers ^ (numbers >> numpy.uint64(31))) | numpy.uint64(1)).view(numpy.int64)).to(device)
