"""Tasks and extensions that many tests share."""

import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import kubetrain as kt


def points(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.sum(-1, keepdim=True).sin(), torch.arange(count))


class Line(kt.Task):
    """Least squares. `seen` has the indices of each training micro-batch."""

    def __init__(self, size: int = 20, lr: float = 0.1, evaluates: bool = False):
        super().__init__()
        self.size, self.lr, self.evaluates = size, lr, evaluates
        self.net = nn.Linear(4, 1)
        self.seen = []

    def train_data(self):
        return points(self.size)

    def val_data(self):
        return points(7, seed=1) if self.evaluates else None

    def test_data(self):
        return points(5, seed=2) if self.evaluates else None

    def compute_loss(self, batch):
        if self.training:
            self.seen.append(batch[2].tolist())
        kt.report(index=batch[2].float().mean())
        return (self.net(batch[0]) - batch[1]).square().mean()

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class Augmented(Dataset):
    """Draws from all three generators."""

    def __init__(self, size):
        self.points = points(size)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, target, number = self.points[index]
        return inputs + 0.1 * (torch.randn(4) + random.random() + float(np.random.rand())), target, number


class Noisy(Line):
    """Augmentation, dropout and a schedule: all that a resume can get wrong."""

    def __init__(self, size: int = 20, lr: float = 0.05, adam: bool = False, evaluates: bool = False):
        super().__init__(size, lr, evaluates)
        self.adam = adam
        self.net = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Dropout(0.3), nn.Linear(9, 1))

    def train_data(self):
        return Augmented(self.size)

    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), self.lr) if self.adam else super().make_optimizer()

    def make_scheduler(self, optimizer, iterations):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)


def at(iteration):
    return lambda trainer: trainer.iteration == iteration


def sigterm_at(iteration, rank=0):
    @kt.make_extension(trigger=at(iteration))
    def sigterm(trainer):
        if trainer.rank == rank:
            os.kill(os.getpid(), signal.SIGTERM)

    return sigterm


def crash_at(iteration):
    @kt.make_extension(trigger=at(iteration))
    def crash(trainer):
        raise RuntimeError("crash")

    return crash


def fit(task=Line, **settings):
    trainer = kt.Trainer(task, **({"batch_size": 8, "epochs": 2} | settings))
    trainer.fit()
    return trainer


def weights_of(trainer):
    with trainer.unsharded():
        return {name: value.detach().clone() for name, value in trainer.task.state_dict().items()}


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def log_of(output):
    return [json.loads(line) for line in Path(output, "log.jsonl").read_text().splitlines()]


def status_of(output):
    return json.loads(Path(output, "status.json").read_text())


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def with_methods(base=Line, **methods):
    return type(base.__name__, (base,), methods)
