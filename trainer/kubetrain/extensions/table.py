"""Prints values in columns, for a pod's log."""

from typing import TYPE_CHECKING

from kubetrain.extensions.extension import PRIORITY_READER, Extension
from kubetrain.extensions.triggers import TriggerLike

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

_MOST_COLUMNS = 8
_ROWS_BETWEEN_HEADERS = 25


class Table(Extension):
    """A row of the latest values on standard output. Default columns: the loss, the evaluations, then the rest."""

    trigger: TriggerLike = (1, "epoch")
    priority = PRIORITY_READER - 1

    def __init__(self, columns: list[str] | None = None) -> None:
        self._columns = columns
        self._header: list[str] = []
        self._rows = 0

    def __call__(self, trainer: "Trainer") -> None:
        if trainer.rank:
            return
        latest = trainer._run.latest()
        names = self._columns or list(trainer._run.headline())[:_MOST_COLUMNS]
        header = ["iteration", "epoch", *names]
        if header != self._header or self._rows == _ROWS_BETWEEN_HEADERS:
            self._header, self._rows = header, 0
            self._print(header)
        self._print(
            [
                str(trainer.iteration),
                str(trainer.epoch),
                *(f"{latest[name]:.5g}" if name in latest else "-" for name in names),
            ]
        )
        self._rows += 1

    def _print(self, cells: list[str]) -> None:
        print(
            "  ".join(cell.rjust(max(len(name), 10)) for cell, name in zip(cells, self._header, strict=True)),
            flush=True,
        )
