"""Writes log.jsonl: one line for each iteration, however often the run was resumed.

At its start the file is cut back to the run's iteration. Every rank remembers the lines since the last checkpoint, and
a snapshot or the state of an interrupted run holds them, so that its successor can add those that the file lacks.
"""

import contextlib
import json
import logging
import math
import os
from collections import deque
from itertools import islice
from pathlib import Path
from typing import Any

from kubetrain.api.enums import TrainerState
from kubetrain.api.location import LOG_FILE, is_in_object_store
from kubetrain.extensions.needs import publish_at_the_end
from kubetrain.reporting import Observation, Pace
from kubetrain.training.extension import PRIORITY_READER, Extension
from kubetrain.training.trainer import Trainer

_FLUSH_SECONDS = 1.0
_MOST_RECENT = 10_000
_MOST_RECENT_IN_A_BUCKET = 50_000
"""A bucket gets the log only with each checkpoint. A disk lags only while it fails."""
_TAIL_BYTES = 2**20
_Row = tuple[dict[str, Any], Observation]
_as_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode

log = logging.getLogger("kubetrain")


class Log(Extension):
    """Writes log.jsonl in the output, with one line for each iteration.

    The newest line is held back until the next iteration, because a final evaluation may still add to it.
    """

    priority = PRIORITY_READER - 1

    def __init__(self) -> None:
        self._trainer: Trainer | None = None
        """Set while it trains with an output."""
        self._pace = Pace(_FLUSH_SECONDS)
        self._unwritten: dict[int, _Row] = {}
        self._recent: deque[_Row] = deque()
        self._written: deque[tuple[int, str]] = deque()
        """The recent lines as text, on rank 0."""
        self._loaded: dict[str, Any] = {"held_back": None}

    def initialize(self, trainer: Trainer) -> None:
        if (output := trainer.output) is None:
            return
        self._output, self._notes, self._writes = output, trainer.progress.notes, trainer.rank == 0
        self._most_recent = _MOST_RECENT_IN_A_BUCKET if is_in_object_store(output.location) else _MOST_RECENT
        lines, place = self._loaded.get("lines", []), self._loaded["held_back"]
        lines = lines or [
            (json.loads(each)["iteration"], each) for each in self._loaded.get("text", "").splitlines(True)
        ]
        self._written = deque(lines if self._writes else ())
        held_back = [(place, trainer.observation)] if place else []
        self._recent = deque([*((json.loads(line), Observation()) for _, line in lines), *held_back])
        self._forgotten: int = self._loaded.get("forgotten", 0)
        """The last iteration whose line only the file has."""
        self._unwritten = {place["iteration"]: held_back[0]} if place and self._writes else {}
        self._trainer = trainer

        def mend() -> None:
            last = _mend(output.local_copy(LOG_FILE, fetch=trainer.iteration > 0), trainer.iteration, lines)
            if last < self._forgotten:
                log.warning(f"{LOG_FILE} has lost the lines of iterations {last + 1} to {self._forgotten}.")
            if lines:
                output.publish(LOG_FILE)

        self._writes = False  # Nothing may be added to a file that could not be mended.
        output.wait_out(f"mend {LOG_FILE}", mend if trainer.rank == 0 else lambda: None, together=True)
        self._writes = trainer.rank == 0

    def __call__(self, trainer: Trainer) -> None:
        if self._trainer:
            iteration, elapsed = trainer.iteration, round(trainer.elapsed, 3)
            place: dict[str, Any] = {"iteration": iteration, "epoch": trainer.epoch, "elapsed": elapsed}
            if self._notes:
                place["notes"], self._notes = list(self._notes), ()
            self._recent.append(row := (place, trainer.observation))
            if self._writes:
                self._unwritten[iteration] = row
            if self._pace.is_due():
                self.flush()

    def flush(self) -> None:
        """Write all but the newest line, and forget those that a checkpoint has made safe."""
        if trainer := self._trainer:
            self._write(before=trainer.iteration)
            recent, saved_at = self._recent, trainer.progress.saved_at
            while len(recent) > self._most_recent or (recent and recent[0][0]["iteration"] < saved_at):
                self._forgotten = recent.popleft()[0]["iteration"]
            while self._written and self._written[0][0] <= self._forgotten:
                self._written.popleft()

    def finalize(self, trainer: Trainer) -> None:
        if self._trainer is None:
            return
        self._write(before=math.inf)
        places = [place for place, _ in self._recent if place["iteration"] == trainer.iteration]
        self._loaded = {"held_back": places[-1] if places else None}
        self._trainer, self._recent = None, deque()
        if self._writes:
            publish_at_the_end(self._output, LOG_FILE, has_finished=trainer.progress.finished)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint waits for the file, so it needs no lines."""
        if (trainer := self._trainer) is None:
            return self._loaded
        self.flush()
        places = {place["iteration"]: place for place, _ in list(islice(reversed(self._recent), 2))[::-1]}
        held_back = places.pop(trainer.iteration, None)
        return {"held_back": held_back, "lines": [], "forgotten": max(places, default=self._forgotten)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def _state_for_memory(self) -> dict[str, Any]:
        """With the lines that the file may lack."""
        state = self.state_dict()
        if (trainer := self._trainer) is None:
            return state
        state = state | {"forgotten": self._forgotten}
        if trainer.state != TrainerState.INTERRUPTED:  # In one text, which is quick to store however many they are.
            return state | {"text": "".join([line for _, line in self._written])}
        # Any rank may be the survivor, and only rank 0 has the text.
        rows = {place["iteration"]: (place, observation) for place, observation in self._recent}
        return state | {"lines": [[each, _line(*rows[each])] for each in rows if each != trainer.iteration]}

    def _write(self, before: float) -> None:
        lines = [(each, _line(*self._unwritten.pop(each))) for each in list(self._unwritten) if each < before]
        if lines and self._writes:
            self._written += lines
            self._output.append(LOG_FILE, "".join([line for _, line in lines]).encode())


def _line(place: dict[str, Any], observation: Observation) -> str:
    try:
        return _as_json(place | observation.unread | place) + "\n"
    except (TypeError, ValueError):  # A tensor, or a number that JSON has no word for.
        numbers = {name: value if math.isfinite(value) else None for name, value in observation.items()}
        return _as_json(place | numbers | place) + "\n"


def _mend(path: Path, end: int, lines: list[tuple[int, str]]) -> int:
    """Make the log stop before iteration `end`, with those of the lines that it lacks. Returns the last that it had."""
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
        file.write("".join(line for number, line in lines if number > last).encode())
    return last
