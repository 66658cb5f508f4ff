"""The extension that `kubetrain run --smoke` adds.

It cuts the run short, and leaves its length as it is, so that the schedulers are those of the real run.
"""

import signal

from kubetrain.training.extension import PRIORITY_READER, Extension
from kubetrain.training.trainer import Trainer

_EVALUATED_BATCHES = 2


class Smoke(Extension):
    """Interrupts the run after so many iterations, as an eviction would. It ends the resumed run after as many more."""

    priority = PRIORITY_READER

    def __init__(self, iterations: int) -> None:
        self._iterations = iterations

    def initialize(self, trainer: Trainer) -> None:
        trainer._parts.most_batches = dict.fromkeys(("val", "test"), _EVALUATED_BATCHES)
        self._is_resumed = trainer.iteration > 0

    def __call__(self, trainer: Trainer) -> None:
        if self._is_resumed and trainer.iteration >= 2 * self._iterations:
            trainer.stop()
        elif not self._is_resumed and trainer.iteration == self._iterations:
            signal.raise_signal(signal.SIGTERM)
