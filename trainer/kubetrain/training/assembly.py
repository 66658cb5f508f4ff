"""Puts together what training needs: the data, the placed model, its optimizers and schedulers, and the plugins."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.data.batches import Batches
from kubetrain.data.layout import Layout
from kubetrain.data.order import Position
from kubetrain.data.seeds import derive, seed_everything
from kubetrain.plugins.plugin import Plugin
from kubetrain.strategies.strategy import Strategy
from kubetrain.training.passes import Loss
from kubetrain.training.run import Length
from kubetrain.training.settings import Settings
from kubetrain.training.task import Objective, Task, defined


class Assembly:
    def __init__(self, task: Task, settings: Settings, strategy: Strategy, plugins: Sequence[Plugin]) -> None:
        self.task, self.settings, self.strategy = task, settings, strategy
        self.model: nn.Module = task
        """What the loss is called on: the task, unless a plugin has wrapped it."""
        self.plugins = [strategy, strategy.precision, *plugins]
        self.length = Length(settings.epochs, settings.iterations)
        self.objectives: list[Objective] = []
        self.schedulers: list[Any] = []
        self.first_hyperparameters: list[list[dict[str, Any]]] = []
        self.is_connected = False
        self._is_prepared = False
        self._evaluation_batches: dict[str, Batches | None] = {}

    @property
    def optimizers(self) -> list[Optimizer]:
        return [objective.optimizer for objective in self.objectives]

    def join(self) -> None:
        self.strategy.world.join(even_alone=self.strategy.needs_process_group)

    def prepare(self) -> None:
        if not self._is_prepared:
            self.join()
            world = self.strategy.world
            if world.local_rank == 0:
                self.task.prepare()
            world.barrier()
            self._is_prepared = True

    @functools.cached_property
    def train_batches(self) -> Batches:
        settings = self.settings
        batches = self._batches("train", settings.batch_size, settings.seed, settings.shuffle)
        if batches is None:
            raise MisconfigurationException("train_data() returned None. Return a Dataset.")
        devices, available = batches.layout.devices, len(batches.layout.spans(settings.batch_size))
        if available < devices:
            raise FieldError(
                ("microBatchSize" if settings.micro_batch_size else "batchSize",),
                f"a batch of {settings.batch_size} makes {available} micro-batch(es), too few for {devices} ranks or "
                "devices. Raise batchSize, lower microBatchSize, or use fewer.",
            )
        return batches

    def evaluation_batches(self, stage: str) -> Batches | None:
        if stage not in self._evaluation_batches:
            settings = self.settings
            size = (settings.validation and settings.validation.batch_size) or settings.batch_size
            self._evaluation_batches[stage] = self._batches(stage, size, derive(settings.seed, "evaluation"), False)
        return self._evaluation_batches[stage]

    def total_from(self, start: Position) -> int | None:
        return self.length.total(start, self.train_batches.order.epoch_size, self.settings.batch_size)

    def connect(self, start: Position) -> None:
        """Done once. `start` is where training will go on from, which the schedulers' length can depend on."""
        if self.is_connected:
            return
        seed_everything(self.settings.seed)
        model, optimizers, schedulers = self.strategy.connect(self.model) or (self.model, [], [])
        self._adopt(model)
        self.objectives = self._make_objectives()
        optimizers = list(optimizers) or self.optimizers
        self.first_hyperparameters = [[dict(group) for group in each.param_groups] for each in optimizers]
        schedulers = list(schedulers) or self._make_schedulers(optimizers, start)
        for plugin in self.plugins[1:]:
            if replacement := plugin.connect(self.model, optimizers, schedulers):
                model, optimizers, schedulers = replacement[0], list(replacement[1]), list(replacement[2])
                self._adopt(model)
        if len(optimizers) != len(self.objectives):
            raise MisconfigurationException(
                f"A plugin returned {len(optimizers)} optimizers, but the task has {len(self.objectives)} objective(s)."
            )
        self._take(optimizers, schedulers)
        self.strategy.bind(self.model, optimizers)
        self.is_connected = True

    @property
    def evaluated_losses(self) -> dict[str, Loss]:
        if defined(self.task, "compute_loss") or not self.objectives:
            return {"loss": self.model.compute_loss}  # type: ignore[dict-item]
        return {objective.name: objective.loss for objective in self.objectives}

    def _batches(self, stage: str, batch_size: int, seed: int, shuffle: bool) -> Batches | None:
        self.prepare()
        settings, world = self.settings, self.strategy.world
        # The same seed on each rank and for each stage, so that a random split is the same split.
        seed_everything(settings.seed)
        dataset = getattr(self.task, f"{stage}_data")()
        batches = None
        if dataset is not None:
            batches = Batches(
                f"{stage}_data()",
                dataset,
                Layout(batch_size, settings.micro_batch_size, world.rank, world.size, len(world.devices)),
                seed=seed,
                shuffle=shuffle,
                user_order=defined(self.task, "order_samples") if stage == "train" else None,
                collate=defined(self.task, "collate"),
                workers=settings.loader_workers,
                pin_memory=world.device.type == "cuda",
            )
        if len(set(sizes := world.gather(batches and batches.order.epoch_size))) > 1:
            raise MisconfigurationException(
                f"{stage}_data() has another length on each rank ({sizes[:8]}). "
                "Return the whole dataset on all of them: the trainer shards it."
            )
        return batches

    def _adopt(self, model: nn.Module) -> None:
        if not callable(getattr(model, "compute_loss", None)):
            raise MisconfigurationException(
                f"A plugin returned a {type(model).__name__} as the model, with no compute_loss."
            )
        self.model = model
        # A mere wrapper stays out of checkpoints, so that their keys remain those of the task.
        if {id(each) for each in model.parameters()} != {id(each) for each in self.task.parameters()}:
            if not isinstance(model, Task):
                raise MisconfigurationException("A plugin returned a model with other parameters, which is not a Task.")
            self.task = self.strategy.precision.model = model

    def _make_objectives(self) -> list[Objective]:
        if not defined(self.task, "objectives") and not defined(self.task, "make_optimizer"):
            return []  # Enough to evaluate.
        objectives = list(self.task.objectives())
        for each in objectives:
            if not (isinstance(each, Objective) and isinstance(each.optimizer, Optimizer)):
                found = type(each.optimizer if isinstance(each, Objective) else each).__name__
                raise MisconfigurationException(
                    f"make_optimizer() must return one optimizer, and objectives() a list of Objective; got {found}."
                )
            if not (isinstance(each.every, int) and each.every > 0):
                raise MisconfigurationException(f'The objective "{each.name}" needs a whole `every` of 1 or more.')
        if not objectives or len({each.name for each in objectives}) < len(objectives):
            raise MisconfigurationException("objectives() must return one or more objectives, each with its own name.")
        return objectives

    def _make_schedulers(self, optimizers: list[Optimizer], start: Position) -> list[Any]:
        if not defined(self.task, "make_scheduler") or not (self.length.epochs or self.length.iterations):
            return []
        if (total := self.total_from(start)) is None:
            raise FieldError(
                ("iterations",), "make_scheduler() needs the run's length, and a stream has none. Set this."
            )
        # A skipped first iteration steps the scheduler before the optimizer, on purpose.
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")
        made = (self.task.make_scheduler(optimizer, total) for optimizer in dict.fromkeys(optimizers))
        return [scheduler for scheduler in made if scheduler is not None]

    def _take(self, optimizers: list[Optimizer], schedulers: Sequence[Any]) -> None:
        self.schedulers = list(schedulers)
        is_plain = not defined(self.task, "objectives")
        for index, (objective, optimizer) in enumerate(zip(self.objectives, optimizers, strict=True)):
            loss: Any = self.model.compute_loss if is_plain else objective.loss
            self.objectives[index] = replace(
                objective,
                name=objective.name if objective.name.endswith("loss") else f"{objective.name}_loss",
                loss=torch.compile(loss) if self.settings.compile else loss,
                optimizer=optimizer,
            )
