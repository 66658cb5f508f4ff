"""Reports the size of the gradients."""

from kubetrain.training.extension import PRIORITY_WRITER, Extension
from kubetrain.training.trainer import Trainer


class GradientNorm(Extension):
    """The global norm before clipping, as `gradient_norm`. Several objectives add a prefix."""

    priority = PRIORITY_WRITER

    def initialize(self, trainer: Trainer) -> None:
        trainer.watch_gradient_norms()  # By the time an extension runs, the gradients have been clipped.

    def __call__(self, trainer: Trainer) -> None:
        for name, norm in trainer.watch_gradient_norms().items():
            trainer.observation[name.removesuffix("loss") + "gradient_norm"] = norm
