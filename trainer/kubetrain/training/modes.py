"""Training mode and evaluation mode."""

import contextlib
from collections.abc import Iterator

from torch import nn


def start_training(model: nn.Module) -> None:
    """Pretrained models arrive in evaluation mode, so that alone does not show intent. With frozen weights, it does."""
    meant = [
        child
        for parent in model.modules()
        for child in parent.children()
        if not child.training and (_is_frozen(child) or (parent.training and hasattr(child, "track_running_stats")))
    ]
    was_training = model.training
    model.train()
    for module in meant if was_training else ():
        module.eval()


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Each module gets its own mode back, and through `train`, which some override to unmerge weights."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.train(training)
