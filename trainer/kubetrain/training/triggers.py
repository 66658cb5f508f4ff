"""When an extension runs. Every trigger here takes the same decision on all ranks.

Those that follow a count (iterations, epochs, samples, or time spent training by rank 0's clock) compare the count
before the iteration with the count after it. So they hold no state, and are right after any resume, even when they
are added to a run that is under way.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from kubetrain.api.errors import MisconfigurationException, did_you_mean

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

Trigger = Callable[["Trainer"], bool]
TriggerLike = tuple[int, str] | str | Trigger
Mode = Literal["min", "max"]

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
        before, now = getattr(trainer.progress.before, self._field), getattr(trainer.progress.counts, self._field)
        return bool(now // self._period > before // self._period)


class At:
    """Fires when the run reaches each of the points."""

    def __init__(self, points: Sequence[float], unit: str = "iteration") -> None:
        if unit.removesuffix("s") not in UNITS or not points or min(points) <= 0:
            raise MisconfigurationException(f"At needs points above 0, and one of these units: {', '.join(UNITS)}.")
        self._field, size = UNITS[unit.removesuffix("s")]
        self._points = [point * size for point in points]

    def __call__(self, trainer: "Trainer") -> bool:
        before, now = getattr(trainer.progress.before, self._field), getattr(trainer.progress.counts, self._field)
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


class BestValue:
    """Fires when `monitor` is reported with a value that beats all before it by more than `min_delta`."""

    def __init__(self, monitor: str = "val_loss", mode: Mode = "min", min_delta: float = 0.0) -> None:
        if mode not in ("min", "max") or min_delta < 0:
            raise MisconfigurationException('mode must be "min" or "max", and min_delta 0 or more.')
        self.monitor, self._sign, self._min_delta = monitor, 1 if mode == "min" else -1, min_delta
        self.best: float | None = None

    def __call__(self, trainer: "Trainer") -> bool:
        return bool(self.check(trainer))

    def check(self, trainer: "Trainer") -> bool | None:
        """None if no rank has reported the value in this iteration. If only some have, it is their mean."""
        own = trainer.observation.get(self.monitor)
        reporters, total = trainer.strategy.world.sum([own is not None, own or 0.0])
        if not reporters:
            self._refuse_if_it_never_will_be(trainer)
            return None
        value = total / reporters
        is_best = math.isfinite(value) and (self.best is None or self._sign * (self.best - value) > self._min_delta)
        if is_best:
            self.best = value
        return is_best

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"] if state["monitor"] == self.monitor else None

    def _refuse_if_it_never_will_be(self, trainer: "Trainer") -> None:
        if self.monitor.startswith("val_") and trainer.progress.validated_at == trainer.iteration and self.best is None:
            known = [name for name in trainer.observation if name.startswith("val_")]
            found = f"It reports: {', '.join(known[:20])}." if known else "The task has no val_data."
            raise MisconfigurationException(
                f"The evaluation does not report {self.monitor}.{did_you_mean(self.monitor, known)} {found}"
            )


def is_built_in(trigger: Trigger) -> bool:
    return type(trigger) in (At, BestValue, Every, Once)


def firing_of(trigger: Trigger) -> object:
    """Equal for two triggers that always fire together. None where that cannot be known."""
    return vars(trigger) if is_built_in(trigger) else None


def make_trigger(given: TriggerLike) -> Trigger:
    if callable(given):
        return given
    text = " ".join(map(str, given)) if isinstance(given, list | tuple) else str(given).strip()
    unit = f"({'|'.join(UNITS)})s?"
    if match := re.fullmatch(rf"([1-9][0-9]*) +{unit}", text, re.IGNORECASE):
        return Every(int(match[1]), match[2].lower())
    if match := re.fullmatch(rf"at +([1-9][0-9]*(?:, *[1-9][0-9]*)*) +{unit}", text, re.IGNORECASE):
        return At([int(point) for point in match[1].split(",")], match[2].lower())
    if match := re.fullmatch(r"(min|max) +(\S+)", text, re.IGNORECASE):
        return BestValue(match[2], "min" if match[1].lower() == "min" else "max")
    if text.lower() == "once":
        return Once()
    raise MisconfigurationException(
        f"{given!r} is not a trigger. Write (n, unit) with a whole n above 0 and one of {', '.join(UNITS)}; "
        'text such as "5 minutes", "at 10, 50 epochs", "once" or "min val_loss"; or a function of the trainer.'
    )
