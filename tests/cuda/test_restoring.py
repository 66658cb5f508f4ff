"""A checkpoint's way back onto a device, on two ranks."""

import pytest
import torch

import kubetrain as kt
from kubetrain.state import store
from tests.support.devices import on_two_ranks
from tests.support.tasks import Noisy, assert_same, fit, sigterm_at, weights_of


class Fused(Noisy):
    """On a GPU, a fused optimizer counts its steps there too."""

    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), self.lr, fused=True)


@pytest.mark.parametrize(
    ("task", "strategy", "options"),
    [
        (Fused, "ddp", {}),
        (Fused, "fsdp", {"metaInit": True}),
        (Noisy, "fsdp", {"cpuOffload": True}),
    ],
    ids=["ddp", "meta", "offloaded"],
)
def test_a_resume_in_many_boxes_ends_with_the_same_weights_and_average(accelerator, task, strategy, options, tmp_path):
    def leg(*extensions, **output):
        average = kt.WeightAverage(0.5)
        settings = {"strategy": strategy, "strategy_options": options, "params": {"adam": True, "evaluates": True}}
        trainer = fit(task, accelerator=accelerator, extensions=[average, *extensions], **settings, **output)
        with average.applied(trainer):
            averaged = weights_of(trainer)
        return [{name: each.cpu() for name, each in own.items()} for own in (weights_of(trainer), averaged)]

    def train():
        store.BOX_BYTES = 24
        leg(sigterm_at(2), output=tmp_path)
        return leg(output=tmp_path), leg()

    for resumed, unbroken in on_two_ranks(train):
        assert_same(resumed, unbroken)
