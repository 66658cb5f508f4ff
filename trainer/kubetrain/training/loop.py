"""The iterations. For each objective: forward and backward, the vote, and the step. Then the extensions."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.errors import NonFiniteError
from kubetrain.data.batches import Batch
from kubetrain.data.comparison import compare_batch
from kubetrain.data.seeds import derive, seed_device
from kubetrain.distributed.torch_internals import is_only_torch
from kubetrain.plugins.plugin import hooks_named, is_ours
from kubetrain.session.session import WorkerSession
from kubetrain.strategies.strategy import ELEMENTWISE, Forward, Gradients, Pass, parameters_of
from kubetrain.training.adapter import AnnouncedEpochs
from kubetrain.training.audit import Auditor
from kubetrain.training.buffers import BufferCopy
from kubetrain.training.determinism import FirstMicroBatchCounts
from kubetrain.training.micro_batches import prepare_for_less_memory
from kubetrain.training.passes import MicroBatch, Passes
from kubetrain.training.refusals import explain_failed_pass, explain_failed_step
from kubetrain.training.task import Objective

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

MOST_SKIPPED_IN_A_ROW = 10

log = logging.getLogger("kubetrain")


class Loop:
    def __init__(self, trainer: "Trainer", session: WorkerSession) -> None:
        parts = self._parts = trainer._parts
        self._trainer, self._extensions, self._strategy = trainer, trainer._extensions, parts.strategy
        self._session, self._progress = session, session.progress
        self._passes = Passes(parts, parts.train_batches, "train")
        is_summed = parts.strategy.is_deterministic
        self._averaged_over = 1 if is_summed else parts.strategy.make_topology().data_size
        self._first_counts = rule if is_summed and (rule := FirstMicroBatchCounts(parts.task)).is_needed else None
        self._before_step = hooks_named("pre_optimizer_step", parts.plugins)
        self._after_step = hooks_named("post_optimizer_step", parts.plugins)
        self._may_draw = (
            bool(parts.schedules.schedulers)
            or not all(map(is_ours, parts.plugins))
            or not all(map(_has_plain_parameters, parts.optimizers))
        )
        # The vote covers what came before the step. On shards, a step can hold collectives of its own.
        kinds = {type(optimizer).__name__ for optimizer in parts.optimizers}
        is_local = kinds.issubset(ELEMENTWISE) and not (self._before_step or self._after_step)
        self._confirms_steps = session.rescue and not parts.strategy.replicates_state and not is_local
        self._confirms_steps = self._confirms_steps or (session.rescue and parts.has_hooks("before_step", "after_step"))
        self._adapter = parts.adapter
        self._buffers = copy if (copy := BufferCopy(parts.task)).is_needed else None
        self._has_touched_buffers = False
        self._auditor: Auditor | None = None
        self._yet_to_step = set(range(len(parts.objectives)))

    def run(self) -> None:
        """Until the run's end, or a stop."""
        trainer, session, progress, extensions = self._trainer, self._session, self._progress, self._extensions
        is_end = self._parts.length.is_reached
        self._parts.check_can_train(progress.position)
        self._parts.optimizer_modes.train()
        session.start_clock()
        extensions.catch_up(trainer, session, is_last=is_end(progress.position))
        if session.is_stopping or progress.stopped:
            return
        with contextlib.closing(self._parts.train_batches) as data:
            batches: Any = AnnouncedEpochs(data, self._adapter) if self._adapter else data
            for batch in session.batches(batches, is_end):
                self._update(batch)
                is_last = is_end(batch.end)
                # What an extension asks for comes after the update's vote, and must not wait for another iteration.
                if extensions.run(trainer, is_last=is_last) or session.has_news:
                    extensions.vote(session)
                if session.is_stopping or is_last:
                    return

    def undo(self) -> None:
        """After an error before the first step: take back what the forward passes did."""
        self._passes.reset_metrics()
        if self._buffers and self._has_touched_buffers:
            self._buffers.put_back()

    def _discard_passes(self) -> None:
        self._passes.means.take(0.0)
        self.undo()

    def _update(self, batch: Batch) -> None:
        session, strategy, meter = self._session, self._strategy, self._progress.meter
        started, iteration, losses, skipped_losses = time.monotonic(), batch.end.iteration, [], []
        if meter.gradient_norms:
            meter.gradient_norms.clear()
        plan, weight, *_ = self._passes.plan(batch)
        if self._adapter:
            self._adapter.before_passes(batch, partial(self._passes.first_micro_batch, batch))
        for index, objective in enumerate(self._parts.objectives):
            if not plan or iteration % objective.every:
                continue
            if meter.wants_audit and meter.iterations:  # A loss may do more in its first call than in any other.
                self._auditor = self._auditor or Auditor(self._parts, session, self._extensions, self._discard_passes)
                run = partial(self._forward_backward, index, objective, weight)
                not_finite, norm, used = self._auditor(run, batch, plan)
            else:
                not_finite, norm, used = self._forward_backward(index, objective, weight, batch, plan)
            if (strays := self._parts.strays.get(index)) and strays.reached:
                not_finite = 1.0  # So the vote tells all ranks, and a sound iteration needs no other collective.
            verdict = session.commit(
                self._passes.means, not_finite=not_finite, used=used, path=strategy.call_digest, samples=batch.digest
            )
            if strays and verdict.not_finite:
                strays.refuse_if_reached(strategy)
            if verdict.samples_differ:
                compare_batch(strategy.world, self._parts.train_batches, batch)
            if strategy.after_vote(verdict) and norm is not None:
                # The zeros of unused parameters change the order of the norm's sum, and so its last bit.
                norm = strategy.gradient_norm(objective.optimizer)
                strategy.world.confirm_device_collectives()
            session.is_whole = False
            losses.append(loss := verdict.means[objective.name])
            # What the step, plugins and schedulers draw must be the same on all ranks, or they would drift apart.
            if self._may_draw or not is_only_torch(objective.optimizer):
                seed_device(derive(self._parts.settings.seed, "step", iteration, index), strategy.device)
            if math.isfinite(loss) and not verdict.not_finite:
                self._step(index, objective, norm)
            else:
                strategy.skip(objective.optimizer)
                if self._buffers:
                    self._buffers.put_back()
                skipped_losses.append(loss)
        session.is_whole = self._has_touched_buffers = False
        self._passes.reset_metrics()
        if losses:
            self._progress.observation.unread["loss"] = sum(losses)
            self._count(skipped_losses, iteration)
        if self._adapter:
            self._adapter.after_step(batch)
        elif self._parts.schedules.schedulers:
            self._parts.schedules.after_iteration()
        if self._confirms_steps:
            strategy.world.confirm_device_collectives()
        session.advance(batch.end, sum(batch.lengths or [batch.draw.size]), weight)
        meter.update_seconds += time.monotonic() - started

    def _forward_backward(
        self,
        index: int,
        objective: Objective,
        weight: float,
        batch: Batch,
        plan: list[list[MicroBatch]],
        watch: Callable[[Forward], Tensor] | None = None,
    ) -> Gradients:
        strategy, loss_scale = self._strategy, self._loss_scale()
        strategy.clear_gradients(objective.optimizer)
        if self._buffers:
            self._buffers.take()
            self._has_touched_buffers = True
        # The strategy averages over the ranks, and we want the weighted sum.
        scale, place = self._averaged_over * loss_scale / weight, ("forward", batch.end.iteration, index)
        forward = partial(self._passes.forward, objective.loss, objective.name, batch)
        passes: list[Pass] = [(self._passes.context(each), partial(forward, each, place, scale)) for each in plan]
        if watch:
            passes[0] = passes[0][0], partial(watch, passes[0][1])
        if self._first_counts:
            passes = self._first_counts.around(passes, has_first=strategy.world.rank == plan[0][0].number == 0)
        wants_norm = self._progress.meter.gradient_norms is not None
        try:
            gradients = strategy.forward_backward(passes, objective.optimizer, loss_scale, wants_norm=wants_norm)
        except Exception as error:
            prepare_for_less_memory(self._parts, self._parts.train_batches.layout)
            explain_failed_pass(error)
            raise
        if self._buffers:
            self._buffers.share(strategy)  # Before the vote, so that any rank has the whole of this iteration.
        return gradients

    def _step(self, index: int, objective: Objective, norm: Tensor | None) -> None:
        if self._adapter and self._adapter.has_hooks("before_step"):
            self._adapter.before_step(objective.optimizer)
            norm = None if norm is None else self._strategy.gradient_norm(objective.optimizer)  # It may have changed.
        if (norms := self._progress.meter.gradient_norms) is not None and norm is not None:
            norms[objective.name] = norm
        self._strategy.clip(objective.optimizer, norm)
        for hook in self._before_step:
            hook(objective.optimizer, index)
        try:
            self._strategy.step(objective.optimizer)
        except Exception as error:
            explain_failed_step(error, objective.optimizer)
            raise
        if index in self._yet_to_step:
            self._yet_to_step.remove(index)
            self._session.is_check_due = True
        for hook in self._after_step:
            hook(objective.optimizer, index)

    def _loss_scale(self) -> float:
        loss_scale = self._strategy.precision.loss_scale
        return loss_scale.value if loss_scale else 1.0

    def _count(self, skipped_losses: list[float], iteration: int) -> None:
        progress, loss_scale = self._progress, self._strategy.precision.loss_scale
        # An overflow under a finite loss is how fp16 finds its scale, and no sign of divergence.
        is_overflow = self._loss_scale() > 1 and all(map(math.isfinite, skipped_losses))
        if loss_scale:
            loss_scale.update(finite=not skipped_losses)
        if not skipped_losses:
            progress.skipped_in_a_row = 0
            return
        progress.skipped += 1
        progress.observation["skipped_iterations"] = progress.skipped
        if is_overflow:
            return
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise NonFiniteError(
                f"The loss or the gradients were non-finite (NaN or inf) in {progress.skipped_in_a_row} iterations "
                f"in a row, up to iteration {iteration}. Lower the learning rate, or check the data."
            )
        if progress.skipped_in_a_row == 1 and self._strategy.world.rank == 0:
            log.warning(f"Skipped iteration {iteration}: its loss or gradients were non-finite.")


def _has_plain_parameters(optimizer: Optimizer) -> bool:
    """A subclass can run code of its own inside torch's step, such as stochastic rounding."""
    return all(type(each) in (Tensor, nn.Parameter) for each in parameters_of(optimizer))
