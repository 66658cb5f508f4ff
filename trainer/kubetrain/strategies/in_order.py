"""Sums that have the same bits on any number of ranks.

A gradient is that of the first micro-batch, plus that of the second, and so on. In each pass the ranks hold consecutive
micro-batches. So each sends every other rank one part of its gradient, and adds the parts that it gets to its running
total in the order of the ranks. The norm is summed in whole numbers, where the order does not matter.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from kubetrain.state.shards import is_first_replica

_FRACTION_BITS = 20
"""A tensor's largest element is scaled to this many bits before it is squared."""
_SLAB = 2**22
"""So many squares cannot overflow 63 bits."""
_WORD_BITS = 31
_LEAST_EXPONENT = -100
"""Below this, the scale itself would overflow fp32."""


def _add_in_order(total: Tensor | None, own: Tensor, into: Tensor) -> Tensor:
    """`own` is flat, with one part for each rank. Returns `into`, which may be `total`."""
    dist.all_to_all_single(received := torch.empty_like(own), own)
    first, *others = received.view(dist.get_world_size(), -1)
    into.copy_(first) if total is None else torch.add(total, first, out=into)
    for each in others:
        into += each
    return into


class ReplicatedSum:
    """For parameters of one type, which every rank holds whole."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._sizes = parameters, [each.numel() for each in parameters]
        self.total: Tensor | None = None

    def add_pass(self, *, last: bool) -> None:
        """Takes the pass's gradients away. After the `last`, the parameters have the whole batch's."""
        ranks, parameters = dist.get_world_size(), self._parameters
        padding = parameters[0].new_zeros(-sum(self._sizes) % ranks)
        parts = [each.new_zeros(each.numel()) if each.grad is None else each.grad.reshape(-1) for each in parameters]
        flat = torch.cat([*parts, padding])
        into = flat.new_empty(len(flat) // ranks) if self.total is None else self.total
        self.total = _add_in_order(self.total, flat, into)
        if last:
            dist.all_gather(list(flat.view(ranks, -1)), self.total)
            self.total = None
        for parameter, part in zip(parameters, flat.split([*self._sizes, len(padding)]), strict=False):
            parameter.grad = _laid_out_like(parameter, part.view(parameter.shape)) if last else None


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A fused optimizer goes through both by their addresses."""
    return gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)


class ShardedSum:
    """Takes the place of FSDP2's reduce-scatter, for the parameters of one unit."""

    def __init__(self, parameters: Sequence[Tensor], *, is_hybrid: bool) -> None:
        self._parameters, self._is_hybrid, self.is_last = parameters, is_hybrid, False
        self.total: Tensor | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        for parameter in self._parameters:
            parameter.grad = None  # FSDP2 would add the output to it, and the output is the total already.
        if not self._is_hybrid:
            self.total = _add_in_order(self.total, input_tensor, output_tensor)
            return
        # The replicas of a shard each add up one part of it. FSDP2 then sums over them, and all others give zeros.
        size, replicas = len(output_tensor), dist.get_world_size() // group.size()
        width = -(-size // replicas)
        parts = pad(input_tensor.view(-1, size), (0, replicas * width - size)).view(-1, replicas, width)
        self.total = _add_in_order(self.total, parts.transpose(0, 1).reshape(-1), output_tensor.new_empty(width))
        own = output_tensor.zero_()[dist.get_rank() // group.size() * width :][:width]
        if self.is_last:
            own.copy_(self.total[: len(own)])


def exact_norm(gradients: Sequence[Tensor], parts: Sequence[Tensor], *, is_sharded: bool) -> Tensor:
    """Of the `gradients`, of which this rank holds those `parts`. It does not wait for the device."""
    if not gradients:
        return torch.zeros(())
    flat = [
        (torch.view_as_real(part) if part.is_complex() else part).reshape(-1)[: None if counts else 0]
        for part, counts in zip(parts, [not is_sharded or is_first_replica(each) for each in gradients], strict=True)
    ]
    largest = torch.stack([_largest_in(each) for each in flat])
    if is_sharded:
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    shifts = _FRACTION_BITS - torch.frexp(largest).exponent.clamp(min=_LEAST_EXPONENT)
    scales = torch.ldexp(torch.ones_like(largest), shifts)
    words = torch.stack([_squares_in(each, scale) for each, scale in zip(flat, scales, strict=True)])
    if is_sharded:
        dist.all_reduce(words)
    high, low = words.unbind(1)
    high, low = high + (low >> _WORD_BITS), low & (2**_WORD_BITS - 1)  # However it was cut, a sum has one such form.
    squares = (high.double() * 2**_WORD_BITS + low) / scales.double().square()
    norm: Tensor = squares.sum().sqrt().float()
    return norm + 0 * largest.max()  # The second term is NaN if any element is not finite.


def _largest_in(flat: Tensor) -> Tensor:
    return torch.stack(flat.aminmax()).abs().max().float() if len(flat) else flat.new_zeros((), dtype=torch.float32)


def _squares_in(flat: Tensor, scale: Tensor) -> Tensor:
    """The sum of the scaled and rounded squares, in two words."""
    sums = torch.stack([(each.float() * scale).square_().round_().long().sum() for each in flat.split(_SLAB)])
    return torch.stack([sums >> _WORD_BITS, sums & (2**_WORD_BITS - 1)]).sum(1)
