"""Finds a rank that computes wrongly and says nothing.

In an audited iteration, each rank first repeats the first micro-batch of a rank in another pod, with the same weights
and seeds. Checksums of the gradients, taken before they are reduced, must then be those of the real pass. Where they
are not, the owner and a third rank compute it once more, and whoever is outvoted is guilty.
"""

import logging
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kubetrain.api.errors import Corruption, CorruptPeer, MisconfigurationException
from kubetrain.data.batches import Batch
from kubetrain.distributed.topology import EXPERT
from kubetrain.session.session import Session
from kubetrain.strategies.ddp import DDPStrategy
from kubetrain.strategies.gradients import local_part, nodes_of
from kubetrain.strategies.sharded import FullyShardedStrategy
from kubetrain.strategies.single_device import SingleDeviceStrategy
from kubetrain.strategies.strategy import Forward, Gradients, Strategy
from kubetrain.training.assembly import Assembly
from kubetrain.training.determinism import hardware_of
from kubetrain.training.passes import MicroBatch

_WORDS = {1: torch.uint8, 2: torch.int16}

log = logging.getLogger("kubetrain")

Opinion = tuple[int, int]
"""A rank, and the checksum that it got."""


class Runner(Protocol):
    def __call__(
        self, batch: Batch, plan: list[list[MicroBatch]], watch: Callable[[Forward], Tensor] | None = None
    ) -> Gradients:
        """An objective's forward and backward passes. The first runs through `watch`."""


def check_can_audit(strategy: Strategy) -> None:
    is_known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | FullyShardedStrategy)
    if not is_known or strategy.drives_all_devices or strategy.make_topology().axes.get(EXPERT, 1) > 1:
        raise strategy.refusal(
            "cannot have one rank repeat another's micro-batch, as Audit does. Remove that, or write ddp or fsdp."
        )


def accused_by(opinions: Sequence[Opinion]) -> set[int] | None:
    """Of one micro-batch. Empty if two ranks are each sure of another result, and None if nobody is sure of any."""
    holders, results = defaultdict(list), defaultdict(set)
    for rank, checksum in opinions:
        holders[checksum].append(rank)
        results[rank].add(checksum)
    likeliest = max(holders, key=lambda each: (len(set(holders[each])), len(holders[each])))
    if len(set(holders[likeliest])) > 1 or len(holders[likeliest]) > 2:
        return {rank for rank, checksum in opinions if checksum != likeliest}
    wavering = {rank for rank, own in results.items() if len(own) > 1}
    return wavering if len(results) == 2 and len(wavering) < 2 else None


