"""`kubetrain strategies`"""

from kubetrain.cli.table import print_table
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
