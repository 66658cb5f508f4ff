"""Finds what is wrong with a task before it surfaces as an error from deep inside torch."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from kubetrain.api.errors import MisconfigurationException
from kubetrain.state.shards import is_distributed
from kubetrain.training.task import Objective, Task

_METHODS = [name for name in vars(Task) if not name.startswith("_")]


def check_task(task: Task, *, needs_shapes: bool) -> None:
    owner = type(task).__name__
    attributes = dict(task.named_modules(remove_duplicate=False)) | dict(task.named_parameters(remove_duplicate=False))
    for name in _METHODS:
        if name in attributes or not callable(getattr(task, name)):
            raise MisconfigurationException(
                f"{owner}.{name} is an attribute, and hides the Task method {name}(). Rename it."
            )
    for name, parameter in task.named_parameters():
        if needs_shapes and is_lazy(parameter):
            raise MisconfigurationException(
                f"{owner}.{name} is lazy, so it could be neither shared nor resumed. Run one forward pass in __init__."
            )
        if is_distributed(parameter) or hasattr(parameter, "ds_id"):
            raise MisconfigurationException(
                f"This {owner} has been sharded by another trainer. Use that one, or a new task."
            )


def check_objectives(objectives: list[Any]) -> None:
    for each in objectives:
        if not (isinstance(each, Objective) and isinstance(each.optimizer, Optimizer)):
            found = type(each.optimizer if isinstance(each, Objective) else each).__name__
            raise MisconfigurationException(
                f"make_optimizer() must return one optimizer, and objectives() a list of Objective; got {found}."
            )
        if isinstance(each.optimizer, torch.optim.LBFGS):
            raise MisconfigurationException(
                "LBFGS evaluates the loss several times in a step, and an iteration does so once."
            )
        if not (isinstance(each.every, int) and each.every > 0):
            raise MisconfigurationException(f'The objective "{each.name}" needs a whole `every` of 1 or more.')
    if not objectives or len({each.name for each in objectives}) < len(objectives):
        raise MisconfigurationException("objectives() must return one or more objectives, each with its own name.")
