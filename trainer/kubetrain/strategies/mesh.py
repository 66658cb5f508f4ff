"""Tensor, context and expert parallelism around FSDP2.

The ranks along `tensor` and `context` have the same samples and compute the same loss. Those along the other axes have
their own. A module that is split along an axis is sharded over all the other ranks, and every other weight over all
ranks, so only `replicate` holds anything twice. FSDP2 averages a weight's gradients over the ranks that shard it. Where
those each have only a part of a gradient, that part is scaled so that the mean is the whole.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.errors import FieldError
from kubetrain.distributed.topology import CONTEXT, EXPERT, REPLICATE, SHARD, TENSOR, Topology
from kubetrain.state.shards import is_first_replica
from kubetrain.strategies import expert_parallel, tensor_parallel
from kubetrain.strategies.context_parallel import ContextParallel
from kubetrain.strategies.gradients import local_part
from kubetrain.strategies.registry import Registry
from kubetrain.strategies.sharded import FullyShardedStrategy
from kubetrain.strategies.strategy import Forward


class MeshStrategy(FullyShardedStrategy):
    sums_in_order = False

    def __init__(
        self,
        tensor: int = 1,
        context: int = 1,
        expert: int = 1,
        replicate: int = 1,
        blocks: list[str] | None = None,
        activation_checkpointing: bool = False,
        gather_in_fp32: bool = False,
    ) -> None:
        super().__init__(blocks, activation_checkpointing, gather_in_fp32=gather_in_fp32)
        self.degrees = {REPLICATE: replicate, EXPERT: expert, CONTEXT: context, TENSOR: tensor}
        self._splits: dict[nn.Module, tensor_parallel.Split] = {}
        self._unchecked: dict[nn.Module, tensor_parallel.Split] = {}
        """The plan, until a forward pass has shown that it leaves nothing out."""
        self._experts: list[nn.Module] = []
        self._context: ContextParallel | None = None

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("mesh", cls, "fsdp with tensor, context and expert parallelism, and replicas")

    def check(self) -> None:
        super().check()
        for name, degree in self.degrees.items():
            if degree < 1:
                raise FieldError(("strategyOptions", name), f"it must be 1 or more, and is {degree}.")
        if self.world.size % (product := math.prod(self.degrees.values())):
            written = " x ".join(f"{name} {degree}" for name, degree in self.degrees.items() if degree > 1)
            raise FieldError(
                ("strategyOptions",), f"{written} needs a multiple of {product} ranks, and there are {self.world.size}."
            )

    def make_topology(self) -> Topology:
        """The axes that talk most come last, and so lie within a pod."""
        shards = self.world.size // math.prod(self.degrees.values())
        return Topology(self.world.rank, {REPLICATE: self.degrees[REPLICATE], SHARD: shards} | self.degrees)

    @property
    def rescued_shard(self) -> tuple[int, int] | None:
        replicas = self.degrees[REPLICATE]
        return (self.make_topology().state_shard, self.world.size // replicas) if replicas > 1 else None

    def bind(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        super().bind(model, optimizers)
        for module in self._experts:
            forward = expert_parallel.dispatching(
                module, self._forwards.get(module, module.forward), self._axes[EXPERT]
            )
            self._forwards[module] = self._training_forwards[module] = forward

    def train_pass(self, forward: Forward, last: bool) -> None:
        with self._attending():
            super().train_pass(partial(self._checking_plan, forward) if self._unchecked else forward, last)

    def evaluation_pass(self, forward: Forward) -> None:
        with self._attending():
            super().evaluation_pass(forward)

    def gradient_norm(self, optimizer: Optimizer) -> Tensor:
        """From the shards, since torch's own refuses tensors of several meshes."""
        own = [local_part(each) for each in self.gradients(optimizer) if is_first_replica(each)]
        squares = torch.nn.utils.get_total_norm(own).to(self.device, torch.float32).square()
        dist.all_reduce(squares)
        return squares.sqrt()

    def _checking_plan(self, forward: Forward) -> Tensor:
        plan, self._unchecked = self._unchecked, {}
        with tensor_parallel.refusing_omissions(self._task, plan):
            return forward()

    def _attending(self) -> contextlib.AbstractContextManager[Any]:
        return self._context.attending() if self._context else contextlib.nullcontext()

    def _lay_out(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        degrees, topology = self.degrees, self.make_topology()
        if degrees[EXPERT] > 1:
            self._experts = expert_parallel.find_experts(model, degrees[EXPERT])
        if degrees[TENSOR] > 1:
            self._splits = tensor_parallel.plan_for(model, blocks, degrees[TENSOR])
            self._task, self._unchecked = model, dict(self._splits)
        self._mesh, self._axes, rests = topology.mesh_apart(self.world, None), {}, {}
        for axis in (axis for axis in (EXPERT, CONTEXT, TENSOR) if degrees[axis] > 1):
            mesh = topology.mesh_apart(self.world, axis)
            self._axes[axis], rests[axis] = mesh[axis], mesh[tuple(mesh.mesh_dim_names or ())[:-1]]
        if degrees[CONTEXT] > 1:
            self._context = ContextParallel(model, self._axes[CONTEXT], degrees[TENSOR])
        axes = dict.fromkeys(self._experts, EXPERT) | {
            each: TENSOR for each, split in self._splits.items() if split.features
        }
        self._own_meshes = {module: rests[axis] for module, axis in axes.items()}

    def _prepare(self, unit: nn.Module) -> None:
        super()._prepare(unit)
        for module in self._not_yet_sharded(unit):
            if split := self._splits.pop(module, None):
                split.apply(module, self._axes[TENSOR])
            elif module in self._experts:
                expert_parallel.deal_out(module, self._axes[EXPERT])

    def _not_yet_sharded(self, module: nn.Module) -> Iterator[nn.Module]:
        if module not in self._units:
            yield module
            for child in module.children():
                yield from self._not_yet_sharded(child)
