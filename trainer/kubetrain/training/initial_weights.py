"""A run's first weights: those that come from a file, and whether anything depends on them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kubetrain.api.errors import FieldError, FieldPath
from kubetrain.state.model_file import read_model
from kubetrain.state.shards import cut_like
from kubetrain.strategies.strategy import Strategy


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
    weights, own = read_model(location), task.state_dict(keep_vars=True)
    # Other libraries save a tied weight under one of its names only.
    by_tensor = {id(own[name]): tensor for name, tensor in weights.items() if name in own}
    weights |= {
        name: by_tensor[id(each)] for name, each in own.items() if name not in weights and id(each) in by_tensor
    }
    check_weights(task, {name: tuple(each.shape) for name, each in weights.items()}, ("initFrom",), location)
    strategy.load_weights(task, own | {name: cut_like(whole, own[name]) for name, whole in weights.items()})


def check_weights(task: nn.Module, shapes: Mapping[str, tuple[int, ...]], path: FieldPath, source: str) -> None:
    own = {
        name: tuple(getattr(value, "ds_shape", value.shape))
        for name, value in task.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }
    problems = [f"it lacks {name}" for name in own if name not in shapes]
    problems += [f"the task has no {name}" for name in shapes if name not in own]
    problems += [
        f"{name} is {list(shapes[name])} there and {list(shape)} here"
        for name, shape in own.items()
        if shapes.get(name, shape) != shape
    ]
    if problems:
        more = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise FieldError(path, f"the weights in {source} do not fit the task: {'; '.join(problems[:5])}{more}.")
