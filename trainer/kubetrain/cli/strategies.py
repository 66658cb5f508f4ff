"""`kubetrain strategies` and `kubetrain conformance`"""

import sys
from collections.abc import Sequence
from pathlib import Path

from kubetrain.api.errors import MisconfigurationException
from kubetrain.cli.table import print_table
from kubetrain.conformance.ranks import RankFailed
from kubetrain.conformance.suite import run_suite
from kubetrain.strategies.registry import StrategyRegistry
from kubetrain.strategies.selection import missing_modules, register_entry_points


def list_strategies() -> int:
    register_entry_points()
    rows = [("NAME", "NEEDS", "INSTALLED", "DESCRIPTION")]
    for name, entry in sorted(StrategyRegistry.items()):
        needs = ", ".join(getattr(entry["strategy"], "requires", ())) or "torch"
        rows.append((name, needs, "no" if missing_modules(entry["strategy"]) else "yes", entry["description"]))
    print_table(rows)
    return 0


def check_conformance(strategy: str, replicas: int, devices: int, accelerator: str, modules: Sequence[str]) -> int:
    if min(replicas, devices) < 1 or replicas * devices > 8:
        raise MisconfigurationException("The suite runs on 1 to 8 devices in all. Change --replicas or --devices.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        results = run_suite(strategy, replicas, devices, accelerator=accelerator, modules=modules)
    except ImportError as error:
        raise MisconfigurationException(f"--import: {error}") from None
    except RankFailed as failure:
        print(failure, file=sys.stderr)
        return 1
    print_table([("CASE", "VERDICT", "DETAIL"), *results])
    return int(any(result.verdict == "FAILED" for result in results))
