"""What happens to gradients between the backward pass and the step, whether or not they are sharded."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kubetrain.api.enums import GradClipAlgorithmType
from kubetrain.api.spec.training import GradientClip
from kubetrain.distributed import torch_internals
from kubetrain.distributed.vote import Verdict

_LEAST_SUMMED = 2**15


class _CheckOnHost(threading.local):
    """For the commonest case. To make the kernel's two scalars anew, and to read one, would cost as much as it does."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._found, self._one = torch.tensor([0, 1], dtype=torch.float32, device="cpu").split(1)
        self._number = self._found.numpy().data

    def on(self, gradients: Sequence[Tensor]) -> float | None:
        """None unless they are all plain, dense, fp32 and on the CPU."""
        unsure = []
        for each in gradients:
            if type(each) is not Tensor or not each.is_cpu or each.dtype is not torch.float32 or each.is_sparse:
                return None
            # If the sum is finite, so is every element. If not, check each one: finite elements can overflow a sum.
            if each.numel() < _LEAST_SUMMED or not math.isfinite(each.sum().item()):
                unsure.append(each)
        self._number[0] = 0.0
        if unsure:
            torch_internals.multiply_and_check(unsure, self._one, self._found)
        return float(self._number[0])


_check_on_host = _CheckOnHost()


def local_part(tensor: Tensor) -> Tensor:
    """The elements that this rank holds, as a plain dense tensor that shares their memory."""
    if type(tensor) is not Tensor and hasattr(tensor, "device_mesh"):
        tensor = torch_internals.local_shard(tensor)
    return _dense(tensor)


def _dense(tensor: Tensor) -> Tensor:
    return torch_internals.sparse_values(tensor) if tensor.is_sparse else tensor


def unscale_and_check(gradients: Sequence[Tensor], scale: float) -> Tensor | float:
    """Divide by `scale` in place. The result is above zero if any element here is not finite."""
    if not gradients:
        return 0.0
    if scale == 1 and (verdict := _check_on_host.on(gradients)) is not None:
        return verdict
    parts = [local_part(gradient) for gradient in gradients]
    device, fused, others = parts[0].device, list[Tensor](), list[Tensor]()
    for part in parts:
        (fused if part.dtype is torch.float32 and part.device == device else others).append(part)
    found = torch.zeros((), device=device, dtype=torch.float32)
    if fused:
        torch_internals.multiply_and_check(fused, torch.full_like(found, 1 / scale), found)
    for part in others:
        found += ~part.div_(scale).isfinite().all().to(device)
    return found


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    gradients = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                gradient = parameter.grad = gradient.coalesce()
            gradients.append(gradient)
    return gradients


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def norm_of(gradients: Sequence[Tensor]) -> Tensor:
    return whole(torch.nn.utils.get_total_norm([_dense(each) for each in gradients]))


def clip(gradients: Sequence[Tensor], how: GradientClip, norm: Tensor | None) -> None:
    if how.algorithm == GradClipAlgorithmType.VALUE:
        for gradient in gradients:
            local_part(gradient).clamp_(-how.value, how.value)
    elif gradients and norm is not None:
        factor = (how.value / (norm + 1e-6)).clamp(max=1.0)
        torch_internals.multiply([local_part(gradient) for gradient in gradients], factor)


class Usage:
    """Which parameters an iteration has used.

    Sharded strategies reduce a zero for a parameter that had no gradient. Plain torch leaves such a parameter alone,
    while a zero would let momentum and weight decay move it.
    """

    def __init__(self, count: int) -> None:
        self._used = [0.0] * count
        self._watched: dict[int, Tensor] = {}

    def watch(self, index: int, parameter: Tensor) -> None:
        """`parameter` is the tensor that autograd sees for the parameter of that number."""
        if parameter.requires_grad and self._watched.get(index) is not parameter:
            self._watched[index] = parameter
            parameter.register_post_accumulate_grad_hook(lambda _: self.mark(index))

    def mark(self, index: int) -> None:
        self._used[index] = 1.0

    def take(self) -> list[float]:
        """For the vote. This also starts the next count."""
        used, self._used = self._used, [0.0] * len(self._used)
        return used


def unused(parameters: Sequence[Tensor], verdict: Verdict) -> list[Tensor]:
    return [parameter for parameter, users in zip(parameters, verdict.used, strict=False) if not users]


def drop_unused(parameters: Sequence[Tensor], verdict: Verdict) -> bool:
    """Returns whether any of them had a gradient."""
    dropped = [each for each in unused(parameters, verdict) if each.grad is not None]
    for parameter in dropped:
        parameter.grad = None
    return bool(dropped)


def leaves_of(loss: Tensor) -> set[Tensor]:
    """The parameters that a backward pass from `loss` would reach."""
    return {node.variable for node in nodes_of(loss) if hasattr(node, "variable")}


def nodes_of(loss: Tensor) -> set[Any]:
    """Of its autograd graph."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen
