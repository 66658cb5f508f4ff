import contextlib
import copy

import pytest
import torch

import kubetrain as kt
from kubetrain.plugins.precision import Precision
from tests.support.tasks import Line, assert_same, fit, weights_of


class Tracer(kt.Plugin):
    def __init__(self):
        self.events = []

    def connect(self, model, optimizers, schedulers):
        self.events.append(("connect", type(model).__name__, len(optimizers), len(schedulers)))

    def pre_training(self):
        self.events.append("pre_training")

    def post_training(self):
        self.events.append("post_training")

    def pre_optimizer_step(self, optimizer, optimizer_idx):
        self.events.append(f"pre_step {optimizer_idx}")

    def post_optimizer_step(self, optimizer, optimizer_idx):
        self.events.append(f"post_step {optimizer_idx}")

    @contextlib.contextmanager
    def around(self, name):
        self.events.append(name)
        yield

    def train_step_context(self):
        return self.around("train")

    def val_step_context(self):
        return self.around("val")

    def test_step_context(self):
        return self.around("test")


class Replacing(kt.Plugin):
    def __init__(self, replace):
        self.replace = replace

    def connect(self, model, optimizers, schedulers):
        return self.replace(model, optimizers, schedulers)


def test_only_connect_is_abstract_and_strategies_and_precisions_are_plugins():
    assert kt.Plugin.__abstractmethods__ == {"connect"}
    assert issubclass(kt.Strategy, kt.Plugin)
    assert issubclass(Precision, kt.Plugin)


def test_the_hooks_come_in_order_with_a_context_for_each_micro_batch():
    tracer = Tracer()
    trainer = fit(params={"evaluates": True}, iterations=1, micro_batch_size=4, plugins=[tracer])
    assert tracer.events == [
        ("connect", "Line", 1, 0),
        *("pre_training", "train", "train", "pre_step 0", "post_step 0"),
        *("val", "val", "test", "test", "post_training"),
    ]
    trainer.validate()
    assert tracer.events[-3:] == ["post_training", "val", "val"]


def test_a_plugins_optimizer_and_scheduler_are_used_instead():
    def replace(model, optimizers, schedulers):
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
        return model, [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)]

    assert_same(weights_of(fit(plugins=[Replacing(replace)])), weights_of(fit(params={"lr": 0.01})))


def test_a_plugins_model_is_trained_instead():
    def replace(model, optimizers, schedulers):
        twin = copy.deepcopy(model)
        return twin, [twin.make_optimizer()], []

    task = Line()
    trainer = fit(task, plugins=[Replacing(replace)])
    assert (task.seen, len(trainer.task.seen)) == ([], 6)


def test_a_wrapper_runs_the_loss_and_stays_out_of_the_keys():
    class Doubled(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def compute_loss(self, batch):
            return 2 * self.inner.compute_loss(batch)

    wrapped = fit(params={"lr": 0.05}, plugins=[Replacing(lambda model, *rest: (Doubled(model), *rest))])
    assert_same(weights_of(wrapped), weights_of(fit()), 1e-6)


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (object(), "is not an instance of kubetrain.Plugin"),
        ({"type": "Tracer"}, "write module:Name"),
        ({"type": "kubetrain:Plugin"}, "must define connect"),
        ({"type": "tests.training.test_plugins:Tracer", "options": {"x": 1}}, "Tracer has no such parameter"),
        (Replacing(lambda model, *_: (model, [], [])), "returned 0 optimizers"),
        (Replacing(lambda model, *rest: (torch.nn.Identity(), *rest)), "no compute_loss"),
    ],
)
def test_a_bad_plugin_is_refused(plugin, message):
    with pytest.raises(kt.MisconfigurationException, match=message):
        fit(plugins=[plugin])
