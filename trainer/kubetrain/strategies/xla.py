"""torch_xla, with one process for each TPU chip.

An XLA device records operations, and compiles and runs them as a graph at each `sync`. An iteration is cut into the
passes, the reduction, the finite check and the step. Only a pass depends on the batch's shape, and the graph that holds
the collective is the same on all ranks, as TPUs require, even where their micro-batches differ.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.enums import DeviceType, DistributedType
from kubetrain.distributed.torch_internals import tensor_tables
from kubetrain.strategies import xla_runtime
from kubetrain.strategies.averaging import AveragingStrategy
from kubetrain.strategies.registry import Registry
from kubetrain.strategies.strategy import Forward


class XLAStrategy(AveragingStrategy):
    distributed_backend = DistributedType.TPU_SPAWN
    requires = ("torch_xla",)
    how_to_install = "pip install 'torch_xla[tpu]==2.9.*' 'torch==2.9.*'. The two must be of the same release"
    spawns = True
    device_type = "xla"

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("tpu_spawn", cls, "torch_xla: one process per TPU chip, each with the whole model")
        registry.register("xla", cls, "The same as tpu_spawn")

    def check(self) -> None:
        if self.accelerator == DeviceType.GPU:
            raise self.refusal("would leave the GPUs idle. Write ddp, or set accelerator to tpu.")
        if self.precision.dtype is torch.float16:
            raise self.refusal("has no fp16. Set precision to bf16 or fp32.")
        try:
            self._hardware = xla_runtime.choose_hardware(self.accelerator, self.world)
        except ImportError as error:
            raise self.refusal(
                f"cannot use this torch_xla ({error}). Install it again: {self.how_to_install}"
            ) from error
        # A chip whose peer has died may never leave its collective, and then nothing can be read from it.
        self.replicates_state = self._hardware == "CPU"

    def join(self) -> None:
        super().join()
        xla_runtime.start(self._hardware, self.world.local_rank, self.world.local_size, self.world.size)

    def connect(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        _move_with_ties(model, self.device)
        self.share(self.initial_tensors(model))

    def share(self, tensors: Sequence[Tensor]) -> None:
        # By a sum, since XLA numbers the chips in an order of its own.
        if self.world.size > 1 and tensors:
            with torch.no_grad():
                own = [each.clone() if self.world.rank == 0 else torch.zeros_like(each) for each in tensors]
                own = [each.int() if each.dtype is torch.bool else each for each in own]
                for tensor, total in zip(tensors, self.sum_over_ranks(own), strict=True):
                    tensor.copy_(total)
            _sync()

    def sum_over_ranks(self, tensors: list[Tensor]) -> list[Tensor]:
        import torch_xla.core.xla_model as xm

        _sync()
        if self._hardware == "TPU":
            xm.all_reduce(xm.REDUCE_SUM, tensors)
            return tensors
        on_host = [each.cpu() for each in tensors]  # XLA's CPU devices cannot reach those of another process.
        for each in on_host:
            dist.all_reduce(each)
        return [each.to(self.device) for each in on_host]

    def clear_gradients(self, optimizer: Optimizer) -> None:
        super().clear_gradients(optimizer)
        _sync()  # What extensions have left pending must not become part of the pass's graph.

    def train_pass(self, forward: Forward, last: bool) -> None:
        super().train_pass(forward, last)
        _sync()

    def evaluation_pass(self, forward: Forward) -> None:
        _sync()
        forward()
        _sync()

    def unscale_and_check(self, optimizer: Optimizer, scale: float) -> Tensor | float:
        verdicts = [gradient.isfinite().all() for gradient in self.gradients(optimizer)]
        # Left pending: it joins the graph that gathers the reported values, which the trainer reads in one go.
        return (~torch.stack(verdicts).all()).float() if verdicts else 0.0

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()
        _sync()

    def weights(self, task: nn.Module) -> dict[str, Any]:
        _sync()  # Or each tensor that is read would run a graph of its own.
        return super().weights(task)


def _sync() -> None:
    import torch_xla

    torch_xla.sync()


def _move_with_ties(model: nn.Module, device: torch.device) -> None:
    """On the way to an XLA device, `Module.to` makes a new tensor for each name of a tied one."""
    tables = [table for each in model.modules() for table in tensor_tables(each, buffers=True)]
    places = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
    model.to(device)
    moved: dict[int, Tensor] = {}
    for table, name, before in places:
        table[name] = moved.setdefault(id(before), table[name])
