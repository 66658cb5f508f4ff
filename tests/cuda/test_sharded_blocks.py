"""What FSDP2's blocks do with precision, recomputation, compiling, metrics and reports, on two ranks."""

import random
from functools import partial

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain.examples.gpt import GPT
from tests.support.devices import on_two_ranks
from tests.support.tasks import Line, assert_same, at, fit, weights_of

pytestmark = pytest.mark.versions


class Operations(TorchDispatchMode):
    """Notes the types that travel, and the half-precision copies of 64 x 64 matrices."""

    def __init__(self):
        super().__init__()
        self.gathered, self.reduced, self.copies = set(), set(), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.namespace == "c10d" and isinstance(args[0], torch.Tensor):
            (self.gathered if "gather" in function.__name__ else self.reduced).add(args[0].dtype)
        if function is torch.ops.aten._to_copy.default and type(result) is torch.Tensor and result.shape == (64, 64):
            self.copies.append(StorageWeakRef(result.untyped_storage()))
        return result


class RawMatrix(nn.Module):
    """As experts and GPT-2's layers are: torch does not know that its parameter is a layer's weight."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, hidden):
        return hidden @ self.matrix


@pytest.mark.parametrize(("precision", "amp"), [("bf16", "native"), ("fp16", "native"), ("bf16", "apex")])
def test_blocks_are_gathered_in_half_precision_reduced_in_fp32_and_freed(accelerator, precision, amp):
    def train():
        class Deep(Line):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), RawMatrix(), nn.Linear(64, 1))
                self.net[1].register_forward_pre_hook(lambda layer, _: whole.append(layer.weight))

            def compute_loss(self, batch):
                loss = super().compute_loss(batch)
                alive.append(sum(not each.expired() for each in seen.copies) + whole[-1].untyped_storage().nbytes())
                return loss

        class Watched(kt.StrategyRegistry["fsdp"]["strategy"]):
            def train_pass(self, forward, last):
                with seen:
                    super().train_pass(forward, last)

        seen, whole, alive = Operations(), [], []
        fit(Deep, strategy=Watched(), accelerator=accelerator, precision=precision, amp=amp, iterations=2)
        return seen.gathered, seen.reduced, alive

    half = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert on_two_ranks(train) == [({half}, {torch.float32}, [0, 0])] * 2


class Tiny(GPT):
    """With embeddings and norms, which autocast leaves in fp32."""

    def __init__(self):
        super().__init__(layers=2, width=8, heads=2, context=4)

    def prepare(self):
        pass

    def _windows(self, *, held_out):
        return TensorDataset(torch.randint(256, (16, 5)))

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)


@pytest.mark.parametrize(
    "options", [{}, {"activationCheckpointing": True}, {"metaInit": True}, {"cpuOffload": True}], ids=str
)
def test_gathering_in_half_precision_computes_what_autocast_does_under_ddp(accelerator, options):
    def train():
        settings = {"accelerator": accelerator, "precision": "bf16"}
        sharded = fit(Tiny, strategy="fsdp", strategy_options=options, **settings)
        return on_the_host(sharded), on_the_host(fit(Tiny, strategy="ddp", **settings))

    # A norm's weight that was rounded to bf16 would move the weights by about 1e-3.
    assert_same(*on_two_ranks(train)[0], 1e-6 if accelerator == "cpu" else 2e-4)


def on_the_host(trainer):
    return {name: each.cpu() for name, each in weights_of(trainer).items()}


def test_a_layer_of_a_block_may_be_called_in_fp32_with_autocast_off(accelerator):
    class Routing(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.expert = nn.Linear(4, 1), nn.Linear(4, 1)

        def forward(self, inputs):
            with torch.autocast(inputs.device.type, enabled=False):
                gate = self.router(inputs.float())
            assert gate.dtype is torch.float32
            return gate.sigmoid() * self.expert(inputs)

    class Routed(Line):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(Routing())

    def train():
        settings = {"accelerator": accelerator, "precision": "bf16"}
        return [on_the_host(fit(Routed, strategy=name, **settings)) for name in ("fsdp", "ddp")]

    assert_same(*on_two_ranks(train)[0], 5e-3)


def test_a_bilinear_layer_gets_the_weights_that_autocast_gives_it(accelerator):
    class Pairing(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair, self.out = nn.Bilinear(4, 4, 4), nn.Linear(4, 1)

        def forward(self, inputs):
            return self.out(self.pair(inputs, inputs))

    class Paired(Line):
        def __init__(self):
            super().__init__(lr=0.01)
            self.net = nn.Sequential(Pairing())

    def train():
        settings = {"accelerator": accelerator, "precision": "bf16"}
        return [on_the_host(fit(Paired, strategy=name, **settings)) for name in ("fsdp", "ddp")]

    assert_same(*on_two_ranks(train)[0], 1e-6 if accelerator == "cpu" else 2e-4)


class Decaying(nn.Module):
    """Its table is used in fp32, in no product, as a state-space layer's decay rates are."""

    def __init__(self, rows):
        super().__init__()
        self.table = nn.Parameter(torch.rand(rows, 4))
        self.mlp = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 1))

    def forward(self, inputs):
        assert self.table.dtype is torch.float32
        return self.mlp(inputs * self.table.exp().mean(0))


