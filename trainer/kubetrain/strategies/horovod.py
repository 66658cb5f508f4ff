"""Horovod averages the gradients, over its gloo controller."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from kubetrain.api.enums import DistributedType
from kubetrain.strategies.averaging import AveragingStrategy
from kubetrain.strategies.horovod_meeting import rendezvous
from kubetrain.strategies.registry import Registry
from kubetrain.strategies.strategy import buckets_of

_BUCKET_BYTES = 2**26
_LOST_PEER = re.compile(r"has been shut down|has not been initialized|gloo/transport")


class HorovodStrategy(AveragingStrategy):
    distributed_backend = DistributedType.HOROVOD
    requires = ("horovod",)
    how_to_install = (
        "HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 pip install --no-build-isolation horovod. Its source needs "
        "CMAKE_CXX_STANDARD raised to 17 first: see Horovod in kubetrain's docs/strategies.md"
    )

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("horovod", cls, "Horovod over its gloo controller, with no MPI and no ssh")

    def check(self) -> None:
        try:
            import horovod.torch as hvd

            is_usable = hvd.gloo_built()
        except (ImportError, OSError, AttributeError) as error:  # Built without torch, it imports but is empty.
            raise self.refusal(f"cannot use this Horovod ({error}). Build it again: {self.how_to_install}") from error
        if not is_usable:
            raise self.refusal(f"needs a Horovod that was built with gloo: {self.how_to_install}")

    def join(self) -> None:
        import horovod.torch as hvd

        super().join()
        if not hvd.is_initialized():
            # Horovod fuses whatever is ready at the same moment, so the order of its sums would depend on timing.
            os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
            # As long as torch waits. Telling a slow peer from a hung one is the stall watchdog's job.
            timeout = self.world.timeout or dist.default_pg_timeout
            os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(timeout.total_seconds())))
            with rendezvous(self.world) as variables:
                os.environ.update(variables)
                hvd.init()
        if (hvd.rank(), hvd.size()) != (self.world.rank, self.world.size):
            raise self.refusal("starts Horovod by itself. Remove hvd.init(), and do not launch with horovodrun.")

    def sum_over_ranks(self, tensors: list[Tensor]) -> list[Tensor]:
        import horovod.torch as hvd

        buckets, totals = list(buckets_of(tensors, _BUCKET_BYTES)), []
        with _lost_peers_told_apart():
            handles = [
                hvd.allreduce_async_(_flat(bucket), name=f"kubetrain.{number}", op=hvd.Sum)
                for number, bucket in enumerate(buckets)
            ]
            for bucket, handle in zip(buckets, handles, strict=True):
                parts = hvd.synchronize(handle).split([each.numel() for each in bucket])
                totals += [each.copy_(part.view(each.shape)) for each, part in zip(bucket, parts, strict=True)]
        return totals


def _flat(bucket: list[Tensor]) -> Tensor:
    flat = torch.cat([each.reshape(-1) for each in bucket])
    return flat.float() if flat.dtype is torch.bfloat16 else flat  # Horovod has no bf16.


@contextlib.contextmanager
def _lost_peers_told_apart() -> Iterator[None]:
    """So that the rank that died is blamed, and not those that noticed."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if _LOST_PEER.search(str(error)):
            raise dist.DistNetworkError(f"Horovod lost a peer: {error}") from error
        raise
