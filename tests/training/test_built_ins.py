"""The optional extensions, against plain arithmetic; then on several ranks and across a resume."""

import json

import pytest
import torch
import torchmetrics
from matplotlib.image import imread
from safetensors.torch import load_file
from sklearn.metrics import f1_score, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.training.settings import BUILT_IN
from tests.support.tasks import Line, Noisy, assert_same, crash_at, fit, log_of, points, sigterm_at, weights_of

EVALUATED = {"params": {"evaluates": True}}


def scripted(*scores):
    return kt.make_extension(priority=kt.PRIORITY_WRITER)(
        lambda trainer: kt.report(score=scores[trainer.iteration - 1])
    )


def recording(states):
    return lambda trainer: states.append(weights_of(trainer))


def test_each_built_in_can_be_named_in_a_job(tmp_path):
    # The trackers start processes, and are named in a job in their own tests.
    extensions = [{"type": name} for name in BUILT_IN if name not in ("MLflow", "WandB")]
    assert fit(output=tmp_path, extensions=extensions, **EVALUATED).state == "FINISHED"
    bases = {name: getattr(getattr(kt, name), "__mro__", ())[1:] for name in kt.__all__}
    assert set(BUILT_IN) == {name for name in bases if kt.Extension in bases[name]}


@pytest.mark.parametrize("name", ["KeepBest", "Plot", "Profiler", "Snapshot", "TensorBoard"])
def test_one_that_writes_files_is_refused_without_an_output(name):
    with pytest.raises(kt.MisconfigurationException, match=f"{name} writes to the output"):
        fit(extensions=[{"type": name}])


@pytest.mark.parametrize("stop", [None, 1, 2, 3, 4])
def test_early_stopping_counts_bad_checks_in_a_row_across_a_resume(tmp_path, stop):
    for stops in ([sigterm_at(stop)], [], []):
        stopping = kt.EarlyStopping("score", "max", patience=2, min_delta=0.5)
        trainer = fit(epochs=3, output=tmp_path, extensions=[scripted(1, 1.2, 2, 2.4, 1, 9, 9, 9, 9), stopping, *stops])
    assert (trainer.state, trainer.iteration) == ("FINISHED", 5)


def test_monitoring_what_the_evaluation_does_not_report_is_refused_at_the_first_one():
    with pytest.raises(kt.MisconfigurationException, match='Did you mean "val_loss"'):
        fit(extensions=[kt.EarlyStopping("val_los")], **EVALUATED)


def test_keep_best_writes_the_weights_of_the_best_iteration_across_a_resume(tmp_path):
    states = []
    for stops in ([sigterm_at(3)], []):
        fit(output=tmp_path, extensions=[scripted(3, 1, 2, 1.5, 1, 4), kt.KeepBest("score"), recording(states), *stops])
    assert_same(load_file(tmp_path / "best.safetensors"), states[1])
    assert [row["iteration"] for row in log_of(tmp_path) if "best_iteration" in row] == [1, 2]


def test_keep_best_sees_the_evaluation_at_the_end_of_a_run_that_ends_mid_epoch(tmp_path):
    trainer = fit(iterations=2, output=tmp_path, extensions=[kt.KeepBest()], **EVALUATED)
    assert_same(load_file(tmp_path / "best.safetensors"), weights_of(trainer))


def test_the_weight_average_is_the_recurrence_and_leaves_training_alone(tmp_path):
    states = []
    trainer = fit(output=tmp_path, extensions=[kt.WeightAverage(0.75), recording(states)], **EVALUATED)
    average = states[0]
    for state in states[1:]:
        average = {name: 0.75 * average[name] + 0.25 * state[name] for name in state}
    assert_same(load_file(tmp_path / "averaged.safetensors"), average, 1e-6)
    assert_same(weights_of(trainer), weights_of(fit()))
    (task := Line(evaluates=True)).load_state_dict(average)
    assert trainer.observation["val_averaged_loss"] == pytest.approx(kt.Trainer(task).validate()["val_loss"], rel=1e-5)


