"""`backward()` and `step()` without their wrappers, where those would do nothing. They are a fifth of a small step."""

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.autograd.graph import _engine_run_backward
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import has_torch_function_unary

_BACKWARD = Tensor.backward
_WRAPPER = Optimizer.profile_hook_step(print).__code__
_TORCHS_OWN = {kind for kind in vars(torch.optim).values() if isinstance(kind, type) and issubclass(kind, Optimizer)}


def backward(loss: Tensor) -> None:
    is_plain = type(loss).backward is _BACKWARD and not has_torch_function_unary(loss)
    if not (is_plain and loss.requires_grad and loss.dtype.is_floating_point):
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


def has_plain_parameters(optimizer: Optimizer) -> bool:
    """A subclass can run code of its own inside torch's step, such as stochastic rounding."""
    return all(type(each) in (Tensor, nn.Parameter) for group in optimizer.param_groups for each in group["params"])


def step(optimizer: Optimizer) -> None:
    if is_only_torch(optimizer) and not profiler._is_profiler_enabled:
        type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]
    else:
        optimizer.step()
