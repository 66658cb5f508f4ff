"""The state that a checkpoint holds, keyed by parameter name so that any strategy can take it up."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.errors import FieldError, FieldPath
from kubetrain.checkpoints import tree
from kubetrain.checkpoints.shards import is_distributed
from kubetrain.training.assembly import Assembly


def model_state(parts: Assembly) -> dict[str, Any]:
    loss_scale = parts.strategy.precision.loss_scale
    return {
        "weights": dict(parts.strategy.weights(parts.task)),
        "optimizers": [_by_name(parts, optimizer) for optimizer in parts.optimizers],
        "schedulers": [scheduler.state_dict() for scheduler in parts.schedulers],
        "loss_scale": loss_scale and vars(loss_scale),
        "plugins": {name: plugin.state_dict() for name, plugin in _stateful_plugins(parts).items()},
    }


def replicated_keys(task: nn.Module, state: dict[str, Any]) -> set[str]:
    """Given the state's JSON: the tensors that are the same on all ranks, so that any rank may write them."""
    nodes = [state["weights"].get(name) for name, _ in task.named_parameters()]
    nodes += [node for each in state["optimizers"] for slots in each["state"].values() for node in slots.values()]
    return {key for node in nodes if (key := tree.key_of(node))}


def shard_models(task: nn.Module, state: dict[str, Any]) -> dict[str, Tensor]:
    """Given the state's JSON: for each tensor that this rank needs only part of, the parameter that it is cut like."""
    sharded = {name: each for name, each in task.named_parameters(remove_duplicate=False) if is_distributed(each)}
    nodes = list(state["weights"].items())
    nodes += [
        (name, node) for each in state["optimizers"] for name, slots in each["state"].items() for node in slots.values()
    ]
    return {key: sharded[name] for name, node in nodes if name in sharded and (key := tree.key_of(node))}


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


def load_model_state(parts: Assembly, state: dict[str, Any], iteration: int, *, is_new_schedule: bool) -> None:
    """On a new schedule, learning rates come from the task as it is now, played forward to the iteration."""
    saved_groups = [[group["params"] for group in each["groups"]] for each in state["optimizers"]]
    if saved_groups != [_names_by_group(parts, optimizer) for optimizer in parts.optimizers]:
        raise FieldError(
            ("output",), "its checkpoint's optimizers hold other parameters. Start a new run with initFrom."
        )
    parts.strategy.load_weights(parts.task, state["weights"])
    is_new_schedule = is_new_schedule or len(state["schedulers"]) != len(parts.schedulers)
    for optimizer, saved in zip(parts.optimizers, state["optimizers"], strict=True):
        names = [name for group in saved["groups"] for name in group["params"]]
        numbers = {name: number for number, name in enumerate(names)}
        groups = [
            {**own, **({} if is_new_schedule else group), "params": [numbers[name] for name in group["params"]]}
            for own, group in zip(optimizer.param_groups, saved["groups"], strict=True)
        ]
        slots = {numbers[name]: each for name, each in saved["state"].items()}
        parts.strategy.load_optimizer_state(optimizer, {"state": slots, "param_groups": groups})
    for index, scheduler in enumerate(parts.schedulers):
        if is_new_schedule:
            for _ in range(iteration):
                scheduler.step()
        else:
            scheduler.load_state_dict(state["schedulers"][index])
    if (loss_scale := parts.strategy.precision.loss_scale) and state["loss_scale"]:
        vars(loss_scale).update(state["loss_scale"])
    for name, plugin in _stateful_plugins(parts).items():
        if name in state["plugins"]:
            plugin.load_state_dict(state["plugins"][name])


def _names_by_group(parts: Assembly, optimizer: Optimizer) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in parts.task.named_parameters()}
    groups = parts.strategy.parameter_groups(optimizer)
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise FieldError(
            ("output",), "an optimizer holds a tensor that is no parameter of the task, so it cannot be saved."
        )
    return [[names[id(parameter)] for parameter in group] for group in groups]


def _by_name(parts: Assembly, optimizer: Optimizer) -> dict[str, Any]:
    numbered, groups = parts.strategy.optimizer_state(optimizer), _names_by_group(parts, optimizer)
    names = [name for group in groups for name in group]
    return {
        # In the parameters' order, which is the same on every rank.
        "state": {name: numbered["state"][number] for number, name in enumerate(names) if number in numbered["state"]},
        "groups": [{**group, "params": own} for group, own in zip(numbered["param_groups"], groups, strict=True)],
    }


def _stateful_plugins(parts: Assembly) -> dict[str, Any]:
    stateful = [plugin for plugin in parts.plugins if hasattr(plugin, "state_dict")]
    return {f"{number}:{type(plugin).__name__}": plugin for number, plugin in enumerate(stateful)}
