"""Finds the Hugging Face models in a task, without importing Transformers for a task that has none."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def transformers_models(task: nn.Module) -> dict[str, Any]:
    """The outermost, by their paths."""
    found: dict[str, Any] = {}
    if modeling := sys.modules.get("transformers.modeling_utils"):
        for path, module in task.named_modules():
            if isinstance(module, modeling.PreTrainedModel) and not path.startswith(
                tuple(f"{each}." for each in found)
            ):
                found[path] = module
    return found


@contextlib.contextmanager
def without_key_caches(models: Iterable[Any]) -> Iterator[None]:
    """By default such a model fills one in training too, and a block that is run again would add its keys twice."""
    with contextlib.ExitStack() as stack:
        for config in (each for model in models for each in (model.config, model.config.get_text_config())):
            if getattr(config, "use_cache", False):
                config.use_cache = False
                stack.callback(setattr, config, "use_cache", True)
        yield
