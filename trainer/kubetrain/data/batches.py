"""A dataset as a sequence of global batches, of which each rank loads its own part."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from kubetrain.api.enums import AutoRestartBatchKeys
from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.fetch import Collate, Fetch
from kubetrain.data.layout import Layout
from kubetrain.data.order import Draw, IndexOrder, Order, Position, UserOrder
from kubetrain.data.streams import StreamOrder

_POSITION = AutoRestartBatchKeys.PL_SAMPLERS.value


@dataclass(slots=True)
class Batch:
    draw: Draw
    end: Position
    micro_batches: dict[int, Any]
    """This rank's, by number."""


class Batches:
    def __init__(
        self,
        name: str,
        dataset: Any,
        layout: Layout,
        *,
        seed: int,
        shuffle: bool = False,
        user_order: UserOrder | None = None,
        collate: Collate | None = None,
        workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        self.name, self.layout, self.seed = name, layout, seed
        self._workers, self._pin_memory = workers, pin_memory
        self.order = _order_of(name, dataset, seed, shuffle, user_order)
        self.fetch = Fetch(dataset, collate, layout, seed)

    def starting_at(self, position: Position, is_end: Callable[[Position], bool]) -> Generator[Batch, None, None]:
        """Batches until `is_end`. Workers prefetch across epochs, and end when the generator is closed."""
        draws = self._draws(position, is_end)
        for draw, loaded in self._in_workers(draws) if self._workers else ((draw, self.fetch[draw]) for draw in draws):
            yield Batch(draw, loaded[_POSITION], loaded["micro_batches"])

    def _draws(self, position: Position, is_end: Callable[[Position], bool]) -> Iterator[Draw]:
        while not is_end(position):
            epoch = position.epoch
            for draw in self.order.epoch_from(position, self.layout.batch_size):
                yield draw
                if is_end(position := draw.end):
                    return
            if position.epoch == epoch:
                raise MisconfigurationException(
                    f"{self.name} has no samples left for epoch {epoch}. A stream must start over when iterated again."
                )

    def _in_workers(self, draws: Iterator[Draw]) -> Iterator[tuple[Draw, dict[str, Any]]]:
        under_way: deque[Draw] = deque()

        def requests() -> Iterator[Draw]:
            for draw in draws:
                under_way.append(draw)
                # A slice of a tensor would take the whole epoch's order with it, through shared memory.
                yield draw._replace(items=draw.items.tolist()) if isinstance(draw.items, torch.Tensor) else draw

        loader: DataLoader[Any] = DataLoader(
            self.fetch,  # type: ignore[arg-type]
            batch_size=None,
            sampler=requests(),
            collate_fn=_unchanged,
            num_workers=self._workers,
            pin_memory=self._pin_memory,
            worker_init_fn=_leave_process_group,
        )
        for loaded in loader:
            yield under_way.popleft(), loaded


def _order_of(name: str, dataset: Any, seed: int, shuffle: bool, user_order: UserOrder | None) -> Order:
    if isinstance(dataset, DataLoader):
        raise MisconfigurationException(
            f"{name} returned a DataLoader. Return its dataset: the trainer does the batching, shuffling and sharding."
        )
    if isinstance(dataset, IterableDataset):
        if user_order is not None:
            raise MisconfigurationException(f"order_samples() cannot apply to a stream, which {name} returned.")
        return StreamOrder(dataset, seed)
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise MisconfigurationException(
            f"{name} returned {type(dataset).__name__}. Return a Dataset with a length, or an IterableDataset."
        )
    if len(dataset) == 0:
        raise MisconfigurationException(f"{name} returned a dataset with no samples.")
    return IndexOrder(len(dataset), seed, shuffle, user_order)


def _unchanged(loaded: Any) -> Any:
    return loaded


def _leave_process_group(worker: int) -> None:
    """A SIGTERM to the whole group must leave the loaders alive until the iteration is done."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
