"""Ends a run that has stopped improving."""

from typing import TYPE_CHECKING, Any

from kubetrain.api.errors import MisconfigurationException
from kubetrain.extensions.extension import Extension
from kubetrain.extensions.triggers.best_value import BestValue, Mode

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


class EarlyStopping(Extension):
    """Stops after `patience` checks in a row with no new best. Each iteration that reports `monitor` is a check."""

    def __init__(
        self, monitor: str = "val_loss", mode: Mode = "min", patience: int = 3, min_delta: float = 0.0
    ) -> None:
        if patience < 1:
            raise MisconfigurationException(f"EarlyStopping needs a patience of 1 or more, not {patience}.")
        self._record, self._patience, self._bad_checks = BestValue(monitor, mode, min_delta), patience, 0

    def __call__(self, trainer: "Trainer") -> None:
        if (is_best := self._record.check(trainer)) is not None:
            self._bad_checks = 0 if is_best else self._bad_checks + 1
            if self._bad_checks >= self._patience:
                trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"record": self._record.state_dict(), "bad_checks": self._bad_checks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record.load_state_dict(state["record"])
        self._bad_checks = state["bad_checks"]
