"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from kubetrain.api.errors import MisconfigurationException
from kubetrain.extensions.extension import PRIORITY_WRITER, Extension
from kubetrain.extensions.results import write_weights
from kubetrain.state.shards import cut_like, is_distributed
from kubetrain.strategies.gradients import local_part

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


class WeightAverage(Extension):
    """Each evaluation is repeated with the average, as `val_averaged_NAME`. It ends up in averaged.safetensors.

    The average starts from the weights at the first call, and is sharded as they are. Buffers are not averaged.
    """

    priority = PRIORITY_WRITER - 1  # After the evaluation.

    def __init__(self, decay: float = 0.999, evaluate: bool = True) -> None:
        if not 0 <= decay < 1:
            raise MisconfigurationException(f"WeightAverage needs a decay from 0 up to 1, not {decay}.")
        self._decay, self._evaluates = decay, evaluate
        self._average: dict[str, Tensor] = {}
        self._updated_at = 0

    def initialize(self, trainer: "Trainer") -> None:
        if self._average:
            for name, weight in self._parameters(trainer).items():
                if not is_distributed(saved := self._average[name]):
                    self._average[name] = cut_like(saved, weight).to(weight.device)

    def __call__(self, trainer: "Trainer") -> None:
        # An evaluation that a stop cut short brings this iteration round again.
        if self._updated_at != trainer.iteration:
            self._updated_at = trainer.iteration
            for name, weight in self._parameters(trainer).items():
                if name in self._average:
                    local_part(self._average[name]).lerp_(local_part(weight), 1 - self._decay)
                else:
                    self._average[name] = weight.clone()
        if self._evaluates and trainer._run.validated_at == trainer.iteration:
            with self.applied(trainer):
                means = trainer._evaluate("val")
            trainer.observation.update({name.replace("val_", "val_averaged_", 1): each for name, each in means.items()})

    def finalize(self, trainer: "Trainer") -> None:
        if trainer._run.finished and trainer._output and self._average:
            with self.applied(trainer):
                write_weights(trainer, "averaged.safetensors")

    @contextlib.contextmanager
    def applied(self, trainer: "Trainer") -> Iterator[None]:
        """Within this the task has the averaged weights. Every rank must enter it."""
        task, strategy = trainer.task, trainer.strategy
        own = {
            name: each.detach().clone() if isinstance(each, Tensor) else each
            for name, each in strategy.weights(task).items()
        }
        first_names = {parameter: name for name, parameter in task.named_parameters()}
        ties = {name: first_names[parameter] for name, parameter in task.named_parameters(remove_duplicate=False)}
        strategy.load_weights(
            task, own | {name: self._average[first] for name, first in ties.items() if first in self._average}
        )
        try:
            yield
        finally:
            strategy.load_weights(task, own)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average, "updated_at": self._updated_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average, self._updated_at = state["average"], state["updated_at"]

    @staticmethod
    def _parameters(trainer: "Trainer") -> dict[str, Tensor]:
        weights = trainer.strategy.weights(trainer.task)
        return {
            name: weights[name].detach() for name, each in trainer.task.named_parameters() if each.is_floating_point()
        }
