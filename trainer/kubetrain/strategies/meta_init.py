"""Gives weights to a model that was built on the meta device, one block at a time."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from kubetrain.api.errors import FieldError
from kubetrain.data.seeds import host_generator_states
from kubetrain.distributed.torch_internals import reset_method, tensor_tables, writes_to
from kubetrain.strategies.gradients import local_part

_FOR_TRANSFORMERS = "A Hugging Face model needs only kubetrain.huggingface.pretrained."


def materialize(
    model: nn.Module, blocks: Collection[nn.Module], shard: Callable[[nn.Module], None], *, draws: bool
) -> None:
    """Calls `reset_parameters` in the order in which constructors do, and shards each block as soon as it is whole.

    So the weights are those of an ordinary build, and no rank holds more than its shards, one block and the root.
    Unless it `draws`, they are left as NaN, for a restore to replace.
    """
    generators = host_generator_states()
    _refuse_what_would_be_lost(model)
    draws |= generators != host_generator_states()  # A reset has drawn for something that is not on the meta device.
    made: dict[Tensor, Tensor] = {}
    unset = []
    for module in _children_first(model):
        ties = []
        for table, name, tensor in _own_tensors(module):
            # A tied weight gets a scratch tensor here: an ordinary build also drew numbers for it, then dropped them.
            real = torch.empty_like(tensor, device="cpu")
            if draws:
                _mark_as_unset(real)
            else:
                unset.append((table, name))
            table[name] = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
            if tensor in made:
                ties.append((table, name, made[tensor]))
            made.setdefault(tensor, table[name])
        if draws:
            _reset(module)
        for table, name, first in ties:
            table[name] = first
        if draws and (module in blocks or module is model):
            _refuse_unset(module)
        if module in blocks:
            in_block = set(module.parameters())
            made = {meta: real for meta, real in made.items() if real not in in_block}
            shard(module)
    for table, name in unset:  # Only now, so that a rank touches no more than its own part.
        _mark_as_unset(local_part(table[name].detach()))


def _mark_as_unset(tensor: Tensor) -> None:
    tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


def _children_first(module: nn.Module, seen: set[nn.Module] | None = None) -> Iterator[nn.Module]:
    seen = set() if seen is None else seen
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _own_tensors(module: nn.Module) -> list[tuple[dict[str, Tensor], str, Tensor]]:
    tables = tensor_tables(module, buffers=True)
    return [
        (table, name, each) for table in tables for name, each in table.items() if each is not None and each.is_meta
    ]


def _reset(module: nn.Module) -> None:
    if reset := reset_method(module):
        sharded = [each for each in module.parameters() if hasattr(each, "device_mesh")]
        writes = [writes_to(each) for each in sharded]
        with torch.no_grad():
            reset()
        if writes != [writes_to(each) for each in sharded]:
            raise _refusal(
                f"{type(module).__name__}.reset_parameters() sets weights inside a block. Do that in the block's own"
            )


def _refuse_what_would_be_lost(model: nn.Module) -> None:
    """A tensor counts its writes. If the constructors wrote it more often than the resets do, a write would be lost."""
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    built = {name: writes_to(tensor) for name, tensor in tensors.items()}
    for module in _children_first(model):
        _reset(module)
    for name, tensor in tensors.items():
        if built[name] > writes_to(tensor) - built[name]:
            raise _refusal(
                f"a constructor sets {name}, which is lost on the meta device. Do that in a reset_parameters()"
            )
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise _refusal(
                    f"{type(module).__name__}.{name} is a plain tensor. Make it a buffer that reset_parameters() sets"
                )


def _refuse_unset(module: nn.Module) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not hasattr(tensor, "device_mesh") and tensor.isnan().any():
            raise _refusal(
                f"nothing sets {type(module).__name__}.{name}. Give its module a reset_parameters() that does"
            )


def _refusal(why: str) -> FieldError:
    return FieldError(("strategyOptions", "metaInit"), f"{why}, or remove this option. {_FOR_TRANSFORMERS}")
