"""Writes predictions into a folder or a bucket, as parts of consecutive samples.

Micro-batches are dealt to the ranks in turn, so no rank has consecutive samples. Each holds its rows until one of them
has a part's worth. The ranks then trade rows so that each writer has one range of the samples, which it writes. So a
rank holds a few parts at most, whatever the dataset's length and the number of ranks.

The index is written first, as unfinished, which claims the folder. It lists the parts only once all are there.
"""

import io
import json
import pickle
import re
import uuid
from collections import defaultdict
from typing import Any

import cloudpickle
import torch

from kubetrain.api.errors import MisconfigurationException, cause_of
from kubetrain.distributed.world import World
from kubetrain.state.storage import open_storage
from kubetrain.training.prediction_rows import Outline, joined

INDEX = "predictions.json"
PART_BYTES = 64 * 2**20
_FORMAT = "kubetrain predictions 1"
_PART = re.compile(r"part-[0-9]{12}\.pt")

_Held = tuple[int, int, bytes]
"""A micro-batch's first sample, its number of samples, and its pickled rows."""


class PredictionFiles:
    """All ranks make the same calls, but for `add`."""

    def __init__(self, location: str, world: World) -> None:
        self._storage, self._world, self._outline = open_storage(location), world, Outline()
        self._held: list[_Held] = []
        self._bytes = self._start = 0
        self._parts: list[dict[str, Any]] = []
        self._call = world.by_first(self._claim, OSError)
        if world.sum([world.local_rank == 0 and not self._storage.exists(INDEX)])[0]:
            raise MisconfigurationException(
                f"{location} is not the same folder on all machines. Name a shared volume, or a bucket."
            )

    @property
    def is_full(self) -> bool:
        return self._bytes >= PART_BYTES

    def add(self, first: int, count: int, rows: Any) -> None:
        self._outline.check(rows)
        self._held.append((first, count, data := cloudpickle.dumps(rows)))
        self._bytes += len(data)

    def flush(self, end: int) -> None:
        """Write the samples before `end`."""
        if end == self._start:
            return
        self._world.by_first(self._check_claim, OSError)
        received, outcome = self._trade(end), None
        try:
            outcome = self._write(received) if received else None
        except (OSError, MisconfigurationException) as error:
            outcome = error
        self._world.barrier()  # A slow store may take longer than a collective waits.
        for rank, each in enumerate(self._world.gather(outcome)):
            if isinstance(each, OSError):
                raise OSError(f"Rank {rank} cannot write to {self._storage.location}: {cause_of(each)}") from each
            if isinstance(each, Exception):
                raise each
            if each and self._world.rank == 0:
                self._parts.append(each)
        self._start = end

    def finish(self, samples: int) -> None:
        def mark() -> None:
            self._check_claim()
            self._write_index(finished=True, samples=samples, parts=self._parts)

        self.flush(samples)
        self._world.by_first(mark, OSError)

    def _trade(self, end: int) -> list[_Held]:
        """Gives the micro-batches of this rank's range, if it has one. Ranges are in the order of the ranks."""
        world, held, self._held = self._world, self._held, []
        total, self._bytes = world.sum([self._bytes])[0], 0
        if world.size == 1:
            return held
        writers = min(max(int(total // PART_BYTES), 1), world.size)
        writer_ranks = [each * world.size // writers for each in range(writers)]
        by_writer: dict[int, list[_Held]] = defaultdict(list)
        for each in held:
            by_writer[writer_ranks[(each[0] - self._start) * writers // (end - self._start)]].append(each)
        own = by_writer.pop(world.rank, [])
        sent = {
            rank: torch.frombuffer(bytearray(pickle.dumps(each)), dtype=torch.uint8) for rank, each in by_writer.items()
        }
        sizes = world.stack(torch.tensor([len(sent.get(rank, ())) for rank in writer_ranks], device="cpu"))
        coming = sizes[:, writer_ranks.index(world.rank)].tolist() if world.rank in writer_ranks else []
        received = {
            rank: torch.empty(size, dtype=torch.uint8, device="cpu") for rank, size in enumerate(coming) if size
        }
        world.exchange(sent, received)
        return own + [each for data in received.values() for each in pickle.loads(data.numpy().data)]

    def _write(self, held: list[_Held]) -> Any:
        first, count = min(each[0] for each in held), sum(each[1] for each in held)
        rows = joined((each, pickle.loads(data)) for each, _, data in held)
        held.clear()
        torch.save(rows, file := io.BytesIO(), pickle_module=_Pickling)
        self._storage.write(name := f"part-{first:012d}.pt", [file.getbuffer()], size=file.tell())
        return {"file": name, "first": first, "samples": count}

    def _claim(self) -> str:
        """Only what an unfinished call has left is removed, so that a program that is restarted can try again."""
        storage, index = self._storage, self._read_index()
        try:
            names = [name for name in storage.names_in("") if not name.startswith(".")]
        except NotADirectoryError:
            raise MisconfigurationException(f"{storage.location} is a file. predict() writes into a folder.") from None
        if names and index.get("finished") is not False:
            found = "the predictions of an earlier call" if index else f"files already, such as {names[0]}"
            raise MisconfigurationException(f"{storage.location} has {found}. Name a new folder, or empty this one.")
        self._write_index(finished=False, call=(call := uuid.uuid4().hex))
        if index:
            storage.remove_drafts()
            for name in filter(_PART.fullmatch, names):
                storage.remove(name)
        return call

    def _check_claim(self) -> None:
        if self._read_index().get("call") != self._call:
            raise MisconfigurationException(
                f"{self._storage.location} has been emptied, or taken by another call of predict(). Give each its own."
            )

    def _read_index(self) -> dict[str, Any]:
        """Empty unless it is ours."""
        try:
            index = json.loads(self._storage.read(INDEX))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        return index if isinstance(index, dict) and index.get("format") == _FORMAT else {}

    def _write_index(self, **fields: Any) -> None:
        self._storage.write(INDEX, [json.dumps({"format": _FORMAT, **fields}, indent=1).encode()])


class _Pickling:
    """For `torch.save`, which takes a module. A class from a notebook's cell is known only to cloudpickle."""

    Pickler, dump = cloudpickle.Pickler, staticmethod(pickle.dump)
