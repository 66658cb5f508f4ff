"""Draws the runs' curves in one picture: a panel for each result, and a line in it for each run."""

import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path

from kubetrain.api.errors import MisconfigurationException
from kubetrain.cli.compare.runs import Run
from kubetrain.client.explain import printable
from kubetrain.client.history import parse_history

_FORMATS = (".png", ".svg", ".pdf")
_MOST_PANELS = 12
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")
_MOST_NAMED = _COLOURS * len(_DASHES)


def check_can_draw(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise MisconfigurationException(f"--plot {file}: end the name with one of {', '.join(_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise MisconfigurationException("--plot needs matplotlib. Install it, or kubetrain's `plot` extra.")


def draw_curves(runs: Sequence[Run], labels: Sequence[str], names: Sequence[str], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    if not (names and any(run.log for run in runs)):
        raise MisconfigurationException("--plot: none of these runs has a log with values in a lasting output.")
    names, named = names[:_MOST_PANELS], min(len(runs), _MOST_NAMED)
    rows = math.ceil(len(names) / (columns := min(len(names), 3)))
    figure = Figure(figsize=(max(5 * columns, 8), 3.2 * rows + 0.25 * named + 0.3), layout="constrained")
    panels = {name: figure.add_subplot(rows, columns, at, xlabel="iteration") for at, name in enumerate(names, start=1)}
    keys = [
        Line2D([], [], color=f"C{at % _COLOURS}", ls=_DASHES[at // _COLOURS % len(_DASHES)]) for at in range(len(runs))
    ]
    for run, key in zip(runs, keys, strict=True):
        history = [row for row in parse_history(run.log) if type(row.get("iteration")) is int]
        for name, axes in panels.items():
            points = {
                row["iteration"]: row[name] for row in history if isinstance(row.get(name, ""), int | float | None)
            }
            values = [math.nan if each is None else each for each in points.values()]
            marker = "o" if len(points) < 50 else ""
            axes.plot(list(points), values, c=key.get_color(), ls=key.get_linestyle(), lw=1, marker=marker, ms=3)
    for name, axes in panels.items():
        axes.set_title(printable(name), parse_math=False)
        axes.grid(alpha=0.3)
    legend = figure.legend(keys[:named], list(map(printable, labels[:named])), loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(file)
