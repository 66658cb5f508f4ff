"""Reports how much memory the workers use."""

import torch

from kubetrain.reporting import resident_bytes
from kubetrain.training.extension import PRIORITY_WRITER, Extension
from kubetrain.training.trainer import Trainer
from kubetrain.training.triggers import TriggerLike


class Memory(Extension):
    """For the fullest rank: `host_memory_bytes`, and on GPUs `gpu_peak_memory_bytes` since it last ran."""

    trigger: TriggerLike = (100, "iteration")
    priority = PRIORITY_WRITER

    def __call__(self, trainer: Trainer) -> None:
        own, world = {"host_memory_bytes": resident_bytes()}, trainer.strategy.world
        if trainer.device.type == "cuda":
            own["gpu_peak_memory_bytes"] = max(map(torch.cuda.max_memory_allocated, world.devices))
            for device in world.devices:
                torch.cuda.reset_peak_memory_stats(device)
        by_rank = world.gather(own)
        trainer.observation.update({name: max(each[name] for each in by_rank) for name in own})
