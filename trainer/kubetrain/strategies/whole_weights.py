"""Turns a sharded model into a plain one, for a while."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kubetrain.api.errors import MisconfigurationException
from kubetrain.distributed.torch_internals import HOOK_TABLES, local_shard, without_fsdps_marks
from kubetrain.plugins.stand_ins import stand_ins
from kubetrain.state.shards import is_distributed
from kubetrain.state.tensor_forms import is_dense

_SHARDERS = "torch.distributed.fsdp", "kubetrain.strategies"


@contextlib.contextmanager
def whole_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model holds no collective meanwhile, so one rank can run it alone. Changes go back into the shards."""
    from torch.distributed.tensor import distribute_tensor

    pairs: list[tuple[Any, Tensor]] = []

    def gather(_: nn.Module, sharded: Any) -> Tensor:
        if not hasattr(sharded, "device_mesh"):
            return sharded  # type: ignore[no-any-return]
        pairs.append((sharded, nn.Parameter(_whole(sharded, device), sharded.requires_grad)))
        return pairs[-1][1]

    with without_hooks_from(model, *_SHARDERS), without_fsdps_marks(model), stand_ins(model, gather):
        yield
    with torch.no_grad():
        for sharded, whole in pairs:
            own = distribute_tensor(whole.data, sharded.device_mesh, sharded.placements, src_data_rank=None)
            sharded.to_local().copy_(own.to_local())


@contextlib.contextmanager
def whole_weights_on_first(model: nn.Module, device: torch.device, rank: int) -> Iterator[None]:
    """In rank 0's host memory, one tensor at a time: the model need not fit on a device."""

    def gather(_: nn.Module, tensor: Tensor) -> Tensor:
        if not hasattr(tensor, "device_mesh"):
            return tensor.cpu() if rank == 0 else tensor
        whole = _whole(tensor, device)
        return nn.Parameter(whole.cpu(), tensor.requires_grad) if rank == 0 else tensor

    with without_hooks_from(model, *_SHARDERS), without_fsdps_marks(model), stand_ins(model, gather, buffers=True):
        yield


def check_can_be_gathered(model: nn.Module) -> None:
    """The model's file needs whole weights, and a subclass need not know how to join its shards. All ranks call it."""
    odd = ((name, each) for name, each in model.named_parameters() if is_distributed(each) and not is_dense(each))
    by_class: dict[str, Any] = {type(local_shard(each)).__name__: (name, each) for name, each in odd}
    for kind, (name, sharded) in by_class.items():
        try:
            _whole(sharded, torch.device(sharded.device_mesh.device_type))
        except (NotImplementedError, AssertionError) as error:
            raise MisconfigurationException(
                f"{name} is a {kind}, whose shards cannot be gathered for the model's file. Write ddp."
            ) from error


def _whole(sharded: Any, device: torch.device) -> Tensor:
    whole: Tensor = sharded.detach().to(device).full_tensor().clone()
    return whole


@contextlib.contextmanager
def without_hooks_from(model: nn.Module, *packages: str) -> Iterator[None]:
    """The user's own hooks stay."""

    def is_theirs(hook: Any) -> bool:
        hook = getattr(hook, "hook", hook)
        return (getattr(hook.func if isinstance(hook, partial) else hook, "__module__", None) or "").startswith(
            packages
        )

    tables = [(module, name, getattr(module, name)) for module in model.modules() for name in HOOK_TABLES]
    tables = [(module, name, hooks) for module, name, hooks in tables if any(map(is_theirs, hooks.values()))]
    for module, name, hooks in tables:
        setattr(module, name, OrderedDict((key, hook) for key, hook in hooks.items() if not is_theirs(hook)))
    try:
        yield
    finally:
        for module, name, hooks in tables:
            setattr(module, name, hooks)
