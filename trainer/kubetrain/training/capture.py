"""What a checkpoint holds of a trainer: weights, optimizers, schedulers, plugins, extensions and the run."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kubetrain.extensions.log import Log
from kubetrain.state import tree
from kubetrain.state.manifest import Manifest
from kubetrain.state.shards import is_distributed
from kubetrain.training.assembly import Assembly
from kubetrain.training.optimizer_state import by_name, load_by_name, other_parameters

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


def trainer_state_of(trainer: "Trainer") -> dict[str, Any]:
    extensions = trainer._extensions
    return _model_state(trainer._parts) | {
        "run": trainer._run.state_dict(),
        "extensions": extensions.state_dict(),
        "cut_short": extensions.cut_short,
    }


def load_trainer_state(trainer: "Trainer", state: dict[str, Any], changed: Collection[str]) -> None:
    """`changed` names what differs from the state's identity."""
    run, extensions = trainer._run, trainer._extensions
    run.load_state_dict(state["run"])
    _load_model_state(trainer._parts, state, run.position.iteration, changed)
    extensions.load_state_dict(state["extensions"])
    extensions.cut_short, extensions.has_fired = state["cut_short"], True
    if rescue := state.get("rescue"):
        extensions.has_fired, extensions.unconfirmed = rescue["has_fired"], rescue["unconfirmed"]
        trainer._stop.requested = rescue["is_ending"]
        for log, recent in zip(extensions.of_type(Log), rescue["log"], strict=False):
            log.take_up(recent)


def joined(state: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """An extension's or plugin's tensor goes back to the device, if that is where it was."""
    for key, _ in tree.places([state["extensions"], state["plugins"]]):
        if not is_distributed(tensors[key]):
            tensors[key] = tensors[key].to(device)
    whole: dict[str, Any] = tree.join(state, tensors)
    return whole


def _model_state(parts: Assembly) -> dict[str, Any]:
    loss_scale, flags = parts.strategy.precision.loss_scale, parts.trainable_flags()
    return {
        "weights": dict(parts.strategy.weights(parts.task)),
        "requires_grad": {name: flag for name, flag in flags.items() if parts.first_trainable_flags.get(name) != flag},
        "optimizers": [by_name(parts, optimizer) for optimizer in parts.optimizers],
        "schedulers": [scheduler.state_dict() for scheduler in parts.schedules.schedulers],
        "loss_scale": loss_scale and vars(loss_scale),
        "plugins": {name: plugin.state_dict() for name, plugin in _stateful_plugins(parts).items()},
    }


def _load_model_state(parts: Assembly, state: dict[str, Any], iteration: int, changed: Collection[str]) -> None:
    if len(state["optimizers"]) != len(parts.optimizers):
        raise other_parameters()
    parts.strategy.load_weights(parts.task, state["weights"])
    for name, parameter in parts.task.named_parameters():
        parameter.requires_grad_(state["requires_grad"].get(name, parts.first_trainable_flags.get(name, True)))
    for index, (optimizer, saved) in enumerate(zip(parts.optimizers, state["optimizers"], strict=True)):
        if f"optimizer {index}" not in changed:  # Another kind of optimizer has no use for this state.
            load_by_name(parts, optimizer, saved)
    has_new_settings = any(name.startswith(("optimizer", "scheduler")) for name in changed)
    if not has_new_settings:
        parts.schedules.load(state["schedulers"])
    if changed:
        parts.schedules.begin_anew(iteration, in_full=has_new_settings)
    if (loss_scale := parts.strategy.precision.loss_scale) and state["loss_scale"]:
        vars(loss_scale).update(state["loss_scale"])
    for name, plugin in _stateful_plugins(parts).items():
        if name in state["plugins"]:
            plugin.load_state_dict(state["plugins"][name])


def replicated_keys(task: nn.Module, state: dict[str, Any]) -> set[str]:
    """Given the state's JSON: the tensors that are the same on all ranks, so that any rank may write them."""
    nodes = [state["weights"].get(name) for name, _ in task.named_parameters()]
    nodes += [node for each in state["optimizers"] for slots in each["state"].values() for node in slots.values()]
    return {key for node in nodes if (key := tree.key_of(node))}


def shard_models(task: nn.Module, manifest: Manifest) -> dict[str, nn.Parameter]:
    """For each tensor that this rank needs only part of, the parameter that it is cut like."""
    state = manifest.state
    sharded = {name: each for name, each in task.named_parameters(remove_duplicate=False) if is_distributed(each)}
    nodes = list(state["weights"].items())
    nodes += [
        (name, node) for each in state["optimizers"] for name, slots in each["state"].items() for node in slots.values()
    ]
    models = {key: sharded[name] for name, node in nodes if name in sharded and (key := tree.key_of(node))}
    by_shape = {tuple(each.shape): each for each in sharded.values()}
    for key, place in tree.places([state["extensions"], state["plugins"]]):
        if place == tree.SHARDED and manifest.tensors[key].shape in by_shape:
            models.setdefault(key, by_shape[manifest.tensors[key].shape])
    return models


def _stateful_plugins(parts: Assembly) -> dict[str, Any]:
    stateful = [plugin for plugin in parts.plugins if hasattr(plugin, "state_dict")]
    return {f"{number}:{type(plugin).__name__}": plugin for number, plugin in enumerate(stateful)}
