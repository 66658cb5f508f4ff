"""Writes reported values for TensorBoard."""

from typing import Any

from kubetrain.extensions.needs import output_for, require_package
from kubetrain.reporting import Pace
from kubetrain.training.extension import PRIORITY_READER, Extension
from kubetrain.training.trainer import Trainer

_FOLDER = "tensorboard"


class TensorBoard(Extension):
    """Scalars in the output's tensorboard/. A resume hides the steps that it does again."""

    priority = PRIORITY_READER - 1

    def __init__(self) -> None:
        require_package(self, "tensorboard")
        self._writer: Any = None
        self._pace = Pace(60.0)
        self._step = 0
        self._written: list[str] = []

    def initialize(self, trainer: Trainer) -> None:
        output = output_for(self, trainer)
        if trainer.rank == 0 and not trainer.progress.finished:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(
                str(output.local_copy(_FOLDER, fetch=False)), purge_step=trainer.iteration + 1, flush_secs=1
            )

    def __call__(self, trainer: Trainer) -> None:
        if self._writer:
            self._write(trainer)
            if self._pace.is_due():
                self._writer.flush()
                output_for(self, trainer).publish(_FOLDER)

    def finalize(self, trainer: Trainer) -> None:
        if self._writer:
            if trainer.progress.finished:
                self._write(trainer)  # The final evaluation comes after the last call.
            self._writer.close()
            self._writer = None
            output_for(self, trainer).publish(_FOLDER)

    def state_dict(self) -> dict[str, Any]:
        if self._writer:
            self._writer.flush()  # No resume will write these steps again.
        return {"step": self._step, "written": self._written}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._written = state["step"], state["written"]

    def _write(self, trainer: Trainer) -> None:
        done = set(self._written) if self._step == trainer.iteration else set()
        for name, value in trainer.observation.items():
            if name not in done:
                self._writer.add_scalar(name, value, trainer.iteration)
        self._step, self._written = trainer.iteration, list(trainer.observation)
