"""Compares a value with what came back of it. It goes by what pickle sees, and not by our own forms."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from kubetrain.distributed.torch_internals import coo_parts, local_shard
from kubetrain.state.classes import attributes_of
from kubetrain.state.shards import is_distributed
from kubetrain.state.splitting import Weights
from kubetrain.state.store import bytes_of
from kubetrain.state.tensor_forms import is_wrapper


class Difference(NamedTuple):
    path: str
    what: str
    has_same_items: bool = False
    """Whether it is only the container that differs."""


def differences(saved: Any, back: Any, path: str = "", *, is_copied: bool = False) -> Iterator[Difference]:
    kind = type(saved)
    if saved is back:
        return
    if isinstance(saved, Tensor) and isinstance(back, Tensor):
        yield from _of_tensors(saved, back, path, is_copied)
        return
    if isinstance(saved, numpy.memmap):
        saved, kind = numpy.asarray(saved), numpy.ndarray
    is_container = isinstance(saved, Mapping if isinstance(back, Mapping) else type(back))
    if kind is not type(back) and kind is not Weights:
        yield Difference(path, f"the {kind.__name__} comes back as a {type(back).__name__}", is_container)
        if not is_container:
            return
    if isinstance(saved, Mapping):
        yield from differences(list(saved), list(back), f"{path}'s keys")
        for index, (key, other) in enumerate(zip(saved, back, strict=False)):
            below = f"{path}/{key if isinstance(key, str | int) else index}".removeprefix("/")
            yield from differences(saved[key], back[other], below, is_copied=kind is Weights)
        if kind is type(back) and kind is not dict:
            yield from differences(_beside_items(saved), _beside_items(back), path)
    elif type(back) in (list, tuple) and len(saved) == len(back):
        for index, pair in enumerate(zip(saved, back, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif type(back) in (list, tuple, set, frozenset, int, float, complex, str, bytes, type):
        if saved != back and repr(saved) != repr(back):  # No NaN equals itself.
            yield Difference(path, f"the {kind.__name__} comes back with another value")
    elif kind is type(back):
        yield from differences(_as_pickled(saved), _as_pickled(back), path)


def _as_pickled(value: Any) -> Any:
    parts = value.__reduce_ex__(4)
    return parts if isinstance(parts, str) else [[*each] if isinstance(each, Iterator) else each for each in parts[1:]]


def _beside_items(mapping: Any) -> Any:
    return [getattr(type(mapping), "default_factory", None) and mapping.default_factory, attributes_of(mapping)]


def _of_tensors(saved: Any, back: Any, path: str, is_copied: bool) -> Iterator[Difference]:
    """Only the values count of one that `is_copied` on loading."""
    if is_distributed(saved) and is_distributed(back) and saved.shape == back.shape:
        yield from differences(local_shard(saved), local_shard(back), path, is_copied=is_copied)
        return
    one, other = _traits(saved, is_copied), _traits(back, is_copied)
    if name := next((name for name in one if one[name] != other[name]), None):
        yield Difference(path, f"the tensor's {name} {one[name]} comes back as {other[name]}")
    elif is_wrapper(saved):
        yield from differences(attributes_of(saved), attributes_of(back), path)
    elif saved.layout is not torch.strided or saved.is_quantized:
        yield from differences(_parts(saved), _parts(back), path)
    elif saved.numel() and saved.data_ptr() != back.data_ptr() and bytes_of(saved.detach()) != bytes_of(back.detach()):
        yield Difference(path, "the tensor comes back with other values")


def _traits(tensor: Tensor, is_copied: bool) -> dict[str, Any]:
    traits: dict[str, Any] = {"dtype": tensor.dtype, "shape": list(tensor.shape), "layout": tensor.layout}
    if is_copied:
        return traits
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    return traits | {
        "class": type(tensor).__name__,
        "device": tensor.device.type,
        "requires_grad": tensor.requires_grad and tensor.is_leaf,
        "strides": [stride for stride, size in zip(strides, tensor.shape, strict=False) if size > 1 and tensor.numel()],
    }


def _parts(tensor: Tensor) -> list[Any]:
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
        return [tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    if tensor.is_sparse:
        return [*(each.detach() for each in coo_parts(tensor)), tensor.is_coalesced()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
