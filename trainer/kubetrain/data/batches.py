"""A dataset as a sequence of global batches, of which each rank loads its own part."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.fetch import POSITION, Collate, Fetch
from kubetrain.data.layout import Layout
from kubetrain.data.loader_workers import LoaderWorkers
from kubetrain.data.order import Draw, IndexOrder, Order, Position, UserOrder
from kubetrain.data.streams import StreamOrder


@dataclass(slots=True)
class Batch:
    draw: Draw
    end: Position
    micro_batches: dict[int, Any]
    """This rank's, by number."""
    filler: Any = None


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
        self._worker_count, self._pin_memory = workers, pin_memory
        self._workers: LoaderWorkers | None = None
        self.order = _order_of(name, dataset, seed, shuffle, user_order)
        self.fetch = Fetch(dataset, collate, layout, seed)

    def starting_at(self, position: Position, is_end: Callable[[Position], bool]) -> Iterator[Batch]:
        """Batches until `is_end`. Workers prefetch across epochs, and stay for the next call until `close`."""
        draws = self._draws(position, is_end)
        if self._worker_count:
            self._workers = self._workers or LoaderWorkers(self.fetch, self._worker_count, pin_memory=self._pin_memory)
            for draw, loaded in self._workers.load(draws):
                yield Batch(draw, loaded[POSITION], loaded["micro_batches"])
        else:
            for draw in draws:
                yield Batch(draw, draw.end, self.fetch.micro_batches(draw))

    def filler(self, batch: Batch, number: int) -> Any:
        """Another rank's micro-batch. It is fetched once, since `collate` may take a stream's samples apart."""
        if batch.filler is None:
            batch.filler = self.fetch.micro_batch(batch.draw, number)
        return batch.filler

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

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
