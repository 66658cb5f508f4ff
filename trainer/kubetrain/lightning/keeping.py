"""The extension that ends a module's epochs, and holds all of its state that is no weight."""

from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch

from kubetrain.lightning.refusals import refusal
from kubetrain.lightning.stand_in import Clock
from kubetrain.training.adapter import whole_again
from kubetrain.training.extension import PRIORITY_WRITER, Extension
from kubetrain.training.trainer import Trainer

if TYPE_CHECKING:
    from kubetrain.lightning.task import ModuleTask

_LIGHTNINGS_OWN = ("state_dict", "optimizer_states", "lr_schedulers", "loops", "callbacks", "hyper_parameters")


class _Checkpoint(dict[str, Any]):
    """What `on_save_checkpoint` and `on_load_checkpoint` get."""

    def __missing__(self, key: str) -> Any:
        if key in _LIGHTNINGS_OWN:
            raise refusal(
                f'on_save_checkpoint or on_load_checkpoint reads checkpoint["{key}"], which kubetrain stores itself',
                "Keep only entries of your own there",
            )
        raise KeyError(key)


class LightningHooks(Extension):
    priority = PRIORITY_WRITER - 1  # After the validation, whose values `on_train_epoch_end` and a plateau may read.

    def __init__(self, task: "ModuleTask") -> None:
        self._task = task

    def initialize(self, trainer: Trainer) -> None:
        if trainer.output and self._task.hooks.has("on_load_checkpoint") and not trainer.iteration:
            self._check_loading()

    def __call__(self, trainer: Trainer) -> None:
        with whole_again(trainer):
            self._task.after_validation()

    def on_error(self, trainer: Trainer, exc: BaseException, tb: TracebackType | None) -> None:
        for hook in self._task.hooks.both("on_exception"):
            hook(exc)

    def finalize(self, trainer: Trainer) -> None:
        if trainer.progress.finished:
            self._task.stages.tear_down()

    def state_dict(self) -> dict[str, Any]:
        task = self._task
        attributes, lost = task.hooks.attributes.state(task.hooks.roots)
        if lost and not task.hooks.has("on_save_checkpoint"):
            task.warn(
                f"A hook has changed {', '.join(lost[:5])}, which a resume cannot put back. If training depends on "
                "that, keep it in a buffer, or save it in on_save_checkpoint."
            )
        return {
            "clock": list(task.clock),
            "logged": task.logged.state_dict(),
            "attributes": attributes,
            "in_evaluation_mode": [name for name, each in task.module.named_modules() if not each.training],
            "on_save_checkpoint": dict(self._saved_by_module()),
            "datamodule": {} if task.datamodule is None else task.datamodule.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        task, in_evaluation_mode = self._task, set(state["in_evaluation_mode"])
        task.clock = Clock(*state["clock"])
        task.logged.load_state_dict(state["logged"])
        task.hooks.attributes.load(state["attributes"], task.hooks.roots, torch.device(task.module.device))
        for name, each in task.module.named_modules():
            each.training = name not in in_evaluation_mode
        for hook in task.hooks.both("on_load_checkpoint"):
            hook(_Checkpoint(state["on_save_checkpoint"]))
        if state["datamodule"] and task.datamodule is not None:
            task.datamodule.load_state_dict(state["datamodule"])

    def _saved_by_module(self) -> _Checkpoint:
        checkpoint = _Checkpoint(epoch=self._task.clock.epoch, global_step=self._task.clock.step)
        for hook in self._task.hooks.both("on_save_checkpoint"):
            hook(checkpoint)
        return checkpoint

    def _check_loading(self) -> None:
        """Now, and not at the first resume. The hook is not called for this, as it may do more than load."""
        code = getattr(self._task.hooks.either("on_load_checkpoint"), "__code__", None)
        for key in set(_LIGHTNINGS_OWN).intersection(code.co_consts if code else ()):
            _Checkpoint()[key]
