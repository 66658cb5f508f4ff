"""Reports how much memory the workers use."""

import os
import resource
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from kubetrain.extensions.extension import PRIORITY_WRITER, Extension
from kubetrain.extensions.triggers import TriggerLike

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


def resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS: the peak, in bytes.


class Memory(Extension):
    """For the fullest rank: `host_memory_bytes`, and on GPUs `gpu_peak_memory_bytes` since it last ran."""

    trigger: TriggerLike = (100, "iteration")
    priority = PRIORITY_WRITER

    def __call__(self, trainer: "Trainer") -> None:
        own, world = {"host_memory_bytes": resident_bytes()}, trainer.strategy.world
        if trainer.device.type == "cuda":
            own["gpu_peak_memory_bytes"] = max(map(torch.cuda.max_memory_allocated, world.devices))
            for device in world.devices:
                torch.cuda.reset_peak_memory_stats(device)
        by_rank = world.gather(own)
        trainer.observation.update({name: max(each[name] for each in by_rank) for name in own})
