"""When an extension runs. Every trigger here takes the same decision on all ranks."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from kubetrain.api.errors import MisconfigurationException
from kubetrain.extensions.triggers.best_value import BestValue
from kubetrain.extensions.triggers.counting import UNITS, At, Every, Once

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

Trigger = Callable[["Trainer"], bool]
TriggerLike = tuple[int, str] | str | Trigger


def is_built_in(trigger: Trigger) -> bool:
    return type(trigger) in (At, BestValue, Every, Once)


def firing_of(trigger: Trigger) -> object:
    """Equal for two triggers that always fire together. None where that cannot be known."""
    return vars(trigger) if is_built_in(trigger) else None


def make_trigger(given: TriggerLike) -> Trigger:
    if callable(given):
        return given
    text = " ".join(map(str, given)) if isinstance(given, list | tuple) else str(given).strip()
    unit = f"({'|'.join(UNITS)})s?"
    if match := re.fullmatch(rf"([1-9][0-9]*) +{unit}", text, re.IGNORECASE):
        return Every(int(match[1]), match[2].lower())
    if match := re.fullmatch(rf"at +([1-9][0-9]*(?:, *[1-9][0-9]*)*) +{unit}", text, re.IGNORECASE):
        return At([int(point) for point in match[1].split(",")], match[2].lower())
    if match := re.fullmatch(r"(min|max) +(\S+)", text, re.IGNORECASE):
        return BestValue(match[2], "min" if match[1].lower() == "min" else "max")
    if text.lower() == "once":
        return Once()
    raise MisconfigurationException(
        f"{given!r} is not a trigger. Write (n, unit) with a whole n above 0 and one of {', '.join(UNITS)}; "
        'text such as "5 minutes", "at 10, 50 epochs", "once" or "min val_loss"; or a function of the trainer.'
    )
