"""A copy of a small state on its own device, so that a survivor can hand it on whatever the script has done since."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kubetrain.distributed.torch_internals import copy_all
from kubetrain.state.copies import copy_of
from kubetrain.state.splitting import Weights


class Shadow:
    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self._buffers: list[Tensor] = []

    def take(self, state: dict[str, Any]) -> None:
        """It overwrites the last copy."""
        pairs: dict[int, tuple[Tensor, Tensor]] = {}
        self.state = _copied(state, iter(self._buffers), pairs)
        self._buffers = [target for target, _ in pairs.values()]
        with torch.no_grad():
            copy_all(self._buffers, [source for _, source in pairs.values()])


def _copied(value: Any, buffers: Iterator[Tensor], pairs: dict[int, tuple[Tensor, Tensor]]) -> Any:
    kind = type(value)
    if (kind is Tensor or kind is nn.Parameter) and value.layout is torch.strided and not value.is_quantized:
        if id(value) not in pairs:
            buffer = next(buffers, None)
            pairs[id(value)] = buffer if _is_like(buffer, value) else torch.empty_like(value), value  # type: ignore[assignment]
        return pairs[id(value)][0]
    if kind is dict or kind is Weights:
        return kind({name: _copied(each, buffers, pairs) for name, each in value.items()})
    if kind is list:
        return [_copied(each, buffers, pairs) for each in value]
    if value is None or kind in (str, int, float, bool):
        return value
    return copy_of(Weights(it=value))["it"] if isinstance(value, Tensor) else copy.deepcopy(value)


def _is_like(buffer: Tensor | None, tensor: Tensor) -> bool:
    if buffer is None or buffer.shape != tensor.shape:
        return False
    return buffer.dtype == tensor.dtype and buffer.device == tensor.device and buffer.stride() == tensor.stride()
