"""How tensors lie in memory: in which order their elements come, and whether they share any."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kubetrain.state.forms import Form

_LARGEST_ELEMENT = 16


def unusual_strides(tensor: Tensor) -> list[int] | None:
    """None for row-major ones, and for those under which elements share memory, since no copy can have them."""
    expected, strides = 1, tensor.stride()
    for size, stride in zip(reversed(tensor.shape), reversed(strides), strict=True):
        if stride != expected:
            return None if _may_overlap_itself(tensor) else list(strides)
        expected *= max(size, 1)
    return None


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    if tensor.stride() == tuple(strides):
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _may_overlap_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return bool(tensor.numel())
        reach += stride * (size - 1)
    return False


def views_among(tensors: Iterable[Tensor]) -> dict[int, Form]:
    """By id, a form for each that shares elements with another or with itself. Only the bytes in use are kept."""
    by_storage = defaultdict(list)
    for tensor in tensors:
        if tensor.numel() and tensor.device.type in ("cpu", "cuda") and not (tensor.is_conj() or tensor.is_neg()):
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(tensor)
    views: dict[int, Form] = {}
    for group in itertools.chain.from_iterable(map(_overlapping, by_storage.values())):
        start = _span(group[0])[0] // _LARGEST_ELEMENT * _LARGEST_ELEMENT
        size = max(_span(each)[1] for each in group) - start
        base = group[0].new_empty(0, dtype=torch.uint8).set_(group[0].untyped_storage(), start, (size,), (1,))
        for each in group:
            layout = {"dtype": each.dtype, "shape": list(each.shape), "strides": list(each.stride())}
            views[id(each)] = "$view", {"memory": base, "offset": _span(each)[0] - start} | layout
    return views


def view_from(content: dict[str, Any]) -> Tensor:
    memory, dtype = content["memory"], content["dtype"]
    offset = (memory.storage_offset() + content["offset"]) // dtype.itemsize
    whole: Tensor = memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage())
    return whole.as_strided(content["shape"], content["strides"], offset).detach()


def _span(tensor: Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    last = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + last + 1) * tensor.itemsize


def _overlapping(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    groups: list[list[Tensor]] = []
    reach = 0
    for tensor in sorted(tensors, key=_span):
        start, stop = _span(tensor)
        if start >= reach:
            groups.append([])
        groups[-1].append(tensor)
        reach = max(reach, stop)
    return (group for group in groups if len(group) > 1 or _may_overlap_itself(group[0]))
