"""A trigger on a reported value's record."""

import math
from typing import TYPE_CHECKING, Any, Literal

from kubetrain.api.errors import MisconfigurationException, did_you_mean

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

Mode = Literal["min", "max"]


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
        if self.monitor.startswith("val_") and trainer._run.validated_at == trainer.iteration and self.best is None:
            known = [name for name in trainer.observation if name.startswith("val_")]
            found = f"It reports: {', '.join(known[:20])}." if known else "The task has no val_data."
            raise MisconfigurationException(
                f"The evaluation does not report {self.monitor}.{did_you_mean(self.monitor, known)} {found}"
            )
