"""Tasks for job files."""

import os
import threading
from pathlib import Path
from signal import Signals

import torch
from torch import nn

import kubetrain as kt
from tests.support.tasks import Line, Noisy


class SignalledOnce(kt.Plugin):
    """Kills or freezes a rank in the middle of an iteration, while its peers wait for its gradients."""

    def __init__(self, rank: int, signal: str, after_steps: int):
        self.rank, self.signal, self.steps_left = rank, Signals[signal], after_steps

    def connect(self, model, *args, **kwargs):
        model.net.register_forward_pre_hook(self.maybe_signal)

    def post_optimizer_step(self, optimizer, optimizer_idx):
        self.steps_left -= 1

    def maybe_signal(self, *_):
        if not self.steps_left and int(os.environ["RANK"]) == self.rank and not Path("signalled").exists():
            Path("signalled").touch()
            os.kill(os.getpid(), self.signal)
            threading.Event().wait()  # The agent wakes a frozen worker to read its stack, and it must not go on.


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
