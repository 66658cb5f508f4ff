"""A checkpoint's way back onto a device, on two ranks."""

import pytest
import torch
from torch import nn

import kubetrain as kt
from kubetrain.state import store
from tests.support.devices import on_two_ranks
from tests.support.odd_values import Codes
from tests.support.tasks import Line, Noisy, assert_same, fit, sigterm_at, weights_of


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


class Offloading(torch.optim.Optimizer):
    """Keeps one moment on the host, one in tenths on the device, and one with its dimensions turned."""

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            if not (slots := self.state[each]):
                slots["on host"] = torch.zeros_like(each, device="cpu", dtype=torch.float64)
                slots["tenths"] = Codes(torch.zeros_like(each, dtype=torch.int8))
                slots["turned"] = each.new_zeros(each.shape[::-1]).permute(*reversed(range(each.ndim)))
            slots["on host"].mul_(0.5).add_(each.grad.cpu())
            slots["tenths"].copy_(slots["tenths"] * 0.5 + each.grad)
            in_memory = slots["turned"].as_strided([each.numel()], [1]).mul_(0.5).add_(each.grad.flatten())
            each.sub_(slots["on host"].to(each) + slots["tenths"] + in_memory.view(each.shape), alpha=0.01)


class Odd(Line):
    def __init__(self, offloads: bool):
        super().__init__()
        self.offloads, self.scale = offloads, None
        layers = nn.Linear(4, 48), nn.Unflatten(1, (3, 4, 4)), nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 1)
        self.net = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.register_buffer("ring", torch.eye(4).roll(1, 0).to_sparse_csr())

    def compute_loss(self, batch):
        self.scale = torch.maximum(batch[0].amax(0), batch[0].new_ones(4) if self.scale is None else self.scale)
        return super().compute_loss([(self.ring @ batch[0].T).T / self.scale, *batch[1:]])

    def make_optimizer(self):
        return Offloading(self.parameters(), {}) if self.offloads else torch.optim.AdamW(self.parameters(), fused=True)

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


def test_odd_state_comes_back_to_where_and_how_it_lay(accelerator, tmp_path):
    def leg(offloads, *extensions, **settings):
        trainer = fit(Odd, params={"offloads": offloads}, accelerator=accelerator, extensions=extensions, **settings)
        return [trainer.task.scale.cpu(), *(each.detach().cpu() for each in trainer.task.parameters())]

    def train(offloads):
        torch.use_deterministic_algorithms(True, warn_only=True)
        leg(offloads, sigterm_at(2), output=(output := tmp_path / str(offloads)))
        found = leg(offloads, output=output), leg(offloads)
        leg(offloads, init_from=output, epochs=1)
        return found

    for resumed, unbroken in on_two_ranks(lambda: [train(False), train(True)])[0]:
        assert_same(resumed, unbroken)
