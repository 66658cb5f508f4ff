"""Optimizers with `train()` and `eval()`: the real schedule-free ones, against a plain loop."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kubetrain as kt
from kubetrain.conformance.plain_loop import train_plainly
from kubetrain.conformance.ranks import on_ranks
from tests.support import faults, faulty_runs
from tests.support.tasks import Line, assert_same, fit, points, sigterm_at, weights_of

schedulefree = pytest.importorskip("schedulefree")


class WithUnsavedMode(schedulefree.SGDScheduleFree):
    """As the wrappers that keep their mode in an attribute."""

    def state_dict(self):
        state = super().state_dict()
        for group in state["param_groups"]:
            del group["train_mode"]
        return state


KINDS = {
    "AdamW": lambda parameters: schedulefree.AdamWScheduleFree(parameters, 0.05),
    "SGD": lambda parameters: WithUnsavedMode(parameters, 0.1),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


class Free(Line):
    def __init__(self, kind: str = "AdamW"):
        super().__init__(evaluates=True)
        self.kind, self.net = kind, nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def make_optimizer(self):
        self.optimizer = KINDS[self.kind](self.parameters())
        return self.optimizer


def by_hand(kind="AdamW", epochs=2):
    """The task with the weights to evaluate, after a loop that never switched on the way."""

    class Started(Free):
        def make_optimizer(self):
            super().make_optimizer().train()
            return self.optimizer

    torch.manual_seed(0)
    train_plainly(task := Started(kind), 8, epochs)
    task.optimizer.eval()
    return task


def fit_free(kind="AdamW", task=Free, **settings):
    return fit(task, params={"kind": kind}, shuffle=False, **settings)


def val_loss_of(task):
    return pytest.approx(task.compute_loss(points(7, seed=1).tensors).item())


@each_kind
def test_evaluation_the_best_weights_the_export_and_the_model_file_have_the_weights_of_eval(kind, tmp_path):
    class Exporting(Free):
        def export(self, folder):
            assert_same(self.state_dict(), expected.state_dict())
            (folder / "checked").touch()

    expected, rising = by_hand(kind), kt.make_extension(priority=300)(lambda each: kt.report(score=each.iteration))
    trainer = fit_free(kind, Exporting, output=tmp_path, extensions=[rising, kt.KeepBest("score", "max")])
    assert trainer.observation["val_loss"] == trainer.validate()["val_loss"] == val_loss_of(expected)
    found = [weights_of(trainer), *(load_file(tmp_path / f"{name}.safetensors") for name in ("model", "best"))]
    assert_same(found, [expected.state_dict()] * 3)
    assert (tmp_path / "export/checked").exists()


@each_kind
def test_training_does_not_depend_on_how_often_it_is_evaluated(kind):
    def look(trainer):
        with trainer.evaluating():
            seen.append(weights_of(trainer))

    seen = []
    trainer = fit_free(kind, validation={"trigger": "1 iteration"}, extensions=[look])
    assert_same([seen[2], weights_of(trainer)], [by_hand(kind, epochs).state_dict() for epochs in (1, 2)])


@each_kind
def test_a_stopped_a_finished_and_a_lengthened_run_all_go_on_exactly(kind, tmp_path):
    fit_free(kind, output=tmp_path, extensions=[sigterm_at(3)])
    for epochs in (2, 2, 3):
        found = [weights_of(fit_free(kind, output=tmp_path, epochs=epochs)), load_file(tmp_path / "model.safetensors")]
        assert_same(found, [by_hand(kind, epochs).state_dict()] * 2)


@pytest.mark.parametrize("change", [{"epochs": 3}, {"resume": "allowChanges", "params": {"lr": 0.01}}])
def test_a_new_length_or_rate_does_not_reset_the_counts_that_the_optimizer_keeps_in_its_groups(change, tmp_path):
    class WarmedUp(Free):
        def __init__(self, lr: float = 0.05):
            super().__init__()
            self.lr = lr

        def make_optimizer(self):
            return schedulefree.AdamWScheduleFree(self.parameters(), self.lr)

        def make_scheduler(self, optimizer, iterations):
            return torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=2)

    def lower_the_rate(trainer):
        if trainer.iteration == 4 and "params" in change:
            trainer.optimizers[0].param_groups[0]["lr"] = 0.01

    fit(WarmedUp, output=tmp_path, extensions=[sigterm_at(4)])
    unbroken = fit(WarmedUp, epochs=change.get("epochs", 2), extensions=[lower_the_rate])
    assert_same(weights_of(fit(WarmedUp, output=tmp_path, **change)), weights_of(unbroken), 1e-7)


def test_an_error_after_the_last_switch_leaves_a_trainer_that_can_finish():
    class FailingOnce(kt.Plugin):
        def connect(self, *_):
            self.errors = [OSError()]

        def post_training(self):
            if self.errors:
                raise self.errors.pop()

    trainer = kt.Trainer(Free, batch_size=8, epochs=2, shuffle=False, plugins=[FailingOnce()])
    with pytest.raises(OSError):  # noqa: PT011
        trainer.fit()
    trainer.fit()
    assert_same(weights_of(trainer), by_hand().state_dict())


def test_a_weight_average_is_evaluated_as_it_is_written(tmp_path):
    trainer = fit_free(output=tmp_path, extensions=[kt.WeightAverage(0.5)])
    (averaged := Free()).load_state_dict(load_file(tmp_path / "averaged.safetensors"))
    assert trainer.observation["val_averaged_loss"] == val_loss_of(averaged)
    assert_same(weights_of(trainer), by_hand().state_dict())


@pytest.mark.slow
def test_shards_are_switched_and_resume_exactly_and_the_wrong_nesting_is_refused(tmp_path):
    def nest_wrongly(trainer):
        with trainer.unsharded(), trainer.evaluating():
            pass

    def train():
        fit_free(strategy="fsdp", output=tmp_path, extensions=[sigterm_at(4)], validation={"trigger": "1 iteration"})
        found = [weights_of(fit_free(strategy="fsdp", output=output)) for output in (tmp_path, None)]
        with pytest.raises(kt.MisconfigurationException, match=r"in this order: `with trainer.evaluating\(\), "):
            fit_free(strategy="fsdp", extensions=[nest_wrongly])
        return found

    resumed, unbroken = on_ranks(train, 2)[0]
    assert_same([resumed, load_file(tmp_path / "model.safetensors")], [unbroken] * 2)
    assert_same(unbroken, by_hand().state_dict(), 1e-5)


class FragileAndFree(faults.Fragile):
    def make_optimizer(self):
        return KINDS["AdamW"](self.parameters())


@pytest.mark.slow
def test_a_survivor_of_a_kill_during_an_evaluation_hands_on_the_weights_of_training(tmp_path):
    witness = [{"type": f"{faulty_runs.HERE}:Witness"}]
    job = {"task": "tests.training.test_optimizer_modes:FragileAndFree", "epochs": 2, "extensions": witness}
    run = faulty_runs.run(tmp_path, "kill 1 evaluation 4", **job)
    assert (run.code, run.story()) == (0, [("WorkerKilled", 1, "Rescue", 4)]), run.printed

    def unbroken():
        faults.Now.trainer = trainer = kt.Trainer(FragileAndFree, batch_size=8, epochs=2)
        trainer.fit()
        return weights_of(trainer)

    assert_same(load_file(tmp_path / "out/model.safetensors"), on_ranks(unbroken, 2)[0])
