"""A set-up that cannot be trained as it was meant is refused by name, with its weights untouched."""

import re

import pytest
import torch
from torch import nn

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from tests.support.tasks import Line, assert_same, fit, points, status_of, weights_of, with_methods


def task_of(net, optimizer=torch.optim.SGD, **methods):
    def build(self):
        Line.__init__(self, evaluates=True)
        self.net = net()

    defaults = {"__init__": build, "make_optimizer": lambda self: optimizer(list(self.parameters()), 0.1)}
    return with_methods(**defaults | methods)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))


def with_table(optimizer):
    def compute_loss(self, batch):
        return self.net(batch[2]).square().mean()

    return task_of(lambda: nn.Embedding(20, 2, sparse=True), optimizer, compute_loss=compute_loss)


def with_scheduler(make, **methods):
    return with_methods(make_scheduler=lambda _, optimizer, __: make(optimizer), **methods)


class Mixed(nn.Module):
    def __init__(self, dtype, *, trains=True):
        super().__init__()
        self.base, self.head = nn.Linear(4, 4).to(dtype).requires_grad_(trains), nn.Linear(4, 1)

    def forward(self, inputs):
        return self.head(self.base(inputs.to(self.base.weight.dtype)).float())


def with_extra(tensor):
    def net():
        (model := layers())[0].extra = nn.Parameter(tensor)
        return model

    return task_of(net)


class Counted(torch.optim.lr_scheduler.ConstantLR):
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch, metric=None):
        raise AssertionError


class NeedsClosure(torch.optim.SGD):
    def step(self, closure):
        raise AssertionError


class AsksForClosure(torch.optim.SGD):
    def step(self, closure=None):
        raise ValueError("A closure is required.")


class SecondOrder(torch.optim.SGD):
    def step(self):
        parameters = self.param_groups[0]["params"]
        torch.autograd.grad([each.grad.sum() for each in parameters], parameters)


class OnPlainTensors(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.grad.mul_(torch.ones(each.shape))


class BuiltEarly(Line):
    def __init__(self):
        super().__init__()
        self.optimizer = super().make_optimizer()

    def make_optimizer(self):
        return self.optimizer


class InAPlainList(Line):
    def make_optimizer(self):
        self.heads = [nn.Linear(1, 3)]
        return torch.optim.SGD([*self.parameters(), *self.heads[0].parameters()])

    def compute_loss(self, batch):
        """Only one rank reaches the head."""
        loss = super().compute_loss(batch)
        return self.heads[0](loss[None]).sum() if torch.distributed.get_rank() else loss


class WithMasters(torch.optim.SGD):
    def __init__(self, parameters, lr):
        self.pairs = [(each, nn.Parameter(each.detach().clone())) for each in parameters]
        super().__init__([master for _, master in self.pairs], lr)

    def step(self):
        for parameter, master in self.pairs:
            master.grad = parameter.grad
        super().step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master.data)


def after_trace(*, trains=False):
    traced = torch.jit.trace(nn.Sequential(nn.Linear(4, 4)).requires_grad_(trains), torch.ones(1, 4))
    return nn.Sequential(traced, nn.Linear(4, 1))


def assert_refused(task, message, iteration=0, **settings):
    done = []
    with pytest.raises(kt.MisconfigurationException, match=message):
        fit(task, extensions=[done.append], **settings)
    assert len(done) == iteration


schedulers = torch.optim.lr_scheduler
ON_ONE_DEVICE = {
    "net.0.running_mean is lazy": task_of(lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(4, 1))),
    "net.weight is on the meta device": task_of(lambda: nn.Linear(4, 1, device="meta")),
    "nothing to train": task_of(lambda: layers().requires_grad_(False)),
    "NeedsClosure evaluates the loss again": task_of(layers, NeedsClosure),
    "AsksForClosure evaluates the loss again": task_of(layers, AsksForClosure),
    "SecondOrder differentiates the gradients": task_of(layers, SecondOrder),
    "Adam cannot take sparse gradients": with_table(torch.optim.Adam),
    "SparseAdam takes only sparse gradients": task_of(layers, torch.optim.SparseAdam),
    "make_scheduler() returned a Counted, whose step() needs epoch.": with_scheduler(Counted),
    "OneCycleLR of 5 steps, for a run of 6": with_scheduler(lambda each: schedulers.OneCycleLR(each, 0.1, 5)),
    "one dataset from val_data()": with_scheduler(schedulers.ReduceLROnPlateau, val_data=lambda _: {"a": points(2)}),
    "train_data() returned named sets": with_methods(train_data=lambda _: {"a": points(9)}),
}


