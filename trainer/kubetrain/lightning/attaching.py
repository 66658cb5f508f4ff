"""Gives a module its `trainer`, and replaces those of its methods that reach into Lightning's own."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from kubetrain.lightning.refusals import base_of, refusal
from kubetrain.lightning.stand_in import TrainerStandIn
from kubetrain.training.gathering import running

if TYPE_CHECKING:
    from kubetrain.lightning.task import ModuleTask


def attach(task: "ModuleTask", stack: contextlib.ExitStack) -> None:
    """Until the stack closes."""
    stand_in = TrainerStandIn(task)

    # These are plain functions, so that a deep copy of the module does not copy the run with it.
    def log(*args: Any, **kwargs: Any) -> None:
        task.logged.log(*args, **kwargs)

    def optimizers(use_pl_optimizer: bool = True) -> Any:
        return next(iter(task.parts.optimizers), [])

    def all_gather(data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if running.now or group is not None:
            raise refusal(
                "self.all_gather is called in a step or with a group, where the ranks' samples may be uneven or filler",
                "Use kubetrain.gather, which concatenates them",
            )
        return _gathered(task, data)

    own = {"log": torch.compiler.disable(log), "optimizers": optimizers, "all_gather": all_gather}
    for module in task.module.modules():
        if base_of(module, "LightningModule"):
            _lend(module, own | {"_trainer": stand_in}, stack)
    if task.datamodule is not None:
        _lend(task.datamodule, {"trainer": stand_in}, stack)


def _lend(owner: Any, values: Mapping[str, Any], stack: contextlib.ExitStack) -> None:
    own = vars(owner)
    for name, value in values.items():
        stack.callback(partial(own.__setitem__, name, own[name]) if name in own else partial(own.pop, name, None))
        own[name] = value


def _gathered(task: "ModuleTask", data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _gathered(task, each) for key, each in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(_gathered(task, each) for each in data)
    world, tensor = task.parts.strategy.world, torch.as_tensor(data).detach()
    # Lightning adds the ranks' dimension only where there are several.
    return (torch.stack(world.gather(tensor.cpu())) if world.size > 1 else tensor).to(task.parts.strategy.device)
