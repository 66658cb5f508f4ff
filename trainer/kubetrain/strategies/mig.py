"""MIG slices of NVIDIA GPUs. A process can use only one, and NCCL cannot join them."""

import functools
import os


@functools.cache
def slices() -> list[str]:
    """Those of this pod, as they were before `take`. NVIDIA's device plugin lists them in the second variable."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("NVIDIA_VISIBLE_DEVICES", "")).split(",")
    return listed if all(each.startswith("MIG-") for each in listed) else []


def take(local_rank: int) -> bool:
    """Make this worker's slice its only device, if there is one for it. CUDA must not have started yet."""
    if local_rank >= len(slices()):
        return False
    os.environ["CUDA_VISIBLE_DEVICES"] = slices()[local_rank]
    return True
