"""Shows progress on standard error."""

import sys
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from kubetrain.extensions.extension import PRIORITY_READER, Extension
from kubetrain.reporting import Pace

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

_MOST_VALUES = 6


class ProgressBar(Extension):
    """A moving bar in a terminal or a notebook. Elsewhere, such as in a pod's log, a line every `seconds`."""

    priority = PRIORITY_READER - 1

    def __init__(self, seconds: float = 10.0) -> None:
        self._seconds = seconds
        self._pace: Pace | None = None
        self._bar: Any = None

    def initialize(self, trainer: "Trainer") -> None:
        if trainer.rank == 0:
            if sys.stderr.isatty() or _is_in_notebook():
                self._bar = tqdm(total=trainer.iterations, initial=trainer.iteration, dynamic_ncols=True, mininterval=0)
            self._pace = Pace(self._seconds if self._bar is None else 0.1)

    def __call__(self, trainer: "Trainer") -> None:
        if self._pace and self._pace.is_due():
            self._show(trainer)

    def finalize(self, trainer: "Trainer") -> None:
        if self._pace:
            self._show(trainer)
        if self._bar is not None:
            self._bar.close()
        self._pace = self._bar = None

    def _show(self, trainer: "Trainer") -> None:
        shown = list(trainer._run.headline().items())[:_MOST_VALUES]
        values = ", ".join(f"{name}={value:.4g}" for name, value in shown)
        if self._bar is None:
            eta = trainer._run.eta_seconds()
            left = f", {tqdm.format_interval(eta)} left" if eta else ""
            print(f"iteration {trainer.iteration}/{trainer.iterations or '?'}{left}: {values}", file=sys.stderr)
        else:
            self._bar.set_postfix_str(values, refresh=False)
            if not self._bar.update(trainer.iteration - self._bar.n):
                self._bar.refresh()


def _is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
