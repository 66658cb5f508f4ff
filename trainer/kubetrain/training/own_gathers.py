"""Refuses a loss that calls torch.distributed's gathers by itself, where filler or uneven ranks would make it wrong."""

import contextlib
import inspect
import math
import threading
from collections.abc import Iterator

from torch import Tensor

from kubetrain.api.errors import MisconfigurationException
from kubetrain.distributed import torch_internals
from kubetrain.training.gathering import RunningPass

_KNOW_WHAT_THEY_GATHER = (
    *("deepspeed", "kubetrain.distributed", "kubetrain.training.gathering", "torchmetrics"),
    *("torch.distributed.fsdp", "torch.distributed.tensor", "torch.nn.modules._functions"),
)
_FILLER, _UNEVEN = "leaves a rank with no samples of its own", "gives the ranks tensors of different shapes"


@contextlib.contextmanager
def own_gathers_checked(now: RunningPass) -> Iterator[None]:
    thread, world, is_first = threading.current_thread(), now.parts.strategy.world, True

    def check(tensor: Tensor, ranks: int) -> None:
        nonlocal is_first
        if threading.current_thread() is not thread or not _comes_from_the_loss():
            return
        now.parts.loss_gathers_by_itself = True
        # Whole numbers alone, or the bytes of objects, are more likely counts or logging than part of the loss.
        if now.has_idle_ranks and tensor.is_floating_point():
            raise _refusal(now, now.batch.draw.size, _FILLER)
        is_on_all = ranks == world.size and (now.in_lockstep or not now.has_idle_ranks)
        if is_on_all and not world.all_have(hash(tuple(tensor.shape))):
            raise _refusal(now, now.batch.draw.size, _UNEVEN)
        _check_short_batch(now, tensor, is_first=is_first)
        is_first = False

    with torch_internals.before_each_gather(check):
        yield


def _comes_from_the_loss() -> bool:
    frame = inspect.currentframe()
    while frame and (module := frame.f_globals.get("__name__", "")) != "kubetrain.training.passes":
        if module.startswith(_KNOW_WHAT_THEY_GATHER) and module != torch_internals.__name__:
            return False
        frame = frame.f_back
    return True


def _check_short_batch(now: RunningPass, tensor: Tensor, *, is_first: bool) -> None:
    """Now, rather than at the end of an epoch. A loss that pads would have gathered the ranks' sizes first."""
    layout, size, end = now.batches.layout, now.batches.order.epoch_size, now.batch.end
    if not now.is_training or now.batches.drop_last or size is None:
        return
    left = size - end.offset
    is_reached = end.iteration + math.ceil(left / layout.batch_size) <= (now.parts.total_from(end) or 0)
    if not (is_reached and (short := left % layout.batch_size)):
        return
    lengths, own = layout.cut(short).lengths, layout.cut(now.batch.draw.size).lengths[now.number]
    if len(lengths) % layout.devices and tensor.is_floating_point():
        raise _refusal(now, short, _FILLER)
    if len(set(lengths)) > 1 and is_first and own > 1 and tensor.shape[:1] == (own,):
        raise _refusal(now, short, _UNEVEN)


def _refusal(now: RunningPass, samples: int, flaw: str) -> MisconfigurationException:
    way_out = (
        "set dropLast, with a batchSize that the ranks and micro-batches divide evenly"
        if now.is_training
        else "gather only while self.training, since dropLast does not apply to evaluation"
    )
    return MisconfigurationException(
        f"The loss function gathers from the other ranks by itself, and a batch of {samples} from {now.batches.name} "
        f"{flaw}. Use kubetrain.gather(tensor), which allows for that, or {way_out}."
    )
