"""Reports how fast the run goes."""

from kubetrain.training.extension import PRIORITY_WRITER, Extension
from kubetrain.training.trainer import Trainer
from kubetrain.training.triggers import TriggerLike


class Throughput(Extension):
    """`samples_per_second` and `loss_weight_per_second` (tokens, say) over all ranks, since it last ran."""

    trigger: TriggerLike = (10, "iteration")
    priority = PRIORITY_WRITER

    def __init__(self) -> None:
        self._last: list[float] = []

    def initialize(self, trainer: Trainer) -> None:
        self._last = self._last or self._totals(trainer)

    def __call__(self, trainer: Trainer) -> None:
        now = self._totals(trainer)
        seconds, samples, weight = (total - before for total, before in zip(now, self._last, strict=True))
        if seconds > 0:
            self._last = now
            trainer.observation.update(samples_per_second=samples / seconds, loss_weight_per_second=weight / seconds)

    def state_dict(self) -> list[float]:
        return self._last

    def load_state_dict(self, state: list[float]) -> None:
        self._last = state

    @staticmethod
    def _totals(trainer: Trainer) -> list[float]:
        return [trainer.elapsed, trainer.progress.samples, trainer.progress.loss_weight]
