"""`gather` between devices, and the host's copy of the weights during an optimizer's `eval()`."""

import pytest
import torch

from tests.support.devices import on_two_ranks
from tests.support.tasks import assert_same, fit, weights_of
from tests.training.test_gather import Pairs, but_val_loss, plainly


class Scaling(torch.optim.SGD):
    """Its two switches cancel only up to rounding."""

    is_training = True

    def train(self):
        self._switch(is_training=True, factor=1 / 0.7)

    def eval(self):
        self._switch(is_training=False, factor=0.7)

    def _switch(self, *, is_training, factor):
        for each in self.param_groups[0]["params"] if is_training != self.is_training else ():
            each.detach().mul_(factor)
        self.is_training = is_training


class Switched(Pairs):
    def make_optimizer(self):
        return Scaling(self.parameters(), 0.5)


@pytest.mark.slow
def test_a_gathering_loss_with_filler_equals_one_process_however_often_its_optimizer_is_switched(accelerator):
    def trained(strategy, trigger):
        settings = {"strategy": strategy, "validation": {"trigger": trigger}, "shuffle": False, "batch_size": 12}
        trainer = fit(Switched, params={"samples": 13}, accelerator=accelerator, **settings)
        return {name: each.cpu() for name, each in weights_of(trainer).items()}

    def train():
        return [[trained(name, trigger) for trigger in ("1 iteration", "1 hour")] for name in ("ddp", "fsdp")]

    for often, once in on_two_ranks(train)[0]:
        assert_same(often, once)
        assert_same(once, {name: 0.7 * each for name, each in but_val_loss(plainly(13)).items()}, 1e-4)
