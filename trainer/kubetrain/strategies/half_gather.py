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

_USED_IN_FP32 = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def kept_in_fp32(block: nn.Module, half: torch.dtype) -> list[nn.Parameter] | None:
    """The block's parameters that the root must gather, or None if the block is to be gathered as it is stored."""
    halved, kept = set[Tensor](), dict[nn.Parameter, None]()
    for layer in block.modules():
        own = dict(layer.named_parameters(recurse=False))
        multiplies = not isinstance(layer, _USED_IN_FP32) and any(each.ndim > 1 for each in own.values())
        for name, parameter in own.items():
            if parameter.dtype is torch.float32 and multiplies and (parameter.ndim > 1 or "bias" in name):
                halved.add(parameter)
            elif parameter.dtype is torch.float32:
                kept[parameter] = None
            elif parameter.dtype is not half:
                return None
    return list(kept) if halved - kept.keys() else None


def halved_layers(block: nn.Module, kept: list[nn.Parameter]) -> list[nn.Module]:
    stay = set(kept)
    layers = [each for each in block.modules() if not any(each.children())]
    return [layer for layer in layers if any(w.dtype is torch.float32 and w not in stay for w in layer.parameters())]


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
