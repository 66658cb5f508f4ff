"""The order of a dataset's samples: it depends on the seed and the epoch, and on nothing else."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.permutation import Permutation
from kubetrain.data.seeds import derive, seed_host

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


class Order(Protocol):
    @property
    def epoch_size(self) -> int | None: ...

    def epoch_from(self, position: Position, batch_size: int) -> Iterator[Draw]:
        """The rest of the position's epoch."""


class IndexOrder:
    def __init__(self, size: int, seed: int, shuffle: bool, user_order: UserOrder | None = None) -> None:
        self._size, self._seed, self._shuffle, self._user_order = size, seed, shuffle, user_order
        first = self._chosen_by_user(0)
        self.epoch_size = size if first is None else len(first)

    def epoch_from(self, position: Position, batch_size: int) -> Iterator[Draw]:
        between, step = self._indices(position.epoch), batch_size * min(max(_SAMPLES_AT_ONCE // batch_size, 1), 128)
        # Many at a time: between two iterations, the same work would find the processor's caches cold.
        for start in range(position.offset, self.epoch_size, step):
            draws = []
            for items in between(start, min(start + step, self.epoch_size)).split(batch_size):
                position = position.after(batch_size, ends_epoch=position.offset + batch_size >= self.epoch_size)
                draws.append(Draw(items, items.shape[0], position))
            yield from draws

    def _indices(self, epoch: int) -> Callable[[int, int], torch.Tensor]:
        """Gives the epoch's indices from one place to another."""
        chosen = self._chosen_by_user(epoch)
        if chosen is None:
            return (
                Permutation(self._size, derive(self._seed, "order", epoch)).between if self._shuffle else torch.arange
            )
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