def test_learning_rate_gradient_norm_and_statistics_are_those_of_plain_torch():
    extensions = [kt.LearningRate(), kt.GradientNorm(), {"type": "ParameterStatistics", "trigger": "1 iteration"}]
    trainer = fit(iterations=1, shuffle=False, gradient_clip={"value": 0.01}, extensions=extensions)
    plain = kt.Trainer(Line).task
    plain.compute_loss(points(20)[:8]).backward()
    values = torch.cat([each.detach().flatten() for each in trainer.task.parameters()])
    expected = {
        "lr": 0.1,
        "gradient_norm": torch.cat([each.grad.flatten() for each in plain.parameters()]).norm().item(),
        "weights/net/mean": values.mean().item(),
        "weights/net/std": values.std(correction=0).item(),
        "weights/net/max_abs": values.abs().max().item(),
    }
    assert {name: trainer.observation[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_throughput_counts_samples_and_loss_weight_over_the_time_since_it_last_ran(tmp_path):
    class Tokens(Line):
        def loss_weight(self, batch):
            return 10 * len(batch[0])

    times = []
    for stops in ([sigterm_at(3)], []):
        throughput = {"type": "Throughput", "trigger": "2 iterations"}
        fit(Tokens, output=tmp_path, extensions=[throughput, lambda trainer: times.append(trainer.elapsed), *stops])
    fourth = log_of(tmp_path)[3]
    assert fourth["samples_per_second"] == pytest.approx((4 + 8) / (times[3] - times[1]))
    assert fourth["loss_weight_per_second"] == pytest.approx(10 * fourth["samples_per_second"])


def test_memory_follows_what_the_process_holds(tmp_path):
    held = []
    grow = kt.make_extension(priority=0)(lambda _: held.append(torch.ones(2**25)))
    fit(iterations=2, output=tmp_path, extensions=[grow, {"type": "Memory", "trigger": "1 iteration"}])
    first, second = (row["host_memory_bytes"] for row in log_of(tmp_path))
    assert second - first == pytest.approx(2**27, rel=0.25)


def test_the_profiler_traces_its_window_only(tmp_path):
    fit(output=tmp_path, extensions=[kt.Profiler(start=2, iterations=3)])
    events = json.loads((tmp_path / "profile/rank-0.json").read_text())["traceEvents"]
    assert sum(each.get("name") == "Optimizer.step#SGD.step" for each in events) == 3


def test_the_table_has_aligned_columns_of_the_latest_values(capsys):
    trainer = fit(extensions=[kt.Table(["loss", "val_index", "absent"])], **EVALUATED)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["iteration", "epoch", "loss", "val_index", "absent"]
    assert lines[2].split() == ["6", "2", f"{trainer.observation['loss']:.5g}", "3", "-"]
    assert [len(line) for line in lines] == [len(lines[0])] * 3


def test_the_plot_has_a_panel_for_each_name_whatever_it_is_called(tmp_path):
    fit(output=tmp_path, extensions=[kt.Plot(), lambda _: kt.report({r"$\no$": float("nan")})], **EVALUATED)
    height, width, _ = imread(tmp_path / "curves.png").shape
    assert (width, height) == (3 * 500, 320)  # The loss, the index, and the odd one.


def test_tensorboard_has_each_step_once_after_a_crash_with_the_final_evaluation(tmp_path):
    settings = {"output": tmp_path, "checkpoint": {"trigger": "2 iterations"}, **EVALUATED}
    with pytest.raises(RuntimeError):
        fit(extensions=[kt.TensorBoard(), crash_at(4)], **settings)
    trainer = fit(extensions=[kt.TensorBoard()], **settings)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [each.value for each in events.Scalars("test_loss")] == [pytest.approx(trainer.observation["test_loss"])]


class Ranked(Line):
    def __init__(self, held_out: int):
        super().__init__()
        self.held_out = held_out
        self.auroc = torchmetrics.AUROC("binary")
        self.more = torchmetrics.MetricCollection({"f1": torchmetrics.F1Score("binary")})

    def val_data(self):
        return points(self.held_out, seed=5)

    def compute_loss(self, batch):
        outputs = self.net(batch[0])
        for metric in (self.auroc, self.more):
            metric.update(outputs.detach().sigmoid().flatten(), batch[2] % 2)
        kt.report(auroc=self.auroc, more=self.more)
        return (outputs - batch[1]).square().mean()


def whole_set_metrics(held_out, **settings):
    trainer = fit(Ranked, params={"held_out": held_out}, micro_batch_size=2, **settings)
    inputs, _, numbers = points(held_out, seed=5).tensors
    with trainer.unsharded():
        scores = trainer.task.net(inputs).detach().flatten()
    expected = roc_auc_score(numbers % 2, scores), f1_score(numbers % 2, scores > 0)
    assert (trainer.observation["val_auroc"], trainer.observation["val_more_f1"]) == pytest.approx(expected)
    assert trainer.task.auroc.preds == []


def test_a_metric_object_is_computed_over_the_whole_set_untouched_by_training():
    whole_set_metrics(19)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("held_out", [19, 3])
def test_a_metric_object_counts_each_sample_once_on_three_ranks(strategy, held_out):
    assert on_ranks(lambda: whole_set_metrics(held_out, strategy=strategy), 3) == [None] * 3


def everything(output, stop=None, **settings):
    statistics = {"type": "ParameterStatistics", "trigger": "1 iteration"}
    extensions = [
        kt.WeightAverage(0.5),
        kt.KeepBest(),
        kt.GradientNorm(),
        kt.LearningRate(),
        kt.EarlyStopping(),
        statistics,
    ]
    extensions += [sigterm_at(stop)] if stop else []
    fit(
        Noisy,
        output=output,
        micro_batch_size=2,
        gradient_clip={"value": 0.1},
        extensions=extensions,
        **EVALUATED,
        **settings,
    )


def results_in(output):
    rows = [{name: value for name, value in row.items() if name != "elapsed"} for row in log_of(output)]
    return rows, [load_file(output / f"{name}.safetensors") for name in ("model", "best", "averaged")]


def test_together_they_are_exact_across_resumes(tmp_path):
    everything(tmp_path / "unbroken")
    for stop in (1, 3, 4, None):
        everything(tmp_path / "broken", stop)
    assert_same(results_in(tmp_path / "broken"), results_in(tmp_path / "unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"), [("ddp", "fsdp"), ("fsdp", "deepspeed_stage_3"), ("deepspeed_stage_2", "ddp")]
)
def test_together_they_give_one_answer_at_any_size_under_any_strategy(tmp_path, first, second):
    everything(tmp_path / "one")
    on_ranks(lambda: everything(tmp_path / "many", 4, strategy=first), 3)
    on_ranks(lambda: everything(tmp_path / "many", strategy=second), 2)
    assert_same(results_in(tmp_path / "many"), results_in(tmp_path / "one"), 1e-5)
