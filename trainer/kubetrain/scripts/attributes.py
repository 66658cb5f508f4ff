"""Gives a `state_dict` to those parts of a library's Trainer that have none, and replaces others for a while."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kubetrain.state.classes import Unsavable
from kubetrain.state.splitting import split


class Attributes:
    def __init__(self, owner: object, names: Callable[[], Any]) -> None:
        self._owner, self._names = owner, names

    @staticmethod
    def that_are_numbers(owner: object) -> "Attributes":
        """Such as a count that a user's callback keeps. A flag may stand for something that a new process lacks."""
        return Attributes(owner, lambda: [name for name, each in vars(owner).items() if type(each) in (int, float)])

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names() if hasattr(self._owner, name)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self._owner, name, value)


def savable(objects: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, bool]]:
    """Those that a checkpoint can hold, and a phrase for each other. An unchanged script must not fail for one."""
    kept, causes = {}, {}
    for name, each in objects.items():
        try:
            split(each.state_dict())
            kept[name] = each
        except Unsavable:
            causes[f"the state of {name} cannot be saved without pickle"] = True
    return kept, causes


@contextlib.contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
