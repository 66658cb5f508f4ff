"""An optimizer resumes exactly, however it keeps its state and in whichever order it has its parameters."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.storage import open_storage
from tests.support.rescues import rescued
from tests.support.tasks import Line, assert_same, fit, sigterm_at, weights_of


def with_optimizer(make, net=None):
    class Given(Line):
        def __init__(self):
            super().__init__()
            self.net = net() if net else nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

        def make_optimizer(self):
            return make(self.net)

    return Given


def assert_resumes(task, folder, extensions=(), **settings):
    """From a checkpoint, and from a survivor."""
    unbroken = weights_of(fit(task, extensions=extensions, **settings))
    fit(task, output=folder / "out", extensions=[*extensions, sigterm_at(2)], **settings)
    assert_same(weights_of(fit(task, output=folder / "out", extensions=extensions, **settings)), unbroken)
    assert_same(weights_of(rescued(task, folder / "pod", 2, extensions=extensions, **settings)), unbroken)


def convolution():
    layers = nn.Linear(4, 48), nn.Unflatten(1, (3, 4, 4)), nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 1)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def wide():
    """torchao keeps only moments of 4,096 elements or more in 8 bits."""
    return nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1))


def test_a_channels_last_cnn_under_fused_adamw(tmp_path):
    assert_resumes(with_optimizer(lambda net: torch.optim.AdamW(net.parameters(), fused=True), convolution), tmp_path)


def test_moments_follow_a_parameter_whose_memory_format_has_changed(tmp_path):
    def fused(net):
        return torch.optim.AdamW(net.parameters(), fused=True)

    fit(with_optimizer(fused, convolution), output=tmp_path, extensions=[sigterm_at(2)])
    row_major = with_optimizer(fused, lambda: convolution().to(memory_format=torch.contiguous_format))
    assert_same(weights_of(fit(row_major, output=tmp_path)), weights_of(fit(row_major)), 1e-5)


class Slowing(torch.optim.Optimizer):
    """Counts its steps in a way that each subclass chooses."""

    steps = 0

    def __init__(self, net):
        super().__init__(net.parameters(), {"lr": 0.1})

    def count(self):
        self.steps += 1
        return self.steps

    @torch.no_grad()
    def step(self, closure=None):
        count = self.count()
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad, alpha=0.1 / count)


class UnderATextKey(Slowing):
    def count(self):
        self.state["steps"] = self.state.get("steps", torch.zeros(1)) + 1
        return self.state["steps"].item()


class BesideTheState(Slowing):
    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state.get("steps", 0)


class InItsOwnLayout(Slowing):
    def state_dict(self):
        return [self.steps]

    def load_state_dict(self, state):
        [self.steps] = state


class InWhatTorchGarbles(Slowing):
    """torch's loader would round the sum to fp32, and turn the text into that of a generator."""

    def count(self):
        slots = self.state[self.param_groups[0]["params"][0]]
        slots["text"] = slots.get("text", "") + "."
        slots["sum"] = slots.get("sum", torch.ones(2, dtype=torch.float64)) + 2**-40
        return len(slots["text"]) + (slots["sum"][0].item() - 1) * 2**40


@pytest.mark.parametrize("kind", [UnderATextKey, BesideTheState, InItsOwnLayout, InWhatTorchGarbles])
def test_state_that_is_not_by_parameter_or_not_as_torch_has_it(tmp_path, kind):
    assert_resumes(with_optimizer(kind), tmp_path)


def adamw_8bit(net):
    from torchao.optim import AdamW8bit

    return AdamW8bit(net.parameters(), 0.01)


def in_int8(*, can_be_cut):
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    net = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64, bias=False).requires_grad_(False), nn.Linear(64, 1))
    quantize_(net[1], int8_weight_only_quantized_training() if can_be_cut else Int8WeightOnlyConfig())
    return net


def schedule_free(net):
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree(net.parameters(), 0.01)
    optimizer.train()
    return optimizer


def prodigy(net):
    from prodigyopt import Prodigy

    return Prodigy(net.parameters(), d0=1e-3)


def of_pytorch_optimizer(name, **options):
    def make(net):
        import pytorch_optimizer

        if name == "Lookahead":
            return pytorch_optimizer.Lookahead(torch.optim.Adam(net.parameters(), 0.01), **options)
        return getattr(pytorch_optimizer, name)(net.parameters(), **options)

    return make


