"""Gives a `state_dict` to what has none: named attributes, or the numbers that a script changes as it goes."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

log = logging.getLogger("kubetrain")


class Attributes:
    def __init__(self, owner: object, names: Callable[[], Iterable[str]]) -> None:
        self._owner, self._names = owner, names

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names() if hasattr(self._owner, name)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self._owner, name, value)


class ChangedNumbers:
    """Such as a rate of dropout. A flag is left alone, as it may stand for something that a new process lacks."""

    def __init__(self, owners: Mapping[str, object]) -> None:
        self._owners = {path: getattr(each, "__dict__", {}) for path, each in owners.items()}
        self._first = self._numbers()

    def state_dict(self) -> dict[str, Any]:
        numbers, first = self._numbers(), self._first
        return {"changed": [[*place, each] for place, each in numbers.items() if first.get(place) != each]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for (path, name), value in (
            self._first | {(path, name): each for path, name, each in state["changed"]}
        ).items():
            self._owners.get(path, {})[name] = value

    def _numbers(self) -> dict[tuple[str, str], float]:
        return {
            (path, name): each
            for path, attributes in self._owners.items()
            for name, each in attributes.items()
            if type(each) is float or type(each) is int
        }


class BareCallback(ChangedNumbers):
    """One that says nothing of its state."""

    def __init__(self, callback: object) -> None:
        super().__init__({"": callback})
        self._name: str | None = type(callback).__name__

    def state_dict(self) -> dict[str, Any]:
        if self._name and any(map(_holds_tensors, self._owners[""].values())):
            log.warning(f"{self._name} holds tensors and has no state_dict(). If it changes them, a fault loses that.")
            self._name = None
        return super().state_dict()


def _holds_tensors(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return isinstance(next(iter(items), None), Tensor | nn.Module)
