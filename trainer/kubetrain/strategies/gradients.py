"""What happens to gradients between the backward pass and the step, whether or not they are sharded."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kubetrain.api.enums import GradClipAlgorithmType
from kubetrain.api.spec.training import GradientClip

_ONE = torch.ones((), device="cpu")


def local_part(tensor: Tensor) -> Tensor:
    """The elements that this rank holds, as a plain dense tensor that shares their memory."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):
        tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
    return tensor._values() if tensor.is_sparse else tensor


def unscale_and_check(gradients: Sequence[Tensor], scale: float) -> Tensor | float:
    """Divide by `scale` in place. The result is above zero if any element here is not finite."""
    parts = [local_part(gradient) for gradient in gradients]
    if not parts:
        return 0.0
    device = parts[0].device
    found = torch.zeros((), device=device, dtype=torch.float32)
    fused = [part for part in parts if part.dtype is torch.float32 and part.device == device]
    if fused:
        inverse = _ONE if scale == 1 and parts[0].is_cpu else torch.full_like(found, 1 / scale)
        # The kernel behind GradScaler: a tenth of the cost of isfinite on each tensor.
        torch._amp_foreach_non_finite_check_and_unscale_(fused, found, inverse)
    if len(fused) < len(parts):
        for part in parts:
            if part.dtype is not torch.float32 or part.device != device:
                found += ~part.div_(scale).isfinite().all().to(device)
    return found


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def norm_of(gradients: Sequence[Tensor]) -> Tensor:
    return whole(torch.nn.utils.get_total_norm([each._values() if each.is_sparse else each for each in gradients]))


def clip(gradients: Sequence[Tensor], how: GradientClip, global_norm: Callable[[], Tensor]) -> None:
    if how.algorithm == GradClipAlgorithmType.VALUE:
        for gradient in gradients:
            local_part(gradient).clamp_(-how.value, how.value)
    elif gradients:
        factor = (how.value / (global_norm() + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_([local_part(gradient) for gradient in gradients], factor)
