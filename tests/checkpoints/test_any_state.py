"""Random modules and optimizer states come back from a checkpoint and from a survivor as from `torch.save`."""

from random import Random

import pytest
import torch
from torch import nn

import kubetrain as kt
from tests.support.odd_values import TENSORS, any_value, dense, described, permuted, through_torch
from tests.support.rescues import rescued
from tests.support.tasks import Line, fit, sigterm_at

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STOP = 2


class Part(nn.Module):
    def __init__(self, random, earlier, depth):
        super().__init__()
        for number in range(random.randint(1, 2)):
            shape = [random.randint(1, 3) for _ in range(random.randint(0, 4))]
            dtype = random.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.complex64])
            is_tied = earlier and random.random() < 0.2
            earlier.append(
                random.choice(earlier) if is_tied else nn.Parameter(permuted(torch.randn(shape).to(dtype), random))
            )
            self.register_parameter(f"weight{number}", earlier[-1])
        self.register_buffer("constant", random.choice([*TENSORS.values()])(random))
        self.register_buffer(
            "calls", permuted(torch.zeros(2, 3, dtype=random.choice([torch.int16, torch.half])), random)
        )
        self.parts = nn.ModuleList(Part(random, earlier, depth - 1) for _ in range(random.randint(0, depth)))
        self.extra = 0

    def forward(self):
        self.calls += 1
        self.extra = any_value(Random(self.calls.sum().item() + len(described(self.extra))))
        own = sum((each.abs().float() - self.calls[0, 0].item()).square().sum() for each in self.parameters(False))
        return own + sum(part() for part in self.parts)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Hoarder(torch.optim.Optimizer):
    """Its momentum has strides and a type of its own, and it walks it in memory order, as fused kernels do."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            random = Random(group["seed"])
            group["seed"], group["kept"], self.state["wide"] = random.getrandbits(60), dense(random), any_value(random)
            for each in group["params"]:
                if not (slots := self.state[each]):
                    dtype = random.choice([each.dtype, torch.complex128 if each.is_complex() else torch.float64])
                    like = torch.zeros_like(each, dtype=dtype)
                    slots["momentum"] = random.choice([like, permuted(like, random)])
                in_memory = slots["momentum"].as_strided([each.numel()], [1]).mul_(0.9).add_(each.grad.flatten())
                each.sub_(in_memory.view(each.shape).to(each.dtype), alpha=0.01)
                slots["kept"] = any_value(random)


class Anything(Line):
    def __init__(self, seed: int):
        super().__init__()
        self.seed, self.root = seed, Part(Random(seed), [], 2)

    def compute_loss(self, batch):
        return super().compute_loss(batch) + self.root()

    def make_optimizer(self):
        parameters = Random(self.seed).sample([*self.parameters()], len([*self.parameters()]))
        return Hoarder([{"params": parameters[::2]}, {"params": parameters[1::2]}], {"lr": 0.01, "seed": self.seed})


def state_of(trainer):
    return [trainer.task.state_dict(), trainer.optimizers[0].state_dict()]


def lines_of(state):
    weights, optimizer = state
    slots = dict(
        sorted(optimizer["state"].items(), key=lambda item: str(item[0]))
    )  # The order of these is that of their first use.
    return described([weights, slots, optimizer["param_groups"]])


class Watch(kt.Extension):
    def initialize(self, trainer):
        self.at_start = lines_of(state_of(trainer))

    def __call__(self, trainer):
        if trainer.iteration == STOP:
            self.by_torch = lines_of(through_torch(state_of(trainer)))


@pytest.mark.parametrize("seed", range(12))
def test_a_resume_and_a_rescue_give_back_what_torch_save_would(tmp_path, seed):
    settings = {"params": {"seed": seed}, "epochs": None, "iterations": 4}
    unbroken = fit(Anything, extensions=[oracle := Watch()], **settings)
    fit(Anything, output=tmp_path / "out", extensions=[sigterm_at(STOP)], **settings)
    resumed = fit(Anything, output=tmp_path / "out", extensions=[of_resume := Watch()], **settings)
    survivor = rescued(Anything, tmp_path / "pod", STOP, extensions=[of_rescue := Watch()], **settings)
    assert of_resume.at_start == oracle.by_torch
    assert of_rescue.at_start == oracle.by_torch
    assert lines_of(state_of(resumed)) == lines_of(state_of(survivor)) == lines_of(state_of(unbroken))
    from_file = kt.Trainer(Anything, params={"seed": seed}, batch_size=8, iterations=1, init_from=tmp_path / "out")
    from_file.extend(
        kt.make_extension(initializer=lambda it: found.extend(described(it.task.state_dict())))(lambda _: 0)
    )
    found = []
    from_file.fit()
    assert found == described(unbroken.task.state_dict())
