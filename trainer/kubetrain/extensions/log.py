"""Writes log.jsonl: one line for each iteration, however often the run was resumed."""

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kubetrain.extensions.extension import PRIORITY_READER, Extension
from kubetrain.extensions.pace import Pace
from kubetrain.reporting import Observation

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

LOG_FILE = "log.jsonl"
PLACE_KEYS = ("iteration", "epoch", "elapsed", "notes")
"""The keys of a line that are not reported values."""


class Log(Extension):
    """The newest line is held back until the next iteration, because a final evaluation may still add to it."""

    priority = PRIORITY_READER - 1

    def __init__(self) -> None:
        self._path: Path | None = None
        self._pace = Pace(1.0)
        self._rows: dict[int, tuple[dict[str, Any], Observation]] = {}
        self._size = 0
        self._held_back: dict[str, Any] | None = None

    def initialize(self, trainer: "Trainer") -> None:
        if trainer._output is None or trainer.rank:
            return
        self._run = trainer._run
        self._path = trainer._output.storage.local_copy(LOG_FILE, fetch=self._size > 0)
        self._size = _cut(self._path, self._size)
        self._rows = {trainer.iteration: (self._held_back, trainer.observation)} if self._held_back else {}

    def __call__(self, trainer: "Trainer") -> None:
        if self._path:
            run = trainer._run
            place: dict[str, Any] = {
                "iteration": trainer.iteration,
                "epoch": trainer.epoch,
                "elapsed": round(trainer.elapsed, 3),
            }
            if run.notes:
                place["notes"], run.notes = run.notes, []
            self._rows[trainer.iteration] = place, trainer.observation
            if self._pace.is_due():
                self.flush()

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
        lines = []
        for iteration in [each for each in self._rows if each < before]:
            place, observation = self._rows.pop(iteration)
            numbers = {name: value if math.isfinite(value) else None for name, value in observation.items()}
            lines.append(json.dumps(place | numbers | place) + "\n")
        if not lines or self._path is None:
            return 0
        with self._path.open("ab") as file:
            return file.write("".join(lines).encode())


def _cut(path: Path, size: int) -> int:
    """Drop what came after the checkpoint, and any torn line. Returns the size that is left."""
    with path.open("a+b") as file:
        end = min(size, file.seek(0, os.SEEK_END))
        start = file.seek(max(end - 2**20, 0))
        return file.truncate(start + file.read(end - start).rfind(b"\n") + 1)
