"""Moves a trainer from state to state."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from kubetrain.api.enums import TrainerState

_Method = TypeVar("_Method", bound=Callable[..., Any])


class HasTrainerState:
    """What `trainer_state` knows a Trainer by, since the Trainer's own module needs the decorator first."""

    state: TrainerState = TrainerState.INITIALIZING


def trainer_state(
    *, entering: TrainerState | None = None, exiting: TrainerState | None = None
) -> Callable[[_Method], _Method]:
    """Set `entering` before a Trainer's method (None: no change), and `exiting` after it (None: the state before).

    A method that raises, or that sets INTERRUPTED itself, leaves the trainer INTERRUPTED.
    """

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def with_state(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(self, HasTrainerState):
                return method(self, *args, **kwargs)
            before = self.state
            self.state = entering or before
            try:
                result = method(self, *args, **kwargs)
            except BaseException:
                self.state = TrainerState.INTERRUPTED
                raise
            if self.state != TrainerState.INTERRUPTED:
                self.state = exiting or before
            return result

        return cast(_Method, with_state)

    return decorate
