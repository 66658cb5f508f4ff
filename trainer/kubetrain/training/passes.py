"""Runs a batch's micro-batches through a loss function, each with its weight and its own random draws."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.batches import Batch, Batches
from kubetrain.data.comparison import compare_twins
from kubetrain.data.seeds import derive, seed_device, seed_host
from kubetrain.data.transfer import transfer
from kubetrain.distributed.vote import Means
from kubetrain.plugins.plugin import hooks_named, is_ours
from kubetrain.reporting import destination, is_metric
from kubetrain.training.assembly import Assembly
from kubetrain.training.buffers import BufferCopy
from kubetrain.training.gathering import RunningPass, running
from kubetrain.training.own_gathers import OwnGathers
from kubetrain.training.pretrained import token_counter
from kubetrain.training.task import TOKENS, Loss, defined

_AS_IT_IS = contextlib.nullcontext()


class MicroBatch(NamedTuple):
    number: int
    weight: float
    """0 marks filler: another rank's micro-batch, run only so that this rank takes part in the collectives."""


class Plan(NamedTuple):
    passes: list[list[MicroBatch]]
    """This rank's."""
    weight: float
    """Of the whole batch."""
    has_idle_ranks: bool = False
    in_lockstep: bool = False
    filler: int = 0
    """The number of the micro-batch that an idle rank runs."""


