"""Things that people write in tasks, which a trainer can get wrong without a word."""

import argparse
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kubetrain as kt
from kubetrain.conformance.tasks import Adversaries
from tests.support.streams import Files
from tests.support.tasks import (
    Line,
    Noisy,
    assert_same,
    at,
    crash_at,
    fit,
    log_of,
    points,
    sigterm_at,
    weights_of,
    with_methods,
)


def rate(trainer):
    return trainer.optimizers[0].param_groups[0]["lr"]


def test_a_layer_that_overrides_train_is_told_when_training_goes_on():
    class Merging(nn.Linear):
        def train(self, mode=True):
            modes.append(mode)
            return super().train(mode)

    task, modes = Line(evaluates=True), []
    task.net = Merging(4, 1)
    fit(task, epochs=1)
    assert modes == [True, False, True, False, True]


def test_what_was_frozen_in_evaluation_mode_stays_so_and_a_pretrained_model_trains():
    task = Line()
    task.teacher = nn.Sequential(nn.Linear(1, 1), nn.Dropout()).requires_grad_(False).eval()
    task.norm, task.pretrained = nn.BatchNorm1d(1).eval(), nn.Sequential(nn.BatchNorm1d(1), nn.Dropout()).eval()
    fit(task)
    assert [each.training for each in (task.teacher[1], task.norm, *task.pretrained)] == [False, False, True, True]


def test_the_callers_random_numbers_go_on_as_if_no_trainer_had_run():
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(lambda: fit(Noisy, params={"evaluates": True}).validate()) == draws(lambda: None)


def test_apex_leaves_targets_whole_and_works_with_the_models_own_checkpointing():
    targets = []

    class Years(Line):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 1))

        def train_data(self):
            return [(inputs, torch.tensor(2019.0)) for inputs, _, _ in points(8)]

        def compute_loss(self, batch):
            targets.append(batch[1][0].item())
            return checkpoint(self.net, batch[0], use_reentrant=False).float().mean()

    assert_same(weights_of(fit(Years, precision="bf16", amp="apex")), weights_of(fit(Years)), 2e-2)
    assert set(targets) == {2019.0}


def test_a_plateau_scheduler_follows_val_loss_and_keeps_its_rate_when_the_run_grows(tmp_path):
    def make_scheduler(self, optimizer, iterations):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1, factor=0.5)

    task, settings = with_methods(make_scheduler=make_scheduler), {"params": {"evaluates": True}, "output": tmp_path}
    assert [rate(fit(task, epochs=epochs, **settings)) for epochs in (2, 3)] == [0.025, 0.0125]


def test_a_rate_that_an_extension_set_survives_more_epochs(tmp_path):
    fit(
        output=tmp_path,
        extensions=[kt.make_extension(at(2))(lambda t: t.optimizers[0].param_groups[0].update(lr=1e-3))],
    )
    assert rate(fit(output=tmp_path, epochs=3)) == 1e-3


def test_fitting_again_after_an_error_does_not_play_a_new_schedule_twice(tmp_path):
    fit(Noisy, output=tmp_path)
    errors = [RuntimeError()]

    def fail_once(trainer):
        if errors:
            raise errors.pop()

    trainer = kt.Trainer(Noisy, batch_size=8, epochs=3, output=tmp_path, extensions=[fail_once])
    with pytest.raises(RuntimeError):
        trainer.fit()
    trainer.fit()
    assert trainer.schedulers[0].last_epoch == trainer.iteration == 9


def test_layers_that_an_extension_unfroze_and_added_stay_so_after_a_resume(tmp_path):
    class Gradual(Noisy):
        def make_scheduler(self, optimizer, iterations):
            return None

        def make_optimizer(self):
            self.net[0].requires_grad_(False)
            return torch.optim.SGD(self.net[3].parameters(), 0.1, 0.9)

    @kt.make_extension(at(2))
    def thaw(trainer):
        trainer.optimizers[0].add_param_group({"params": trainer.task.net[0].requires_grad_().parameters(), "lr": 0.3})

    fit(Gradual, output=tmp_path, extensions=[thaw, sigterm_at(3)])
    assert_same(
        weights_of(fit(Gradual, output=tmp_path, extensions=[thaw])), weights_of(fit(Gradual, extensions=[thaw]))
    )


