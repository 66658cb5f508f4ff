"""The schedulers of a run, and the settings that they give the optimizers."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from kubetrain.api.errors import MisconfigurationException
from kubetrain.training.refusals import required_arguments

_SCHEDULED = {"lr", "initial_lr", "momentum", "betas"}


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        for group in optimizer.param_groups
    ]


def _running_values(optimizer: Optimizer) -> set[str]:
    """What it keeps in its groups though no constructor takes it, such as a schedule-free optimizer's step count."""
    constructors = [vars(kind)["__init__"] for kind in type(optimizer).__mro__ if "__init__" in vars(kind)]
    arguments = {
        name for each in filter(inspect.isfunction, constructors) for name in inspect.signature(each).parameters
    }
    return set(getattr(optimizer, "defaults", ())) - arguments - _SCHEDULED


class Schedules:
    def __init__(self, optimizers: Sequence[Optimizer] = (), schedulers: Sequence[Any] = ()) -> None:
        for each in schedulers:
            if not all(hasattr(each, method) for method in ("step", "state_dict", "load_state_dict")):
                raise MisconfigurationException(
                    f"make_scheduler() must return one scheduler or None, not a {type(each).__name__}."
                )
        self.schedulers = list(schedulers)
        self._on_plateau = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
        self._by_iteration = [each for each in schedulers if each not in self._on_plateau]
        self._first_settings = {optimizer: settings_of(optimizer) for optimizer in optimizers}
        self.first_states = [copy.deepcopy(each.state_dict()) for each in schedulers]
        self.timing: list[Any] = []
        """When each scheduler steps, where the task can choose that."""
        if schedulers:
            # A skipped first iteration, or a resume, steps the scheduler before the optimizer on purpose.
            warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")

    def check(self, iterations: int | None, *, has_val_loss: bool) -> None:
        if any(each.mode != "min" or not has_val_loss for each in self._on_plateau):
            raise MisconfigurationException(
                'ReduceLROnPlateau follows val_loss, so it needs mode="min", and one dataset from val_data().'
            )
        for each in self._by_iteration:
            if needed := required_arguments(each.step):
                raise MisconfigurationException(
                    f"make_scheduler() returned a {type(each).__name__}, whose step() needs {', '.join(needed)}. The "
                    "trainer calls step() with nothing, once per iteration: wrap it in a class that keeps the count."
                )
            if isinstance(each, OneCycleLR) and each.total_steps < (iterations or 0):
                raise MisconfigurationException(
                    f"make_scheduler() returned a OneCycleLR of {each.total_steps} steps, for a run of {iterations} "
                    "iterations. Give it total_steps=iterations."
                )

    def after_iteration(self) -> None:
        for scheduler in self._by_iteration:
            scheduler.step()

    def after_validation(self, means: Mapping[str, float]) -> None:
        self.check(None, has_val_loss="val_loss" in means)
        for scheduler in self._on_plateau:
            scheduler.step(means["val_loss"])

    def load(self, states: Sequence[Any]) -> None:
        for scheduler, state in zip(self.schedulers, states, strict=True):
            scheduler.load_state_dict(state)

    def begin_anew(self, iteration: int, changed: Collection[str], *, in_full: bool) -> None:
        """Take the schedule as the task gives it now, and play it forward.

        Unless `in_full`, what does not follow from the iteration stays: a rate that a plateau or an extension has set.
        So do an optimizer's own running values, unless `changed`, in the words of a run's identity, names them.
        """
        renewed = {name.rpartition(": ")[2] for name in changed if name.startswith("optimizer")}
        followers = [getattr(each, "optimizer", None) for each in self._by_iteration]
        for optimizer, groups in self._first_settings.items():
            if in_full or optimizer in followers:
                kept = _running_values(optimizer) - renewed
                for group, first in zip(optimizer.param_groups, groups, strict=False):
                    group.update({key: copy.deepcopy(value) for key, value in first.items() if key not in kept})
        with self._without_added_groups():
            for scheduler, first_state in zip(self.schedulers, self.first_states, strict=True):
                if in_full or scheduler in self._by_iteration:
                    scheduler.load_state_dict(copy.deepcopy(first_state))
            if self._by_iteration:
                self._play_forward(iteration)

    def _play_forward(self, iterations: int) -> None:
        for _ in range(iterations):
            self.after_iteration()

    @contextlib.contextmanager
    def _without_added_groups(self) -> Iterator[None]:
        """A group that was added midway has not had the whole schedule, so it keeps the rate that it has reached."""
        added = {each: each.param_groups[len(groups) :] for each, groups in self._first_settings.items()}
        # Whoever added it may also have lengthened a scheduler's lists, such as `base_lrs`.
        tails = [
            (scheduler, name, values[-len(groups) :])
            for scheduler in self.schedulers
            if (groups := added.get(getattr(scheduler, "optimizer", None)))  # type: ignore[arg-type]
            for name, values in vars(scheduler).items()
            if type(values) is list and len(values) == len(scheduler.optimizer.param_groups)
        ]
        for optimizer, groups in self._first_settings.items():
            del optimizer.param_groups[len(groups) :]
        for scheduler, name, tail in tails:
            setattr(scheduler, name, getattr(scheduler, name)[: -len(tail)])
        yield
        for scheduler, name, tail in tails:
            setattr(scheduler, name, getattr(scheduler, name) + tail)
        for optimizer, groups in added.items():
            optimizer.param_groups.extend(groups)
