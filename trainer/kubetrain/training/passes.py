"""Runs a batch's micro-batches through a loss function, each with its weight and its own random draws."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.batches import Batch, Batches
from kubetrain.data.seeds import derive, seed_device
from kubetrain.data.transfer import transfer
from kubetrain.plugins.plugin import hooks_named
from kubetrain.reporting import destination
from kubetrain.training.assembly import Assembly
from kubetrain.training.buffers import BufferCopy
from kubetrain.training.means import Means
from kubetrain.training.task import Loss, defined
from kubetrain.training.whole_set_metrics import is_metric


class MicroBatch(NamedTuple):
    number: int
    data: Any
    weight: float
    """0 marks filler: another rank's micro-batch, run only so that this rank takes part in the collectives."""


class Passes:
    def __init__(self, parts: Assembly, batches: Batches, stage: str) -> None:
        self._batches, self._strategy, self._task = batches, parts.strategy, parts.task
        self._weigh = defined(parts.task, "loss_weight")
        self._contexts = hooks_named(f"{stage}_step_context", parts.plugins)
        self._transfers = parts.strategy.device.type != "cpu" or len(parts.objectives) > 1
        self._before_filler = BufferCopy(parts.task)
        self.means = Means(parts.strategy.world)
        self.metrics: dict[str, Any] = {}
        """The torchmetrics objects that have been reported."""

    def reset_metrics(self) -> None:
        while self.metrics:
            self.metrics.popitem()[1].reset()

    def plan(self, batch: Batch, at_least: int) -> tuple[list[list[MicroBatch]], float]:
        """This rank's passes, of which there are `at_least` unless the batch's weight is 0; and that weight."""
        weights = self._weights(batch)
        passes = [
            [MicroBatch(number, batch.micro_batches[number], weights[number]) for number in own if weights[number]]
            for own in self._batches.layout.passes(len(batch.draw.items))
        ]
        total = sum(weights)
        if not total:
            return [], 0.0
        if not self._strategy.in_lockstep:
            passes = [each for each in passes if each] or [[]] * at_least
        if not all(passes):
            # Some rank runs this one for real, so it is valid, and it reaches no parameter that the batch would not.
            number = next(number for number, weight in enumerate(weights) if weight)
            filler = MicroBatch(number, self._batches.fetch.micro_batch(batch.draw, number), 0.0)
            passes = [each or [filler] for each in passes]
        return passes, total

    def context(self, micro_batches: list[MicroBatch]) -> contextlib.AbstractContextManager[Any]:
        """To be entered around the whole of a pass."""
        context = self._strategy.precision.pass_context(self._task)
        return context if micro_batches[0].weight else self._as_filler(context)

    @contextlib.contextmanager
    def _as_filler(self, context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        self._before_filler.take()
        with context:
            yield
        self._before_filler.put_back()

    def forward(
        self, loss: Loss, name: str, micro_batches: list[MicroBatch], place: tuple[Any, ...], scale: float
    ) -> Tensor:
        """The sum of each micro-batch's loss, times its weight, times `scale`."""
        total = None
        for micro_batch in micro_batches:
            value = self._loss_of(micro_batch, loss, name, derive(self._batches.seed, *place, micro_batch.number))
            if (factor := micro_batch.weight * scale) != 1:
                value = (value.float() if value.element_size() < 4 else value) * factor
            total = value if total is None else total + value.to(total.device)
        assert total is not None
        return total

    def _loss_of(self, micro_batch: MicroBatch, loss: Loss, name: str, seed: int) -> Tensor:
        strategy, data = self._strategy, micro_batch.data
        lane = micro_batch.number % self._batches.layout.lanes
        device = strategy.world.devices[lane]
        if self._transfers:
            data = transfer(data, device)
        outer, reported = destination.values, dict[str, Any]()
        destination.values = reported
        try:
            with contextlib.ExitStack() as stack:
                if lane:
                    stack.enter_context(strategy.on_lane(lane))
                for context in self._contexts:
                    stack.enter_context(context())
                seed_device(seed, device)
                value = loss(data)
        finally:
            destination.values = outer
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise MisconfigurationException(f"The loss function must return a tensor with one element, not {found}.")
        for key in [key for key, each in reported.items() if is_metric(each)]:
            self.metrics[key] = reported.pop(key)
        if micro_batch.weight:
            self.means.add({name: value} | reported | {name: value}, micro_batch.weight)
        return value

    def _weights(self, batch: Batch) -> list[float]:
        spans = self._batches.layout.spans(len(batch.draw.items))
        if self._weigh is None:
            return [span.stop - span.start for span in spans]
        weights = [0.0] * len(spans)
        for number, data in batch.micro_batches.items():
            weights[number] = float(self._weigh(data))
            if not 0 <= weights[number] < math.inf:
                raise MisconfigurationException(f"loss_weight() returned {weights[number]}. It must be 0 or more.")
        return self._strategy.world.sum(weights)
