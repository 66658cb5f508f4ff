"""The global batches of a `ParallelStream`.

Part p of P fills the places from p * B / P on of each batch of B samples, so no batch depends on the ranks. A part that
has run out leaves its places empty, and the epoch ends with the last part. One sum for each batch tells all ranks how
many samples each part has given, which is the position. The parts' own states are bookmarks on the way there: they are
gathered for each checkpoint, so a resume from one reads nothing again, and a rescue only what came after the last.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.data.batches import Batch, Batches
from kubetrain.data.order import Draw, Position
from kubetrain.data.parts import Bookmark, PartReader, Portion, Request, digest_of_sample, read_by_workers
from kubetrain.data.seeds import derive, seed_host
from kubetrain.distributed.world import World

_BATCHES_BETWEEN_BOOKMARKS = 200
_DIGEST_RANGE = 2**30

log = logging.getLogger("kubetrain")


class ParallelBatches(Batches):
    def __init__(self, world: World, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._world, self._reader = world, PartReader(self.dataset, self.name, self.seed)
        self._latest: tuple[Position, dict[int, Portion], dict[int, Portion]] | None = None
        """The end of the last batch that was given out, and this rank's portions of that one and of the next."""

    def starting_at(self, position: Position, is_end: Callable[[Position], bool]) -> Iterator[Batch]:
        while not is_end(position):
            start = position
            with contextlib.closing(self._epoch_from(position)) as batches:
                for batch in batches:
                    yield batch
                    if is_end(position := batch.end):
                        return
            if position == start:
                if not position.offset:
                    lack = "too few samples in a part for dropLast's first batch" if self.drop_last else "no samples"
                    raise MisconfigurationException(f"{self.name} has {lack} in epoch {position.epoch}.")
                position = Position(position.iteration, position.epoch + 1, 0, _start(self._count(position)))

    def settled(self, position: Position) -> Position:
        if not (self._latest and self._latest[0][:3] == position[:3] and position.offset):
            return position
        taken, (_, last, ahead) = position.cursor["taken"], self._latest
        own = {
            index: (taken[index], portion.state, next(map(digest_of_sample, ahead[index].samples), None))
            for index, portion in last.items()
            if portion.state is not None
        }
        known = {index: each for of_rank in self._world.gather(own) for index, each in of_rank.items()}
        bookmarks = [list(known.get(index, each)) for index, each in enumerate(position.cursor["bookmarks"])]
        return position._replace(cursor={"taken": taken, "bookmarks": bookmarks})

    def share_filler(self, batch: Batch, number: int) -> None:
        owner = number % self.layout.devices // self.layout.lanes * (self._world.size // self.layout.ranks)
        batch.filler = self._world.broadcast(batch.micro_batches.get(number), owner)

    def _count(self, position: Position) -> int:
        """A run keeps the number that it began with."""
        layout = self.layout
        usual = len(layout.cut(layout.batch_size).spans) if layout.micro_batch_size else layout.batch_size
        count: int = len(position.cursor["taken"]) if position.cursor else self.dataset.parts or usual
        if count > layout.batch_size:
            raise FieldError(("batchSize",), f"it must be at least {count}, for each part of {self.name} adds to it.")
        return count

    def _epoch_from(self, position: Position) -> Any:
        size, count = self.layout.batch_size, self._count(position)
        cursor, cut = position.cursor or _start(count), self.layout.cut(size)
        places = [range(index * size // count, (index + 1) * size // count) for index in range(count)]
        own_places = {place for number in cut.own for place in range(size)[cut.spans[number]]}
        requests = [
            Request(
                index, count, position.epoch, len(own), cursor["taken"][index], Bookmark(*cursor["bookmarks"][index])
            )
            for index, own in enumerate(places)
            if not own_places.isdisjoint(own)
        ]
        has_twins = self._world.size > self.layout.ranks
        shared = {each.part for each in requests if has_twins or not own_places.issuperset(places[each.part])}
        portions: Any = self._reader.portions(requests)
        if self.worker_count and requests:
            portions = read_by_workers(self._reader, requests, self.worker_count)

        def makes_a_batch(counts: list[int]) -> bool:
            return sum(counts) >= (size if self.drop_last else 1)

        with contextlib.closing(portions):
            counts = self._counts(ahead := next(portions), count, shared, is_first=not position.iteration)
            while makes_a_batch(counts):
                now, given = ahead, counts
                counts = self._counts(ahead := next(portions), count, shared)
                cursor = cursor | {"taken": [sum(each) for each in zip(cursor["taken"], given, strict=True)]}
                position = position.after(sum(given), ends_epoch=not makes_a_batch(counts), cursor=cursor)
                self._latest = position, now, ahead
                if not position.offset:
                    position = position._replace(cursor=_start(count))
                elif position.iteration % _BATCHES_BETWEEN_BOOKMARKS == 0:
                    cursor = (position := self.settled(position)).cursor
                yield self._batch(position, places, now, given)

    def _counts(self, own: dict[int, Portion], count: int, shared: set[int], *, is_first: bool = False) -> list[int]:
        """How many samples each part has given. Ranks that read the same part must have got the same from it."""
        numbers = [0] * (3 * count)
        for index, (samples, _) in own.items():
            is_compared = samples and (is_first or index in shared)
            digest = digest_of_sample(samples[0]) % _DIGEST_RANGE if is_compared else 0
            numbers[3 * index : 3 * index + 3] = 1, len(samples), digest
        totals = self._world.sum(numbers)
        readers, lengths, digests = totals[::3], totals[1::3], totals[2::3]
        for index in own:
            if totals[3 * index : 3 * index + 3] != [
                readers[index] * each for each in numbers[3 * index : 3 * index + 3]
            ]:
                raise MisconfigurationException(
                    f"Part {index} of {self.name} gives other samples on each rank that reads it. Draw from the global "
                    "generators of torch, random or NumPy, which the trainer seeds, or from one with a fixed seed."
                )
        are_alike = (
            is_first and count > 1 and len({each / many for each, many in zip(digests, readers, strict=True)}) == 1
        )
        if are_alike and any(lengths) and self._world.rank == 0:
            log.warning(f"All parts of {self.name} begin with the same sample. Does open_part() use its index?")
        return [int(length // many) for length, many in zip(lengths, readers, strict=True)]

    def _batch(self, end: Position, places: list[range], own: dict[int, Portion], counts: list[int]) -> Batch:
        size, cut = self.layout.batch_size, self.layout.cut(self.layout.batch_size)
        samples = {place: each for index in own for place, each in zip(places[index], own[index].samples, strict=False)}
        micro_batches = {}
        for number in cut.own:
            if items := [samples[place] for place in range(size)[cut.spans[number]] if place in samples]:
                seed_host(derive(self.seed, "load", end.iteration, number))
                micro_batches[number] = self.fetch.collate(items)
        batch = Batch(Draw(None, size, end), end, micro_batches)
        if sum(counts) < size:
            is_filled = [
                offset < count for of_part, count in zip(places, counts, strict=True) for offset in range(len(of_part))
            ]
            batch.lengths = [sum(is_filled[span]) for span in cut.spans]
        return batch


def _start(count: int) -> dict[str, Any]:
    return {"taken": [0] * count, "bookmarks": [list(Bookmark()) for _ in range(count)]}