class Flexible(Line):
    def __init__(self, anything=None, kind="SGD", gamma=0.5, **others):
        super().__init__()
        self.kind, self.gamma = kind, gamma

    def make_optimizer(self):
        return getattr(torch.optim, self.kind)(self.parameters(), 0.1)

    def make_scheduler(self, optimizer, iterations):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, self.gamma)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"anything": nn.ReLU}, {"anything": nn.Sigmoid}),
        ({"anything": argparse.Namespace(drop=0.1)}, {"anything": argparse.Namespace(drop=0.5)}),
        ({"anything": torch.ones(3)}, {"anything": torch.zeros(3)}),
        ({"anything": np.arange(900)}, {"anything": np.arange(900)[::-1]}),
        ({"anything": [*range(900), 1]}, {"anything": [*range(900), 2]}),
        ({}, {"new": 1}),
    ],
    ids=range(6),
)
def test_strict_sees_a_change_in_any_kind_of_param(tmp_path, before, after):
    fit(Flexible, params=before, output=tmp_path)
    assert fit(Flexible, params=before, output=tmp_path).state == "FINISHED"
    with pytest.raises(kt.MisconfigurationException, match="holds another run: params"):
        fit(Flexible, params=after, output=tmp_path)


@pytest.mark.parametrize(("change", "named"), [({"kind": "Adam"}, 'was "SGD"'), ({"gamma": 0.9}, "gamma was 0.5")])
def test_another_optimizer_or_schedule_is_refused_or_else_takes_effect(tmp_path, change, named):
    fit(Flexible(), output=tmp_path, extensions=[sigterm_at(2)])
    with pytest.raises(kt.MisconfigurationException, match=named):
        fit(Flexible(**change), output=tmp_path)
    assert rate(fit(Flexible(**change), output=tmp_path, resume="allowChanges")) == pytest.approx(
        rate(fit(Flexible(**change)))
    )


def test_a_fault_in_the_test_set_loses_no_training(tmp_path):
    broken = with_methods(test_data=lambda self: [("not", "a", "sample")])
    with pytest.raises(AttributeError):
        fit(broken, output=tmp_path)
    trainer = fit(with_methods(test_data=lambda self: points(3)), output=tmp_path)
    assert (trainer.task.seen, len(log_of(tmp_path)), log_of(tmp_path)[-1]["test_index"]) == ([], 6, 1)


def test_a_plugin_connects_to_the_initial_weights_and_its_last_change_is_what_a_rerun_has(tmp_path):
    class Pruning(kt.Plugin):
        def connect(self, model, optimizers, schedulers):
            self.model, self.first = model, model.net.bias.detach().clone()

        def post_training(self):
            self.model.net.bias.data.zero_()

    first = fit(output=tmp_path / "first")
    for plugin in (fresh := Pruning(), Pruning()):
        assert fit(init_from=tmp_path / "first", output=tmp_path / "second", plugins=[plugin]).task.net.bias == 0
    assert_same(fresh.first, first.task.net.bias.detach())


def test_a_chain_of_streams_trains():
    assert fit(with_methods(train_data=lambda self: Files() + Files()), epochs=1).iteration == 5


def test_each_objective_gets_the_whole_batch_though_one_takes_it_apart():
    def critic_loss(self, batch):
        loss = Adversaries.critic_loss(self, batch)
        batch.clear()
        return loss

    assert_same(weights_of(fit(with_methods(Adversaries, critic_loss=critic_loss))), weights_of(fit(Adversaries)))


def having(**attributes):
    task = Line()
    for name, value in attributes.items():
        setattr(task, name, value)
    return task


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (having(loss_weight=0.5), r"Line.loss_weight is an attribute, and hides the Task method"),
        (having(val_data=points(3)), "Line.val_data is an attribute"),
        (having(net=nn.LazyLinear(1)), "is lazy.*Run one forward pass"),
        (with_methods(make_optimizer=lambda self: torch.optim.LBFGS(self.parameters())), "LBFGS"),
        (with_methods(make_scheduler=lambda self, *_: {"interval": "step"}), "one scheduler or None, not a dict"),
    ],
    ids=range(5),
)
def test_what_cannot_work_is_refused_in_plain_words(tmp_path, task, message):
    with pytest.raises(kt.MisconfigurationException, match=message):
        fit(task, output=tmp_path, extensions=[crash_at(1)])
