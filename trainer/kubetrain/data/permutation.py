"""A shuffle of any length in constant memory, of which any part can be had at once."""

import numpy
import torch

from kubetrain.data.seeds import derive

MOST_HELD = 2**16
"""Up to this length a shuffle is drawn whole. Changing it, or anything below, would change the order of stored runs."""
_ROUNDS = 6


class Permutation:
    """Longer ones are a Feistel network, which maps each place to another without looking at the rest."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._bits = size, (size - 1).bit_length()
        self._keys = [numpy.uint64(derive(seed, number)) for number in range(_ROUNDS)]
        generator = torch.Generator().manual_seed(seed)
        self._whole = torch.randperm(size, generator=generator, device="cpu") if size <= MOST_HELD else None

    def between(self, start: int, stop: int) -> torch.Tensor:
        if self._whole is not None:
            return self._whole[start:stop]
        indices = self._scrambled(numpy.arange(start, stop, dtype=numpy.uint64))
        # The network shuffles up to a power of two. What lands past the end goes through again, until it is inside.
        outside = numpy.flatnonzero(indices >= self._size)
        while len(outside):
            indices[outside] = self._scrambled(indices[outside])
            outside = outside[indices[outside] >= self._size]
        return torch.from_numpy(indices.astype(numpy.int64))

    def _scrambled(self, numbers: numpy.ndarray) -> numpy.ndarray:
        high_bits, low_bits = self._bits // 2, self._bits - self._bits // 2
        high, low = numbers >> low_bits, numbers & (2**low_bits - 1)
        for key in self._keys:
            high, low = low, high ^ (_mixed(low + key) >> (64 - high_bits))
            high_bits, low_bits = low_bits, high_bits
        return high << low_bits | low  # type: ignore[no-any-return]


def _mixed(numbers: numpy.ndarray) -> numpy.ndarray:
    """With SplitMix64's constants. Each of the top bits depends on all the bits that went in."""
    numbers = (numbers ^ (numbers >> 30)) * numpy.uint64(0xBF58476D1CE4E5B9)
    return (numbers ^ (numbers >> 27)) * numpy.uint64(0x94D049BB133111EB)  # type: ignore[no-any-return]
