"""All of a module's state reaches a checkpoint, the model's files and `initFrom`, and comes back."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import kubetrain as kt
from kubetrain.cli.main import main
from kubetrain.conformance.ranks import on_ranks
from tests.support.odd_values import Codes, described
from tests.support.rescues import rescued
from tests.support.tasks import Line, assert_same, fit, sigterm_at, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class InPercent(nn.Linear):
    """Its first version stored the bias in percent."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}bias"] = state[f"{prefix}bias"] / 100
        super()._load_from_state_dict(state, prefix, metadata, *others)


class Versioned(Line):
    def __init__(self):
        super().__init__(evaluates=True)
        self.net = InPercent(4, 1)


class Scaled(Line):
    """Learns the size of its inputs as it goes, and keeps that as extra state."""

    def __init__(self):
        super().__init__(evaluates=True)
        self.scale = {"value": 1.0}

    def compute_loss(self, batch):
        if self.training:
            self.scale["value"] = (self.scale["value"] + batch[0].abs().max().item()) / 2
        return super().compute_loss([batch[0] / self.scale["value"], *batch[1:]])

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


class Serialized(Scaled):
    def get_extra_state(self):
        return torch.tensor([*repr(self.scale["value"]).encode()], dtype=torch.uint8)

    def set_extra_state(self, state):
        self.scale = {"value": float(bytes(state.tolist()))}


class QuantizationAware(Line):
    """Its observers' buffers get their shapes in the first pass."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
        self.net.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        torch.ao.quantization.prepare_qat(self.net, inplace=True)


class Graph(Line):
    """Its edges are sparse and drawn anew in each pass, so their number varies, and from rank to rank too."""

    def __init__(self):
        super().__init__(evaluates=True)
        self.register_buffer("ring", torch.eye(4).roll(1, 0).to_sparse())
        self.register_buffer("edges", torch.eye(4).to_sparse_csr())
        self.register_buffer("phase", torch.randn(2, dtype=torch.complex128))
        self.codes = nn.Parameter(Codes(torch.randint(9, [4], dtype=torch.int8)), requires_grad=False)

    def compute_loss(self, batch):
        inputs = (self.ring @ (self.edges @ batch[0].T)).T + self.codes
        if self.training:
            self.edges = (batch[0][0].outer(batch[0][1]) > 0).float().div(4).to_sparse_csr()
        return super().compute_loss([inputs, *batch[1:]])

    def make_optimizer(self):
        return torch.optim.SGD(self.net.parameters(), self.lr)


TASKS = [Versioned, Scaled, Serialized, QuantizationAware, Graph]


def state_of(trainer):
    return described(trainer.task.state_dict())


def started_from(task, file):
    found = []
    watch = kt.make_extension(initializer=lambda trainer: found.extend(state_of(trainer)))(lambda _: None)
    fit(task, init_from=file, seed=1, extensions=[watch], epochs=1)
    return found


@pytest.mark.parametrize("task", TASKS)
def test_it_comes_back_from_a_checkpoint_a_survivor_and_each_file_of_weights(tmp_path, task):
    unbroken, output = fit(task), tmp_path / "out"
    stopped = fit(task, output=output, extensions=[sigterm_at(2)])
    assert main(["checkpoints", str(output), "--export", str(tmp_path / "2.safetensors")]) == 0
    assert started_from(task, tmp_path / "2.safetensors") == state_of(stopped)
    # With no decay, the average is the weights themselves.
    extensions = [kt.WeightAverage(0, evaluate=False), kt.KeepBest("epoch", "max")]
    extensions.insert(0, kt.make_extension(priority=1000)(lambda it: it.observation.update(epoch=it.iteration)))
    assert state_of(fit(task, output=output, extensions=extensions)) == state_of(unbroken)
    assert state_of(rescued(task, tmp_path / "pod", 2)) == state_of(unbroken)
    for name in ("model", "best", "averaged"):
        assert started_from(task, output / f"{name}.safetensors") == state_of(unbroken), name


@pytest.mark.slow
def test_all_ranks_train_on_with_rank_0s_extra_state_and_sparse_buffers_so_a_resume_is_exact(tmp_path):
    def train(task):
        fit(task, output=tmp_path / task.__name__, extensions=[sigterm_at(2)])
        return state_of(fit(task, output=tmp_path / task.__name__)), state_of(fit(task))

    class Anchored(Scaled):
        def compute_loss(self, batch):
            self.scale.setdefault(
                "anchor", distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
            )
            return super().compute_loss(batch)

    def on_each():
        found = [train(Scaled), train(Graph)]
        trainer = fit(Anchored, epochs=None, iterations=1)
        assert trainer.task.scale["anchor"].to_local().tolist() == [2 * trainer.rank, 2 * trainer.rank + 1]
        return found

    for (resumed, unbroken), (of_other, _) in zip(*on_ranks(on_each, 2), strict=True):
        assert resumed == unbroken == of_other


def test_a_module_gets_the_version_that_it_had_when_it_was_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(InPercent, "_version", 1)
    old = fit(Versioned, output=tmp_path).task.net.bias / 100
    monkeypatch.undo()
    assert_same(fit(Versioned, output=tmp_path).task.net.bias, old)
    (from_file := kt.Trainer(Versioned, batch_size=8, init_from=tmp_path)).validate()
    assert_same(from_file.task.net.bias, old)


def test_a_file_from_elsewhere_lacks_extra_state_and_the_task_says_that_it_keeps_its_own(tmp_path, caplog):
    safetensors.torch.save_file(Line().state_dict(), tmp_path / "model.safetensors")
    fit(Scaled, init_from=tmp_path)
    assert "lacks _extra_state, so the task keeps its own" in caplog.text


def test_what_a_modules_own_loader_refuses_is_named(tmp_path):
    safetensors.torch.save_file({"net.bias": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(kt.MisconfigurationException, match=r'do not fit the task: Missing .* "net.weight"; size mis'):
        fit(Versioned, init_from=tmp_path)


def test_a_plain_models_file_holds_its_keys_alone_and_is_always_the_same_bytes(tmp_path):
    files = [tmp_path / str(number) / "model.safetensors" for number in range(8)]
    for file in files:
        trainer = fit(output=file.parent, epochs=1)
    assert_same(safetensors.torch.load_file(files[0]), weights_of(trainer))
    assert len({file.read_bytes() for file in files}) == 1


def test_the_average_of_weights_in_half_precision_moves(tmp_path):
    class Halved(Line):
        def __init__(self):
            super().__init__()
            self.count = nn.Parameter(torch.ones(1, dtype=torch.bfloat16), requires_grad=False)

    def double(trainer):
        trainer.task.count.data.fill_(2)

    fit(Halved, epochs=10, output=tmp_path, extensions=[kt.WeightAverage(0.999), double])
    assert safetensors.torch.load_file(tmp_path / "averaged.safetensors")["count"].item() == 1.03125


@pytest.mark.slow
def test_the_average_leaves_a_quantized_weight_as_it_is():
    from torchao.quantization import to_nf4

    class Quantized(Line):
        def __init__(self):
            super().__init__(lr=0.01, evaluates=True)
            self.net = nn.Sequential(nn.Linear(4, 128), nn.Linear(128, 128, bias=False), nn.Linear(128, 1))
            self.net[1].weight = nn.Parameter(to_nf4(self.net[1].weight.detach(), 32, 256), requires_grad=False)

    assert_same(fit(Quantized, extensions=[kt.WeightAverage()]).task.net[2].weight, fit(Quantized).task.net[2].weight)
