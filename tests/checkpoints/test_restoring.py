"""What a restore reads, sends and draws, and states that are not cut in rows."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

import kubetrain as kt
from kubetrain.cli.main import main
from kubetrain.conformance.ranks import on_ranks
from kubetrain.state.disk import DiskStorage
from kubetrain.strategies.strategy import Root
from tests.support.tasks import Line, Noisy, assert_same, fit, sigterm_at, weights_of

SETTINGS = {"micro_batch_size": 2, "params": {"adam": True}}


class Watch(TorchDispatchMode):
    """Notes the operations that are given a tensor of fp32, by name."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [each for each in torch.utils._pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
        if any(each.dtype is torch.float32 and not each.is_meta for each in tensors):
            self.names.add(function.name())
        return function(*args, **kwargs or {})

    def saw(self, *words):
        return any(word in name for name in self.names for word in words)


class ByColumns(kt.Strategy):
    distributed_backend = "ddp_fully_sharded"
    in_lockstep = True

    def connect(self, model, *args, **kwargs):
        mesh = self.make_topology().device_mesh(self.world)
        self.root = fully_shard(Root(model), mesh=mesh, shard_placement_fn=lambda each: Shard(each.ndim - 1))

    def train_pass(self, forward, last):
        self.root(forward).backward()

    def unsharded(self, *, only_first=False):
        raise StopIteration("The run has come to its model file.")


class Even(Noisy):
    """FSDP2 cuts columns only evenly."""

    def __init__(self, adam: bool):
        super().__init__(adam=adam)
        self.net = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 1))


@pytest.mark.slow
def test_a_tensor_that_is_sharded_on_its_second_dimension_is_written_and_read_with_no_gather(tmp_path):
    def leg(stop):
        watch, read, sizes = Watch(), DiskStorage.read, []
        DiskStorage.read = lambda self, name, *span: (
            sizes.append(span[1] if ".bin" in name else 0) or read(self, name, *span)
        )
        trainer = kt.Trainer(Even, strategy=ByColumns(), batch_size=8, epochs=2, output=tmp_path, **SETTINGS)
        trainer.extend(sigterm_at(stop))
        # It is off from the end of the restore to the end of the last iteration.
        trainer.extend(kt.make_extension("once", initializer=lambda _: watch.__exit__(None, None, None))(lambda _: 0))
        trainer.extend(lambda _: watch.__enter__(), trigger=f"at {stop} iterations")
        with watch:
            trainer.fit()
        assert trainer.task.net[0].weight.placements == (Shard(1),)
        return watch.saw("c10d"), watch.saw("copy_"), sum(sizes)

    state_bytes = 3 * sum(each.nbytes for each in Even(True).parameters())
    assert on_ranks(lambda: leg(1), 2) == [(False, True, 0)] * 2
    for has_gathered, _, read in on_ranks(lambda: leg(3), 2):
        assert (has_gathered, read) == (False, pytest.approx(state_bytes / 2, rel=0.01))
    on_ranks(lambda: leg(4), 4)
    by_rows = on_ranks(lambda: weights_of(fit(Even, strategy="fsdp", output=tmp_path, **SETTINGS)), 3)[0]
    assert_same(by_rows, weights_of(fit(Even, **SETTINGS)), 1e-4)


class Alone(kt.Strategy):
    """Each rank trains its own expert, and all train the trunk."""

    distributed_backend = "ddp"

    def connect(self, model, *args, **kwargs):
        pass

    def train_pass(self, forward, last):
        forward().backward()
        for parameter in self.model.net.parameters() if last else ():
            dist.all_reduce(parameter.grad.div_(self.world.size))


class WithExperts(Line):
    def __init__(self):
        super().__init__(size=24)
        self.experts = nn.ModuleDict({str(dist.get_rank()): nn.Linear(4, 4)})
        self.last = nn.Parameter(torch.ones(1), requires_grad=False)

    def compute_loss(self, batch):
        return super().compute_loss([self.experts[str(dist.get_rank())](batch[0]), *batch[1:]])


@pytest.mark.slow
def test_weights_and_moments_that_only_some_ranks_have_are_saved_and_come_back(tmp_path):
    def train(stop, output):
        dist.init_process_group("gloo")
        return weights_of(fit(WithExperts, strategy=Alone(), output=output, extensions=[sigterm_at(stop)]))

    on_ranks(lambda: train(2, tmp_path), 3)
    assert main(["checkpoints", str(tmp_path), "--export", str(tmp_path / "all.safetensors")]) == 0
    assert b"experts.2.weight" in (tmp_path / "all.safetensors").read_bytes()
    with pytest.raises(RuntimeError, match=r"the task has no experts\.2\.weight"):
        on_ranks(lambda: train(5, tmp_path), 2)
    assert_same(on_ranks(lambda: train(5, tmp_path), 3), on_ranks(lambda: train(5, None), 3))


