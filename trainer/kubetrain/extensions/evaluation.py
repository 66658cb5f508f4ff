"""Evaluates the task's `val_data`."""

from typing import TYPE_CHECKING

from kubetrain.extensions.extension import PRIORITY_WRITER, Extension
from kubetrain.extensions.triggers import TriggerLike

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


class Evaluation(Extension):
    """Reports `val_loss`, and `val_NAME` for each name that the loss function reports."""

    trigger: TriggerLike = (1, "epoch")
    priority = PRIORITY_WRITER

    def __call__(self, trainer: "Trainer") -> None:
        if trainer._run.validated_at != trainer.iteration:
            trainer.observation.update(means := trainer._evaluate("val", keeps_workers=True))
            trainer._parts.schedules.after_validation(means)
            trainer._run.validated_at = trainer.iteration
