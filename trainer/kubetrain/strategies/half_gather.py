"""Lets FSDP2 gather a block in half precision under `amp: native`, and still compute what autocast computes.

Autocast makes a half-precision copy of each matrix that it multiplies by, and the backward pass keeps that copy. So a
block that was gathered in fp32 would stay whole after FSDP2 had released it. A matrix that arrives in half precision
needs no copy. The weights that autocast leaves in fp32, those of norms and embeddings, must not be rounded, and an
FSDP2 unit has only one type. They are handed to the root, which is in fp32.
"""

import contextlib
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


def widen_outside_autocast(block: nn.Module, kept: list[nn.Parameter]) -> None:
    """A router or a head is often called in fp32 with autocast off, where half-precision weights would be an error."""
    stay = set(kept)
    for layer in block.modules():
        is_halved = any(each.dtype is torch.float32 and each not in stay for each in layer.parameters(recurse=False))
        if is_halved and not any(layer.children()):
            layer.register_forward_pre_hook(_widen)
            layer.register_forward_hook(_narrow, prepend=True, always_call=True)


def _widen(layer: nn.Module, inputs: Any) -> None:
    if not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
        vars(layer)["kubetrain_widened"] = stack = contextlib.ExitStack()
        stack.enter_context(stand_ins(layer, lambda _, weight: weight.float()))


def _narrow(layer: nn.Module, inputs: Any, output: Any) -> None:
    if hasattr(layer, "kubetrain_widened"):
        vars(layer).pop("kubetrain_widened").close()
