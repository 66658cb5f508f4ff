"""Reports the size of the gradients."""

from typing import TYPE_CHECKING

from kubetrain.extensions.extension import PRIORITY_WRITER, Extension

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


class GradientNorm(Extension):
    """The global norm before clipping, as `gradient_norm`. Several objectives add a prefix."""

    priority = PRIORITY_WRITER

    def initialize(self, trainer: "Trainer") -> None:
        trainer._run.meter.gradient_norms = {}  # By the time an extension runs, the gradients have been clipped.

    def __call__(self, trainer: "Trainer") -> None:
        for name, norm in (trainer._run.meter.gradient_norms or {}).items():
            trainer.observation[name.removesuffix("loss") + "gradient_norm"] = norm
