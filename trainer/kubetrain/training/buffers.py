"""Undoes what a forward pass did to a model's buffers, such as BatchNorm's statistics."""

import torch
from torch import Tensor, nn


class BufferCopy:
    def __init__(self, model: nn.Module) -> None:
        # By place and not by tensor, for a module may put a new tensor under the same name.
        self._places = [
            (module, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self._copies: list[Tensor] = []

    def tensors(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def take(self) -> None:
        if self._places:
            self._copies = [buffer.detach().clone() for buffer in self.tensors()]

    def put_back(self) -> None:
        with torch.no_grad():
            for (module, name), buffer, copy in zip(self._places, self.tensors(), self._copies, strict=True):
                if buffer.shape == copy.shape:
                    buffer.copy_(copy)
                else:
                    setattr(module, name, copy)