OF_OTHERS = {
    "torchao": adamw_8bit,
    "schedulefree": schedule_free,
    "prodigy": prodigy,
    "madgrad": of_pytorch_optimizer("MADGRAD"),
    "soap": of_pytorch_optimizer("SOAP", precondition_frequency=2),
    "lookahead": of_pytorch_optimizer("Lookahead", k=3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_OTHERS)
def test_the_optimizers_of_others(tmp_path, name):
    with torch.compiler.set_stance("force_eager"):  # torchao would spend a minute on compiling its step.
        assert_resumes(with_optimizer(OF_OTHERS[name], wide), tmp_path)


@pytest.mark.slow
def test_8_bit_moments_resume_in_their_shards_and_what_cannot_be_cut_or_gathered_is_refused(tmp_path):
    task = with_optimizer(adamw_8bit, wide)

    def train():
        torch.compiler.set_stance("force_eager")
        stopped = fit(task, strategy="fsdp", output=tmp_path, extensions=[sigterm_at(2)])
        moment = stopped.optimizers[0].state[stopped.task.net[1].weight]["exp_avg"]
        assert type(moment.to_local()).__name__ == "OptimState8bit"
        with pytest.raises(kt.MisconfigurationException, match=r"OptimState8bit in 2 shard.s., which cannot be cut"):
            fit(task, strategy="ddp", output=tmp_path)
        own_layout = with_optimizer(OF_OTHERS["lookahead"])
        fit(own_layout, strategy="ddp", output=tmp_path / "own", extensions=[sigterm_at(2)])
        with pytest.raises(kt.MisconfigurationException, match="in a layout of its own, so it cannot be sharded"):
            fit(own_layout, strategy="fsdp", output=tmp_path / "own")
        for can_be_cut, refusal in (True, "net.1.weight is a .* cannot be gathered"), (False, "shard net.1.weight"):
            quantized = with_optimizer(adamw_8bit, partial(in_int8, can_be_cut=can_be_cut))
            with pytest.raises(kt.MisconfigurationException, match=refusal):
                fit(quantized, strategy="fsdp", output=tmp_path / "int8")
        return weights_of(fit(task, strategy="fsdp", output=tmp_path)), weights_of(fit(task, strategy="fsdp"))

    assert_same(*on_ranks(train, 2)[0])


class Reversible(Line):
    is_reversed = False
    kind = torch.optim.Adam

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)), nn.Linear(4, 1))

    def make_optimizer(self):
        is_reversed = self.is_reversed or (dist.is_initialized() and dist.get_world_size() > 1 and dist.get_rank())
        return self.kind([*self.named_parameters()][:: -1 if is_reversed else 1], 0.05)


class WithCopies(torch.optim.SGD):
    def __init__(self, named, lr):
        super().__init__(named, lr)
        self.copies = [each.detach().clone() for _, each in named]

    def state_dict(self):
        return super().state_dict() | {"copies": self.copies}


CLIPPED = {"gradient_clip": {"value": 0.01}}


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Rprop])
def test_parameters_in_another_order_at_a_resume_get_the_saved_order(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Reversible, "kind", kind)
    unbroken = fit(Reversible, **CLIPPED)
    fit(Reversible, output=tmp_path, extensions=[sigterm_at(2)], **CLIPPED)
    monkeypatch.setattr(Reversible, "is_reversed", True)
    resumed = fit(Reversible, output=tmp_path, **CLIPPED)
    assert_same(weights_of(resumed), weights_of(unbroken))
    assert resumed.optimizers[0].state_dict()["param_groups"] == unbroken.optimizers[0].state_dict()["param_groups"]


def test_another_order_is_refused_where_the_state_goes_by_position(tmp_path, monkeypatch):
    monkeypatch.setattr(Reversible, "kind", WithCopies)
    fit(Reversible, output=tmp_path, extensions=[sigterm_at(2)])
    monkeypatch.setattr(Reversible, "is_reversed", True)
    with pytest.raises(kt.MisconfigurationException, match="WithCopies has its parameters in another order than"):
        fit(Reversible, output=tmp_path)


