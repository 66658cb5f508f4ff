"""Reports learning rates."""

from kubetrain.training.extension import PRIORITY_WRITER, Extension
from kubetrain.training.trainer import Trainer


class LearningRate(Extension):
    """The rate of the next step, as `lr`. Several objectives add a prefix, and several groups a number."""

    priority = PRIORITY_WRITER

    def __call__(self, trainer: Trainer) -> None:
        for objective in trainer.objectives:
            groups = objective.optimizer.param_groups
            for number, group in enumerate(groups):
                name = objective.name.removesuffix("loss") + (f"lr_{number}" if len(groups) > 1 else "lr")
                trainer.observation[name] = group["lr"]
