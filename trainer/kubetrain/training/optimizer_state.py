"""An optimizer's state by parameter name, so that any strategy can take it up."""

from typing import Any

from torch.optim import Optimizer

from kubetrain.api.errors import FieldError
from kubetrain.training.assembly import Assembly


def by_name(parts: Assembly, optimizer: Optimizer) -> dict[str, Any]:
    numbered, groups = parts.strategy.optimizer_state(optimizer), _names_by_group(parts, optimizer)
    names = [name for group in groups for name in group]
    return {
        # In the parameters' order, which is the same on every rank.
        "state": {name: numbered["state"][number] for number, name in enumerate(names) if number in numbered["state"]},
        "groups": [{**group, "params": own} for group, own in zip(numbered["param_groups"], groups, strict=True)],
    }


def load_by_name(parts: Assembly, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    own_groups, saved_groups = _names_by_group(parts, optimizer), [group["params"] for group in saved["groups"]]
    if saved_groups[: len(own_groups)] != own_groups:
        raise other_parameters()
    parameters = dict(parts.task.named_parameters())
    for names in saved_groups[len(own_groups) :]:  # An extension added these during the run.
        optimizer.add_param_group({"params": [parameters[name] for name in names]})
    numbers = {name: number for number, name in enumerate(name for group in saved_groups for name in group)}
    groups = [
        {**own, **group, "params": [numbers[name] for name in group["params"]]}
        for own, group in zip(optimizer.param_groups, saved["groups"], strict=True)
    ]
    slots = {numbers[name]: each for name, each in saved["state"].items()}
    parts.strategy.load_optimizer_state(optimizer, {"state": slots, "param_groups": groups})


def other_parameters() -> FieldError:
    return FieldError(("output",), "its checkpoint's optimizers hold other parameters. Start a new run with initFrom.")


def _names_by_group(parts: Assembly, optimizer: Optimizer) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in parts.task.named_parameters()}
    groups = parts.strategy.parameter_groups(optimizer)
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise FieldError(
            ("output",), "an optimizer holds a tensor that is no parameter of the task, so it cannot be saved."
        )
    return [[names[id(parameter)] for parameter in group] for group in groups]
