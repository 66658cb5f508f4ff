"""What makes a run the same run, so that a resume can name what has changed."""

import dataclasses
import inspect
import json
import zlib
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy
import torch

from kubetrain.data.parts import ParallelStream
from kubetrain.training.assembly import Assembly

LENGTH_FIELDS = ("epochs", "iterations")
DATA_CHECKSUM = "the checksum of the data's tokens"
_SHAPE_THE_SCHEDULE = (*LENGTH_FIELDS, "batchSize", "dropLast", "data length")
_UNLESS_STORED = {"dropLast": "false"}
_HOW_THE_STEP_RUNS = ("param_names", "foreach", "fused", "capturable")
_MOST_LEVELS = 6
_MOST_CHARACTERS = 200


def default_params(kind: Any) -> dict[str, Any]:
    """Empty for an instance."""
    parameters = inspect.signature(kind.__init__).parameters if isinstance(kind, type) else {}  # type: ignore[misc]
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}


def params_with_defaults(kind: type, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Writing out a default, or leaving it out, changes nothing. Taken before the task can alter them."""
    parameters = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    params = default_params(kind) | {name: value for name, value in arguments.items() if name in parameters}
    others = {name: value for name, value in arguments.items() if name not in parameters}
    return {f"params.{name}": _as_text(value) for name, value in params.items()} | {"params": _as_text(others)}


def identity_of(parts: Assembly, params: Mapping[str, str]) -> dict[str, str]:
    """`params` is empty for a task that came as an instance. Its optimizer's settings still show."""
    settings, kind, order = parts.settings, type(parts.task._as_written), parts.train_batches.order
    is_parallel = isinstance(parts.train_batches.dataset, ParallelStream)
    identity = {
        "task": f"{kind.__module__}:{kind.__name__}",
        "batchSize": settings.batch_size,
        "seed": settings.seed,
        "shuffle": settings.shuffle,
        "data length": order.epoch_size,
        "stream shards": "parallel" if is_parallel else getattr(order, "shards", None),
        "epochs": settings.epochs,
        "iterations": settings.iterations,
        "schedulers": [type(each).__name__ for each in parts.schedules.schedulers],
    }
    if parts.schedules.timing:
        identity["schedulers' intervals"] = parts.schedules.timing
    if settings.drop_last:
        identity["dropLast"] = True
    if settings.deterministic:
        identity["microBatchSize"] = settings.micro_batch_size
    if (checksum := parts.task._data_checksum()) is not None:
        identity[DATA_CHECKSUM] = checksum
    for index, (optimizer, groups) in enumerate(zip(parts.optimizers, parts.first_hyperparameters, strict=True)):
        identity[f"optimizer {index}"] = type(optimizer).__name__
        for number, group in enumerate(groups):
            where = f"optimizer {index}, group {number}" if index or number else "optimizer"
            identity |= {f"{where}: {name}": value for name, value in group.items() if name not in _HOW_THE_STEP_RUNS}
    for index, state in enumerate(parts.schedules.first_states):
        identity |= {f"scheduler {index}: {name}": value for name, value in state.items() if not name.startswith("_")}
    return {**params, **{name: _as_text(value) for name, value in identity.items()}}


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """By name, a phrase for each thing that both know and that differs. A newer task or torch may know more."""
    saved, now = {**_UNLESS_STORED, **saved}, {**_UNLESS_STORED, **now}
    names = [name for name, value in now.items() if saved.get(name, value) != value]
    if _is_same_task(saved["task"], now["task"]):
        names = [name for name in names if name != "task"]
    if any(name in _SHAPE_THE_SCHEDULE for name in names):
        names = [name for name in names if not name.startswith("scheduler ")]
    return {name: f"{name} was {saved[name]} and is now {now[name]}" for name in names}


def _is_same_task(one: str, other: str) -> bool:
    """A script's class is in `__main__` when run, and in the script's module when a job file names it."""
    modules, _, names = zip(*(each.strip('"').rpartition(":") for each in (one, other)), strict=True)
    return names[0] == names[1] and "__main__" in modules


def _as_text(value: object) -> str:
    text = json.dumps(_plain(value, _MOST_LEVELS), sort_keys=True)
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:_MOST_CHARACTERS]}... (crc {zlib.crc32(text.encode()):08x})"


def _plain(value: Any, levels: int) -> Any:
    """JSON that is the same in every process for the same value. What has no such form counts by its type alone."""
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "__fspath__") or isinstance(value, torch.dtype):
        return str(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
        value = torch.as_tensor(numpy.array(value))
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return value.item() if value.ndim == 0 else f"a tensor of {list(value.shape)}, crc {zlib.crc32(raw.data):08x}"
    if not levels:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): _plain(item, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_plain(item, levels - 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value)]
    elif type(value).__name__.endswith(("Namespace", "Config")):
        names = list(getattr(value, "__dict__", ()))
    else:
        return type(value).__name__
    return {name: _plain(getattr(value, name), levels - 1) for name in names if not name.startswith("_")}
