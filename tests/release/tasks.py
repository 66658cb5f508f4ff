"""The tasks of the stored outputs. A checkpoint names its task, so nothing here may be renamed or changed.

They use no matrix product and no transcendental function, whose last bits differ between processors. Those of
AdamW's square root still can.
"""

import os
import random
import signal

import numpy
import torch
from torch import nn

import kubetrain as kt


class Layer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(outputs, inputs) - 0.5), nn.Parameter(torch.zeros(outputs))

    def forward(self, hidden):
        return (hidden[:, None] * self.weight).sum(-1) + self.bias


def sample(number):
    """It draws from all three generators, so their seeds are part of what is pinned."""
    inputs = torch.tensor([number % 5, number % 7, number % 11]) / 8
    return inputs + (torch.rand(3) + random.random() + numpy.random.rand()) / 16, inputs.prod().view(1)


class Samples(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(int(index))


class Files(kt.ShardedStream):
    shards = 3

    def read(self, shard, cursor):
        for line in range(cursor or 0, 9 + 4 * shard):
            yield sample(100 * shard + line), line + 1


class Stored(kt.Task):
    def __init__(self, size: int | None = None):
        super().__init__()
        self.size, self.layers = size, nn.ModuleList([Layer(3, 5), Layer(5, 1)])
        self.register_buffer("centre", torch.zeros(3))

    def train_data(self):
        return Samples(self.size) if self.size else Files()

    def compute_loss(self, batch):
        inputs, targets = batch
        self.centre = (self.centre + inputs.mean(0)) / 2
        hidden = self.layers[0](inputs - self.centre).relu()
        return (self.layers[1](hidden * (torch.rand_like(hidden) > 0.2)) - targets).square().mean()

    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), 0.01)

    def make_scheduler(self, optimizer, iterations):
        return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.5, iterations)


class Interruption(kt.Plugin):
    """Ends the run after its seventh iteration, if the variable INTERRUPTION says how."""

    steps = 0

    def connect(self, model, optimizers, schedulers):
        pass

    def pre_optimizer_step(self, optimizer, optimizer_idx):
        self.steps += 1

    def train_step_context(self):
        if os.environ["RANK"] == "1" and (os.environ.get("INTERRUPTION"), self.steps) == ("signal", 6):
            os.kill(os.getpid(), signal.SIGTERM)
        if os.environ["RANK"] == "1" and (os.environ.get("INTERRUPTION"), self.steps) == ("error", 7):
            raise ValueError("an interruption")
        return super().train_step_context()
