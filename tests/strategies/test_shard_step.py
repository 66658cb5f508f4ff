import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from kubetrain.conformance.ranks import on_ranks
from kubetrain.distributed import torch_internals
from kubetrain.strategies.shard_step import step_on_shards

pytestmark = [pytest.mark.slow, pytest.mark.versions]

RANKS, STEPS = 3, 6
SHAPES = [(7, 5), (2, 40), (1,), (9,)]  # The shards are uneven, and some are empty.
OPTIONS = [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True, "maximize": True}, {"lr": torch.tensor(0.01)}]


def join():
    dist.init_process_group("gloo")
    return dist.init_device_mesh("cpu", (RANKS,))


def cut(mesh, shape, placement):
    return distribute_tensor(torch.randn(shape), mesh, [placement], src_data_rank=None)


def train(mesh, step, kind, options):
    """The last parameter has its first gradient late, and the first goes without one now and then."""
    torch.manual_seed(0)
    parameters = [nn.Parameter(cut(mesh, shape, Shard(0))) for shape in SHAPES]
    groups = [{"params": parameters[:2], "weight_decay": 0.1}, {"params": parameters[2:], "betas": (0.5, 0.9)}]
    optimizer = kind(groups, **copy.deepcopy(options))
    optimizer.param_groups[0]["decoupled_weight_decay"] = False
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for number in range(STEPS):
        for parameter in parameters:
            is_unused = (parameter is parameters[-1] and number < 2) or (parameter is parameters[0] and number % 2)
            parameter.grad = None if is_unused else cut(mesh, parameter.shape, Shard(0))
        writes = parameters[1]._version
        step(optimizer)
        assert parameters[1]._version > writes or options.keys() & {"foreach", "fused"}
        scheduler.step()
    tensors = [*parameters, *(each for state in optimizer.state.values() for each in state.values())]
    return [(type(each), (each.to_local() if isinstance(each, DTensor) else each).tolist()) for each in tensors]


def test_a_step_on_shards_gives_the_bits_of_one_on_dtensors():
    def compare():
        mesh, on_dtensors, step = join(), [], torch_internals.step
        torch_internals.step = lambda optimizer: (on_dtensors.append(optimizer), step(optimizer))
        for kind, options in itertools.product([torch.optim.Adam, torch.optim.AdamW], OPTIONS):
            on_dtensors.clear()
            expected = train(mesh, lambda optimizer: optimizer.step(), kind, options)
            assert train(mesh, step_on_shards, kind, options) == expected, (kind, options)
            assert len(on_dtensors) == (2 if torch_internals.is_tested else STEPS)  # Those two make some state.

    on_ranks(compare, RANKS)


def test_a_gradient_that_is_yet_to_be_summed_over_the_ranks_still_is():
    def weights_after(mesh, step):
        torch.manual_seed(0)
        parameter = nn.Parameter(cut(mesh, (4,), Replicate()))
        optimizer = torch.optim.AdamW([parameter], foreach=False)
        for _ in range(3):
            parameter.grad = DTensor.from_local(torch.randn(RANKS, 4)[dist.get_rank()], mesh, [Partial()])
            step(optimizer)
        return parameter.to_local().tolist()

    def both():
        mesh = join()
        return weights_after(mesh, step_on_shards), weights_after(mesh, lambda optimizer: optimizer.step())

    results = on_ranks(both, RANKS)
    assert [found for found, _ in results] == [results[0][1]] * RANKS


def test_a_hook_and_a_wrapper_are_called_with_the_optimizer_that_they_were_put_on():
    def count_calls():
        parameter, calls = nn.Parameter(cut(join(), (6,), Shard(0))), []
        parameter.grad = torch.ones_like(parameter)
        hooked, wrapped = (torch.optim.AdamW([parameter]) for _ in range(2))
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (hooked, wrapped)]
        hooked.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
        wrapped.step = lambda step=wrapped.step: (calls.append(wrapped), step())
        for scheduler in schedulers * 3:
            step_on_shards(scheduler.optimizer)
        return calls == [hooked, wrapped] * 3

    assert on_ranks(count_calls, RANKS) == [True] * RANKS
