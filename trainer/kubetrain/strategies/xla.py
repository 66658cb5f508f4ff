"""torch_xla, with one process for each TPU chip.

An XLA device records operations, and compiles and runs them as a graph at each `sync`. An iteration is cut into the
passes, the reduction, the finite check and the step. Only a pass depends on the batch's shape, and the graph that holds
the collective is the same on all ranks, as TPUs require, even where their micro-batches differ.
"""

import functools
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.assignment import AGENT_PORT
from kubetrain.api.enums import DeviceType, DistributedType
from kubetrain.api.errors import FieldError
from kubetrain.distributed.torch_internals import tensor_tables
from kubetrain.distributed.world import World
from kubetrain.strategies.averaging import AveragingStrategy
from kubetrain.strategies.registry import Registry
from kubetrain.strategies.strategy import Forward

_VARIABLE = "PJRT_DEVICE"
_FIRST_PORT = AGENT_PORT + 1
_AT_START = os.environ.get(_VARIABLE)

log = logging.getLogger("kubetrain")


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
            self._hardware = choose_hardware(self.accelerator, self.world)
        except ImportError as error:
            raise self.refusal(
                f"cannot use this torch_xla ({error}). Install it again: {self.how_to_install}"
            ) from error
        # A chip whose peer has died may never leave its collective, and then nothing can be read from it.
        self.replicates_state = self._hardware == "CPU"

    def join(self) -> None:
        super().join()
        start_runtime(self._hardware, self.world.local_rank, self.world.local_size, self.world.size)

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


def choose_hardware(accelerator: DeviceType, world: World) -> str:
    """CPU or TPU. This leaves the runtime unstarted, so a process that spawns the ranks takes no chip from them."""
    # Where it finds no TPU, importing torch_xla sets the variable to CPU, which is then not the user's word.
    written = _AT_START if "torch_xla" in sys.modules else os.environ.get(_VARIABLE)
    if accelerator != DeviceType.TPU:
        if written not in (None, "CPU"):
            raise FieldError(("accelerator",), f"it is cpu, but {_VARIABLE} is {written}. Write tpu, or unset that.")
        return "CPU"
    if written == "CPU":
        if world.rank == 0:
            log.warning(f"{_VARIABLE}=CPU is set, so this TPU job runs on XLA's CPU device.")
        return "CPU"
    from torch_xla._internal import tpu

    chips = tpu.num_available_chips()
    if not chips or (world.size > 1 and chips != world.local_size):
        raise FieldError(
            ("accelerator",),
            f"the job asks for {world.local_size} TPU chip(s) here, but torch_xla finds {chips or 'none'}. "
            "Set devices to all the chips of a host, or write cpu.",
        )
    return "TPU"


@functools.cache
def start_runtime(hardware: str, local_rank: int, local_size: int, size: int) -> None:
    os.environ[_VARIABLE] = hardware
    import torch_xla
    from torch_xla._internal import pjrt

    if hardware == "CPU":
        return
    if size == 1:
        pjrt.initialize_singleprocess()
        return
    if torch_xla._XLAC._xla_runtime_is_initialized():
        raise FieldError(("task",), "it used the TPU before training began. Leave the task and its data on the CPU.")
    keep_off_the_agents_port(local_rank, local_size)
    pjrt.initialize_multiprocess(local_rank, local_size)
    if (found := torch_xla.runtime.world_size()) != size:
        raise FieldError(
            ("devices",),
            f"the job has {size} workers, but the TPU slice has {found} devices. Make replicas and devices fill the "
            "slice. Chips of two devices, such as v2 and v3, are not supported.",
        )


def keep_off_the_agents_port(local_rank: int, local_size: int) -> None:
    """The first port that torch_xla would give to libtpu is the one that the agent serves on."""
    from torch_xla._internal import tpu

    ports = range(_FIRST_PORT, _FIRST_PORT + local_size)
    addresses = [f"{host}:{port}" for host in tpu.get_worker_ips() for port in ports]
    os.environ.update(TPU_PROCESS_ADDRESSES=",".join(addresses), TPU_PROCESS_PORT=str(ports[local_rank]))
