"""A run's first weights: those that come from a file, and whether anything depends on them."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kubetrain.api.errors import FieldError, FieldPath
from kubetrain.distributed.torch_internals import loaders_of, versions_in, with_versions
from kubetrain.state.model_file import read_model
from kubetrain.state.shards import cut_like
from kubetrain.state.tensor_forms import resize_sparse
from kubetrain.strategies.strategy import Strategy

_EXTRA_STATE = "_extra_state"
_MOST_NAMED = 5

log = logging.getLogger("kubetrain")


class WeightReads(TorchFunctionMode):
    """Notices when code uses a parameter's values, and not only its shape, its type or its flags."""

    any = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if result is not None and not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            given = [*args, *(kwargs or {}).values()]
            given += [item for each in given if isinstance(each, list | tuple) for item in each]
            self.any |= any(isinstance(each, nn.Parameter) for each in given)
        return result


def load_model_file(task: nn.Module, strategy: Strategy, location: str) -> None:
    (weights, versions), own = read_model(location, strategy.device), task.state_dict(keep_vars=True)
    tensors = {name: each for name, each in own.items() if isinstance(each, Tensor)}
    # Other libraries save a tied weight under one of its names only.
    by_tensor = {id(tensors[name]): each for name, each in weights.items() if name in tensors}
    weights = {name: by_tensor[id(each)] for name, each in tensors.items() if id(each) in by_tensor} | weights
    # They also leave out whatever is no tensor.
    if absent := {name: each for name, each in own.items() if name not in weights and name not in tensors}:
        log.warning(f"{location} lacks {', '.join(list(absent)[:_MOST_NAMED])}, so the task keeps its own.")
    weights |= absent
    shapes = {name: tuple(each.shape) if isinstance(each, Tensor) else None for name, each in weights.items()}
    check_weights(task, shapes, ("initFrom",), location)
    weights |= {name: cut_like(weights[name], own[name]) for name in weights.keys() & tensors.keys() if shapes[name]}
    load_weights(task, strategy, weights, versions_in(own) | versions, ("initFrom",), location)


def load_weights(
    task: nn.Module, strategy: Strategy, weights: dict[str, Any], versions: dict[str, Any], path: FieldPath, source: str
) -> None:
    for name, buffer in task.named_buffers():
        if buffer.layout is not torch.strided and name in weights:
            resize_sparse(buffer, weights[name])
    try:
        strategy.load_weights(task, with_versions(weights, versions))
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        raise _misfit([each.strip().rstrip(".") for each in str(error).splitlines()[1:]], path, source) from error


def check_weights(task: nn.Module, shapes: Mapping[str, tuple[int, ...] | None], path: FieldPath, source: str) -> None:
    """Before anything is changed. A shape is None for what is no dense tensor.

    What a module with a loader of its own takes is left to that module: it may rename entries, or resize its buffers.
    """
    own = {
        name: tuple(getattr(value, "ds_shape", value.shape)) if isinstance(value, Tensor) else None
        for name, value in task.state_dict(keep_vars=True).items()
    }
    # A task's own `load_state_dict` may not be strict, and then nothing else would notice a misfit.
    is_strict = type(task).load_state_dict is nn.Module.load_state_dict
    modules = task.named_modules(remove_duplicate=False) if is_strict else ()
    lenient = tuple(f"{name}.".removeprefix(".") for name, module in modules if _has_own_loader(module))
    problems = [(name, f"it lacks {name}") for name in own if name not in shapes]
    problems += [(name, f"the task has no {name}") for name in shapes if name not in own]
    problems += [
        (name, f"{name} is {list(stored)} there and {list(shape)} here")
        for name, shape in own.items()
        if (stored := shapes.get(name)) is not None and shape is not None and shape != stored
        if name.rpartition(".")[2] != _EXTRA_STATE
    ]
    if found := [text for name, text in problems if not name.startswith(lenient)]:
        raise _misfit(found, path, source)


def _has_own_loader(module: nn.Module) -> bool:
    homes = [getattr(each, "__module__", None) or "" for each in loaders_of(module)]
    return not all(each.startswith(("torch.nn.modules.", "torch.distributed.", "deepspeed.")) for each in homes)


def _misfit(problems: list[str], path: FieldPath, source: str) -> FieldError:
    more = f", and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
    return FieldError(path, f"the weights in {source} do not fit the task: {'; '.join(problems[:_MOST_NAMED])}{more}.")
