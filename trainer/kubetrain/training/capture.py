"""A trainer's state: weights, optimizers, schedulers, plugins and extensions. `loading` is the way back."""

from typing import Any

from kubetrain.distributed.torch_internals import versions_in
from kubetrain.state.splitting import Weights
from kubetrain.training.assembly import Assembly
from kubetrain.training.extension_list import ExtensionList
from kubetrain.training.optimizer_state import state_by_name


def state_of(parts: Assembly, extensions: ExtensionList, *, for_memory: bool = False) -> dict[str, Any]:
    # First, because after an error this also puts back the shards of a block that was gathered.
    weights = parts.strategy.weights(parts.task)
    loss_scale, flags = parts.strategy.precision.loss_scale, parts.trainable_flags()
    optimizers = zip(parts.optimizers, parts.first_groups, strict=True)
    return {
        "weights": Weights(weights),
        "versions": versions_in(weights),
        "requires_grad": {name: flag for name, flag in flags.items() if parts.first_trainable_flags.get(name) != flag},
        "requires_grad_at_start": parts.flags_changed_at_start,
        "optimizers": [state_by_name(parts.task, parts.strategy, *each) for each in optimizers],
        "schedulers": [scheduler.state_dict() for scheduler in parts.schedules.schedulers],
        "loss_scale": loss_scale and vars(loss_scale),
        "plugins": {name: plugin.state_dict() for name, plugin in stateful_plugins(parts).items()},
        "extensions": extensions.state_dict(for_memory=for_memory),
        "cut_short": extensions.cut_short,
        "can_start_empty": parts.can_start_empty,
    }


def stateful_plugins(parts: Assembly) -> dict[str, Any]:
    stateful = [plugin for plugin in parts.plugins if hasattr(plugin, "state_dict")]
    return {f"{number}:{type(plugin).__name__}": plugin for number, plugin in enumerate(stateful)}