@pytest.mark.parametrize("message", ON_ONE_DEVICE)
def test_one_device_refuses_by_name_before_the_first_step(message):
    assert_refused(ON_ONE_DEVICE[message], re.escape(message))


def test_batch_norm_on_one_sample_points_to_drop_last_which_works():
    task = task_of(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), train_data=lambda _: points(17))
    assert_refused(task, "BatchNorm cannot train on a micro-batch of one sample. Set dropLast", iteration=2)
    assert fit(task, drop_last=True).iteration == 4


def test_what_only_looks_like_a_refused_set_up_trains():
    assert fit(task_of(lambda: nn.LazyLinear(1))).iteration == 6
    assert fit(with_table(torch.optim.SparseAdam)).iteration == 6
    assert fit(with_scheduler(lambda each: schedulers.OneCycleLR(each, 0.1, 6))).iteration == 6


def penalized(self, batch):
    return self.net(batch[0]).mean() + sum(each.square().sum() for each in self.parameters())


def images():
    image = nn.Unflatten(1, (2, 2, 1)), nn.ZeroPad2d((0, 1, 0, 0))
    return nn.Sequential(*image, nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 1)).to(
        memory_format=torch.channels_last
    )


ON_TWO_RANKS = {
    "ddp": [
        (InAPlainList, r"SGD holds a tensor of shape \(3, 1\) that is no parameter of the task"),
        (with_extra(torch.eye(2).to_sparse()), "sparse parameter net.0.extra"),
        (task_of(lambda: nn.SyncBatchNorm(4)), "net is a SyncBatchNorm, which needs GPUs"),
    ],
    "fsdp": [
        (BuiltEarly, r"fsdp would not train it. Build the optimizer in make_optimizer\(\)"),
        (
            task_of(lambda: nn.Sequential(Mixed(torch.bfloat16))),
            "net.0.base.bias is torch.bfloat16 and net.0.head.bias",
        ),
        (with_table(torch.optim.SGD), "sparse gradients of net"),
        (with_extra(torch.ones(0)), "empty parameter net.0.extra"),
        (task_of(lambda: torch.jit.script(layers())), "net, which is TorchScript"),
        (task_of(lambda: after_trace(trains=True)), "net.0, which is TorchScript"),
        (task_of(lambda: torch.jit.script(layers().requires_grad_(False))), "net, which is TorchScript"),
        (task_of(layers, OnPlainTensors), "OnPlainTensors cannot work on sharded parameters"),
        (task_of(layers, compute_loss=penalized), r"without calling the block. Set the strategy's option `blocks`"),
    ],
    "deepspeed_stage_3": [
        (task_of(lambda: Mixed(torch.bfloat16)), "trains only fp32 weights, and net.base.weight is torch.bfloat16"),
        (task_of(lambda: Mixed(torch.float64)), "net.base.bias is torch.float64 and net.head.bias is torch.float32"),
        (task_of(lambda: layers().requires_grad_(False)), "nothing to train"),
        (with_table(torch.optim.SGD), "sparse gradients of net"),
        (task_of(layers, compute_loss=penalized), "without calling its module"),
        (task_of(after_trace), "net.0, which is TorchScript"),
    ],
}
ALSO_TRAINABLE = {"ddp": [task_of(layers, WithMasters)], "fsdp": [task_of(after_trace)]}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ON_TWO_RANKS)
def test_two_ranks_refuse_by_name_and_train_what_only_looks_like_a_refused_set_up(strategy):
    trainable = [task_of(images), task_of(lambda: nn.Sequential(Mixed(torch.bfloat16, trains=False)))]
    trainable += ALSO_TRAINABLE.get(strategy, [])

    def train():
        for task, message in ON_TWO_RANKS[strategy]:
            assert_refused(task, message, strategy=strategy)
        return [weights_of(fit(task, strategy=strategy)) for task in trainable]

    assert_same(on_ranks(train, 2)[0], [weights_of(fit(task)) for task in trainable], 1e-5)


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"precision": "bf16", "amp": "apex"}])
@pytest.mark.parametrize("trains", [False, True])
def test_trainable_weights_in_half_precision_get_a_warning_in_status_and_frozen_ones_none(trains, settings, tmp_path):
    fit(task_of(lambda: Mixed(torch.bfloat16, trains=trains)), output=tmp_path, **settings)
    expected = r"2 trainable weight\(s\) are stored in torch.bfloat16 .* Call .float\(\).* net.base.weight."
    assert [bool(re.match(expected, each)) for each in status_of(tmp_path).get("warnings", [])] == [True] * trains
