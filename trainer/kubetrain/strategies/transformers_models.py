"""Finds the Hugging Face models in a task, without importing Transformers for a task that has none."""

import sys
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