class Passes:
    def __init__(self, parts: Assembly, batches: Batches, stage: str) -> None:
        self._parts, self._batches, self._strategy, self._task = parts, batches, parts.strategy, parts.task
        self._devices, self._is_training = parts.strategy.world.devices, stage == "train"
        self._counts_its_samples = parts.strategy.make_topology().counts_its_samples
        self._is_predicting = stage == "predict"
        self._weigh: Any = None if self._is_predicting else defined(parts.task, "loss_weight")
        self._count_tokens = token_counter(parts.task) if self._is_training else None
        self._contexts = hooks_named(f"{'test' if self._is_predicting else stage}_step_context", parts.plugins)
        self._contexts_may_draw = not all(map(is_ours, self._contexts))
        self._adapter = parts.adapter
        self._transfers = not self._adapter and (parts.strategy.device.type != "cpu" or len(parts.objectives) > 1)
        self._plans: dict[tuple[int, bool], Plan] = {}
        self._plan_now = Plan([], 0.0)
        self._has_peers, self._checks_gathers = parts.strategy.world.size > 1, False
        self._batches_to_check = max((objective.every for objective in parts.objectives), default=1)
        self.means = Means()
        self.metrics: dict[str, Any] = {}
        """The torchmetrics objects that have been reported."""

    def reset_metrics(self) -> None:
        while self.metrics:
            self.metrics.popitem()[1].reset()

    def plan(self, batch: Batch) -> Plan:
        """Unless the batch's weight is 0, each rank gets a pass to train on."""
        size, parts, layout = batch.draw.size, self._parts, self._batches.layout
        # A loss that may call `gather` needs every rank in each pass of an evaluation too.
        in_lockstep = self._strategy.in_lockstep or not (self._is_training or parts.loss_gathers is False)
        in_lockstep |= self._is_predicting
        if self._weigh:
            plan = self._plan(size, self._weights(batch), in_lockstep)
        elif batch.lengths:
            plan = self._plan(size, batch.lengths, in_lockstep)
        elif (size, in_lockstep) in self._plans:
            plan = self._plans[size, in_lockstep]
        else:
            plan = self._plans[size, in_lockstep] = self._plan(size, layout.cut(size).lengths, in_lockstep)
        if self._has_peers:
            # The first batches show what each loss does. After those, only one of another kind can go wrong.
            is_short = size != layout.batch_size or bool(batch.lengths)
            is_unusual = is_short or (plan.has_idle_ranks and parts.loss_gathers_by_itself)
            self._checks_gathers = self._batches_to_check > 0 or is_unusual
            self._batches_to_check -= 1
            if self._strategy.world.size > layout.ranks:
                compare_twins(self._strategy.world, self._batches, batch)
        if plan.has_idle_ranks:
            self._batches.share_filler(batch, plan.filler)
        self._plan_now = plan
        return plan

    def context(self, micro_batches: list[MicroBatch]) -> contextlib.AbstractContextManager[Any]:
        """To be entered around the whole of a pass."""
        precision = self._strategy.precision
        context = precision.pass_context(self._task) if precision.model_dtype else _AS_IT_IS
        return context if micro_batches[0].weight else self._as_filler(context)

    def forward(
        self, loss: Loss, name: str, batch: Batch, micro_batches: list[MicroBatch], place: tuple[Any, ...], scale: float
    ) -> Tensor:
        """The sum of each micro-batch's loss, times its weight, times `scale`."""
        total, plan = None, self._plan_now
        for number, weight in micro_batches:
            data = batch.micro_batches[number] if weight else self._filler(batch, number)
            running.now = now = RunningPass(
                self._parts,
                self._batches,
                batch,
                number,
                self._is_training,
                not weight,
                plan.has_idle_ranks,
                plan.in_lockstep,
            )
            tokens = self._count_tokens(data) if self._count_tokens and weight else 0
            checked = partial(OwnGathers(now).checking, loss) if self._checks_gathers else loss
            try:
                value, reported = self._call(checked, data, number, place)
            finally:
                running.now = None
            if tokens:
                reported[TOKENS] = float(tokens) * plan.weight / weight  # The weighted mean of these is the sum.
            self._record(name, value, reported, weight)
            if (factor := weight * scale) != 1:
                value = (value.float() if value.element_size() < 4 else value) * factor
            total = value if total is None else total + value.to(total.device)
        self._parts.loss_gathers = bool(self._parts.loss_gathers)
        assert total is not None
        return total

    def predictions(self, batch: Batch, micro_batches: list[MicroBatch]) -> dict[int, Any]:
        """What the task's `predict` returns for each micro-batch, by its number."""
        results, place, has_idle_ranks = {}, ("forward", batch.end.iteration), self._plan_now.has_idle_ranks
        for number, weight in micro_batches:
            data = batch.micro_batches[number] if weight else self._filler(batch, number)
            running.now = RunningPass(
                self._parts, self._batches, batch, number, False, not weight, has_idle_ranks, True
            )
            try:
                results[number], _ = self._call(self._task.predict, data, number, place)
            finally:
                running.now = None
        return results

    def first_micro_batch(self, batch: Batch) -> Any:
        """A copy of this rank's, for an adapter's hook."""
        number, weight = self._plan_now.passes[0][0]
        return copy.deepcopy(batch.micro_batches[number]) if weight else self._filler(batch, number)

    def _plan(self, size: int, weights: Sequence[float], in_lockstep: bool) -> Plan:
        if not (total := sum(weights)):
            return Plan([], 0.0)
        passes = [
            [MicroBatch(number, weights[number]) for number in own if weights[number]]
            for own in self._batches.layout.cut(size).passes
        ]
        if not in_lockstep:
            passes = [each for each in passes if each] or [[]] * self._is_training
        # Some rank runs this one for real, so it is valid, and it reaches no parameter that the batch would not.
        filler = MicroBatch(next(number for number, weight in enumerate(weights) if weight), 0.0)
        has_idle_ranks = len(weights) % self._batches.layout.devices > 0 or not all(weights)
        return Plan([each or [filler] for each in passes], total, has_idle_ranks, in_lockstep, filler.number)

    def _weights(self, batch: Batch) -> list[float]:
        weights = [0.0] * len(self._batches.layout.cut(batch.draw.size).spans)
        for number, data in batch.micro_batches.items():
            seed_host(derive(self._batches.seed, "weight", batch.end.iteration, number))
            weights[number] = float(self._weigh(data))
            if not 0 <= weights[number] < math.inf:
                raise MisconfigurationException(f"loss_weight() returned {weights[number]}. It must be 0 or more.")
        return self._strategy.world.sum([self._counts_its_samples * weight for weight in weights])

    def _filler(self, batch: Batch, number: int) -> Any:
        """It can serve several passes, so the loss function gets lists and dicts of its own, as `transfer` makes."""
        data = self._batches.filler(batch, number)
        if self._adapter:
            return copy.deepcopy(data)  # Its hooks move it, and may change it in place.
        return data if self._transfers else transfer(data, self._strategy.device)

    @contextlib.contextmanager
    def _as_filler(self, context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        before = BufferCopy(self._task, shares_memory=False)
        before.take()
        with context:
            yield
        before.put_back()

    def _call(self, loss: Loss, data: Any, number: int, place: tuple[Any, ...]) -> tuple[Tensor, dict[str, Any]]:
        device = self._devices[lane := number % len(self._devices)]
        seed = derive(self._batches.seed, *place, number)
        if self._transfers:
            data = transfer(data, device)
        reported: dict[str, Any] = {}
        outer, destination.values = destination.values, reported
        try:
            if self._adapter:
                seed_device(derive(seed, "transfer"), device)
                data = self._adapter.transfer(data, device)
            if not (lane or self._contexts):
                seed_device(seed, device)
                return loss(data), reported
            with contextlib.ExitStack() as stack:
                if lane:
                    stack.enter_context(self._strategy.on_lane(lane))
                if self._contexts_may_draw:
                    seed_device(derive(self._batches.seed, *place, "context"), device)
                for context in self._contexts:
                    stack.enter_context(context())
                seed_device(seed, device)
                return loss(data), reported
        finally:
            destination.values = outer

    def _record(self, name: str, loss: Any, reported: dict[str, Any], weight: float) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise MisconfigurationException(f"The loss function must return a tensor with one element, not {found}.")
        values: dict[str, Any] = {name: loss.item() if loss.is_cpu else loss}
        for key, value in reported.items():
            if type(value) is not float and is_metric(value):
                self.metrics[key] = value
            elif key != name:
                values[key] = value
        if weight:
            self.means.add(values, weight)
