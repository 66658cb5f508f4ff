"""Takes checkpoints."""

from kubetrain.extensions.needs import output_for
from kubetrain.training.extension import Extension
from kubetrain.training.trainer import Trainer
from kubetrain.training.triggers import TriggerLike


class Snapshot(Extension):
    """On whenever there is an output. The trainer also saves at the end of the run, and on a stop."""

    trigger: TriggerLike = (5, "minute")
    priority = -(2**31)  # Last, so that a checkpoint describes a finished iteration.

    def initialize(self, trainer: Trainer) -> None:
        output_for(self, trainer)

    def __call__(self, trainer: Trainer) -> None:
        trainer.save()
