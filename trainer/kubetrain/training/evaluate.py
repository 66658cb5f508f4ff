"""Evaluates a dataset, counting each sample exactly once."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

import torch

from kubetrain.data.batches import Batches
from kubetrain.data.order import Position
from kubetrain.plugins.plugin import hooks_named
from kubetrain.training.assembly import Assembly
from kubetrain.training.buffers import BufferCopy, saved_buffers
from kubetrain.training.passes import Passes
from kubetrain.training.stop import CutShort, StopVote
from kubetrain.training.task import defined
from kubetrain.training.whole_set_metrics import compute_over_ranks

PATIENCE_SECONDS = 2.0
"""After a signal, an evaluation goes on for at most this long. One that is cut short is done again on resume."""


def evaluate(parts: Assembly, batches: Batches, stage: str, stop: StopVote) -> dict[str, float]:
    """`stage` is "val" or "test", and starts each name in the result."""
    task, strategy = parts.task, parts.strategy
    passes = Passes(
        batches, strategy, defined(task, "loss_weight"), hooks_named(f"{stage}_step_context", parts.plugins)
    )
    losses = parts.evaluated_losses
    # The model that gets saved has rank 0's BatchNorm statistics, so that is the model to judge.
    strategy.share([getattr(module, name) for module, name in saved_buffers(task)])
    before_filler, started = BufferCopy(task), time.monotonic()
    epoch = batches.starting_at(Position(), lambda position: position.epoch > 0)
    try:
        with _in_evaluation_mode(parts.model), torch.no_grad(), contextlib.closing(epoch):
            for batch in epoch:
                place = ("forward", batch.end.iteration)
                for micro_batches in passes.plan(batch, at_least=0)[0]:
                    with contextlib.nullcontext() if micro_batches[0].weight else before_filler.undone():
                        for name, loss in losses.items():
                            strategy.evaluation_pass(partial(passes.forward, loss, name, micro_batches, place, 1.0))
                if strategy.world.any(stop.signalled and time.monotonic() - started > PATIENCE_SECONDS):
                    raise CutShort
        means, _ = passes.means.agree()
        if "loss" not in losses and means:
            means["loss"] = sum(means[name] for name in losses)
        means |= compute_over_ranks(task, passes.metrics, strategy.world)
    finally:
        passes.reset_metrics()
    return {f"{stage}_{name}": value for name, value in means.items()}


@contextlib.contextmanager
def _in_evaluation_mode(model: torch.nn.Module) -> Iterator[None]:
    """Each module gets its own mode back, for the user may have frozen some."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
