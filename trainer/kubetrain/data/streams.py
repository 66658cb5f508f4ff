"""The order of a stream's samples. Every rank reads the whole stream and keeps its own micro-batches."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.order import Draw, Position
from kubetrain.data.seeds import derive, seed_host

log = logging.getLogger("kubetrain")

_Read = tuple[Any, int, Any]  # A sample, its shard, and the cursor after it.


class ShardedStream(IterableDataset[Any], ABC):
    """A stream that resumes without being read again. Samples are taken from its shards in turn."""

    shards: int
    """The number of logical shards, such as files. It has nothing to do with the number of ranks."""

    @abstractmethod
    def read(self, shard: int, cursor: Any) -> Iterator[tuple[Any, Any]]:
        """Yield `(sample, cursor)` for the rest of a shard, where the cursor says how to go on after that sample.

        `cursor` is None at the shard's start. A cursor is a number, a text, or a new list or dict of those.
        """

    def __iter__(self) -> Iterator[Any]:
        return (sample for sample, _, _ in _in_turn(self, [None] * self.shards, 0))


def _in_turn(stream: ShardedStream, cursors: list[Any], first: int) -> Iterator[_Read]:
    readers = deque((shard, iter(stream.read(shard, cursor))) for shard, cursor in enumerate(cursors))
    readers.rotate(-first)
    while readers:
        shard, reader = readers.popleft()
        for sample, cursor in itertools.islice(reader, 1):
            readers.append((shard, reader))
            yield sample, shard, cursor


def _length_of(stream: Any) -> int | None:
    try:
        return len(stream)
    except (TypeError, NotImplementedError):  # Also from a chain of streams, which has __len__ whatever its parts have.
        return None


class StreamOrder:
    def __init__(self, stream: Any, seed: int) -> None:
        self._stream, self._seed = stream, seed
        self.epoch_size = _length_of(stream)
        self.shards = getattr(stream, "shards", 0) if isinstance(stream, ShardedStream) else None
        if self.shards is not None and not (isinstance(self.shards, int) and self.shards > 0):
            raise MisconfigurationException(f"{type(stream).__name__}.shards must be a whole number, 1 or more.")

    def epoch_from(self, position: Position, batch_size: int, *, drop_last: bool = False) -> Iterator[Draw]:
        cursors = list(position.cursor["cursors"]) if position.cursor else [None] * (self.shards or 0)
        reads = self._reads_from(position, cursors)
        # The least that makes another batch is read ahead, for a batch has to know that it ends the epoch.
        least = batch_size if drop_last else 1
        ahead = list(itertools.islice(reads, least))
        while len(ahead) == least:
            taken = ahead + list(itertools.islice(reads, batch_size - least))
            ahead = list(itertools.islice(reads, least))
            cursor = None
            if self.shards:
                for _, shard, shard_cursor in taken:
                    cursors[shard] = shard_cursor
                cursor = {"cursors": list(cursors), "turn": (taken[-1][1] + 1) % self.shards}
            position = position.after(len(taken), ends_epoch=len(ahead) < least, cursor=cursor)
            yield Draw([sample for sample, _, _ in taken], len(taken), position)

    def _reads_from(self, position: Position, cursors: list[Any]) -> Iterator[_Read]:
        seed_host(derive(self._seed, "stream", position.epoch))
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(position.epoch)
        if isinstance(self._stream, ShardedStream):
            turn = position.cursor["turn"] if position.cursor else 0
            return self._seeded(_in_turn(self._stream, cursors, turn), position.epoch, position.offset)
        if position.offset:
            log.warning(
                f"Resuming reads {position.offset} samples of the stream again, to find its place. "
                "A kubetrain.ParallelStream or ShardedStream resumes at once."
            )
        reads = ((sample, 0, None) for sample in self._stream)
        return itertools.islice(self._seeded(reads, position.epoch, 0), position.offset, None)

    def _seeded(self, reads: Iterator[_Read], epoch: int, first: int) -> Iterator[_Read]:
        for offset in itertools.count(first):
            seed_host(derive(self._seed, "stream", epoch, offset))
            if (read := next(reads, None)) is None:
                return
            yield read
