"""Counts what an iteration costs."""

import itertools

import kubetrain as kt
from tests.support.tasks import Line

BUSY = {"micro_batch_size": 2, "gradient_clip": {"algorithm": "norm", "value": 0.1}, "precision": "fp16"}
LENGTH = {"params": {"size": 64}, "iterations": 6}


def per_iteration(count, task=Line, **settings):
    """What `count` grows by in each iteration but the first two, which set things up."""
    counts = {}

    class Counting(task):
        def compute_loss(self, batch):
            counts.setdefault(trainer.iteration, count())
            return super().compute_loss(batch)

    trainer = kt.Trainer(Counting, batch_size=8, **LENGTH, **settings)
    trainer.fit()
    return [after - before for before, after in itertools.pairwise(list(counts.values())[2:])]
