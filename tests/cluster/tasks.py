"""Tasks and a script for the cluster tests. They reach the pods in a ConfigMap."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import kubetrain as kt


def _is_told(word):
    """Once for each time that a test makes the file."""
    told = Path("/tmp", word).exists()
    if told:
        Path("/tmp", word).unlink()
    return told


def wait_for_ever():
    while True:
        time.sleep(1)


class Line(kt.Task):
    """A small regression under SGD, with dropout. `pause` slows it, and files in /tmp make it misbehave."""

    def __init__(self, pause: float = 0.0):
        super().__init__()
        self.pause = pause
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))

    def train_data(self):
        x = torch.randn(240, 8, generator=torch.Generator().manual_seed(1))
        return TensorDataset(x, x.sum(1, keepdim=True))

    def tokens_in_batch(self, batch):
        return len(batch[0])

    def compute_loss(self, batch):
        time.sleep(0 if Path("/tmp/hurry").exists() else self.pause)
        if _is_told("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if _is_told("hang"):
            wait_for_ever()
        if _is_told("hog"):
            self.hoard = [torch.ones(2**24) for _ in range(64)]
        _is_told("ping")
        x, y = batch
        kt.report(largest_input=x.max())
        return nn.functional.mse_loss(self.net(x), y)

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class Poisoned(Line):
    """Unshuffled and in batches of 24, iteration 10 has the sample that makes rank 1 raise."""

    def compute_loss(self, batch):
        if torch.equal(batch[0][-1], self.train_data()[239][0]):
            raise ValueError("the last sample is cursed")
        return super().compute_loss(batch)


class OnABadNode(Line):
    """From its third pass on, a worker on that node raises."""

    def __init__(self, node: str, error: str):
        super().__init__()
        self.error, self.passes = error if os.environ["KUBETRAIN_NODE"] == node else None, 0

    def compute_loss(self, batch):
        self.passes += 1
        if self.error and self.passes >= 3:
            raise RuntimeError(self.error)
        return super().compute_loss(batch)


class _Megabytes(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(50_000_000 // 4)


class LargeBatches(kt.Task):
    """Four samples make a batch of 200 MB."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def train_data(self):
        return _Megabytes()

    def compute_loss(self, batch):
        kt.report(shared_megabytes=batch.is_shared() * batch.nbytes / 1e6, threads=torch.get_num_threads())
        return batch[:, 0].mean() * self.scale

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":  # As torchrun's script.
    torch.distributed.init_process_group("gloo")
    total = torch.tensor(int(os.environ["RANK"]) + 1)
    torch.distributed.all_reduce(total)
    print(f"sum {total.item()}")
    while sys.argv[1:] == ["for ever"]:
        torch.distributed.barrier()
        time.sleep(0.2)
    torch.distributed.destroy_process_group()
