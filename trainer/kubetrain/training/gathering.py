"""`gather`, for a loss over the samples of all ranks."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.data.batches import Batch, Batches
from kubetrain.distributed.world import World, comparable
from kubetrain.training.assembly import Assembly


class RunningPass(NamedTuple):
    """What a collective inside the loss function needs to know."""

    parts: Assembly
    batches: Batches
    batch: Batch
    number: int
    """Of this rank's micro-batch."""
    is_training: bool
    is_filler: bool
    has_idle_ranks: bool
    """Whether some pass of this batch leaves a rank with no samples of its own."""
    in_lockstep: bool


class _Running:
    now: RunningPass | None = None


running = _Running()


def gather(tensor: Tensor) -> Tensor:
    """In a loss function: the rows of all ranks, in the batch's order, with gradients that flow back to each.

    Every rank must call it. They may have different numbers of rows, and a rank that runs filler adds none.
    """
    gathered: Tensor = torch.compiler.disable(_gather)(tensor)
    return gathered


def _gather(tensor: Tensor) -> Tensor:
    if not (isinstance(tensor, Tensor) and tensor.ndim):
        raise MisconfigurationException(f"gather() takes a tensor with a row for each sample, not {tensor!r:.80}.")
    if (now := running.now) is None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise MisconfigurationException("gather() is for a loss function, while the trainer runs it.")
        return tensor
    _check_pass(now)
    now.parts.loss_gathers = True
    if (world := now.parts.strategy.world).size == 1:
        return tensor
    rows = _rows_by_rank(world, tensor, now.is_filler)
    # torch.distributed has no back end for XLA's tensors here.
    own = tensor.cpu() if tensor.device.type == "xla" else tensor
    gathered: Tensor = _Gather.apply(own, rows, world.rank)  # type: ignore[no-untyped-call]
    return gathered.to(tensor.device)


def _check_pass(now: RunningPass) -> None:
    strategy, layout = now.parts.strategy, now.batches.layout
    if layout.devices != strategy.world.size:
        raise strategy.refusal("does not give each rank one micro-batch of its own, which gather() needs. Write ddp.")
    check_whole_batch(now)
    if now.is_training and (passes := len(layout.cut(layout.batch_size).passes)) > 1:
        raise FieldError(
            ("microBatchSize",),
            f"gather() needs the whole batch in one pass, and this makes {passes} on {layout.devices} device(s). "
            f"Remove it, raise it to {-(-layout.batch_size // layout.devices)}, or use more devices.",
        )
    if now.has_idle_ranks and not (now.in_lockstep or now.is_training):
        raise strategy.refusal("needs the option `lockstep` for a loss that calls gather() only to evaluate.")


def check_whole_batch(now: RunningPass) -> None:
    """A loss over all ranks would be another loss in more passes, to which the trainer's own choices could lead."""
    if now.is_training and now.parts.is_elastic:
        why = "the loss gathers from the other ranks, and would see fewer samples with fewer pods. Write spares."
        raise FieldError(("minReplicas",), why)
    layout = now.batches.layout
    if now.is_training and not layout.micro_batch_size and len(layout.cut(layout.batch_size).passes) > 1:
        why = "a GPU has run out of memory, and the loss needs the whole batch in one pass. Lower it, or add devices."
        raise FieldError(("batchSize",), why)


def _rows_by_rank(world: World, tensor: Tensor, is_filler: bool) -> list[int]:
    """Through the host, so it does not wait for the device."""
    kind = comparable(hash((*tensor.shape[1:], tensor.element_size(), tensor.requires_grad)))
    own = [len(tensor) * (rank == world.rank and not is_filler) for rank in range(world.size)]
    totals = world.sum([*own, *kind])
    if totals[world.size :] != [world.size * each for each in kind]:
        raise MisconfigurationException(
            f"gather() got {tensor.dtype} of shape {tuple(tensor.shape)} on rank {world.rank}, and another kind of "
            "tensor on another rank. Only the first dimension may differ, so pad the others to a fixed size."
        )
    return [int(each) for each in totals[: world.size]]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, rows: list[int], rank: int) -> Tensor:
        context.start, context.rows, context.shape = sum(rows[:rank]), rows[rank], tensor.shape
        padded = tensor.new_zeros(len(rows) + 1, max(*rows, 1), *tensor.shape[1:])
        padded[-1, : rows[rank]] = tensor[: rows[rank]]
        *received, sent = padded.flatten(1).view(torch.uint8)  # As bytes, since gloo and NCCL each lack some types.
        dist.all_gather(received, sent)
        return torch.cat([each[:count] for each, count in zip(padded, rows, strict=False)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Each rank's loss has its weight in it already, so the sum is the gradient of the batch's loss."""
        kind = torch.promote_types(gradient.dtype, torch.float32)
        dist.all_reduce(total := gradient.to(kind, copy=True, memory_format=torch.contiguous_format))
        own = gradient.new_zeros(context.shape)
        own[: context.rows] = total[context.start : context.start + context.rows]
        return own, None, None
