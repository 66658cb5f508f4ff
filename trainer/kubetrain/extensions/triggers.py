"""When an extension runs. These triggers read only what all ranks agree on, so all take the same decision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kubetrain.api.errors import MisconfigurationException

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

Trigger = Callable[["Trainer"], bool]
TriggerLike = tuple[int, str] | str | Trigger

_SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600}


@dataclass
class EveryIterations:
    period: int

    def __call__(self, trainer: "Trainer") -> bool:
        return trainer.iteration % self.period == 0


@dataclass
class EveryEpochs:
    period: int

    def __call__(self, trainer: "Trainer") -> bool:
        position = trainer._run.position
        return position.offset == 0 and position.epoch % self.period == 0


@dataclass
class EverySeconds:
    """Counts time spent training, by rank 0's clock, across resumes."""

    period: int
    last_fired: float = 0.0

    def __call__(self, trainer: "Trainer") -> bool:
        is_due = trainer.elapsed // self.period > self.last_fired // self.period
        if is_due:
            self.last_fired = trainer.elapsed
        return is_due

    def state_dict(self) -> dict[str, float]:
        return {"last_fired": self.last_fired}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.last_fired = state["last_fired"]


def make_trigger(given: TriggerLike) -> Trigger:
    if callable(given):
        return given
    parts = given.split() if isinstance(given, str) else given
    if isinstance(parts, list | tuple) and len(parts) == 2 and str(parts[0]).isdecimal() and int(parts[0]) > 0:
        period, unit = int(parts[0]), str(parts[1]).lower().removesuffix("s")
        if unit == "iteration":
            return EveryIterations(period)
        if unit == "epoch":
            return EveryEpochs(period)
        if unit in _SECONDS_IN:
            return EverySeconds(period * _SECONDS_IN[unit])
    raise MisconfigurationException(
        f'{given!r} is not a trigger. Write (n, "iteration"), (n, "epoch") or (n, "minute") with a whole n above 0, '
        "or a function that takes the trainer."
    )
