"""One iteration's update: for each objective, accumulate, reduce, unscale, check, clip and step."""

import logging
import math
import time
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.errors import NonFiniteError
from kubetrain.data.batches import Batch
from kubetrain.data.seeds import derive, seed_device
from kubetrain.distributed.torch_internals import is_only_torch
from kubetrain.plugins.plugin import hooks_named, is_ours
from kubetrain.strategies.strategy import Gradients, parameters_of
from kubetrain.training.assembly import Assembly
from kubetrain.training.buffers import BufferCopy
from kubetrain.training.passes import MicroBatch, Passes
from kubetrain.training.run import Run
from kubetrain.training.stop import StopVote
from kubetrain.training.task import Objective

MOST_SKIPPED_IN_A_ROW = 10

log = logging.getLogger("kubetrain")


def _has_plain_parameters(optimizer: Optimizer) -> bool:
    """A subclass can run code of its own inside torch's step, such as stochastic rounding."""
    return all(type(each) in (Tensor, nn.Parameter) for each in parameters_of(optimizer))


class Update:
    def __init__(self, parts: Assembly, run: Run, stop: StopVote) -> None:
        self._parts, self._run, self._stop, self._strategy = parts, run, stop, parts.strategy
        self._passes = Passes(parts, parts.train_batches, "train")
        self._before_step = hooks_named("pre_optimizer_step", parts.plugins)
        self._after_step = hooks_named("post_optimizer_step", parts.plugins)
        self._may_draw = (
            bool(parts.schedules.schedulers)
            or not all(map(is_ours, parts.plugins))
            or not all(map(_has_plain_parameters, parts.optimizers))
        )
        self._before_objective = BufferCopy(parts.task)
        self._has_touched_buffers = False
        self._clock_start = time.monotonic() - run.counts.elapsed
        self._elapsed = run.counts.elapsed

    def __call__(self, batch: Batch) -> None:
        started, iteration, skipped_losses = time.monotonic(), batch.end.iteration, []
        if norms := self._run.meter.gradient_norms:
            norms.clear()
        passes, weight = self._passes.plan(batch)
        losses = []
        for index, objective in enumerate(self._parts.objectives):
            if passes and iteration % objective.every == 0:
                gradients = self._forward_backward(index, objective, batch, passes, weight)
                loss, is_finite, norm = self._commit(objective, gradients)
                self._run.is_torn = True
                losses.append(loss)
                # What the step, plugins and schedulers draw must be the same on all ranks, or they would drift apart.
                if self._may_draw or not is_only_torch(objective.optimizer):
                    seed_device(derive(self._parts.settings.seed, "step", iteration, index), self._strategy.device)
                if is_finite:
                    self._step(index, objective, norm)
                else:
                    self._strategy.skip(objective.optimizer)
                    self._before_objective.put_back()
                    skipped_losses.append(loss)
        self._run.is_torn, self._has_touched_buffers = True, False
        self._passes.reset_metrics()
        if losses:
            self._run.observation.unread["loss"] = sum(losses)
            self._count(skipped_losses, iteration)
        self._parts.schedules.after_iteration()
        self._run.end_iteration(batch.end, batch.draw.size, weight, self._elapsed)
        self._run.meter.update_seconds += time.monotonic() - started

    def undo(self) -> None:
        """After an error before the first step: take back what the forward passes did."""
        self._passes.reset_metrics()
        if self._has_touched_buffers:
            self._before_objective.put_back()

    def _forward_backward(
        self, index: int, objective: Objective, batch: Batch, plan: list[list[MicroBatch]], weight: float
    ) -> Gradients:
        strategy, loss_scale = self._strategy, self._loss_scale()
        strategy.clear_gradients(objective.optimizer)
        self._before_objective.take()
        self._has_touched_buffers = True
        # The strategy averages over the ranks, and we want the weighted sum.
        scale, place = strategy.topology.data_size * loss_scale / weight, ("forward", batch.end.iteration, index)
        forward = partial(self._passes.forward, objective.loss, objective.name, batch)
        passes = [(self._passes.context(each), partial(forward, each, place, scale)) for each in plan]
        wants_norm = self._run.meter.gradient_norms is not None
        gradients = strategy.forward_backward(passes, objective.optimizer, loss_scale, wants_norm=wants_norm)
        self._before_objective.share(strategy)  # Before the step, so that any rank has the whole of this iteration.
        return gradients

    def _commit(self, objective: Objective, gradients: Gradients) -> tuple[float, bool, Tensor | None]:
        strategy, (not_finite, norm, used) = self._strategy, gradients
        fields = {"not_finite": not_finite, "used": used, "path": strategy.path}
        clock = time.monotonic() - self._clock_start
        verdict = self._stop.vote(strategy.world, self._passes.means, clock=clock, **fields)
        if strategy.accept(verdict) and norm is not None:
            # The zeros of unused parameters change the order of the norm's sum, and so its last bit.
            norm = strategy.gradient_norm(objective.optimizer)
            strategy.world.confirm_device_collectives()
        self._elapsed, loss = verdict.clock, verdict.means[objective.name]
        self._run.observation.unread.update(verdict.means)
        return loss, not verdict.not_finite and math.isfinite(loss), norm

    def _step(self, index: int, objective: Objective, norm: Tensor | None) -> None:
        if (norms := self._run.meter.gradient_norms) is not None and norm is not None:
            norms[objective.name] = norm
        self._strategy.clip(objective.optimizer, norm)
        for hook in self._before_step:
            hook(objective.optimizer, index)
        self._strategy.step(objective.optimizer)
        for hook in self._after_step:
            hook(objective.optimizer, index)

    def _loss_scale(self) -> float:
        loss_scale = self._strategy.precision.loss_scale
        return loss_scale.value if loss_scale else 1.0

    def _count(self, skipped_losses: list[float], iteration: int) -> None:
        run, loss_scale = self._run, self._strategy.precision.loss_scale
        # An overflow under a finite loss is how fp16 finds its scale, and no sign of divergence.
        is_overflow = self._loss_scale() > 1 and all(map(math.isfinite, skipped_losses))
        if loss_scale:
            loss_scale.update(finite=not skipped_losses)
        if not skipped_losses:
            run.skipped_in_a_row = 0
            return
        run.skipped += 1
        run.observation["skipped_iterations"] = run.skipped
        if is_overflow:
            return
        run.skipped_in_a_row += 1
        if run.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise NonFiniteError(
                f"The loss or the gradients were non-finite (NaN or inf) in {run.skipped_in_a_row} iterations "
                f"in a row, up to iteration {iteration}. Lower the learning rate, or check the data."
            )
        if run.skipped_in_a_row == 1 and self._strategy.world.rank == 0:
            log.warning(f"Skipped iteration {iteration}: its loss or gradients were non-finite.")
