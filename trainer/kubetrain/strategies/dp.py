"""One process that drives all the devices of its pod."""

import contextlib
from collections.abc import Iterator

import torch

from kubetrain.api.enums import DistributedType
from kubetrain.plugins.stand_ins import stand_ins
from kubetrain.strategies.ddp import DDPStrategy
from kubetrain.strategies.registry import Registry
from kubetrain.strategies.strategy import Strategy


class _AllDevices(Strategy):
    """Each device runs its own micro-batch on copies of the first device's weights, and gradients flow back to those.

    Unlike nn.DataParallel this uses no threads: launches are asynchronous, so the devices work at once all the same,
    and each micro-batch keeps its own random draws.
    """

    drives_all_devices = True
    replicates_state = True
    sums_in_order = False

    @contextlib.contextmanager
    def on_lane(self, lane: int) -> Iterator[None]:
        device = self.world.devices[lane]
        current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with current, stand_ins(self.model, lambda _, tensor: tensor.to(device, copy=True), buffers=True):
            yield


class DPStrategy(_AllDevices):
    distributed_backend = DistributedType.DP

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("dp", cls, "One process over all the devices of one pod")

    def check(self) -> None:
        if self.world.size > 1:
            raise self.refusal(
                f"is one process in one pod, but there are {self.world.size}. Set replicas to 1, or write ddp2."
            )


class DDP2Strategy(_AllDevices, DDPStrategy):
    distributed_backend = DistributedType.DDP2

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("ddp2", cls, "One process per pod: dp inside the pod, ddp between pods")
