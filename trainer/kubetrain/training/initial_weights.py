"""Weights that come from a file."""

from collections.abc import Mapping

from torch import Tensor, nn

from kubetrain.api.errors import FieldError, FieldPath
from kubetrain.state.model_file import read_model
from kubetrain.state.shards import cut_like
from kubetrain.strategies.strategy import Strategy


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
