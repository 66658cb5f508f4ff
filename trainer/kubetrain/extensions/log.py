"""Writes log.jsonl: one line for each iteration, however often the run was resumed.

At its start the file is cut back to the run's iteration. Every rank remembers the lines that would be lost with rank 0,
and the state of an interrupted run holds them, so that its successor can add those that the file lacks.
"""

import contextlib
import json
import math
import os
from collections import deque
from pathlib import Path
from typing import Any

from kubetrain.api.enums import TrainerState
from kubetrain.api.location import LOG_FILE, is_in_object_store
from kubetrain.reporting import Observation, Pace
from kubetrain.training.extension import PRIORITY_READER, Extension
from kubetrain.training.trainer import Trainer

PLACE_KEYS = ("iteration", "epoch", "elapsed", "notes")
"""The keys of a line that are not reported values."""
_FLUSH_SECONDS = 1.0
_MOST_RECENT = 50_000
_TAIL_BYTES = 2**20
_Row = tuple[dict[str, Any], Observation]
_as_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class Log(Extension):
    """The newest line is held back until the next iteration, because a final evaluation may still add to it."""

    priority = PRIORITY_READER - 1

    def __init__(self) -> None:
        self._trainer: Trainer | None = None
        """Set while it trains with an output."""
        self._path: Path | None = None
        self._pace = Pace(_FLUSH_SECONDS)
        self._unwritten: dict[int, _Row] = {}
        self._recent: deque[_Row] = deque(maxlen=_MOST_RECENT)
        self._loaded: dict[str, Any] = {"held_back": None}

    def initialize(self, trainer: Trainer) -> None:
        if (output := trainer.output) is None:
            return
        self._trainer, self._output, self._notes = trainer, output, trainer.progress.notes
        self._is_written_through = not is_in_object_store(output.location)
        lines, place = self._loaded.get("lines", []), self._loaded["held_back"]
        held_back = [(place, trainer.observation)] if place else []
        self._recent = deque([*((json.loads(line), Observation()) for _, line in lines), *held_back], _MOST_RECENT)
        if trainer.rank == 0:
            self._path = output.local_copy(LOG_FILE, fetch=trainer.iteration > 0)
            if _mend(self._path, trainer.iteration, lines):
                output.publish(LOG_FILE)
            self._unwritten = {place["iteration"]: held_back[0]} if place else {}

    def __call__(self, trainer: Trainer) -> None:
        if self._trainer:
            iteration, elapsed = trainer.iteration, round(trainer.elapsed, 3)
            place: dict[str, Any] = {"iteration": iteration, "epoch": trainer.epoch, "elapsed": elapsed}
            if self._notes:
                place["notes"], self._notes = list(self._notes), ()
            self._recent.append(row := (place, trainer.observation))
            if self._path:
                self._unwritten[iteration] = row
            if self._pace.is_due():
                self.flush()

    def flush(self) -> None:
        """Write all but the newest line, and forget what is safe.

        A bucket gets the log with each checkpoint. A disk has had all but the last moments of it.
        """
        if trainer := self._trainer:
            self._write(before=trainer.iteration)
            while len(self._recent) > 3 and self._is_oldest_safe(trainer.progress.saved_at):
                self._recent.popleft()

    def _is_oldest_safe(self, saved_at: int) -> bool:
        oldest, third, last_written = (self._recent[index][0] for index in (0, 2, -2))
        is_on_disk = self._is_written_through and third["elapsed"] < last_written["elapsed"] - 2 * _FLUSH_SECONDS
        return bool(oldest["iteration"] < saved_at or is_on_disk)

    def finalize(self, trainer: Trainer) -> None:
        if self._path:
            self._output.confirm()
            self._write(before=math.inf)
            self._output.publish(LOG_FILE)
        places = [place for place, _ in self._recent if place["iteration"] == trainer.iteration]
        self._loaded = {"held_back": places[-1] if places else None}
        self._trainer, self._path, self._recent = None, None, deque()

    def state_dict(self) -> dict[str, Any]:
        if (trainer := self._trainer) is None:
            return self._loaded
        self.flush()
        rows = {place["iteration"]: (place, observation) for place, observation in self._recent}
        held_back, _ = rows.pop(trainer.iteration, (None, None))
        are_at_risk = trainer.state == TrainerState.INTERRUPTED and not (self._path and self._is_written_through)
        return {"held_back": held_back, "lines": [[each, _line(*rows[each])] for each in rows if are_at_risk]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def _write(self, before: float) -> None:
        lines = [_line(*self._unwritten.pop(each)) for each in list(self._unwritten) if each < before]
        if lines and self._path:
            if self._is_written_through:
                self._output.confirm()  # This pod may have been given up for dead, and replaced.
            with self._path.open("ab") as file:
                file.write("".join(lines).encode())


def _line(place: dict[str, Any], observation: Observation) -> str:
    try:
        return _as_json(place | observation.unread | place) + "\n"
    except (TypeError, ValueError):  # A tensor, or a number that JSON has no word for.
        numbers = {name: value if math.isfinite(value) else None for name, value in observation.items()}
        return _as_json(place | numbers | place) + "\n"


def _mend(path: Path, end: int, lines: list[tuple[int, str]]) -> bool:
    """Make the log stop before iteration `end`, with those of the lines that it lacks. True if there were any."""
    with path.open("a+b") as file:
        size, last = file.seek(0, os.SEEK_END) if end > 1 else 0, 0
        while size and not last:
            start = file.seek(max(size - _TAIL_BYTES, 0))
            block = file.read(size - start).splitlines(keepends=True)
            for line in reversed(block[1:] if start and len(block) > 1 else block):  # The first may be a part of one.
                with contextlib.suppress(ValueError, KeyError, TypeError):  # A crash can leave a torn line, or zeros.
                    if line.endswith(b"\n") and (found := json.loads(line)["iteration"]) < end:
                        last = found
                        break
                size -= len(line)
        file.truncate(size)
        return file.write("".join(line for number, line in lines if number > last).encode()) > 0
