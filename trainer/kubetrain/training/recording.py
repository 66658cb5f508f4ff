"""What a trainer says of itself in run.json."""

import contextlib
import inspect
import json
import os
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from kubetrain.api.codec import encode
from kubetrain.api.fields import camel_case
from kubetrain.api.redaction import WITHHELD, without_secrets
from kubetrain.api.spec.training import ExtensionEntry
from kubetrain.session.link import AgentLink
from kubetrain.state.run_file import RunRecord, record_of
from kubetrain.strategies.strategy import Strategy
from kubetrain.training.settings import Settings

_OUR_FOLDER = Path(__file__).parents[1]


def spec_of(
    task: Any,
    params: Mapping[str, Any],
    settings: Settings,
    triggers: Mapping[str, Any],
    strategy: Strategy,
    extensions: Sequence[Any],
    plugins: Sequence[Any],
) -> dict[str, Any]:
    """The Trainer's arguments as a job's fields, taken before the task can alter them. An instance has no params."""
    given = {name: storable(value) for name, value in params.items()}
    defaults = {name: each for name, each in defaults_of(task).items() if not given.keys() & {name, camel_case(name)}}
    fields: dict[str, Any] = {key: storable(value) for key, value in encode(settings).items()} | {
        "strategy": strategy.name
    }
    return {
        "task": _reference_to(task),
        **({"params": defaults | given} if isinstance(task, type) else {}),
        **fields,
        **{name: {**fields[name], "trigger": storable(trigger)} for name, trigger in triggers.items()},
        **{key: list(map(_entry, each)) for key, each in (("extensions", extensions), ("plugins", plugins)) if each},
    }


def defaults_of(kind: Any) -> dict[str, Any]:
    """Those that can be stored. They are, since a later version of the code may have others."""
    parameters = inspect.signature(kind.__init__).parameters if isinstance(kind, type) else {}  # type: ignore[misc]
    defaults = {name: storable(each.default) for name, each in parameters.items() if each.default is not each.empty}
    return {name: value for name, value in defaults.items() if without_secrets(value, name) == value != WITHHELD}


def storable(value: Any) -> Any:
    """A copy in JSON, unless that would not give the value back."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(json.dumps(_as_json(value), allow_nan=False))
    return WITHHELD


def record_for(spec: Mapping[str, Any], task: object, since: int) -> RunRecord:
    job = AgentLink.current.assignment if AgentLink.current else None
    # A job may name a class by a module that only imports it, and knows its plugins' options.
    written = {key: each for key, each in encode(job.spec).items() if key in ("task", "plugins")} if job else {}
    return record_of({**spec, **written}, files_of(type(task)), job, since)


def files_of(kind: type) -> list[Path]:
    """The task's own file, and those of the modules that have been imported from the working folder."""
    here = f"{Path.cwd()}{os.sep}"
    names = {getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values())}
    near = [Path(name) for name in names if isinstance(name, str) and name.startswith(here) and "-packages" not in name]
    own = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return [*(each for each in near if not each.is_relative_to(_OUR_FOLDER)), *([Path(own)] if own else [])]


def _as_json(value: Any) -> Any:
    if isinstance(value, Enum):
        return _as_json(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple):
        return list(map(_as_json, value))
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("JSON would turn these keys into text")
        return {key: _as_json(item) for key, item in value.items()}
    return value


def _entry(given: Any) -> Any:
    if isinstance(given, Mapping | ExtensionEntry):
        return {key: storable(value) for key, value in encode(given).items()}
    return {"type": _reference_to(given)}


def _reference_to(value: Any) -> str:
    named = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
    return f"{named.__module__}:{named.__qualname__}"
