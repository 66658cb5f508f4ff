"""Writes log.jsonl: one line for each iteration, however often the run was resumed."""

import json
import math
import os
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kubetrain.api.location import is_in_object_store
from kubetrain.extensions.extension import PRIORITY_READER, Extension
from kubetrain.reporting import Observation, Pace

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

LOG_FILE = "log.jsonl"
PLACE_KEYS = ("iteration", "epoch", "elapsed", "notes")
"""The keys of a line that are not reported values."""
_FLUSH_SECONDS = 1.0
_MOST_RECENT = 50_000
_TAIL_BYTES = 2**20
_as_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class Log(Extension):
    """The newest line is held back until the next iteration, because a final evaluation may still add to it."""

    priority = PRIORITY_READER - 1

    def __init__(self) -> None:
        self._path: Path | None = None
        self._pace = Pace(_FLUSH_SECONDS)
        self._rows: dict[int, tuple[dict[str, Any], Observation]] = {}
        self._size = 0
        self._held_back: dict[str, Any] | None = None
        self._recent: deque[tuple[dict[str, Any], Observation]] | None = None
        """For a rescue, on every rank: the lines that would be lost with rank 0."""
        self._rescued: list[tuple[int, str]] | None = None

    def initialize(self, trainer: "Trainer") -> None:
        if trainer._output is None:
            return
        self._run, self._confirm, storage = trainer._run, trainer._output.confirm, trainer._output.storage
        self._is_written_through = not is_in_object_store(storage.location)
        held_back = [(self._held_back, trainer.observation)] if self._held_back else []
        rescued, self._rescued = self._rescued, None
        if trainer._run.is_rescuable:
            rows = (json.loads(line) for _, line in rescued or ())
            self._recent = deque([*((row, Observation()) for row in rows), *held_back], _MOST_RECENT)
        if trainer.rank == 0:
            self._path = storage.local_copy(LOG_FILE, fetch=self._size > 0 or rescued is not None)
            if rescued is None:
                self._size = _cut(self._path, self._size)
            else:
                self._size = _mend(self._path, trainer.iteration, rescued)
                storage.publish(LOG_FILE)
            self._rows = {trainer.iteration: held_back[0]} if held_back else {}

    def __call__(self, trainer: "Trainer") -> None:
        if self._path or self._recent is not None:
            run = trainer._run
            iteration, epoch, _, _ = run.position
            place: dict[str, Any] = {"iteration": iteration, "epoch": epoch, "elapsed": round(run.counts.elapsed, 3)}
            if run.notes:
                place["notes"], run.notes = run.notes, []
            if self._path:
                self._rows[iteration] = place, run.observation
            if self._recent is not None:
                self._recent.append((place, run.observation))
            if self._pace.is_due():
                self.flush()
                self._forget_what_is_safe()

    def recent(self) -> dict[str, Any] | None:
        """What a survivor hands on, for `take_up`."""
        if self._recent is None:
            return None
        self._forget_what_is_safe()
        rows = {place["iteration"]: (place, observation) for place, observation in self._recent}
        held_back, _ = rows.pop(self._run.position.iteration, (None, None))
        return {"lines": [[iteration, _line(*row)] for iteration, row in rows.items()], "held_back": held_back}

    def take_up(self, recent: dict[str, Any] | None) -> None:
        if recent:
            self._rescued, self._held_back = recent["lines"], recent["held_back"]

    def flush(self) -> None:
        if self._path:
            self._size += self._write(before=self._run.position.iteration)

    def finalize(self, trainer: "Trainer") -> None:
        if self._path and trainer._output:
            trainer._output.confirm()
            self._held_back = self.state_dict()["held_back"]
            self._write(before=math.inf)
            self._path = None
            trainer._output.storage.publish(LOG_FILE)

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"size": self._size, "held_back": next((place for place, _ in self._rows.values()), None)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size, self._held_back = state["size"], state["held_back"]

    def _write(self, before: float) -> int:
        lines = [_line(*self._rows.pop(iteration)) for iteration in [each for each in self._rows if each < before]]
        if not lines or self._path is None:
            return 0
        if self._is_written_through:
            self._confirm()  # This pod may have been given up for dead, and replaced.
        with self._path.open("ab") as file:
            return file.write("".join(lines).encode())

    def _forget_what_is_safe(self) -> None:
        """A bucket gets the log with each checkpoint. A disk has had all but the last moments of it."""
        recent = self._recent or deque()
        while len(recent) > 3 and (
            recent[0][0]["iteration"] < (self._run.saved_at or 0)
            or (self._is_written_through and recent[2][0]["elapsed"] < recent[-2][0]["elapsed"] - 2 * _FLUSH_SECONDS)
        ):
            recent.popleft()


def _line(place: dict[str, Any], observation: Observation) -> str:
    try:
        return _as_json(place | observation.unread | place) + "\n"
    except (TypeError, ValueError):  # A tensor, or a number that JSON has no word for.
        numbers = {name: value if math.isfinite(value) else None for name, value in observation.items()}
        return _as_json(place | numbers | place) + "\n"


def _mend(path: Path, iteration: int, lines: list[tuple[int, str]]) -> int:
    """Make the log end just before `iteration`, with a survivor's lines where it lacks some. Returns its size."""
    size, last = _cut(path, 2**62), 0
    with path.open("a+b") as file:
        while size and not last:
            start = file.seek(max(size - _TAIL_BYTES, 0))
            block = file.read(size - start).splitlines(keepends=True)
            for line in reversed(block[1:] if start and len(block) > 1 else block):  # The first may be a part of one.
                if (found := json.loads(line)["iteration"]) < iteration:
                    last = found
                    break
                size -= len(line)
        file.truncate(size)
        return size + file.write("".join(line for number, line in lines if number > last).encode())


def _cut(path: Path, size: int) -> int:
    """Drop what came after the checkpoint, and any torn line. Returns the size that is left."""
    with path.open("a+b") as file:
        end = min(size, file.seek(0, os.SEEK_END))
        start = file.seek(max(end - _TAIL_BYTES, 0))
        return file.truncate(start + file.read(end - start).rfind(b"\n") + 1)
