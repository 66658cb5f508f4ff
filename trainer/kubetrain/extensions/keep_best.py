"""Keeps the best weights of the run."""

from typing import Any

from kubetrain.extensions.needs import output_for
from kubetrain.training.extension import Extension
from kubetrain.training.trainer import Trainer
from kubetrain.training.triggers import BestValue, Mode


class KeepBest(Extension):
    """Writes best.safetensors whenever `monitor` is the best so far, and reports `best_iteration`."""

    def __init__(self, monitor: str = "val_loss", mode: Mode = "min") -> None:
        self._record = BestValue(monitor, mode)
        self._best_at: int | None = None

    def initialize(self, trainer: Trainer) -> None:
        output_for(self, trainer)

    def __call__(self, trainer: Trainer) -> None:
        if self._best_at == trainer.iteration or self._record(trainer):  # A fault may have cut the writing short.
            self._best_at = trainer.iteration
            trainer.write_weights("best.safetensors")
            trainer.observation["best_iteration"] = trainer.iteration

    def state_dict(self) -> dict[str, Any]:
        return self._record.state_dict() | {"best_at": self._best_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record.load_state_dict(state)
        self._best_at = state["best_at"]
