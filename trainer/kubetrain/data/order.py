"""The order of a dataset's samples: it depends on the seed and the epoch, and on nothing else."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.outlines import Outline
from kubetrain.data.seeds import derive, seed_host

MOST_HELD = 2**16
"""Up to this length a shuffle is drawn whole. Changing it, or `Permutation`, would change the order of stored runs."""
_ROUNDS = 6
_SAMPLES_AT_ONCE = 2**13

UserOrder = Callable[[int, torch.Generator], Sequence[int] | torch.Tensor | None]


class Position(NamedTuple):
    """What has been consumed."""

    iteration: int = 0
    epoch: int = 0
    offset: int = 0
    """Samples of the current epoch."""
    cursor: Any = None
    """Where a sharded stream stands in the current epoch."""

    def after(self, samples: int, *, ends_epoch: bool, cursor: Any = None) -> "Position":
        if ends_epoch:
            return Position(self.iteration + 1, self.epoch + 1)
        return Position(self.iteration + 1, self.epoch, self.offset + samples, cursor)


class Draw(NamedTuple):
    """One global batch before it is loaded: indices into a dataset, or the samples of a stream."""

    items: Any
    size: int
    end: Position
    outline: Outline | None = None
    """What the ranks compare, where the user's code has decided on the items."""


class IndexOrder:
    def __init__(self, size: int, seed: int, shuffle: bool, user_order: UserOrder | None = None) -> None:
        self._size, self._seed, self._shuffle, self._user_order = size, seed, shuffle, user_order
        first = self._chosen_by_user(0)
        self.epoch_size = size if first is None else len(first)

    def epoch_from(self, position: Position, batch_size: int, *, drop_last: bool = False) -> Iterator[Draw]:
        between, step = self._indices(position.epoch), batch_size * min(max(_SAMPLES_AT_ONCE // batch_size, 1), 128)
        end = self.epoch_size - (self.epoch_size - position.offset) % batch_size * drop_last
        # Many at a time: between two iterations, the same work would find the processor's caches cold.
        for start in range(position.offset, end, step):
            draws = []
            for items in between(start, min(start + step, end)).split(batch_size):
                position = position.after(batch_size, ends_epoch=position.offset + batch_size >= end)
                draws.append(Draw(items, items.shape[0], position))
            yield from draws

    def _indices(self, epoch: int) -> Callable[[int, int], torch.Tensor]:
        """Gives the epoch's indices from one place to another."""
        chosen = self._chosen_by_user(epoch)
        if chosen is None:
            seed = derive(self._seed, "order", epoch)
            return Permutation(self._size, seed).between if self._shuffle else torch.arange
        if len(chosen) != self.epoch_size:
            raise MisconfigurationException(
                f"order_samples() gave {self.epoch_size} indices for epoch 0 but {len(chosen)} for epoch {epoch}. "
                "Every epoch must have the same length."
            )
        return lambda start, stop: chosen[start:stop]

    def _chosen_by_user(self, epoch: int) -> torch.Tensor | None:
        if self._user_order is None:
            return None
        seed_host(derive(self._seed, "user order", epoch))
        order = self._user_order(epoch, torch.Generator().manual_seed(derive(self._seed, "order", epoch)))
        if order is None:
            return None
        indices = order if isinstance(order, torch.Tensor) else torch.tensor(list(order))
        are_indices = indices.ndim == 1 and len(indices) > 0 and not indices.is_floating_point()
        if not are_indices or indices.min() < 0 or indices.max() >= self._size:
            raise MisconfigurationException(
                f"order_samples() must return a list of indices from 0 to {self._size - 1}."
            )
        return indices.long().cpu()


class Permutation:
    """A shuffle of any length in constant memory, of which any part can be had at once.

    A long one is a Feistel network, which maps each place to another without looking at the rest.
    """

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
