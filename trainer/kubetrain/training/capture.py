"""A trainer's state, and the way back into it: weights, optimizers, schedulers, plugins and extensions.

An optimizer's state goes by the parameters' names, so that any strategy can take it up.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.errors import FieldError
from kubetrain.distributed.torch_internals import only_copies_on_loading
from kubetrain.state import tree
from kubetrain.state.manifest import Manifest
from kubetrain.state.shards import cut_like, is_cut_in_boxes, is_distributed
from kubetrain.strategies.strategy import Strategy
from kubetrain.training.assembly import Assembly
from kubetrain.training.extension_list import ExtensionList


def state_of(parts: Assembly, extensions: ExtensionList) -> dict[str, Any]:
    # First, because after an error this also puts back the shards of a block that was gathered.
    weights = dict(parts.strategy.weights(parts.task))
    loss_scale, flags = parts.strategy.precision.loss_scale, parts.trainable_flags()
    return {
        "weights": weights,
        "requires_grad": {name: flag for name, flag in flags.items() if parts.first_trainable_flags.get(name) != flag},
        "optimizers": [_by_name(parts, optimizer) for optimizer in parts.optimizers],
        "schedulers": [scheduler.state_dict() for scheduler in parts.schedules.schedulers],
        "loss_scale": loss_scale and vars(loss_scale),
        "plugins": {name: plugin.state_dict() for name, plugin in _stateful_plugins(parts).items()},
        "extensions": extensions.state_dict(),
        "cut_short": extensions.cut_short,
        "can_start_empty": parts.can_start_empty,
    }


class Loader:
    """Where this rank's part of a stored state goes: into the parameters themselves, and into tensors like them."""

    def __init__(self, parts: Assembly, manifest: Manifest, of_others: Collection[str], *, in_place: bool) -> None:
        """`of_others` are the names that only other ranks have, which are not read."""
        self._parts, parameters = parts, dict(parts.task.named_parameters(remove_duplicate=False))
        if len(manifest.state["optimizers"]) != len(parts.optimizers):
            raise _other_parameters()
        weights = {name: node for name, node in manifest.state["weights"].items() if name not in of_others}
        optimizers = [
            each | {"state": {name: slots for name, slots in each["state"].items() if name not in of_others}}
            for each in manifest.state["optimizers"]
        ]
        self._state: dict[str, Any] = manifest.state | {"weights": weights, "optimizers": optimizers}
        by_name = [pair for each in optimizers for pair in each["state"].items()]
        nodes = [*weights.items(), *((name, node) for name, slots in by_name for node in slots.values())]
        self._like = {key: parameters.get(name) for name, node in nodes if (key := tree.key_of(node))}
        self._places = dict(tree.references([self._state["extensions"], self._state["plugins"]]))
        sharded = {tuple(each.shape): each for each in parameters.values() if is_distributed(each)}
        for key in [key for key, place in self._places.items() if place == tree.SHARDED]:
            self._like.setdefault(key, sharded.get(manifest.tensors[key].shape))
        self._of_others, self.tensors = of_others, self._parameters_to_fill(manifest) if in_place else {}
        for key, place in tree.references(self._state):
            if key not in self.tensors:
                self.tensors[key] = self._empty(key, manifest, place)

    def load(self, extensions: ExtensionList, iteration: int, changed: Collection[str]) -> None:
        """Once the tensors are filled. `changed` names what differs from the state's identity."""
        parts, tensors = self._parts, {key: cut_like(each, self._like.get(key)) for key, each in self.tensors.items()}
        for key, place in self._places.items():
            if place and not is_distributed(tensors[key]):
                tensors[key] = tensors[key].to(parts.strategy.device)
        state = tree.join(self._state, tensors)
        parts.strategy.load_weights(parts.task, state["weights"])
        for name, parameter in parts.task.named_parameters():
            parameter.requires_grad_(state["requires_grad"].get(name, parts.first_trainable_flags.get(name, True)))
        for index, (optimizer, saved) in enumerate(zip(parts.optimizers, state["optimizers"], strict=True)):
            if f"optimizer {index}" not in changed:  # Another kind of optimizer has no use for this state.
                _load_by_name(parts, optimizer, saved, self._of_others)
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
        rescue = state.get("rescue", {"has_fired": True, "unconfirmed": None})
        extensions.load_state_dict(state["extensions"])
        extensions.cut_short = state["cut_short"]
        extensions.has_fired, extensions.unconfirmed = rescue["has_fired"], rescue["unconfirmed"]

    def _parameters_to_fill(self, manifest: Manifest) -> dict[str, Tensor]:
        """Loading then copies each onto itself. A loader of the user's own might read or reset it first."""
        task, strategy, keys = self._parts.task, self._parts.strategy, dict[Tensor, str]()
        if type(strategy).load_weights is Strategy.load_weights and only_copies_on_loading(task):
            for key in filter(None, map(tree.key_of, self._state["weights"].values())):
                like, stored = self._like[key], manifest.tensors[key]
                if like is not None and _is_fillable(like) and (like.dtype, like.shape) == (stored.dtype, stored.shape):
                    keys.setdefault(like, key)
        return {key: parameter.detach() for parameter, key in keys.items()}

    def _empty(self, key: str, manifest: Manifest, place: str | None) -> Tensor:
        like, stored, strategy = self._like.get(key), manifest.tensors[key], self._parts.strategy
        if like is not None and stored.shape and like.shape == stored.shape and _is_fillable(like):
            if is_distributed(like):
                return torch.empty_like(like, dtype=stored.dtype)
            # A strategy with a loader of its own may keep only a part of it on the device.
            if key.startswith("optimizers/") and type(strategy).load_optimizer_state is Strategy.load_optimizer_state:
                return torch.empty_like(like, dtype=stored.dtype, device=like.device if place else "cpu")
        return torch.empty(stored.shape, dtype=stored.dtype, device="cpu")


