"""Deals a mixture's experts out to the ranks along `expert`, and sends each token to those that have its experts."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kubetrain.api.errors import FieldError
from kubetrain.distributed.exchanges import all_to_all, with_gradient_times
from kubetrain.plugins.stand_ins import stand_ins


def is_experts(module: nn.Module) -> bool:
    """As Transformers has them: stacked weights, and `forward(tokens, their experts, their weights)`."""
    weights, count = list(module.parameters(recurse=False)), getattr(module, "num_experts", None)
    are_stacked = any(each.ndim == 3 for each in weights) and all(each.shape[0] == count for each in weights)
    return are_stacked and len(inspect.signature(module.forward).parameters) == 3


def find_experts(task: nn.Module, degree: int) -> list[nn.Module]:
    found: dict[str, Any] = {name: each for name, each in task.named_modules() if is_experts(each)}
    if not found:
        raise _refusal("the task has no module of stacked experts, with num_experts. Remove this.")
    for name, module in found.items():
        if module.num_experts % degree:
            raise _refusal(f"the {module.num_experts} experts of {name} cannot be split among {degree} ranks.")
        if name.endswith(".base_layer") or len(list(module.parameters())) > len(list(module.parameters(recurse=False))):
            raise _refusal(f"{name} has an adapter or other weights around its experts, which cannot be split.")
    return list(found.values())


def deal_out(module: nn.Module, mesh: Any) -> None:
    from torch.distributed.tensor import Shard, distribute_tensor

    for name, weight in list(module.named_parameters(recurse=False)):
        own = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        setattr(module, name, nn.Parameter(own, weight.requires_grad))


def dispatching(module: Any, forward: Callable[..., Tensor], mesh: Any) -> Callable[..., Tensor]:
    """The module's `forward`, which runs on this rank's experts as if they were all that there are."""
    group, ranks, count = mesh.get_group(), mesh.size(), module.num_experts

    def local(_: nn.Module, weight: Any) -> Tensor:
        return with_gradient_times(weight.to_local(), 1 / ranks)  # Its gradient has the samples of all these ranks.

    def run_own(tokens: Tensor, experts: Tensor) -> Tensor:
        # With one token more, a rank that was sent none still takes part in the backward pass.
        tokens, experts = (torch.cat([each, each.new_zeros(1, each.shape[1])]) for each in (tokens, experts[:, None]))
        module.num_experts = count // ranks
        try:
            with stand_ins(module, local):
                return forward(tokens, experts, tokens.new_ones(experts.shape))[:-1]
        finally:
            module.num_experts = count

    def run(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        order = chosen.flatten().argsort(stable=True)
        asked = chosen.flatten().bincount(minlength=count)
        given = all_to_all(asked, group)
        sent, received = torch.stack([asked, given]).view(2, ranks, -1).sum(-1).tolist()
        tokens = all_to_all(hidden[order // chosen.shape[-1]], group, sent, received)
        experts = (torch.arange(count, device=given.device) % (count // ranks)).repeat_interleave(given)
        results = all_to_all(run_own(tokens, experts), group, received, sent)[order.argsort()]
        return (results.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(hidden.dtype)

    return torch.compiler.disable(run)  # type: ignore[no-any-return]


def _refusal(why: str) -> FieldError:
    return FieldError(("strategyOptions", "expert"), why)
