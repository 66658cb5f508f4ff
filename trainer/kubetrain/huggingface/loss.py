"""A language model's cross-entropy, with the logits of only a few tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LOGITS_ON_THE_CPU, _LOGITS_ON_A_DEVICE = 2**23, 2**27


def logits_of(config: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = functional.linear(hidden, weight, bias)
    if (scale := (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)) != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits.float()


def cross_entropy(
    head: Callable[..., Tensor], hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
) -> Tensor:
    """The mean over the rows of `hidden`. `head` makes logits of the three tensors."""
    total: Tensor = _InChunks.apply(head, targets, torch.is_grad_enabled(), hidden, weight, bias)  # type: ignore[no-untyped-call]
    return total / len(targets)


class _InChunks(torch.autograd.Function):
    """It takes each chunk's gradients at once, so no logits are kept, and none are made twice."""

    @staticmethod
    def forward(
        context: Any, head: Any, targets: Tensor, wants_gradients: bool, hidden: Tensor, *head_weights: Any
    ) -> Tensor:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head_weights[0].dtype
        needed = [wants_gradients and each for each in context.needs_input_grad[3:]]
        weights: list[Any] = [
            None if each is None else each.detach().to(dtype).requires_grad_(is_needed)
            for each, is_needed in zip(head_weights, needed[1:], strict=True)
        ]
        gradients: list[Any] = [
            torch.zeros_like(each, dtype=torch.float32) if is_needed else None
            for each, is_needed in zip((hidden, *head_weights), needed, strict=True)
        ]
        total = hidden.new_zeros((), dtype=torch.float32)
        step = max((_LOGITS_ON_THE_CPU if kind == "cpu" else _LOGITS_ON_A_DEVICE) // len(head_weights[0]), 1)
        for rows in (slice(start, start + step) for start in range(0, len(hidden), step)):
            inputs = [hidden[rows].detach().to(dtype).requires_grad_(needed[0]), *weights]
            with torch.enable_grad():
                loss = functional.cross_entropy(head(*inputs), targets[rows], reduction="sum")
            total += loss.detach()
            if wanted := [number for number, is_needed in enumerate(needed) if is_needed]:
                for number, part in zip(
                    wanted, torch.autograd.grad(loss, [inputs[each] for each in wanted]), strict=True
                ):
                    (gradients[number] if number else gradients[0][rows]).add_(part)
        context.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if each is None else each * gradient for each in context.saved_tensors)