def _is_fillable(parameter: Tensor) -> bool:
    is_plain = type(parameter) is nn.Parameter and parameter.layout is torch.strided
    return (is_plain or is_cut_in_boxes(parameter)) and parameter.device.type in ("cpu", "cuda")


def _stateful_plugins(parts: Assembly) -> dict[str, Any]:
    stateful = [plugin for plugin in parts.plugins if hasattr(plugin, "state_dict")]
    return {f"{number}:{type(plugin).__name__}": plugin for number, plugin in enumerate(stateful)}


def _by_name(parts: Assembly, optimizer: Optimizer) -> dict[str, Any]:
    numbered, groups = parts.strategy.optimizer_state(optimizer), _names_by_group(parts, optimizer)
    names = [name for group in groups for name in group]
    return {
        # In the parameters' order, which is the same on every rank.
        "state": {name: numbered["state"][number] for number, name in enumerate(names) if number in numbered["state"]},
        "groups": [{**group, "params": own} for group, own in zip(numbered["param_groups"], groups, strict=True)],
    }


def _load_by_name(parts: Assembly, optimizer: Optimizer, saved: dict[str, Any], of_others: Collection[str]) -> None:
    parameters, names = dict(parts.task.named_parameters(remove_duplicate=False)), _names_by_group(parts, optimizer)
    saved_names = [[name for name in group["params"] if name not in of_others] for group in saved["groups"]]
    if list(map(sorted, saved_names[: len(names)])) != list(map(sorted, names)):
        raise _other_parameters()
    for added in saved_names[len(names) :]:  # An extension added these during the run.
        optimizer.add_param_group({"params": [parameters[name] for name in added]})
        names.append(added)
    numbers = {name: number for number, name in enumerate(name for group in names for name in group)}
    groups = [
        {**own, **group, "params": [numbers[name] for name in of_group]}
        for own, group, of_group in zip(optimizer.param_groups, saved["groups"], names, strict=True)
    ]
    slots = {numbers[name]: each for name, each in saved["state"].items()}
    parts.strategy.load_optimizer_state(optimizer, {"state": slots, "param_groups": groups})


def _other_parameters() -> FieldError:
    return FieldError(("output",), "its checkpoint's optimizers hold other parameters. Start a new run with initFrom.")


def _names_by_group(parts: Assembly, optimizer: Optimizer) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in parts.task.named_parameters()}
    groups = parts.strategy.parameter_groups(optimizer)
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise FieldError(
            ("output",), "an optimizer holds a tensor that is no parameter of the task, so it cannot be saved."
        )
    return [[names[id(parameter)] for parameter in group] for group in groups]
