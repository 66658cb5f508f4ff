"""What a LightningModule finds in `self.trainer`."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kubetrain.lightning.refusals import refusal

if TYPE_CHECKING:
    from kubetrain.lightning.task import ModuleTask

_FIXED: dict[str, Any] = {
    "accumulate_grad_batches": 1,  # A batch is the whole of an iteration, in however many passes.
    "sanity_checking": False,
    "fast_dev_run": False,
    "overfit_batches": 0.0,
    "limit_train_batches": 1.0,
    "limit_val_batches": 1.0,
    "limit_test_batches": 1.0,
    "logger": None,
    "loggers": (),
    "progress_bar_callback": None,
}
_INSTEAD = {"should_stop": "Add the extension EarlyStopping", "save_checkpoint": "Set checkpoint"}


class Clock(NamedTuple):
    """Lightning's counts. An epoch keeps its number until its validation and its last hook are done."""

    epoch: int = 0
    step: int = 0
    batch: int = 0
    ends_epoch: bool = False


class TrainerStandIn:
    _task: "ModuleTask"

    def __init__(self, task: "ModuleTask") -> None:
        vars(self).update(_FIXED, _task=task, lightning_module=task.module, datamodule=task.datamodule)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # An AttributeError from within a module's property would be taken for the lack of that property.
        raise refusal(f"self.trainer.{name} does not exist under kubetrain's loop", _INSTEAD.get(name, "Do without it"))

    def __setattr__(self, name: str, value: Any) -> None:
        raise refusal(f"self.trainer.{name} cannot be set under kubetrain's loop", _INSTEAD.get(name, "Do without it"))

    def __deepcopy__(self, memo: Any) -> "TrainerStandIn":
        return self

    @property
    def current_epoch(self) -> int:
        return self._task.clock.epoch

    @property
    def global_step(self) -> int:
        return self._task.clock.step

    @property
    def is_last_batch(self) -> bool:
        return self._task.clock.ends_epoch

    @property
    def max_epochs(self) -> int:
        return self._task.parts.length.epochs or -1

    @property
    def max_steps(self) -> int:
        return self._task.parts.length.iterations or -1

    @property
    def estimated_stepping_batches(self) -> int:
        task = self._task
        if not (task.is_set_up and "train" in task.loaders):
            raise refusal("self.trainer.estimated_stepping_batches is not known yet", "Ask in configure_optimizers")
        if (total := task.parts.total_from(task.first_position)) is None:
            raise refusal("self.trainer.estimated_stepping_batches is not known for a stream", "Set iterations")
        return total

    @property
    def num_training_batches(self) -> float:
        if not (self._task.is_set_up and "train" in self._task.loaders):
            return math.inf
        parts = self._task.parts
        rounded, size = math.floor if parts.settings.drop_last else math.ceil, parts.train_batches.order.epoch_size
        return math.inf if size is None else rounded(size / parts.settings.batch_size)

    @property
    def train_dataloader(self) -> Any:
        return self._task.loaders.get("train")

    @property
    def val_dataloaders(self) -> Any:
        return self._task.loaders.get("val")

    @property
    def test_dataloaders(self) -> Any:
        return self._task.loaders.get("test")

    @property
    def training(self) -> bool:
        return self._task.stage == "train"

    @property
    def validating(self) -> bool:
        return self._task.stage == "val"

    @property
    def testing(self) -> bool:
        return self._task.stage == "test"

    @property
    def predicting(self) -> bool:
        return self._task.stage == "predict"

    @property
    def optimizers(self) -> tuple[Any, ...]:
        """No list, in which another optimizer could be put to no effect."""
        return tuple(self._task.parts.optimizers)

    @property
    def lr_scheduler_configs(self) -> tuple[Any, ...]:
        return tuple(self._task.entries)

    @property
    def callback_metrics(self) -> Mapping[str, torch.Tensor]:
        return {name: torch.as_tensor(value) for name, value in self._task.logged.latest.items()}

    logged_metrics = callback_metrics

    @property
    def global_rank(self) -> int:
        return self._task.parts.strategy.world.rank

    @property
    def local_rank(self) -> int:
        return self._task.parts.strategy.world.local_rank

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def world_size(self) -> int:
        return int(self._world("world_size").size)

    @property
    def num_devices(self) -> int:
        return int(self._world("num_devices").local_size)

    @property
    def num_nodes(self) -> int:
        world = self._world("num_nodes")
        return int(world.size // world.local_size)

    def _world(self, name: str) -> Any:
        if self._task.hooks.running == "configure_optimizers":
            raise refusal(
                f"configure_optimizers() reads self.trainer.{name}, so the model would depend on the number of ranks",
                "batchSize is global: use self.trainer.estimated_stepping_batches and a fixed learning rate",
            )
        return self._task.parts.strategy.world
