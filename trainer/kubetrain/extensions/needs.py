"""Refusals that several extensions share."""

import importlib.util
from typing import Any

from kubetrain.api.errors import MisconfigurationException
from kubetrain.training.trainer import Trainer


def output_for(extension: object, trainer: Trainer) -> Any:
    if trainer.output is None:
        raise MisconfigurationException(
            f"{type(extension).__name__} writes to the output, and there is none. Set output."
        )
    return trainer.output


def require_package(extension: object, package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise MisconfigurationException(
            f"{type(extension).__name__} needs a package that is not installed: pip install {package}"
        )