@pytest.mark.parametrize(("rows", "options"), [(2, {}), (64, {"gatherInFp32": True})])
def test_a_small_matrix_of_an_unknown_layer_stays_in_fp32_and_a_large_one_can(accelerator, rows, options):
    class Decayed(Line):
        def __init__(self):
            super().__init__(lr=0.001)
            self.net = nn.Sequential(Decaying(rows))

    def train():
        settings = {"accelerator": accelerator, "precision": "bf16"}
        sharded = fit(Decayed, strategy="fsdp", strategy_options=options, **settings)
        return on_the_host(sharded), on_the_host(fit(Decayed, strategy="ddp", **settings))

    assert_same(*on_two_ranks(train)[0], 1e-6 if accelerator == "cpu" else 2e-4)


@pytest.mark.parametrize("amp", ["native", "apex"])
def test_a_frozen_block_that_is_gathered_in_half_precision_can_be_unfrozen(accelerator, amp):
    class Thawing(Line):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))

    def train(strategy):
        thaw = kt.make_extension(at(2))(lambda trainer: trainer.task.requires_grad_(True))
        settings = {"accelerator": accelerator, "precision": "bf16", "amp": amp, "extensions": [thaw]}
        return on_the_host(fit(Thawing, strategy=strategy, **settings))

    assert_same(*on_two_ranks(lambda: (train("fsdp"), train("ddp")))[0], 1e-6 if accelerator == "cpu" else 2e-4)


def test_a_block_that_is_called_with_keywords_draws_the_same_in_its_second_run(accelerator):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, *, hidden, debug):
            drawn = nn.functional.dropout(self.linear(hidden), 0.5) * random.random() * numpy.random.rand()
            return (drawn * debug).square()

    class ByKeyword(Line):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Dropping(), Dropping()])

        def compute_loss(self, batch):
            hidden = batch[0]
            for block in self.blocks:
                hidden = hidden + block(hidden=hidden, debug=0.5)
            return super().compute_loss([hidden, *batch[1:]])

    def train(recomputes):
        options = {"activationCheckpointing": recomputes}
        return on_the_host(fit(ByKeyword, strategy="fsdp", strategy_options=options, accelerator=accelerator))

    assert_same(*on_two_ranks(lambda: (train(True), train(False)))[0])


@pytest.mark.parametrize(("precision", "recomputes"), [("fp32", False), ("bf16", True)])
def test_like_blocks_share_one_compiled_graph(accelerator, precision, recomputes):
    def train():
        class Deep(Tiny):
            def __init__(self):
                GPT.__init__(self, layers=12, width=8, heads=2, context=4)

        graphs = []
        torch.compile = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
        settings = {"strategy": "fsdp", "accelerator": accelerator, "precision": precision, "iterations": 2}
        settings["strategy_options"] = {"activationCheckpointing": recomputes}
        compiled = fit(Deep, compile=True, **settings)
        assert not any("forward" in vars(block) for block in compiled.task.blocks)
        return len(graphs), on_the_host(compiled), on_the_host(fit(Deep, **settings))

    graphs, compiled, eager = on_two_ranks(train)[0]
    assert graphs == 1
    assert_same(compiled, eager, 1e-5)


def test_a_metric_moves_with_a_sharded_task(accelerator, device):
    torchmetrics = pytest.importorskip("torchmetrics")

    def train():
        class Noting(torchmetrics.MeanSquaredError):
            def _apply(self, *args, **kwargs):
                self.has_moved = True
                return super()._apply(*args, **kwargs)

        class Measured(Line):
            def __init__(self):
                super().__init__(evaluates=True)
                self.error = Noting()

            def compute_loss(self, batch):
                self.error.update(self.net(batch[0]).detach(), batch[1])
                kt.report(error=self.error)
                return super().compute_loss(batch)

        trainer = fit(Measured, strategy="fsdp", accelerator=accelerator)
        error, found = trainer.task.error, trainer.observation
        return error.has_moved, error.total.device, found["val_error"] == pytest.approx(found["val_loss"], rel=1e-5)

    assert on_two_ranks(train) == [(True, device, True)] * 2


def test_a_sharded_parameter_is_reported_with_its_value_inside_its_block_and_outside(accelerator):
    def train():
        class Gate(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain, self.shift = nn.Parameter(torch.tensor([2.5])), nn.Parameter(torch.tensor([3.0, 4.0]))

            def forward(self, hidden):
                kt.report(inside=self.gain)
                return hidden * self.gain + self.shift.sum()

        class Gated(Line):
            def __init__(self):
                super().__init__(lr=0.0)
                self.net = nn.Sequential(Gate(), nn.Linear(4, 1))

            def compute_loss(self, batch):
                kt.report(outside=self.net[0].gain, norm=self.net[0].shift.norm())
                return super().compute_loss(batch)

        def afterwards(trainer):
            kt.report(afterwards=trainer.task.net[0].gain)

        found = fit(Gated, strategy="fsdp", accelerator=accelerator, extensions=[afterwards]).observation
        return [found[name] for name in ("inside", "outside", "norm", "afterwards")] if dist.get_rank() == 0 else None

    assert on_two_ranks(train)[0] == [2.5, 2.5, 5.0, 2.5]
