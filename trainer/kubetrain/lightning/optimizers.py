"""What `configure_optimizers` returns, and when each of its schedulers steps."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from kubetrain.api.errors import MisconfigurationException
from kubetrain.lightning.refusals import refusal
from kubetrain.lightning.stand_in import Clock
from kubetrain.training.refusals import required_arguments
from kubetrain.training.schedules import Schedules

if TYPE_CHECKING:
    from kubetrain.lightning.task import ModuleTask

log = logging.getLogger("kubetrain")


@dataclass(frozen=True)
class SchedulerEntry:
    """The fields are the keys of Lightning's dict for a scheduler."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True

    def is_due(self, clock: Clock) -> bool:
        """A step's frequency counts within each epoch."""
        if self.interval == "step":
            return (clock.batch + 1) % self.frequency == 0
        return clock.ends_epoch and (clock.epoch + 1) % self.frequency == 0


def read_optimizers(returned: Any) -> tuple[Optimizer, list[SchedulerEntry]]:
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    optimizers, entries = [], []
    if len(items) == 2 and isinstance(items[0], list | tuple):
        schedulers = items[1] if isinstance(items[1], list | tuple) else [items[1]]
        items, entries = list(items[0]), [_entry(each, None) for each in schedulers]
    for item in items:
        if isinstance(item, Mapping):
            _check_keys(item, "optimizer", ("optimizer", "lr_scheduler", "monitor"))
            entries += [_entry(item["lr_scheduler"], item.get("monitor"))] if "lr_scheduler" in item else []
        optimizers.append(item["optimizer"] if isinstance(item, Mapping) else item)
    if len(optimizers) != 1 or not isinstance(optimizers[0], Optimizer):
        found = ", ".join(type(each).__name__ for each in optimizers) or "nothing"
        raise refusal(
            f"configure_optimizers() must give one optimizer, and gave {found}",
            "For several, write a Task with objectives()",
        )
    for each in entries:
        if getattr(each.scheduler, "optimizer", optimizers[0]) is not optimizers[0]:
            raise _mistake(f"a {type(each.scheduler).__name__} of an optimizer that it did not return")
    return optimizers[0], entries


def _entry(given: Any, monitor: str | None) -> SchedulerEntry:
    given = given if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(given, "scheduler", [each.name for each in fields(SchedulerEntry)])
    defaults: Any = {"monitor": monitor, "reduce_on_plateau": isinstance(given["scheduler"], ReduceLROnPlateau)}
    entry, kind = SchedulerEntry(**defaults | dict(given)), type(given["scheduler"]).__name__
    if not all(hasattr(entry.scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise _mistake(f"a {kind} as a scheduler, which needs step(), state_dict() and load_state_dict()")
    if entry.interval not in ("step", "epoch"):
        raise _mistake(f'the interval {entry.interval!r}. Write "step" or "epoch"')
    if not (isinstance(entry.frequency, int) and entry.frequency > 0):
        raise _mistake(f"the frequency {entry.frequency!r}. Write a whole number, 1 or more")
    if entry.reduce_on_plateau and not entry.monitor:
        raise _mistake(f'a {kind} with no "monitor". Name the logged value that it follows')
    return entry


def _check_keys(given: Mapping[str, Any], needed: str, known: Collection[str]) -> None:
    if needed not in given:
        raise _mistake(f'a dict with no "{needed}"')
    for key in given.keys() - known:
        raise _mistake(f'the key "{key}" beside "{needed}", where it means nothing. The keys are: {", ".join(known)}')


def _mistake(what: str) -> MisconfigurationException:
    return MisconfigurationException(f"configure_optimizers() returned {what}.")


class ModuleSchedules(Schedules):
    def __init__(self, task: "ModuleTask", optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        if len(schedulers) != len(task.entries):
            raise MisconfigurationException("A plugin has changed the number of configure_optimizers()'s schedulers.")
        super().__init__(optimizers, schedulers)
        self._task = task
        self._entries = [replace(each, scheduler=new) for each, new in zip(task.entries, schedulers, strict=True)]
        self._on_plateau = [each.scheduler for each in self._entries if each.reduce_on_plateau]
        self._by_iteration = [each.scheduler for each in self._entries if not each.reduce_on_plateau]
        self.timing = [[each.interval, each.frequency, each.monitor] for each in self._entries]

    def check(self, iterations: int | None, *, has_val_loss: bool) -> None:
        for each in () if self._task.hooks.has("lr_scheduler_step") else self._entries:
            kind = type(each.scheduler).__name__
            if not each.reduce_on_plateau and (needed := required_arguments(each.scheduler.step)):
                raise _mistake(f"a {kind}, whose step() needs {', '.join(needed)}. Override lr_scheduler_step")
            is_one_cycle = isinstance(each.scheduler, OneCycleLR) and (each.interval, each.frequency) == ("step", 1)
            if is_one_cycle and each.scheduler.total_steps < (iterations or 0):
                raise _mistake(
                    f"a {kind} of {each.scheduler.total_steps} steps, for a run of {iterations} iterations. Give it "
                    "total_steps=self.trainer.estimated_stepping_batches"
                )

    def after_iteration(self) -> None:
        for interval in ("step", "epoch"):
            for each in self._due(interval, on_plateau=False):
                self._step(each, None)

    def after_validation(self, means: Mapping[str, float]) -> None:
        self._task.logged.adopt_validation()

    def follow_monitors(self, interval: str) -> None:
        for each in self._due(interval, on_plateau=True):
            if (value := self._task.logged.monitored(str(each.monitor), is_needed=each.strict)) is not None:
                self._step(each, value)

    def begin_anew(self, iteration: int, changed: Collection[str], *, in_full: bool) -> None:
        if self._on_plateau and self._by_iteration and not in_full:
            log.warning("The schedulers go on as they were saved, as a plateau's steps cannot be played forward.")
        else:
            super().begin_anew(iteration, changed, in_full=in_full)

    def _play_forward(self, iterations: int) -> None:
        """The past epochs share the past iterations evenly, which is exact unless an epoch's length has changed."""
        task, position = self._task, self._task.runner.progress.position
        in_this_epoch = min(position.offset // task.parts.settings.batch_size, iterations - position.epoch)
        ends = [(iterations - in_this_epoch) * (epoch + 1) // position.epoch for epoch in range(position.epoch)]
        for epoch, (first, end) in enumerate(zip([0, *ends], [*ends, iterations], strict=True)):
            for done in range(first, end):
                task.clock = Clock(epoch, done + 1, done - first, done + 1 == end and epoch < position.epoch)
                self.after_iteration()

    def _due(self, interval: str, *, on_plateau: bool) -> list[SchedulerEntry]:
        entries = (each for each in self._entries if (each.interval, each.reduce_on_plateau) == (interval, on_plateau))
        return [each for each in entries if each.is_due(self._task.clock)]

    def _step(self, entry: SchedulerEntry, value: float | None) -> None:
        self._task.module.lr_scheduler_step(entry.scheduler, value)
