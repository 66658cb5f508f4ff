"""Draws the run's curves."""

import json
import math
from collections import defaultdict
from pathlib import Path

from kubetrain.api.location import LOG_FILE, PLACE_KEYS
from kubetrain.extensions.needs import output_for, require_package, warning_of
from kubetrain.training.extension import PRIORITY_READER, Extension
from kubetrain.training.trainer import Trainer
from kubetrain.training.triggers import TriggerLike

_MOST_PANELS = 12

Curves = dict[str, dict[int, float]]


class Plot(Extension):
    """curves.png, from the log: a panel for each name, with its `val_` and `test_` forms. Also drawn at the end."""

    trigger: TriggerLike = (5, "minute")
    priority = PRIORITY_READER - 2  # After the log.

    def __init__(self, names: list[str] | None = None) -> None:
        require_package(self, "matplotlib")
        self._names = names

    def initialize(self, trainer: Trainer) -> None:
        output_for(self, trainer)

    def __call__(self, trainer: Trainer) -> None:
        output = output_for(self, trainer)
        with warning_of("curves.png is not up to date"):
            if trainer.rank == 0 and (panels := self._panels(_read(output.local_copy(LOG_FILE)))):
                with output.replacing("curves.png") as draft:
                    _draw(panels, draft)

    def finalize(self, trainer: Trainer) -> None:
        if trainer.output:
            self(trainer)

    def _panels(self, curves: Curves) -> dict[str, Curves]:
        panels: dict[str, Curves] = defaultdict(dict)
        for name, points in curves.items():
            panel = name.removeprefix("val_").removeprefix("test_").removeprefix("averaged_")
            if self._names is None or panel in self._names or name in self._names:
                panels[panel][name] = points
        return dict(list(panels.items())[:_MOST_PANELS])


def _read(log: Path) -> Curves:
    curves: Curves = defaultdict(dict)
    if log.exists():
        with log.open() as lines:
            for row in (json.loads(line) for line in lines if line.endswith("\n")):  # The last may be under way.
                for name in [name for name in row if name not in PLACE_KEYS]:
                    curves[name][row["iteration"]] = math.nan if row[name] is None else row[name]
    return curves


def _draw(panels: dict[str, Curves], file: Path) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which keeps global state and wants a display.

    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5 * columns, 3.2 * rows), layout="constrained")
    for number, (title, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, number, xlabel="iteration")
        axes.set_title(title, parse_math=False)
        for points in curves.values():
            marker = "o" if len(points) < 50 else ""
            axes.plot(list(points), list(points.values()), linewidth=1, marker=marker, markersize=3)
        for text in axes.legend(axes.get_lines(), list(curves)).get_texts():
            text.set_parse_math(False)
        axes.grid(alpha=0.3)
    figure.savefig(file, format="png")
