import pytest
import torch
from torch import nn

import kubetrain as kt
from kubetrain.api.errors import NonFiniteError
from kubetrain.conformance.cases import CASES, Subject
from tests.support.tasks import Line, assert_same, at, fit, log_of, points, status_of, weights_of


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_single_device_conforms(case, tmp_path):
    assert case.difference(Subject({"strategy": "single_device"}, tmp_path)) <= case.tolerance


def evaluated_at(**settings):
    seen = []
    trainer = kt.Trainer(Line(evaluates=True), batch_size=8, **settings)
    loss = trainer.task.compute_loss
    trainer.task.compute_loss = lambda batch: (len(batch[0]) == 7 and seen.append(trainer.iteration), loss(batch))[1]
    trainer.fit()
    return seen


def test_validation_comes_at_each_epochs_end_and_the_runs_once_where_they_coincide():
    assert evaluated_at(epochs=2) == [3, 6]
    assert evaluated_at(iterations=7) == [3, 6, 7]
    assert evaluated_at(epochs=2, validation={"trigger": "4 iterations"}) == [4, 6]
    assert evaluated_at(epochs=2, validation={"trigger": (2, "epoch")}) == [6]


def test_validate_and_test_return_exact_means_and_restore_each_modules_mode():
    task = Line(evaluates=True)
    task.net.eval()
    trainer = kt.Trainer(task, validation={"batch_size": 3})
    inputs, targets, _ = points(7, seed=1).tensors
    expected = {"val_loss": (task.net(inputs) - targets).square().mean().item(), "val_index": 3.0}
    assert trainer.validate() == pytest.approx(expected)
    assert (trainer.test()["test_index"], task.training, task.net.training) == (2.0, True, False)
    assert kt.Trainer(Line).validate() == {}


class Normalised(Line):
    def __init__(self, bad=()):
        super().__init__(size=200)
        self.net, self.bad = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), bad

    def train_data(self):
        data = points(self.size)
        data.tensors[0][list(self.bad)] = torch.nan
        return data


def test_a_non_finite_iteration_leaves_weights_and_statistics_alone_and_is_counted(tmp_path):
    states = []
    trainer = fit(
        Normalised([9]),
        shuffle=False,
        iterations=3,
        output=tmp_path,
        extensions=[lambda t: states.append(weights_of(t))],
    )
    assert_same(states[1], states[0])
    assert not torch.equal(states[2]["net.1.bias"], states[1]["net.1.bias"])
    assert (log_of(tmp_path)[1]["loss"], status_of(tmp_path)["metrics"]["skipped_iterations"]) == (None, "1")
    assert trainer.state == "FINISHED"


def test_many_non_finite_iterations_in_a_row_fail_the_run(tmp_path):
    with pytest.raises(NonFiniteError, match="10 iterations in a row, up to iteration 12"):
        fit(Normalised(range(16, 200)), shuffle=False, output=tmp_path)
    assert status_of(tmp_path)["reason"] == "NonFinite"


def test_fp16_lowers_its_scale_until_the_gradients_fit_without_failing():
    class Steep(Line):
        def compute_loss(self, batch):
            return 1000 * self.net(batch[0]).mean()

    trainer = fit(Steep, params={"lr": 1e-6}, precision="fp16", epochs=10)
    assert trainer.progress.skipped >= 10
    assert 1 <= trainer.strategy.precision.loss_scale.value <= 64
    assert not torch.equal(trainer.task.net.bias, kt.Trainer(Steep).task.net.bias)


def test_fp16_keeps_gradients_that_would_round_to_zero():
    class Faint(Line):
        def compute_loss(self, batch):
            return 1e-9 * self.net(batch[0]).float().mean()

    assert fit(Faint, precision="fp16", iterations=1).task.net.bias.grad.item() == pytest.approx(1e-9, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "weight", "activation"),
    [
        ({}, torch.float32, torch.float32),
        ({"precision": "BF16"}, torch.float32, torch.bfloat16),
        ({"precision": "fp16", "amp": kt.AMPType.APEX}, torch.float16, torch.float16),
    ],
)
def test_the_types_in_the_forward_pass_and_fp32_masters(settings, weight, activation):
    task, seen = Normalised(), set()
    task.net[1].register_forward_hook(lambda layer, _, output: seen.add((layer.weight.dtype, output.dtype)))
    trainer = fit(task, iterations=3, **settings)
    assert seen == {(weight, activation)}
    assert {each.dtype for each in trainer.optimizers[0].param_groups[0]["params"]} == {torch.float32}


def test_sparse_gradients_are_checked_and_clipped_as_dense_ones():
    class Table(Line):
        def __init__(self, sparse: bool):
            super().__init__()
            self.net = nn.Embedding(3, 2, sparse=sparse)

        def compute_loss(self, batch):
            return self.net(batch[2] % 3).square().mean()

    sparse, dense = (fit(Table, params={"sparse": each}, gradient_clip={"value": 0.1}) for each in (True, False))
    assert_same(weights_of(sparse), weights_of(dense), 1e-6)


def test_an_extension_can_read_the_iterations_gradients():
    norms = []
    read = kt.make_extension(at(1))(
        lambda t: norms.append(torch.nn.utils.get_total_norm([p.grad for p in t.task.parameters()]))
    )
    fit(gradient_clip={"algorithm": "norm", "value": 0.01}, extensions=[read])
    assert norms == [pytest.approx(0.01, rel=1e-3)]


@pytest.mark.slow
def test_compile_compiles_once_per_shape_and_changes_nothing():
    class Compiled(Line):
        def compute_loss(self, batch):
            kt.report(is_compiled=float(torch.compiler.is_compiling()), mean=batch[1].mean())
            return (self.net(batch[0]) - batch[1]).square().mean()

    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = fit(Compiled, params={"size": 24}, compile=True)
    plain = fit(Compiled, params={"size": 24})
    assert (compiled.observation["is_compiled"], plain.observation["is_compiled"]) == (1, 0)
    assert compiled.observation["mean"] == pytest.approx(plain.observation["mean"])
    assert_same(weights_of(compiled), weights_of(plain), 1e-5)


class NoOptimizer(kt.Task):
    def train_data(self):
        return points(4)


class NoMean(Line):
    def compute_loss(self, batch):
        return self.net(batch[0])


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (nn.Linear(1, 1), {}, "not a subclass of kubetrain.Task"),
        (NoOptimizer, {}, "NoOptimizer must define make_optimizer"),
        (NoOptimizer, {"params": {"lr": 1}}, "params.lr: NoOptimizer has no such parameter"),
        (NoMean, {}, r"one element, not a tensor of shape \(8, 1\)"),
        (Line(), {"params": {"lr": 1}}, "built already"),
        (Line, {"params": {"lr": "fast"}}, "params.lr: expected a number, got 'fast'"),
        (Line, {"epochs": None}, "give epochs, iterations or both"),
        (Line, {"batch_size": 0}, "batch_size: expected 1 or more"),
        (Line, {"precision": "fp8"}, "write fp32, bf16 or fp16"),
        (Line, {"amp": "apex"}, "Set precision to fp16 or bf16"),
        (Line, {"gradient_clip": {"value": 0}}, r"gradient_clip\.value"),
        (Line, {"checkpoint": {"keep": 1}}, "checkpoint: .*output"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(task, settings, message):
    with pytest.raises(kt.MisconfigurationException, match=message):
        fit(task, **settings)
