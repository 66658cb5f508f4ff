"""Evaluates the task's `val_data`."""

from kubetrain.training.extension import PRIORITY_WRITER, Extension
from kubetrain.training.trainer import Trainer
from kubetrain.training.triggers import TriggerLike


class Evaluation(Extension):
    """Reports `val_loss`, and `val_NAME` for each name that the loss function reports."""

    trigger: TriggerLike = (1, "epoch")
    priority = PRIORITY_WRITER
    runs_at_end = True

    def __call__(self, trainer: Trainer) -> None:
        trainer.run_validation()
