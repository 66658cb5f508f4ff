"""Treats what modules give by `get_extra_state` as their buffers are treated: undone after a fault, and rank 0's."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from kubetrain.distributed.world import World
from kubetrain.state.classes import Unsavable
from kubetrain.state.copies import copy_of, digest_of, from_first_rank


class ExtraStates:
    def __init__(self, model: nn.Module) -> None:
        self.modules = {name: each for name, each in model.named_modules() if _has_extra_state(type(each))}
        self._copies: dict[str, Any] = {}

    def take(self) -> None:
        self._copies = self._of_each(copy_of)

    def share(self, world: World) -> None:
        digests = self._of_each(digest_of)
        if not world.all_have(digest_of(digests)):
            self._set(from_first_rank({name: self.modules[name].get_extra_state() for name in digests}, world))

    def put_back(self) -> None:
        self._set(copy_of(self._copies))

    def _of_each(self, function: Callable[[Any], Any]) -> dict[str, Any]:
        """One that no checkpoint could hold is left alone. A run with no output may have such."""
        results = {}
        for name, module in self.modules.items():
            with contextlib.suppress(Unsavable):
                results[name] = function(module.get_extra_state())
        return results

    def _set(self, states: dict[str, Any]) -> None:
        for name, module in self.modules.items():
            if name in states:
                module.set_extra_state(states[name])


def _has_extra_state(kind: type[nn.Module]) -> bool:
    return all(getattr(kind, name) is not getattr(nn.Module, name) for name in ("get_extra_state", "set_extra_state"))
