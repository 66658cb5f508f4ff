"""Takes checkpoints."""

from typing import TYPE_CHECKING

from kubetrain.extensions.extension import Extension
from kubetrain.extensions.results import storage_for
from kubetrain.extensions.triggers import TriggerLike

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


class Snapshot(Extension):
    """On whenever there is an output. The trainer also saves at the end of the run, and on a stop."""

    trigger: TriggerLike = (5, "minute")
    priority = -(2**31)  # Last, so that a checkpoint describes a finished iteration.

    def initialize(self, trainer: "Trainer") -> None:
        storage_for(self, trainer)

    def __call__(self, trainer: "Trainer") -> None:
        trainer._run.wants_checkpoint = True
