"""An extension as a trainer holds it: with its name, its trigger and its priority."""

from dataclasses import dataclass, field
from typing import Any

from kubetrain.api.errors import MisconfigurationException
from kubetrain.extensions.evaluation import Evaluation
from kubetrain.extensions.extension import Extension
from kubetrain.extensions.triggers import Trigger, firing_of, is_built_in, make_trigger


@dataclass(slots=True)
class Entry:
    name: str
    extension: Any
    trigger: Trigger
    priority: float
    is_default: bool
    is_addition: bool
    """Whether it is of no default's class, and so might draw random numbers, stop the run or change the model."""
    has_own_trigger: bool = field(init=False)
    evaluates: bool = field(init=False)
    is_routine: bool = field(init=False)
    """Whether it runs on every iteration, and needs nothing done around it."""

    def __post_init__(self) -> None:
        self.has_own_trigger, self.evaluates = not is_built_in(self.trigger), isinstance(self.extension, Evaluation)
        always = firing_of(self.trigger) == firing_of(make_trigger(Extension.trigger))
        self.is_routine = always and not (self.is_addition or self.evaluates)

    @property
    def needs_agreement(self) -> bool:
        """Whether the extension or its trigger can do what the other ranks have to hear of."""
        return self.is_addition or self.has_own_trigger


def free_name(extension: Any, chosen: str | None, taken: set[str]) -> str:
    if chosen in taken:
        raise MisconfigurationException(f'There is already an extension named "{chosen}". Give this one another name.')
    base = chosen or getattr(extension, "default_name", getattr(extension, "__name__", type(extension).__name__))
    candidates = (f"{base}_{number}" if number else str(base) for number in range(len(taken) + 1))
    return next(name for name in candidates if name not in taken)
