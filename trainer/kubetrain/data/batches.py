"""A dataset as a sequence of global batches, of which each rank loads its own part."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from kubetrain.api.enums import AutoRestartBatchKeys
from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.bad_samples import blamed
from kubetrain.data.loader_workers import LoaderWorkers
from kubetrain.data.order import Draw, IndexOrder, Position, UserOrder
from kubetrain.data.outlines import digest_of, outline_of, side_texts
from kubetrain.data.parts import ParallelStream
from kubetrain.data.seeds import derive, seed_host
from kubetrain.data.streams import StreamOrder
from kubetrain.data.transfer import is_plain_tensor, transfer

POSITION = AutoRestartBatchKeys.PL_SAMPLERS.value

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True, slots=True)
class Cut:
    spans: list[slice]
    """The micro-batches, in the order of their numbers."""
    passes: list[list[int]]
    """For each pass, the numbers of this rank's micro-batches. All ranks have equally many passes."""
    own: list[int]
    """The same numbers in one list."""

    @property
    def lengths(self) -> list[int]:
        return [span.stop - span.start for span in self.spans]


class Layout:
    """Micro-batches are dealt to all devices in turn. A *pass* runs one on each device; a *lane* is a rank's device."""

    def __init__(self, batch_size: int, micro_batch_size: int | None, rank: int, ranks: int, lanes: int) -> None:
        self.batch_size, self.ranks, self.devices = batch_size, ranks, ranks * lanes
        self.micro_batch_size, self.lanes = micro_batch_size, lanes
        self._size = micro_batch_size
        self._own_devices = range(rank * lanes, (rank + 1) * lanes)
        self._cuts: dict[int, Cut] = {}

    @property
    def largest(self) -> int:
        """The samples in a whole batch's largest micro-batch."""
        return max(self.cut(self.batch_size).lengths)

    def resize(self, size: int) -> None:
        """Before any batch is loaded. `micro_batch_size` stays the user's, as a stream's parts go by that."""
        self._size, self._cuts = size, {}

    def cut(self, samples: int) -> Cut:
        if samples not in self._cuts:
            if self._size:
                starts = list(range(0, samples, self._size))
            else:
                parts = min(self.devices, samples)
                starts = [-(-part * samples // parts) for part in range(parts)]
            spans = [slice(start, stop) for start, stop in zip(starts, [*starts[1:], samples], strict=True)]
            passes = [
                [first + device for device in self._own_devices if first + device < len(spans)]
                for first in range(0, len(spans), self.devices)
            ]
            self._cuts[samples] = Cut(spans, passes, [number for numbers in passes for number in numbers])
        return self._cuts[samples]


@dataclass(slots=True)
class Batch:
    draw: Draw
    end: Position
    micro_batches: dict[int, Any]
    """This rank's, by number."""
    filler: Any = None
    skips_side_texts: bool = False
    lengths: list[int] | None = None
    """Of all ranks' micro-batches, where some of the draw's places are empty."""

    @property
    def digest(self) -> int:
        if not (outline := self.draw.outline):
            return 0
        return digest_of(outline, side_texts(outline) if self.skips_side_texts else ())


class Batches:
    def __init__(
        self,
        name: str,
        dataset: Any,
        layout: Layout,
        *,
        seed: int,
        shuffle: bool = False,
        drop_last: bool = False,
        user_order: UserOrder | None = None,
        collate: Collate | None = None,
        workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        self.name, self.dataset, self.layout, self.seed, self.drop_last = name, dataset, layout, seed, drop_last
        self.worker_count, self._pin_memory = workers, pin_memory
        self._workers: LoaderWorkers | None = None
        self.order = _order_of(name, dataset, seed, shuffle, user_order)
        self.fetch = Fetch(name, dataset, collate, layout, seed)
        self.side_texts_differ = False
        """Once the ranks have found that, their votes leave such text out, and so need no comparison after them."""
        self._is_compared = layout.ranks > 1 and (user_order is not None or isinstance(self.order, StreamOrder))

    def starting_at(self, position: Position, is_end: Callable[[Position], bool]) -> Iterator[Batch]:
        """Batches until `is_end`. Workers prefetch across epochs, and stay for the next call until `close`."""
        draws = self._draws(position, is_end)
        if self._is_compared:
            draws = map(_with_outline, draws)
        if self.worker_count:
            self._workers = self._workers or LoaderWorkers(self.fetch, self.worker_count, pin_memory=self._pin_memory)
            for draw, loaded in self._workers.load(draws):
                yield Batch(draw, loaded[POSITION], loaded["micro_batches"], skips_side_texts=self.side_texts_differ)
        else:
            for draw in draws:
                yield Batch(draw, draw.end, self.fetch.micro_batches(draw), skips_side_texts=self.side_texts_differ)

    def filler(self, batch: Batch, number: int) -> Any:
        """Another rank's micro-batch. It is fetched once, since `collate` may take a stream's samples apart."""
        if batch.filler is None:
            batch.filler = self.fetch.micro_batch(batch.draw, number)
        return batch.filler

    def share_filler(self, batch: Batch, number: int) -> None:
        """All ranks call this before any asks for `filler`. Here each can fetch it alone."""

    def settled(self, position: Position) -> Position:
        """The same position, in the form for a checkpoint. All ranks call this."""
        return position

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def _draws(self, position: Position, is_end: Callable[[Position], bool]) -> Iterator[Draw]:
        while not is_end(position):
            epoch = position.epoch
            for draw in self.order.epoch_from(position, self.layout.batch_size, drop_last=self.drop_last):
                yield draw
                if is_end(position := draw.end):
                    return
            if position.epoch > epoch:
                continue
            if not (self.drop_last and position.offset):
                lack = f"too few samples for dropLast's batch of {self.layout.batch_size} in"
                raise MisconfigurationException(
                    f"{self.name} has {lack if self.drop_last else 'no samples left for'} epoch {epoch}. "
                    "A stream must start over when iterated again."
                )
            position = Position(position.iteration, epoch + 1)  # A resume with other settings has left a short batch.


def _with_outline(draw: Draw) -> Draw:
    """Before `collate` can take the samples apart. Two stand for the batch, as every rank would have to do them all."""
    parts = {"the first sample": draw.items[0], "the last sample": draw.items[-1]}
    return draw._replace(outline=outline_of({"its length": f"{draw.size} {draw.end.epoch}", **parts}))


class Fetch:
    """Loads micro-batches, in the training process or in a loader worker."""

    def __init__(self, name: str, dataset: Any, collate: Collate | None, layout: Layout, seed: int) -> None:
        self._name = name
        self._dataset, self.collate, self._layout, self._seed = dataset, collate or default_collate, layout, seed
        self._gathers = collate is None and can_gather(dataset)

    def __getitem__(self, draw: Draw) -> dict[str, Any]:
        """For a DataLoader's workers. The position travels with the data, so it never counts a prefetch."""
        return {"micro_batches": self.micro_batches(draw), POSITION: draw.end}

    def micro_batches(self, draw: Draw) -> dict[int, Any]:
        """This rank's, by number."""
        return {number: self.micro_batch(draw, number) for number in self._layout.cut(draw.size).own}

    def micro_batch(self, draw: Draw, number: int) -> Any:
        spans = self._layout.cut(draw.size).spans
        items = draw.items if len(spans) == 1 else draw.items[spans[number]]
        if self._gathers:
            return gather(self._dataset, torch.tensor(items, device="cpu") if type(items) is list else items)
        seed_host(derive(self._seed, "load", draw.end.iteration, number))
        if isinstance(self._dataset, IterableDataset):
            return self.collate(list(items))
        indices = list(items) if isinstance(items, list) else items.tolist()
        try:
            samples = self._samples(indices)
        except MisconfigurationException:
            raise
        except Exception as error:
            raise error from blamed(error, self._name, indices, self._samples)
        return self.collate(samples)

    def _samples(self, indices: list[int]) -> Any:
        get_many = getattr(self._dataset, "__getitems__", None)
        return get_many(indices) if get_many else [self._dataset[index] for index in indices]


def can_gather(dataset: Any) -> bool:
    """Not from subclasses, which may augment in `__getitem__`."""
    if type(dataset) is Subset:
        indices = dataset.indices
        are_numbers = indices.ndim == 1 if hasattr(indices, "ndim") else type(next(iter(indices), 0)) is int
        return are_numbers and can_gather(dataset.dataset)
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(map(is_plain_tensor, tensors))


def gather(dataset: Any, indices: Tensor) -> Any:
    """What `default_collate` would make of those samples, with one index operation for each tensor."""
    if type(dataset) is TensorDataset:
        return [
            each.index_select(0, indices if each.is_cpu else transfer(indices, each.device)) for each in dataset.tensors
        ]
    if type(dataset) is Tensor:
        return dataset.index_select(0, transfer(indices, dataset.device))
    if isinstance(dataset.indices, Tensor):
        chosen = dataset.indices[indices].long()
    else:
        chosen = torch.tensor([dataset.indices[index] for index in indices.tolist()], dtype=torch.long, device="cpu")
    return gather(dataset.dataset, torch.where(chosen < 0, chosen + len(dataset.dataset), chosen))


def _order_of(
    name: str, dataset: Any, seed: int, shuffle: bool, user_order: UserOrder | None
) -> IndexOrder | StreamOrder:
    if isinstance(dataset, DataLoader):
        raise MisconfigurationException(
            f"{name} returned a DataLoader. Return its dataset: the trainer does the batching, shuffling and sharding."
        )
    if isinstance(dataset, IterableDataset | ParallelStream):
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
