"""What makes a run the same run, so that a resume can name what has changed."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from kubetrain.api.codec import encode
from kubetrain.training.assembly import Assembly

LENGTH_FIELDS = ("epochs", "iterations")
_HOW_THE_STEP_RUNS = ("params", "param_names", "foreach", "fused", "capturable")


def params_with_defaults(kind: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Writing out a default, or leaving it out, changes nothing."""
    parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    return {each.name: each.default for each in parameters if each.default is not each.empty} | dict(arguments)


def identity_of(parts: Assembly, params: Mapping[str, Any] | None) -> dict[str, Any]:
    """Flat JSON. `params` is None for a task that came as an instance; its optimizer's settings still show."""
    settings, kind, order = parts.settings, type(parts.task), parts.train_batches.order
    identity = {
        "task": f"{kind.__module__}:{kind.__name__}",
        **{f"params.{name}": value for name, value in (params or {}).items()},
        "batchSize": settings.batch_size,
        "seed": settings.seed,
        "shuffle": settings.shuffle,
        "data length": order.epoch_size,
        "stream shards": getattr(order, "shards", None),
        "epochs": settings.epochs,
        "iterations": settings.iterations,
    }
    for index, groups in enumerate(parts.first_hyperparameters):
        for number, group in enumerate(groups):
            where = f"optimizer {index}, group {number}" if index or number else "optimizer"
            identity |= {f"{where}: {name}": value for name, value in group.items() if name not in _HOW_THE_STEP_RUNS}
    return {name: json.dumps(encode(value), sort_keys=True, default=_stand_in) for name, value in identity.items()}


def _stand_in(value: object) -> object:
    if hasattr(value, "__fspath__"):
        return str(value)
    is_one_number = getattr(value, "shape", None) == () and hasattr(value, "item")
    return value.item() if is_one_number else type(value).__name__  # type: ignore[attr-defined]


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """By name, a phrase for each thing that both know and that differs. A newer task or torch may know more."""
    return {
        name: f"{name} was {saved[name]} and is now {value}"
        for name, value in now.items()
        if saved.get(name, value) != value and not (name == "task" and _is_same_task(saved[name], value))
    }


def _is_same_task(one: str, other: str) -> bool:
    """A script's class is in `__main__` when run, and in the script's module when a job file names it."""
    (first_module, first_name), (second_module, second_name) = (json.loads(each).split(":") for each in (one, other))
    return bool(first_name == second_name and "__main__" in (first_module, second_module))
