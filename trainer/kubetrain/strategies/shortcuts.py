"""`backward()` and `step()` without their wrappers, where those would do nothing. They are a fifth of a small step."""

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.autograd.graph import _engine_run_backward
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import has_torch_function_unary

_WRAPPER = Optimizer.profile_hook_step(print).__code__
_TORCHS_OWN = {kind for kind in vars(torch.optim).values() if isinstance(kind, type) and issubclass(kind, Optimizer)}


def backward(loss: Tensor) -> None:
    if has_torch_function_unary(loss) or not (loss.requires_grad and loss.dtype.is_floating_point):
        loss.backward()
    else:
        _engine_run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def is_only_torch(optimizer: Optimizer) -> bool:
    """Whether a step runs nothing but torch's own arithmetic."""
    return (
        type(optimizer) in _TORCHS_OWN
        and getattr(optimizer.step, "__code__", None) is _WRAPPER
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    )


def step(optimizer: Optimizer) -> None:
    if is_only_torch(optimizer) and not profiler._is_profiler_enabled:
        type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]
    else:
        optimizer.step()