@pytest.mark.slow
def test_parameters_in_another_order_on_each_rank_get_rank_0s(tmp_path):
    def train():
        fit(Reversible, output=tmp_path, extensions=[sigterm_at(2)], **CLIPPED)
        resumed, unbroken = fit(Reversible, output=tmp_path, **CLIPPED), fit(Reversible, **CLIPPED)
        Reversible.kind = WithCopies
        with pytest.raises(kt.MisconfigurationException, match="WithCopies has its parameters in another order on"):
            fit(Reversible)
        return weights_of(resumed), weights_of(unbroken), resumed.optimizers[0].param_groups[0]["param_names"]

    (resumed, unbroken, order), (of_other, _, other_order) = on_ranks(train, 2)
    assert_same([resumed, of_other], [unbroken, unbroken])
    assert order == other_order == list(unbroken)


class Staged(Line):
    def __init__(self, schedule: str = ""):
        super().__init__()
        self.schedule = schedule
        self.net = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 1))

    def make_optimizer(self):
        return torch.optim.Adam(self.net[1].parameters(), 0.05)

    def make_scheduler(self, optimizer, iterations):
        return lr_scheduler.ExponentialLR(optimizer, 0.8) if self.schedule else None


def add_group(trainer):
    if trainer.iteration == 1:
        trainer.optimizers[0].add_param_group({"params": trainer.task.net[0].requires_grad_().parameters(), "lr": 0.01})


def add_to_group(trainer):
    if trainer.iteration == 1:
        trainer.optimizers[0].param_groups[0]["params"] += trainer.task.net[0].requires_grad_().parameters()


def drop_from_group(trainer):
    if trainer.iteration == 1:
        trainer.optimizers[0].state.pop(trainer.optimizers[0].param_groups[0]["params"].pop())


@pytest.mark.parametrize("change", [add_group, add_to_group, drop_from_group])
def test_groups_that_change_midway(tmp_path, change):
    assert_resumes(Staged, tmp_path, extensions=[change], params={"schedule": "exponential"})


def test_training_longer_keeps_an_added_groups_rate(tmp_path):
    def rates(output, epochs):
        trainer = fit(Staged, output=output, params={"schedule": "exponential"}, extensions=[add_group], epochs=epochs)
        return [group["lr"] for group in trainer.optimizers[0].param_groups]

    rates(tmp_path, 2)
    assert rates(tmp_path, 3) == pytest.approx(rates(None, 3))


def test_a_run_that_has_dropped_a_group_resumes_but_takes_no_new_settings(tmp_path):
    def task(lr):
        return with_optimizer(lambda net: torch.optim.Adam([{"params": net[each].parameters()} for each in (0, 2)], lr))

    def drop_first_group(trainer):
        if trainer.iteration == 1:
            for each in trainer.optimizers[0].param_groups.pop(0)["params"]:
                del trainer.optimizers[0].state[each]

    assert_resumes(task(0.1), tmp_path, extensions=[drop_first_group])
    with pytest.raises(kt.MisconfigurationException, match="groups were removed or moved"):
        fit(task(0.2), output=tmp_path / "out", epochs=3, resume="allowChanges")


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_keeps_its_state_by_name(tmp_path):
    task = with_optimizer(lambda net: torch.optim.Adam([*net.parameters(), net[0].bias]))
    assert_resumes(task, tmp_path)
    checkpoints = Checkpoints(open_storage(str(tmp_path / "out")))
    assert "net.0.bias" in checkpoints.at(6).manifest().state["optimizers"][0]["state"]


def test_an_optimizer_that_has_lost_parameters_since_is_refused(tmp_path):
    fit(with_optimizer(lambda net: torch.optim.Adam(net.parameters())), output=tmp_path, extensions=[sigterm_at(2)])
    with pytest.raises(kt.MisconfigurationException, match="hold other parameters"):
        fit(with_optimizer(lambda net: torch.optim.Adam(net[0].parameters())), output=tmp_path)


def test_an_extension_that_holds_a_parameter_gets_the_live_one(tmp_path):
    class Holding(kt.Extension):
        held = None

        def __call__(self, trainer):
            self.held = self.held or {trainer.task.net.bias: copy.deepcopy(trainer.task.state_dict())}

        def state_dict(self):
            return {"held": self.held}

        def load_state_dict(self, state):
            self.held = state["held"]

    fit(output=tmp_path, extensions=[Holding(), sigterm_at(2)])
    trainer = fit(output=tmp_path, extensions=[holding := Holding()])
    assert holding.held[trainer.task.net.bias]._metadata == trainer.task.state_dict()._metadata
