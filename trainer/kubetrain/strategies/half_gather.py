"""Lets FSDP2 gather a block in half precision under `amp: native`, and still compute what autocast computes.

Autocast makes a half-precision copy of each matrix that it multiplies by, and the backward pass keeps that copy. So a
block that was gathered in fp32 would stay whole after FSDP2 had released it. A matrix that arrives in half precision
needs no copy. The weights that autocast leaves in fp32, those of norms and embeddings, must not be rounded, and an
FSDP2 unit has only one type. They are handed to the root, which is in fp32.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from kubetrain.plugins.stand_ins import stand_ins

_MULTIPLYING = (
    *(nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_USED_IN_FP32 = (nn.Bilinear, nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_MOST_SPARED = 0.01
"""Of a block. The matrices of other layers are spared up to this, smallest first: they may be tables, decay rates or a
router's, which want fp32. The large ones, such as experts', are what must not stay whole."""


def kept_in_fp32(block: nn.Module, half: torch.dtype) -> list[nn.Parameter] | None:
    """The block's parameters that the root must gather, or None if the block is to be gathered as it is stored."""
    parameters = list(block.parameters())
    if any(each.dtype not in (torch.float32, half) for each in parameters):
        return None
    kept, unknown = set[nn.Parameter](), dict[nn.Parameter, None]()
    for layer in block.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if isinstance(layer, _MULTIPLYING) and (parameter.ndim > 1 or "bias" in name):
                continue
            if parameter.ndim > 1 and not isinstance(layer, _USED_IN_FP32):
                unknown[parameter] = None
            else:
                kept.add(parameter)
    room = _MOST_SPARED * sum(each.numel() for each in parameters)
    for parameter in sorted(unknown, key=Tensor.numel):
        if (room := room - parameter.numel()) >= 0:
            kept.add(parameter)
    in_fp32 = [each for each in parameters if each.dtype is torch.float32]
    return None if kept.issuperset(in_fp32) else [each for each in in_fp32 if each in kept]


def halved_layers(block: nn.Module, kept: list[nn.Parameter]) -> list[nn.Module]:
    halved = {each for each in block.parameters() if each.dtype is torch.float32}.difference(kept)
    return [layer for layer in block.modules() if not halved.isdisjoint(layer.parameters(recurse=False))]


def widening(layer: nn.Module) -> Callable[..., Any]:
    """The layer's `forward`, which also works in fp32 with autocast off, as routers and heads are often called.

    It is a method because torch.compile would take each block's hook or closure for another program.
    """
    return layer.forward if "forward" in vars(layer) else MethodType(_widened_outside_autocast, layer)


def _widened_outside_autocast(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, *args, **kwargs)
    with stand_ins(layer, lambda _, weight: weight.float()):
        return type(layer).forward(layer, *args, **kwargs)
