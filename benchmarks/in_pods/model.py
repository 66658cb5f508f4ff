"""The model of the cluster's benchmarks, and the record that each rank keeps of its iterations. Plain torch."""

import secrets
import tempfile
import time
from pathlib import Path

import torch
from torch import nn


def build_model():
    """Dropout, BatchNorm and Adam each have state that a careless restart would lose."""
    return nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 1))


def build_optimizer(parameters):
    return torch.optim.Adam(parameters, lr=1e-3)


def build_data():
    x = torch.randn(500, 16, generator=torch.Generator().manual_seed(1))
    return x, x.sin().sum(1, keepdim=True)


class Diary:
    """One line for each iteration: the time, its number, and a word that tells this pod from its replacement."""

    def __init__(self, folder, rank):
        name = Path(tempfile.gettempdir(), "pod")
        if not name.exists():
            name.write_text(secrets.token_hex(4))
        self.path, self.pod = Path(folder, f"rank-{rank}"), name.read_text() or "new"

    def note(self, iteration):
        with self.path.open("a") as file:
            file.write(f"{time.time()} {iteration} {self.pod}\n")


def build_stack():
    """With Adam's moments, 1.06 GB."""
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(21)))
