"""The oracle: one process, whole batches, fp32, and none of the trainer's code."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from kubetrain.reporting import destination
from kubetrain.training.task import Task


def train_plainly(task: Task, batch_size: int, epochs: int, gradient_clip: Any = None) -> dict[str, Tensor]:
    """The final weights, with the validation means among them."""
    loader, objectives = DataLoader(task.train_data(), batch_size), task.objectives()
    schedulers = [task.make_scheduler(each.optimizer, epochs * len(loader)) for each in objectives]
    for iteration, batch in enumerate((batch for _ in range(epochs) for batch in loader), start=1):
        for objective in (each for each in objectives if iteration % each.every == 0):
            task.zero_grad()
            loss = objective.loss(batch)
            if math.isfinite(loss.item()):
                loss.backward()
                _clip([each for group in objective.optimizer.param_groups for each in group["params"]], gradient_clip)
                objective.optimizer.step()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for scheduler in filter(None, schedulers):
                scheduler.step()
    return task.state_dict() | _validate(task)


def _clip(parameters: list[Tensor], how: Any) -> None:
    if how:
        clip = torch.nn.utils.clip_grad_norm_ if how["algorithm"] == "norm" else torch.nn.utils.clip_grad_value_
        clip(parameters, how["value"])


def _validate(task: Task) -> dict[str, Tensor]:
    data: Any = task.val_data()
    if data is None:
        return {}
    reported: dict[str, Tensor] = {}
    destination.values = reported
    try:
        with torch.no_grad():
            reported["loss"] = task.eval().compute_loss(next(iter(DataLoader(data, batch_size=10**6))))
    finally:
        destination.values = None
    return {f"val_{name}": value for name, value in reported.items()}
