"""Names the class of a stored object, and finds it again. Nothing is imported, and no constructor runs."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from kubetrain.api.errors import MisconfigurationException

_SCRIPTS = {"__main__", "__mp_main__"}


class Unsavable(MisconfigurationException):
    def __init__(self, what: str, path: str) -> None:
        super().__init__(
            f"A checkpoint cannot hold the {what} at {path}. A state_dict() may hold tensors, arrays, numbers, text "
            "and enums, in lists, tuples, sets, dicts and dataclasses."
        )


class UnknownClass(MisconfigurationException):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The stored state holds a {name}, and there is no such class. Import it in the task's module."
        )


def name_of(kind: type) -> str:
    """A script's class goes by the script's name, under which a job file would import it."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) if kind.__module__ in _SCRIPTS else None
    return f"{Path(file).stem if file else kind.__module__}:{kind.__qualname__}"


def class_named(name: str, base: type) -> Any:
    """Among the classes that derive from `base`, and that the program has already defined."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    if isinstance(found, type) and issubclass(found, base):
        return found
    alike = [each for each in _derived_from(base) if each.__qualname__ == qualified]
    matches = [each for each in alike if each.__module__ == module]
    matches = matches or [each for each in alike if each.__module__.rpartition(".")[2] in (module, *_SCRIPTS)]
    if not matches:
        raise UnknownClass(name)
    return matches[-1]  # The newest, since a notebook's cell may have run twice.


def _derived_from(base: type) -> Iterator[type]:
    derived: list[type] = type.__subclasses__(base)
    for each in derived:
        yield each
        yield from _derived_from(each)


def attributes_of(value: Any) -> Any:
    """What pickle would keep beside the object's content."""
    if _is_overridden(value, "__getstate__"):
        return value.__getstate__()
    return getattr(value, "__dict__", {}) | {
        name: getattr(value, name) for name in _slots(value) if hasattr(value, name)
    }


def set_attributes(value: Any, attributes: Any) -> None:
    if _is_overridden(value, "__setstate__"):
        value.__setstate__(attributes)
        return
    slots = _slots(value)
    for name, item in (attributes or {}).items():
        if name in slots:
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item


def _is_overridden(value: Any, method: str) -> bool:
    return any(method in vars(each) for each in type(value).__mro__ if each not in (object, Tensor))


def _slots(value: Any) -> list[str]:
    members = (pair for each in type(value).__mro__ if "__slots__" in vars(each) for pair in vars(each).items())
    return [name for name, member in members if type(member).__name__ == "member_descriptor"]
