"""Undoes what a forward pass did to a model's state, such as BatchNorm's statistics or a metric's counts."""

from typing import Any

import torch
from torch import Tensor, nn

from kubetrain.strategies.strategy import Strategy
from kubetrain.training.whole_set_metrics import is_metric


def _saved_buffers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """By place and not by tensor, for a module may put a new tensor under the same name."""
    return [
        (module, name)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]


class BufferCopy:
    def __init__(self, model: nn.Module) -> None:
        self._buffers = _saved_buffers(model)
        self._places = self._buffers + [
            (each, name) for each in model.modules() if is_metric(each) for name in vars(each).get("_defaults", ())
        ]
        self._copies: list[Any] = []

    def share(self, strategy: Strategy) -> None:
        """Rank 0's buffers are the ones that get saved, so they are the ones to train and to judge with."""
        if self._buffers:
            strategy.share([getattr(module, name) for module, name in self._buffers])

    def take(self) -> None:
        if self._places:
            values = (getattr(module, name) for module, name in self._places)
            self._copies = [each.detach().clone() if isinstance(each, Tensor) else list(each) for each in values]

    def put_back(self) -> None:
        with torch.no_grad():
            for (module, name), copy in zip(self._places, self._copies, strict=True):
                now = getattr(module, name)
                if isinstance(now, Tensor) and now.shape == copy.shape:
                    now.copy_(copy)
                else:
                    setattr(module, name, copy)
