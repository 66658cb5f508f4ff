"""Triggers that follow a count: iterations, epochs, samples, or time spent training by rank 0's clock.

Each compares the count before the iteration with the count after it. So they hold no state, and are right after any
resume, even when they are added to a run that is under way.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kubetrain.api.errors import MisconfigurationException

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

UNITS = {
    "iteration": ("iteration", 1),
    "epoch": ("epoch", 1),
    "sample": ("samples", 1),
    "second": ("elapsed", 1),
    "minute": ("elapsed", 60),
    "hour": ("elapsed", 3600),
}
"""For each unit: the field of `Counts`, and how many of that make one."""


class Every:
    def __init__(self, period: int, unit: str) -> None:
        self._field, size = UNITS[unit]
        self._period = period * size

    def __call__(self, trainer: "Trainer") -> bool:
        run = trainer._run
        return bool(getattr(run.counts, self._field) // self._period > getattr(run.before, self._field) // self._period)


class At:
    """Fires when the run reaches each of the points."""

    def __init__(self, points: Sequence[float], unit: str = "iteration") -> None:
        if unit.removesuffix("s") not in UNITS or not points or min(points) <= 0:
            raise MisconfigurationException(f"At needs points above 0, and one of these units: {', '.join(UNITS)}.")
        self._field, size = UNITS[unit.removesuffix("s")]
        self._points = [point * size for point in points]

    def __call__(self, trainer: "Trainer") -> bool:
        before, now = getattr(trainer._run.before, self._field), getattr(trainer._run.counts, self._field)
        return any(before < point <= now for point in self._points)


class Once:
    """Fires at the first chance, and never again, however often the run resumes."""

    def __init__(self) -> None:
        self._has_fired = False

    def __call__(self, trainer: "Trainer") -> bool:
        fires, self._has_fired = not self._has_fired, True
        return fires

    def state_dict(self) -> dict[str, bool]:
        return {"has_fired": self._has_fired}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._has_fired = state["has_fired"]
