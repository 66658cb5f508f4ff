"""Tasks for job files."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

import kubetrain as kt
from tests.support.tasks import Line, Noisy


class KilledOnce(kt.Plugin):
    """Kills a rank in the middle of an iteration, while its peers wait for its gradients."""

    def __init__(self, rank: int, after_steps: int):
        self.rank, self.steps_left = rank, after_steps

    def connect(self, model, *args, **kwargs):
        model.net.register_forward_pre_hook(self.maybe_die)

    def post_optimizer_step(self, optimizer, optimizer_idx):
        self.steps_left -= 1

    def maybe_die(self, *_):
        if not self.steps_left and int(os.environ["RANK"]) == self.rank and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Normalised(Noisy):
    def __init__(self):
        super().__init__(size=24, adam=True, evaluates=True)
        self.net.insert(1, nn.BatchNorm1d(9))


class Embedded(Line):
    """Sparse gradients beside dense ones of two types."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 1, sparse=True)
        self.offset = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))

    def compute_loss(self, batch):
        return (self.net(batch[0]) + self.table(batch[2]) - batch[1]).square().mean() + self.offset.sum()

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.125)
