"""The strategies that run on FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.enums import DistributedType
from kubetrain.distributed.topology import REPLICATE, SHARD, Topology
from kubetrain.distributed.torch_internals import is_batch_norm, reduce_unused_too
from kubetrain.distributed.vote import Verdict
from kubetrain.reporting import is_metric
from kubetrain.state.deferred import allocate
from kubetrain.strategies import shardable
from kubetrain.strategies.blocks import find_blocks, forwards_replaced, recomputing
from kubetrain.strategies.gradients import Usage, drop_unused, local_part
from kubetrain.strategies.half_gather import halved_layers, kept_in_fp32, widening
from kubetrain.strategies.in_order import ShardedSum
from kubetrain.strategies.meta_init import materialize
from kubetrain.strategies.registry import Registry
from kubetrain.strategies.shard_step import step_on_shards
from kubetrain.strategies.strategy import Forward, Gradients, Root, Strategy
from kubetrain.strategies.transformers_models import transformers_models, without_key_caches
from kubetrain.strategies.whole_weights import whole_weights, whole_weights_on_first

_LEAST_STACK = 2**20


class FullyShardedStrategy(Strategy):
    """Parameters, gradients and optimizer state are sharded. A block is whole only while it computes."""

    distributed_backend: str | None = DistributedType.DDP_FULLY_SHARDED
    needs_process_group = True
    in_lockstep = True
    shards_unread_weights = True
    sums_in_order = True
    _releases_blocks = True

    def __init__(
        self,
        blocks: list[str] | None = None,
        activation_checkpointing: bool = False,
        cpu_offload: bool = False,
        meta_init: bool = False,
        gather_in_fp32: bool = False,
    ) -> None:
        self.blocks, self.activation_checkpointing = blocks, activation_checkpointing
        self.cpu_offload, self.meta_init, self.gather_in_fp32 = cpu_offload, meta_init, gather_in_fp32
        self._root: Any = None
        self._units: list[Any] = []
        self._own_meshes: dict[nn.Module, Any] = {}
        """The modules that are sharded over fewer ranks than the rest, each as a unit of its own."""
        self._halved_layers: list[nn.Module] = []
        self._sums: list[ShardedSum] = []
        self._compiles_blocks = self._has_begun = False
        self._all_reduces = True

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register(
            "ddp_fully_sharded", cls, "FSDP2: parameters, gradients and optimizer state sharded, by block"
        )
        registry.register("fsdp", cls, "Another name for ddp_fully_sharded")

    def make_topology(self) -> Topology:
        return Topology(self.world.rank, {SHARD: self.world.size})

    @property
    def takes_snapshots(self) -> bool:
        return self.gives_state_as_held

    def check(self) -> None:
        if self.gather_in_fp32 and self.precision.model_dtype:
            raise self.refusal("cannot gather in fp32 under apex. Set amp to native, or remove gatherInFp32.")

    def building(self) -> AbstractContextManager[Any]:
        return torch.device("meta") if self.meta_init else nullcontext()

    def connect(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        shardable.refuse_what_cannot_be_cut(model, self, cuts_rows=True)
        shardable.refuse_torchscript(model, self, takes_frozen_traces=True)
        blocks = self._blocks = find_blocks(model, self.blocks)
        if self.activation_checkpointing and not blocks:
            raise self.refusal("found no block for activationCheckpointing. Name their classes in the option `blocks`.")
        self._recomputed_models = [*transformers_models(model).values()] if self.activation_checkpointing else []
        self._root = Root(model)
        self._lay_out(model, blocks)
        self._root.kept_in_fp32 = nn.ParameterList()
        if self.meta_init:
            if not any(parameter.is_meta for parameter in model.parameters()):
                raise self.refusal("cannot apply metaInit to a task that is built already. Pass the task's class.")
            materialize(model, blocks, self._shard_block, draws=bool(self.initial_tensors(model)))
        else:
            for metric in filter(is_metric, model.modules()):
                metric.to(self.device)  # FSDP2 moves only parameters and buffers, and a metric's state is neither.
            self.share(self.initial_tensors(model))
            for block in blocks:
                self._shard_block(block)
        self._prepare(self._root)
        self._shard(self._root, self.precision.model_dtype, releases=False)
        reduce_unused_too(self._root, self._units)
        self._track_usage(model)
        for unit, own in zip(self._units, self._own_parameters, strict=True) if self.is_deterministic else ():
            self._sums.append(ShardedSum(own, is_hybrid=self._mesh.ndim > 1))
            unit.set_custom_reduce_scatter(self._sums[-1])
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    def bind(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if set(model.parameters()) != set(self._sharded):
            raise self.refusal("has sharded the task, so a plugin cannot replace its parameters. Write ddp.")
        if any(type(optimizer).__name__ == "Adafactor" for optimizer in optimizers):
            raise self.refusal("cannot shard Adafactor's factored state. Use another optimizer, or write ddp.")
        shardable.refuse_sparse_gradients(model, self)
        super().bind(model, optimizers)
        self._forwards = {layer: widening(layer) for layer in self._halved_layers}
        self._training_forwards = self._forwards | {
            block: self._training_forward(block)
            for block in self._blocks
            if self._compiles_blocks or self.activation_checkpointing
        }

    def compiled(self, loss: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
        """Block by block. FSDP2's hooks would cut a graph of the whole loss apart, and like blocks share one graph."""
        self._compiles_blocks = bool(self._blocks)
        return loss if self._compiles_blocks else super().compiled(loss)

    def forward_backward(self, *args: Any, **kwargs: Any) -> Gradients:
        try:
            return super().forward_backward(*args, **kwargs)._replace(used=self._usage.take())
        finally:
            for each in self._sums:
                each.total = None

    def after_vote(self, verdict: Verdict) -> bool:
        # Ranks that call different blocks of one shape gather each other's weights, and nothing else would say so.
        if verdict.paths_differ:
            raise self.refusal(
                "needs all ranks to call the same blocks in the same order. In the option `blocks`, name only classes "
                "that every micro-batch calls, or write [] to shard the model as one."
            )
        return drop_unused(self._sharded, verdict)

    def train_pass(self, forward: Forward, last: bool) -> None:
        # Every pass is reduced, so that gradients stay sharded. Only the sum between pods waits for the last.
        if last != self._all_reduces:  # Setting it visits every module.
            self._root.set_requires_all_reduce(last)
            self._all_reduces = last
        for each in self._sums:
            each.is_last = last
        with forwards_replaced(self._training_forwards), without_key_caches(self._recomputed_models):
            self._forward(forward).backward()

    def step(self, optimizer: Optimizer) -> None:
        step_on_shards(optimizer)

    def evaluation_pass(self, forward: Forward) -> None:
        with forwards_replaced(self._forwards):
            self._forward(forward)
        for unit in self._units:
            unit.reshard()  # No backward pass comes to do it.

    @contextmanager
    def unsharded(self, *, only_first: bool = False) -> Iterator[None]:
        if not self._units:
            yield
            return
        root, device = self._root, self.device
        with whole_weights_on_first(root, device, self.world.rank) if only_first else whole_weights(root, device):
            self.world.confirm_device_collectives()  # The caller may write them to a file.
            yield

    def _training_forward(self, block: nn.Module) -> Callable[..., Any]:
        forward = self._forwards.get(block, block.forward)
        forward = torch.compile(forward) if self._compiles_blocks else forward
        return recomputing(block, forward, self.device) if self.activation_checkpointing else forward

    def _forward(self, forward: Forward) -> Tensor:
        if not self._has_begun:
            self._settle_types()
        loss: Tensor = self._root(forward)
        return loss

    def _settle_types(self) -> None:
        """At its first pass, FSDP2 notes a unit's stored type from its trainable parameters alone.

        If it has none, a gradient would stay in half precision once the unit is unfrozen. So an empty pass comes first.
        """
        shardable.refuse_mixed_types(self.model, self._own_parameters, self, "each block, and of the root")
        self._has_begun = True
        frozen = [own for own in self._own_parameters if not any(each.requires_grad for each in own)]
        thawed = [each for own in frozen for each in own if each.dtype is torch.float32]
        if thawed and self.precision.dtype is not torch.float32:
            for parameter in thawed:
                parameter.requires_grad_(True)
            try:
                with torch.no_grad():
                    self._root(lambda: torch.zeros(()))
                self._root.reshard()
            finally:
                for parameter in thawed:
                    parameter.requires_grad_(False)

    def _lay_out(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        self._mesh = self.make_topology().device_mesh(self.world)

    def _prepare(self, unit: nn.Module) -> None:
        """Just before it is sharded, so that only one block at a time is whole."""
        allocate(unit, self.device)
        shardable.make_contiguous(unit)

    def _shard_block(self, block: nn.Module) -> None:
        self._prepare(block)
        half = self.precision.model_dtype
        is_native_half = self.precision.dtype is not torch.float32 and not half
        kept = kept_in_fp32(block, self.precision.dtype) if is_native_half and not self.gather_in_fp32 else None
        if kept is not None:
            half = self.precision.dtype
            self._halved_layers += halved_layers(block, kept)
            self._root.kept_in_fp32.extend(kept)
        self._shard(block, half, releases=self._releases_blocks, without=kept or ())

    def _shard(
        self, unit: nn.Module, half: torch.dtype | None, *, releases: bool, without: Sequence[nn.Parameter] = ()
    ) -> None:
        """`half` is the type to gather in, if not the stored one. Gradients are always reduced in fp32."""
        from torch.distributed import fsdp

        offload = fsdp.CPUOffloadPolicy(self.device.type == "cuda") if self.cpu_offload else fsdp.OffloadPolicy()
        shared: dict[str, Any] = {"reshard_after_forward": releases, "offload_policy": offload}
        is_apex = self.precision.model_dtype is not None
        # As in apex, BatchNorm stays in fp32.
        in_fp32 = [each for each in unit.modules() if is_apex and is_batch_norm(each) and each.affine]
        for module in dict.fromkeys([*in_fp32, *filter(self._own_meshes.__contains__, unit.modules()), unit]):
            if not isinstance(module, fsdp.FSDPModule):
                dtype = None if module in in_fp32 else half
                policy = fsdp.MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
                mesh = self._own_meshes.get(module, self._mesh)
                shared |= {"mesh": mesh, "shard_placement_fn": partial(_placement_for, mesh.shape[-1])}
                self._units.append(fsdp.fully_shard(module, mp_policy=policy, ignored_params=set(without), **shared))

    def _track_usage(self, model: nn.Module) -> None:
        self._sharded = list(model.parameters())
        self._usage = Usage(len(self._sharded))
        numbers = {parameter: number for number, parameter in enumerate(self._sharded)}
        of_root, self._own_parameters = set(self._root.kept_in_fp32), []
        for position, unit in enumerate(self._units):  # Inner units come first, and take their own.
            places = [
                (numbers.pop(parameter), module, name)
                for module in unit.modules()
                for name, parameter in module.named_parameters(recurse=False)
                if parameter in numbers and (unit is self._root or parameter not in of_root)
            ]
            self._own_parameters.append([self._sharded[number] for number, _, _ in places])

            def watch_gathered(*_: Any, places: Any = places, position: int = position) -> None:
                self.call_digest = hash((self.call_digest, position))
                for number, module, name in places:
                    self._usage.watch(number, getattr(module, name))

            unit.register_forward_pre_hook(torch.compiler.disable(watch_gathered))


def _placement_for(ranks: int, parameter: nn.Parameter) -> Any:
    """A stack of a few experts is cut along their rows. By the expert, most ranks would hold and send only padding."""
    from torch.distributed.tensor import Shard

    shape = local_part(parameter.detach()).shape
    is_stack = len(shape) == 3 and shape.numel() >= _LEAST_STACK and shape[0] % ranks and not shape[1] % ranks
    return Shard(1) if is_stack else None


class HybridShardedStrategy(FullyShardedStrategy):
    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("hsdp", cls, "ddp_fully_sharded inside each pod, replicated between pods")

    def make_topology(self) -> Topology:
        world = self.world
        # FSDP2 skips the reduce-scatter of a lone shard, and that is where the sums are put in order.
        shards = world.size if self.is_deterministic and world.local_size == 1 else world.local_size
        return Topology(world.rank, {REPLICATE: world.size // shards, SHARD: shards})

    @property
    def rescued_shard(self) -> tuple[int, int] | None:
        topology = self.make_topology()
        return (topology.state_shard, topology.axes[SHARD]) if topology.axes[REPLICATE] > 1 else None


class ShardedStrategy(FullyShardedStrategy):
    """ZeRO-2: a block that has been gathered stays whole until its backward pass is done."""

    distributed_backend = DistributedType.DDP_SHARDED
    _releases_blocks = False

    def __init__(
        self, blocks: list[str] | None = None, activation_checkpointing: bool = False, gather_in_fp32: bool = False
    ) -> None:
        super().__init__(blocks, activation_checkpointing, gather_in_fp32=gather_in_fp32)

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("ddp_sharded", cls, "ZeRO-2: gradients and optimizer state sharded")


class ShardedSpawnStrategy(ShardedStrategy):
    distributed_backend = DistributedType.DDP_SHARDED_SPAWN
    spawns = True

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("ddp_sharded_spawn", cls, "ddp_sharded, with the processes started by fit() itself")
