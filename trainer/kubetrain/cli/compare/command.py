"""Prints the comparison as a table, as JSON or as CSV."""

import argparse
import csv
import functools
import json
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

from kubetrain.api.assignment import EXIT_FINISHED
from kubetrain.api.errors import MisconfigurationException, did_you_mean
from kubetrain.cli.cluster.commands import connect
from kubetrain.cli.compare.curves import check_can_draw, draw_curves
from kubetrain.cli.compare.runs import Run, find_runs
from kubetrain.cli.table import print_table
from kubetrain.job_files.yaml_file import value_text

_WIDEST_CELL = 40
_DIGEST = re.compile(r"\b([0-9a-f]{10})[0-9a-f]{30,}")


def compare(arguments: argparse.Namespace) -> int:
    if arguments.plot:
        check_can_draw(arguments.plot)
    runs = find_runs(arguments.runs, functools.cache(lambda: connect(arguments, None)), with_logs=bool(arguments.plot))
    paths, names = differing_settings(runs), _result_names(runs, arguments.metric)
    {"json": _print_json, "csv": _print_csv, None: _print_table}[arguments.form](runs, paths, names)
    if arguments.plot:
        labels = [
            ", ".join([run.name, *(f"{p}={_cell(run.settings[p])}" for p in paths[:3] if p in run.settings)])
            for run in runs
        ]
        draw_curves(runs, labels, names, arguments.plot)
    return EXIT_FINISHED


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """What is not known of a run, such as the versions of a job, is no difference."""
    groups = [set(map(_group_of, run.settings)) if run.has_spec else set() for run in runs]

    def differs(path: str) -> bool:
        group = _group_of(path)
        knowing = [run for run, known in zip(runs, groups, strict=True) if group in known or path in run.settings]
        return len({json.dumps(run.settings.get(path), sort_keys=True) for run in knowing}) > 1

    return list(filter(differs, dict.fromkeys(path for run in runs for path in run.settings)))


def _group_of(path: str) -> str:
    return next((each for each in ("code.files.", "versions.") if path.startswith(each)), "spec")


def _result_names(runs: Sequence[Run], chosen: Sequence[str]) -> list[str]:
    known = sorted({name for run in runs for name in run.results}, key=lambda name: (not name.endswith("loss"), name))
    for name in (name for name in chosen if name not in known):
        problem = f'no run has reported "{name}".{did_you_mean(name, known)}'
        raise MisconfigurationException(f"--metric: {problem} They have: {', '.join(known) or 'nothing'}.")
    return list(dict.fromkeys(chosen)) or known


def _print_table(runs: Sequence[Run], paths: Sequence[str], names: Sequence[str]) -> None:
    rows = [
        [
            run.name,
            run.state or "-",
            "-" if run.iteration is None else run.iteration,
            *(_cell(run.settings[path]) if path in run.settings else "-" for path in paths),
            *(f"{run.results[name]:.6g}" if name in run.results else "-" for name in names),
        ]
        for run in runs
    ]
    print_table([["RUN", "STATE", "ITERATION", *paths, *names], *rows])


def _cell(value: Any) -> str:
    """A long text loses its middle, since paths and names often differ at their ends."""
    text, half = _DIGEST.sub(r"\1", value_text(value)), _WIDEST_CELL // 2 - 1
    return text if len(text) <= _WIDEST_CELL else f"{text[:half]}..{text[-half:]}"


def _print_json(runs: Sequence[Run], paths: Sequence[str], names: Sequence[str]) -> None:
    rows = [
        {
            "run": run.name,
            "state": run.state,
            "iteration": run.iteration,
            "settings": {path: run.settings[path] for path in paths if path in run.settings},
            "results": {
                name: value if math.isfinite(value) else None
                for name in names
                if (value := run.results.get(name)) is not None
            },
        }
        for run in runs
    ]
    print(json.dumps(rows, indent=2))


def _print_csv(runs: Sequence[Run], paths: Sequence[str], names: Sequence[str]) -> None:
    rows: list[list[Any]] = [["run", "state", "iteration", *paths, *names]]
    for run in runs:
        rows.append([run.name, run.state, run.iteration, *map(run.settings.get, paths), *map(run.results.get, names)])
    csv.writer(sys.stdout).writerows(map(_for_a_spreadsheet, row) for row in rows)


def _for_a_spreadsheet(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe before it marks it as text."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r\n']|\s*[-=+@]", value) else value
