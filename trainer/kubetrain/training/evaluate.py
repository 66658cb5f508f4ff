"""Evaluates a dataset, counting each sample exactly once."""

import time
from functools import partial

import torch

from kubetrain.api.link import pulse
from kubetrain.data.batches import Batches
from kubetrain.data.order import Position
from kubetrain.distributed.vote import Ballot, vote
from kubetrain.session.stop import CutShort, Stop
from kubetrain.strategies.strategy import saved_buffers
from kubetrain.training.assembly import Assembly
from kubetrain.training.modes import evaluating
from kubetrain.training.passes import Passes
from kubetrain.training.whole_set_metrics import compute_over_ranks

PATIENCE_SECONDS = 2.0
"""After a signal, an evaluation goes on for at most this long. One that is cut short is done again on resume."""


@pulse.slow()
def evaluate(parts: Assembly, batches: Batches, stage: str, stop: Stop) -> dict[str, float]:
    """`stage` is "val" or "test", and starts each name in the result."""
    task, strategy = parts.task, parts.strategy
    passes, losses, started = Passes(parts, batches, stage), parts.evaluated_losses, time.monotonic()
    strategy.share_confirmed(saved_buffers(task))  # Rank 0's get saved, so they are the ones to judge.
    try:
        with evaluating(parts.model), torch.no_grad():
            for batch in batches.starting_at(Position(), lambda position: position.epoch > 0):
                place = ("forward", batch.end.iteration)
                for micro_batches in passes.plan(batch)[0]:
                    with passes.context(micro_batches):
                        for name, loss in losses.items():
                            forward = partial(passes.forward, loss, name, batch, micro_batches, place, 1.0)
                            strategy.evaluation_pass(forward)
                pulse.tick()
                is_overdue = stop.signalled and time.monotonic() - started > PATIENCE_SECONDS
                strategy.accept(verdict := vote(strategy.world, Ballot(signal=is_overdue, path=strategy.path)))
                if verdict.signal:
                    raise CutShort
        means = vote(strategy.world, Ballot(), passes.means).means
        if "loss" not in losses and means:
            means["loss"] = sum(means[name] for name in losses)
        means |= compute_over_ranks(task, passes.metrics, strategy)
    finally:
        passes.reset_metrics()
    return {f"{stage}_{name}": value for name, value in means.items()}
