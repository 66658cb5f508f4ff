"""Runs that keep snapshots with no agent. Files stand for its memory, and a fault is an error on all ranks at once."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from torch import nn

import kubetrain as kt
from kubetrain.session.snapshots import taking
from kubetrain.session.snapshots.limits import TimeBudget
from tests.support.rescues import handing_on_to
from tests.support.tasks import Noisy, assert_same, crash_at, weights_of


def slots_of(folder, rank):
    """Files that stand for the memory of that rank's agent."""
    paths = [folder / f"slot-{rank}-{number}" for number in range(6)]
    for path in paths:
        path.touch()
    return paths


@contextlib.contextmanager
def keeping_snapshots(folder, share=1e6, most_seconds=1e6):
    """After each iteration by default, and of any state. What a survivor hands on is lost, as if all were killed."""
    with (
        tempfile.TemporaryDirectory() as lost,
        handing_on_to(Path(lost), slots_of(folder, os.getenv("RANK", "0"))),
        mock.patch.multiple(TimeBudget, share=share, most_seconds=most_seconds),
        mock.patch.object(taking, "LARGE_BYTES", 0),
    ):
        yield


class Wide(Noisy):
    """Its weights are large enough to be shared out among replicas, and BatchNorm's statistics differ by rank."""

    def __init__(self):
        super().__init__(size=48, adam=True)
        layers = nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Dropout(0.3), nn.Linear(300, 6), nn.Linear(6, 1)
        self.net = nn.Sequential(*layers)

    def tensor_parallel_plan(self):
        return {"net.0": "colwise_gather_output", "net.3": "rowwise_split_input"}


def trainer_for(task=Wide, *, crash=None, extensions=(), **settings):
    extensions = [kt.WeightAverage(decay=0.5), *extensions, *([crash_at(crash)] if crash else [])]
    return kt.Trainer(task, **{"batch_size": 12, "iterations": 7, "strategy": "fsdp"} | settings, extensions=extensions)


def crash(folder, iteration, budget=(), **settings):
    """That iteration has stepped, so the snapshot before it is whole."""
    trainer = trainer_for(crash=iteration, **settings)
    with keeping_snapshots(folder, *budget), pytest.raises(RuntimeError, match="crash"):
        trainer.fit()
    trainer.strategy.world.barrier()
    return trainer


def lose(folder, *ranks):
    if (rank := int(os.environ["RANK"])) in ranks:
        for path in slots_of(folder, rank):
            os.truncate(path, 0)


def go_on(folder, **settings):
    """Where it went on from. It must end with the weights of an unbroken run."""
    trainer, unbroken = trainer_for(**settings), trainer_for(**settings | {"output": None, "checkpoint": None})
    with keeping_snapshots(folder):
        trainer.fit()
    unbroken.fit()
    assert_same(weights_of(trainer), weights_of(unbroken))
    resumed = trainer.progress.meter.resumed
    return resumed and (resumed.source, resumed.iteration)
