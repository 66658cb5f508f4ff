"""The Trainer."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from kubetrain.api.codec import decode
from kubetrain.api.construct import check_arguments
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError
from kubetrain.api.spec.pods import PodFields
from kubetrain.data.seeds import generators_kept, seed_everything
from kubetrain.extensions.schedule import Schedule
from kubetrain.extensions.triggers import TriggerLike
from kubetrain.plugins.plugin import is_ours
from kubetrain.reporting import Observation
from kubetrain.strategies.selection import select
from kubetrain.strategies.strategy import Strategy
from kubetrain.training import spawn
from kubetrain.training.assembly import Assembly
from kubetrain.training.defaults import add_default_extensions, show_log
from kubetrain.training.evaluate import evaluate
from kubetrain.training.fit import Fit
from kubetrain.training.identity import params_with_defaults
from kubetrain.training.output import Output
from kubetrain.training.run import Run
from kubetrain.training.settings import extension_from, plugin_from, read_settings
from kubetrain.training.state import HasTrainerState, trainer_state
from kubetrain.training.stop import StopVote
from kubetrain.training.task import Task, defined


class Trainer(HasTrainerState):
    """Trains a task. The arguments are a job's fields in snake_case, and None means that field's default.

    `task` is a Task class, built after seeding with `params`; or an instance, which keeps the weights it has.
    """

    def __init__(
        self,
        task: Task | type[Task],
        *,
        params: Mapping[str, Any] | None = None,
        accelerator: str | None = None,
        devices: int | None = None,
        strategy: str | Strategy | None = None,
        strategy_options: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        epochs: int | None = None,
        iterations: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        loader_workers: int | None = None,
        precision: str | None = None,
        amp: str | None = None,
        gradient_clip: Mapping[str, Any] | None = None,
        compile: bool | None = None,
        validation: Mapping[str, Any] | None = None,
        extensions: Sequence[Any] = (),
        plugins: Sequence[Any] = (),
        output: str | os.PathLike[str] | None = None,
        checkpoint: Mapping[str, Any] | None = None,
        init_from: str | os.PathLike[str] | None = None,
        resume: str | None = None,
    ) -> None:
        show_log()
        settings, triggers = read_settings(locals())
        pod = decode(PodFields, {"accelerator": accelerator, "devices": devices})
        chosen = select(settings, pod.device_type, pod.devices, strategy if isinstance(strategy, Strategy) else None)
        own_plugins = [plugin_from(each, ("plugins", index)) for index, each in enumerate(plugins)]
        self._params: dict[str, str] = {}
        self._parts = Assembly(self._build(task, params, settings.seed, chosen), settings, chosen, own_plugins)
        self._run, self._stop, self._extensions = Run(), StopVote(), Schedule()
        self._output: Output | None = None
        self.state = TrainerState.INITIALIZING
        add_default_extensions(self._extensions, settings, triggers)
        for index, each in enumerate(extensions):
            self._extensions.add(*extension_from(each, ("extensions", index)))

    def extend(
        self, extension: Any, name: str | None = None, trigger: TriggerLike | None = None, priority: int | None = None
    ) -> None:
        """Add an `Extension`, or a function of the trainer. What is not given here comes from its attributes."""
        self._extensions.add(extension, name, trigger, priority)

    @trainer_state(entering=TrainerState.RUNNING, exiting=TrainerState.FINISHED)
    def fit(self) -> None:
        """Train, going on from the output's last checkpoint. After SIGTERM it saves, and returns as INTERRUPTED."""
        if self._run.finished:
            return
        if spawn.is_needed(self):
            spawn.call(self, "fit")
        else:
            with generators_kept(self.device):
                Fit(self)()

    @trainer_state(entering=TrainerState.RUNNING)
    def validate(self) -> dict[str, float]:
        """`val_loss` and the other means over `val_data`, with the weights that the task has now."""
        return spawn.call(self, "validate") if spawn.is_needed(self) else self._evaluate("val")

    @trainer_state(entering=TrainerState.RUNNING)
    def test(self) -> dict[str, float]:
        """`test_loss` and the other means over `test_data`, with the weights that the task has now."""
        return spawn.call(self, "test") if spawn.is_needed(self) else self._evaluate("test")

    def stop(self) -> None:
        """End the run after this iteration, as finished. One rank's call stops them all."""
        self._stop.requested = True

    def unsharded(self) -> AbstractContextManager[Any]:
        """Within this, `task` has whole weights under any strategy. Every rank must enter it."""
        return self.strategy.unsharded()

    @property
    def task(self) -> Task:
        return self._parts.task

    @property
    def strategy(self) -> Strategy:
        return self._parts.strategy

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._parts.optimizers

    @property
    def schedulers(self) -> list[Any]:
        return self._parts.schedules.schedulers

    @property
    def iteration(self) -> int:
        """Iterations completed."""
        return self._run.position.iteration

    @property
    def iterations(self) -> int | None:
        """The run's last iteration. None before `fit`, and for a stream of unknown length."""
        return self._run.total

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._run.position.epoch

    @property
    def elapsed(self) -> float:
        """Seconds of training up to this iteration, across resumes. The same on every rank."""
        return self._run.counts.elapsed

    @property
    def observation(self) -> Observation:
        """What this iteration has reported. Values from the loss function are means over all ranks."""
        return self._run.observation

    @property
    def rank(self) -> int:
        return self.strategy.world.rank

    @property
    def world_size(self) -> int:
        return self.strategy.world.size

    @property
    def device(self) -> torch.device:
        return self.strategy.device

    def _build(self, task: Any, params: Mapping[str, Any] | None, seed: int, strategy: Strategy) -> Task:
        if isinstance(task, Task):
            if params:
                raise FieldError(("params",), "these are for building a task, but it is built already. Pass its class.")
            return task
        if not (isinstance(task, type) and issubclass(task, Task)):
            raise FieldError(("task",), f"{task!r:.200} is not a subclass of kubetrain.Task, or an instance of one.")
        arguments = check_arguments(task, params or {}, ("params",))
        self._params = params_with_defaults(task, arguments)
        with generators_kept(strategy.device):
            seed_everything(seed)
            with strategy.building():
                return task(**arguments)

    @property
    def _is_data_settled(self) -> bool:
        """Loader workers hold copies of the task and the data, which the user's own code might leave behind."""
        hooks = [*self._parts.plugins, *self._extensions.of_type(object)]
        return not (defined(self.task, "collate") or defined(self.task, "order_samples")) and all(map(is_ours, hooks))

    def _evaluate(self, stage: str, *, keeps_workers: bool = False) -> dict[str, float]:
        with generators_kept(self.device):
            self._parts.connect(self._run.position)
            batches = self._parts.evaluation_batches(stage)
            try:
                return evaluate(self._parts, batches, stage, self._stop) if batches else {}
            finally:
                if batches and not (keeps_workers and self._is_data_settled):
                    batches.close()