class _Checksum:
    """Of all that one backward pass gives to the parameters. Any one flipped bit changes it."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self._hooks: dict[int, Any] = {}

    def __call__(self, forward: Forward) -> Tensor:
        loss = forward()
        leaves = enumerate(node for node in nodes_of(loss) if hasattr(node, "variable"))
        self._hooks = {number: node.register_prehook(partial(self._add, number)) for number, node in leaves}
        return loss

    def _add(self, number: int, gradients: Sequence[Tensor | None]) -> None:
        self._hooks[number].remove()  # DDP keeps these nodes from pass to pass.
        for gradient in gradients:
            if gradient is not None and gradient.numel():
                words = local_part(gradient).contiguous().view(-1).view(_WORDS.get(gradient.itemsize, torch.int32))
                self._sums.append(words.sum(dtype=torch.int64))

    def take(self) -> int:
        return int(torch.stack(self._sums).sum()) if self._sums else 0


class Auditor:
    def __init__(self, parts: Assembly, session: Session, undo: Callable[[], None]) -> None:
        """`undo` takes back what the passes since the last vote have done and reported."""
        self._parts, self._session, self._undo, self._world = parts, session, undo, parts.strategy.world
        self._is_off = False
        size, twins = self._world.size, self._world.size // parts.strategy.make_topology().data_size
        near = twins if size <= self._world.local_size else max(self._world.local_size, twins)
        self._second = near % size
        self._third = 2 * near % size or (near + twins) % size or self._second
        """So many ranks further on. They are in two other pods where the job has them."""
        if len(kinds := sorted(set(self._world.gather(hardware_of(self._world.device))))) > 1:
            self._turn_off(f"the ranks have different hardware ({', '.join(kinds)})")

    def __call__(self, run: Runner, batch: Batch, plan: list[list[MicroBatch]]) -> Gradients:
        progress, world = self._session.progress, self._world
        if self._is_off or world.sum([not plan[0][0].weight])[0]:  # With a rank idle, it waits for the next batch.
            progress.meter.wants_audit = not self._is_off
            return run(batch, plan)
        progress.meter.wants_audit = False
        # A loss may change its batch, so each repetition gets a copy from before.
        own = pickle.dumps((plan[0][0], batch.micro_batches[plan[0][0].number]))
        untouched = pickle.dumps(batch.micro_batches)
        seconds = self._repeated(run, batch, own, self._second)
        gradients = run(batch, plan, checksum := _Checksum())
        firsts = world.gather(checksum.take())
        self._check_loss()
        if firsts == [each for _, each in seconds]:
            progress.audited_at = progress.position.iteration
            return gradients
        self._undo()
        others = seconds, self._repeated(run, batch, own, 0), self._repeated(run, batch, own, self._third)
        self._judge([each for each in zip(enumerate(firsts), *others, strict=True) if each[0][1] != each[1][1]])
        self._turn_off("a micro-batch gives other gradients each time. On GPUs, set deterministic")
        return run(replace(batch, micro_batches=pickle.loads(untouched)), plan)

    def _repeated(self, run: Runner, batch: Batch, own: bytes, shift: int) -> list[Opinion]:
        """By the rank whose micro-batch it is."""
        micro_batch, data = pickle.loads(self._world.pass_on(own, shift))
        run(replace(batch, micro_batches={micro_batch.number: data}), [[micro_batch]], checksum := _Checksum())
        found = list(enumerate(self._world.gather(checksum.take())))
        self._undo()
        return found[shift:] + found[:shift]

    def _check_loss(self) -> None:
        parts = self._parts
        syncs = any(isinstance(each, nn.SyncBatchNorm) for each in parts.task.modules())
        if self._world.size > 1 and (syncs or parts.loss_gathers or parts.loss_gathers_by_itself):
            raise MisconfigurationException(
                "Audit repeats one micro-batch, and this loss depends on those of the other ranks. Remove Audit."
            )

    def _judge(self, disputes: list[Sequence[Opinion]]) -> None:
        """Raises on all ranks, unless the results are too scattered to say that any is wrong."""
        if not (findings := [found for each in disputes if (found := accused_by(each)) is not None]):
            return
        guilty, progress, world = sorted(set[int]().union(*findings)), self._session.progress, self._world
        iteration, twins = progress.position.iteration + 1, world.size // self._parts.strategy.make_topology().data_size
        self._session.go_back_to(progress.audited_at or 0)
        back = f"The run goes back to {progress.checkpoint or 'its beginning'}."
        if not guilty or len(guilty) > max(world.size // 2, twins):
            said = f"the ranks got different gradients for one micro-batch of iteration {iteration}"
            raise Corruption(f"{said}, and no majority shows which is wrong. {back}", is_located=False)
        said = f"rank {', '.join(map(str, guilty[:16]))} got gradients in iteration {iteration} that were outvoted"
        if world.rank in guilty:
            raise Corruption(f"{said} when the micro-batch was repeated. {back}", is_located=True)
        raise CorruptPeer(f"{said}.")

    def _turn_off(self, why: str) -> None:
        self._is_off, self._session.progress.audited_at = True, None
        if self._world.rank == 0:
            log.warning(f"Audit is off, as {why}.")
