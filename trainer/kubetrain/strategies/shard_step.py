"""Adam's step on a rank's own shards, as plain tensors.

DTensor works out the layout anew for every operation on every tensor, which takes longer than a small shard's
arithmetic. The step follows the vote, so a device would sit idle for all of that. The kernels are the same either way.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from kubetrain.distributed import torch_internals
from kubetrain.state.shards import is_distributed
from kubetrain.strategies.gradients import local_part
from kubetrain.strategies.strategy import parameters_of


def step_on_shards(optimizer: Optimizer) -> None:
    if not _may_step_on_shards(optimizer):
        torch_internals.step(optimizer)
        return
    on_shards, stepped = object.__new__(type(optimizer)), []  # `copy` would reset some settings of the groups.
    vars(on_shards).update(vars(optimizer), param_groups=[], state=defaultdict(dict))
    for group in optimizer.param_groups:
        shards = []
        for parameter in group["params"]:
            if parameter.grad is not None:
                shard = local_part(parameter)
                shard.grad = local_part(parameter.grad)
                on_shards.state[shard] = {name: local_part(each) for name, each in optimizer.state[parameter].items()}
                shards.append(shard)
                stepped.append(parameter)
        on_shards.param_groups.append(group | {"params": shards})
    type(optimizer).step(on_shards)  # A scheduler's wrapper would step the original.
    torch.autograd.graph.increment_version(stepped)


def _may_step_on_shards(optimizer: Optimizer) -> bool:
    """These two make a parameter's state in its first step, and from then on change everything in place."""
    if type(optimizer) not in (Adam, AdamW) or not torch_internals.is_only_torch(optimizer, under_a_scheduler=True):
        return False
    trained = (each for each in parameters_of(optimizer) if each.grad is not None)
    return all(_are_cut_alike(each, optimizer.state.get(each)) for each in trained)


def _are_cut_alike(parameter: Any, state: dict[str, Any] | None) -> bool:
    """If not, DTensor has more to do than to unwrap them, such as to sum a gradient over the ranks."""
    if not (state and type(state.get("step")) is Tensor):
        return False
    tensors = (parameter, parameter.grad, *(value for name, value in state.items() if name != "step"))
    return all(
        is_distributed(each)
        and each.device_mesh == parameter.device_mesh
        and each.placements == parameter.placements
        and each.dtype is parameter.dtype
        and type(torch_internals.local_shard(each)) is Tensor
        for each in tensors
    )