class Unsaved(Noisy):
    """With a random buffer that no checkpoint holds."""

    def __init__(self, adam: bool):
        super().__init__(adam=adam)
        self.register_buffer("shift", torch.empty(4), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.shift.uniform_()

    def compute_loss(self, batch):
        return super().compute_loss([batch[0] + self.shift, *batch[1:]])


class Drawing(Noisy):
    """Its optimizer's making draws where the weights' left off."""

    def make_optimizer(self):
        self.factor = torch.rand(()).item()
        return super().make_optimizer()

    def compute_loss(self, batch):
        return super().compute_loss(batch) * self.factor


class Reading(Noisy):
    """Its optimizer's making keeps the first weights, outside any state."""

    def make_optimizer(self):
        self.first = self.net[0].bias.detach().full_tensor().clone()
        return super().make_optimizer()

    def compute_loss(self, batch):
        return super().compute_loss(batch) * (1 + self.first.sum().abs())


class Shuffled(Noisy):
    """A reset draws something that is no tensor of the model."""

    def reset_parameters(self):
        self.factor = torch.rand(()).item()

    def compute_loss(self, batch):
        return super().compute_loss(batch) * self.factor


class Anchoring(kt.Plugin):
    """It keeps the first weights outside any state."""

    def connect(self, model, *args):
        self.model, self.first = model, [each.detach().clone() for each in model.parameters()]

    def post_optimizer_step(self, *_):
        for parameter, first in zip(self.model.parameters(), self.first, strict=True):
            parameter.detach().lerp_(first, 0.1)


META = {"strategy": "fsdp", "strategy_options": {"metaInit": True}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "settings", "builds"),
    [
        (Noisy, {"strategy": "ddp"}, False),
        (Noisy, {"strategy": "fsdp"}, False),
        (Noisy, META, False),
        (Unsaved, META, True),
        (Shuffled, META, True),
        (Drawing, META, True),
        (Reading, META, True),
        (Noisy, META | {"plugins": [Anchoring()]}, True),
    ],
    ids=["ddp", "fsdp", "meta", "an unsaved buffer", "a drawn attribute", "a later draw", "a later read", "a plugin"],
)
def test_weights_that_a_checkpoint_replaces_are_neither_drawn_nor_sent_unless_more_depends_on_them(
    tmp_path, task, settings, builds
):
    def leg(**more):
        trainer = kt.Trainer(task, batch_size=8, epochs=2, **SETTINGS, **settings, **more)
        with Watch() as watch:
            trainer.fit()
        return watch.saw("broadcast", "uniform_"), weights_of(trainer)

    def train():
        has_built, _ = leg(output=tmp_path, extensions=[sigterm_at(2)])
        return has_built, *leg(output=tmp_path), leg()[1]

    for at_first, on_resuming, weights, unbroken in on_ranks(train, 2):
        assert (at_first, on_resuming) == (True, builds)
        assert_same(weights, unbroken)


def test_weights_are_read_into_the_parameters_and_moments_are_laid_out_as_they_are(tmp_path):
    class Transposed(Noisy):
        def __init__(self, adam: bool):
            super().__init__(adam=adam)
            self.net[0].weight = nn.Parameter(self.net[0].weight.detach().T.contiguous().T)

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made.extend(tuple(args[0]) for _ in range(function is torch.ops.aten.empty.memory_format))
            return function(*args, **kwargs or {})

    made = []
    fit(Transposed, output=tmp_path, extensions=[sigterm_at(2)], **SETTINGS)
    trainer = kt.Trainer(Transposed, batch_size=8, iterations=2, epochs=2, output=tmp_path, **SETTINGS)
    trainer.extend(kt.make_extension(initializer=lambda _: seen.extend(made))(lambda _: None))
    seen = []
    with Noting():
        trainer.fit()
    weight = trainer.task.net[0].weight
    assert ((9, 4) in seen, () in seen) == (False, True)
    assert trainer.optimizers[0].state[weight]["exp_avg"].stride() == weight.stride() == (1, 9)


@pytest.mark.parametrize("way", ["load_state_dict", "_load_from_state_dict", "set_extra_state", "before", "after"])
def test_a_loader_that_clears_the_weights_first_still_gets_the_saved_ones(tmp_path, way):
    class Clearing(Line):
        def __init__(self):
            super().__init__()
            self.first, self.later = nn.Identity(), nn.Linear(4, 4)
            if way == "before":
                self.register_load_state_dict_pre_hook(self.clear)
            if way == "after":
                self.first.register_load_state_dict_post_hook(self.clear)

        def clear(self, *_):
            self.later.weight.detach().zero_()

        def compute_loss(self, batch):
            return super().compute_loss([self.later(batch[0]), *batch[1:]])

    def clearing(task, *args, **kwargs):
        task.clear()
        return None if way == "set_extra_state" else getattr(Line, way)(task, *args, **kwargs)

    setattr(Clearing, way, clearing)
    if way == "set_extra_state":
        Clearing.get_extra_state = lambda _: 1
    fit(Clearing, output=tmp_path, extensions=[sigterm_at(2)])
    assert_same(weights_of_parameters(fit(Clearing, output=tmp_path)), weights_of_parameters(fit(Clearing)))


def weights_of_parameters(trainer):
    return dict(trainer.task.named_parameters())


def test_a_restore_that_fails_midway_leaves_an_instance_as_it_was_and_no_mixture_is_used(tmp_path):
    fit(output=tmp_path, params={"evaluates": True}, extensions=[sigterm_at(2)])
    next(tmp_path.glob("checkpoints/*/*.bin")).write_bytes(b"")
    task = Line(evaluates=True)
    before = {name: each.clone() for name, each in task.state_dict().items()}
    trainers = [kt.Trainer(task, batch_size=8, epochs=2, output=tmp_path)]
    trainers += [kt.Trainer(Line, params={"evaluates": True}, batch_size=8, epochs=2, output=tmp_path)]
    for trainer in trainers:
        with pytest.raises(kt.MisconfigurationException, match="is damaged"):
            trainer.fit()
    assert_same(dict(task.state_dict()), before)
    assert "val_loss" in trainers[0].validate()
    shutil.rmtree(tmp_path / "checkpoints")
    for use in (trainers[1].validate, trainers[1].fit):
        with pytest.raises(kt.MisconfigurationException, match="failed midway"):
            use()
