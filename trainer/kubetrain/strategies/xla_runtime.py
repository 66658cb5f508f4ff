"""Starts torch_xla's runtime in this process: on one TPU chip, or on XLA's CPU device."""

import functools
import logging
import os
import sys

from kubetrain.api.assignment import AGENT_PORT
from kubetrain.api.enums import DeviceType
from kubetrain.api.errors import FieldError
from kubetrain.distributed.world import World

_VARIABLE = "PJRT_DEVICE"
_FIRST_PORT = AGENT_PORT + 1
_AT_START = os.environ.get(_VARIABLE)

log = logging.getLogger("kubetrain")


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
def start(hardware: str, local_rank: int, local_size: int, size: int) -> None:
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
