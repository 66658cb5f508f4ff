"""A rank's part of a tensor, seen as one run of the flattened whole. That view is the same for every strategy."""

import math
from typing import Any

from torch import Tensor


def is_distributed(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def is_cut_in_rows(tensor: Any) -> bool:
    """True for what FSDP makes: rows split along the mesh's last axis, and copies along any other."""
    if not is_distributed(tensor):
        return False
    *outer, last = tensor.placements
    return bool(type(last).__name__ == "Shard" and last.dim == 0 and all(each.is_replicate() for each in outer))


def own_rows(shape: tuple[int, ...], like: Any) -> range:
    """The rows of a tensor of this shape that are this rank's, if it is cut as `like` is."""
    mesh = like.device_mesh
    each = math.ceil(shape[0] / mesh.size(mesh.ndim - 1))
    first = min(mesh.get_coordinate()[-1] * each, shape[0])
    return range(first, min(first + each, shape[0]))


def own_elements(shape: tuple[int, ...], like: Any) -> range:
    if not (is_cut_in_rows(like) and shape and shape[0] == like.shape[0]):
        return range(math.prod(shape))
    rows, width = own_rows(shape, like), math.prod(shape[1:])
    return range(rows.start * width, rows.stop * width)


def assemble(flat: Tensor, shape: tuple[int, ...], like: Any) -> Tensor:
    """The tensor whose `own_elements` are `flat`: distributed if `like` is, unless it is a scalar."""
    if not is_distributed(like) or not shape:
        return flat.view(shape)
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    mesh, device = like.device_mesh, like.device
    if is_cut_in_rows(like) and shape[0] == like.shape[0]:
        local = flat.view(len(own_rows(shape, like)), *shape[1:])
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        whole = DTensor.from_local(local, mesh, like.placements, shape=shape, stride=stride)  # type: ignore[arg-type]
    else:
        placements = like.placements if shape == tuple(like.shape) else [Replicate()] * mesh.ndim
        whole = distribute_tensor(flat.view(shape), mesh, placements, src_data_rank=None)
    return whole.to(device)


def cut_like(whole: Tensor, like: Any) -> Tensor:
    span = own_elements(tuple(whole.shape), like)
    part = whole.flatten()[span.start : span.stop]
    return assemble(part if len(span) == whole.numel() else part.clone(), tuple(whole.shape), like)
