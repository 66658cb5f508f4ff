"""Recovery for Lightning's Trainer.

`fit` is wrapped to add a callback, which bounds the session, and to give the loop a fetcher that marks each step.
Lightning's own resume in mid-epoch repeats or drops batches. So after a restart the mark's epoch begins as usual, and
the loop's counts are put in place when it asks for its first batch.
"""

import contextlib
import importlib
import math
import os
from collections.abc import Iterator
from functools import partial, wraps
from typing import Any

import torch

from kubetrain.api.assignment import OUTPUT_VARIABLE
from kubetrain.api.link import Stage, pulse
from kubetrain.scripts.attributes import Attributes, replacing, savable
from kubetrain.scripts.engines import is_engine
from kubetrain.scripts.frameworks import untested, warn_of, warn_of_no_recovery
from kubetrain.scripts.objects import Objects
from kubetrain.scripts.recovery import Place, Recovery
from kubetrain.scripts.replay import Replay

TESTED_RELEASES = ("2.6",)
_OLDEST_KNOWN = (2, 5)
_SUMS = ("value", "cumulated_batch_size")


def adapt(kind: Any) -> None:
    fit, package = kind.fit, kind.__module__.removesuffix(".trainer.trainer")

    @wraps(fit)
    def recovered_fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        library, loop = importlib.import_module(package), importlib.import_module(f"{package}.loops.fit_loop")
        is_old = tuple(map(int, library.__version__.split(".")[:2])) < _OLDEST_KNOWN
        obstacles = {
            f"Lightning {library.__version__} has a loop that kubetrain does not know. Use {TESTED_RELEASES[-1]}": (
                is_old or not hasattr(loop, "_select_data_fetcher")
            ),
            "its strategy starts processes of its own": "spawn" in str(getattr(self.strategy, "_start_method", "")),
        }
        if warn_of_no_recovery(obstacles):
            return fit(self, *args, **kwargs)
        run = _Run(self, library)
        self.callbacks = [callback := _callback_for(run, library), *self.callbacks]
        try:
            with run.stack, replacing(loop, "_select_data_fetcher", partial(run.fetcher, loop._select_data_fetcher)):
                return fit(self, *args, **kwargs)
        finally:
            self.callbacks = [each for each in self.callbacks if each is not callback]

    kind.fit = recovered_fit


class _Run:
    def __init__(self, trainer: Any, library: Any) -> None:
        self._trainer, self._library, self.stack = trainer, library, contextlib.ExitStack()
        self.recovery: Recovery | None = None
        self.loop = _LoopState(trainer)
        self._has_known_fetcher = False

    def fetcher(self, select: Any, *arguments: Any) -> Any:
        fetcher = select(*arguments)
        self._has_known_fetcher = type(fetcher).__name__ == "_PrefetchDataFetcher"
        if not self._has_known_fetcher:
            return fetcher
        return type("MarkingFetcher", (_Marking, type(fetcher)), {"run": self})(fetcher.prefetch_batches)

    def next_batch(self, replay: Replay) -> Any:
        if self.recovery is None or self.recovery.progress.finished:  # Such as in the Tuner's trials.
            return next(replay)
        return self.recovery.next_batch(replay, Place(self._trainer.current_epoch), self._trainer.global_step)

    def open(self) -> None:
        trainer = self._trainer
        if warn_of_no_recovery({"training_step takes a dataloader_iter": not self._has_known_fetcher}):
            return
        objects, causes = self._objects()
        identity = {name: getattr(trainer, name) for name in ("max_epochs", "max_steps", "gradient_clip_val")}
        recovery = self.recovery = Recovery(objects, os.environ.get(OUTPUT_VARIABLE), None, identity)
        self.stack.enter_context(recovery.opened())
        warn_of(causes | untested(self._library, TESTED_RELEASES))
        if saved := recovery.saved:
            self.loop.begin_at(saved.place.epoch)
            if saved.batch is None:
                recovery.load_rest()
                trainer.should_stop = True

    def close(self) -> None:
        if self.recovery:
            self.recovery.finish(Place(self._trainer.current_epoch), self._trainer.global_step)
            self.stack.pop_all().close()  # Before Lightning puts back the signal handlers that it found.

    def _objects(self) -> tuple[Objects, dict[str, bool]]:
        trainer, base = self._trainer, self._library.LightningModule
        module, others = trainer.lightning_module, {"loop": self.loop, "precision": trainer.precision_plugin}
        others |= {"module's numbers": Attributes.that_are_numbers(module)}
        others |= {"data module": trainer.datamodule} if trainer.datamodule else {}
        others |= {f"scheduler {at}": each.scheduler for at, each in enumerate(trainer.lr_scheduler_configs)}
        own = [each for each in trainer.callbacks if not type(each).__module__.startswith("kubetrain.")]
        for number, callback in enumerate(own):
            if type(callback).state_dict is not self._library.Callback.state_dict:
                others[f"{type(callback).__name__} {number}"] = _CallbackState(callback)
            elif not type(callback).__module__.startswith(self._library.__name__):
                others[f"{type(callback).__name__} {number}"] = Attributes.that_are_numbers(callback)
        kept, causes = savable(others)
        kept["model"] = trainer.strategy.model if is_engine(trainer.strategy.model) else module
        if not hasattr(type(kept["model"]), "save_checkpoint"):  # DeepSpeed's engine has its optimizer.
            kept |= {f"optimizer {number}": each for number, each in enumerate(trainer.optimizers)}
        causes |= {
            f"what {type(each).__name__}.on_load_checkpoint restores is not saved": True
            for each, plain in ((module, base), *((each, self._library.Callback) for each in own))
            if type(each).on_load_checkpoint is not plain.on_load_checkpoint
        }
        names = {kind.__name__ for each in own for kind in type(each).__mro__}
        causes |= {
            f"{name} changes the training in a way that is not saved": name in names
            for name in ("StochasticWeightAveraging", "ModelPruning")
        }
        causes["reload_dataloaders_every_n_epochs counts from the restart"] = (
            trainer.reload_dataloaders_every_n_epochs > 1
        )
        return Objects(kept), causes


class _Marking:
    run: _Run
    combined_loader: Any

    def __iter__(self) -> Iterator[Any]:
        self._replay = Replay(self.combined_loader, self._begin)
        return self

    def __next__(self) -> Any:
        return self.run.next_batch(self._replay)

    def _begin(self) -> Iterator[Any]:
        fetcher: Any = super()
        fetcher.__iter__()
        return iter(fetcher.__next__, None)


class _CallbackState:
    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def state_dict(self) -> Any:
        return {
            name: str(each) if isinstance(each, os.PathLike) else each
            for name, each in self._callback.state_dict().items()
        }

    def load_state_dict(self, state: Any) -> None:
        if state:  # As Lightning does.
            self._callback.load_state_dict(state)


class _LoopState:
    """The loop's counts, and the sums of what `self.log` averages over an epoch, which a scheduler may follow."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit = trainer, trainer.fit_loop
        self._epoch = epoch = trainer.fit_loop.epoch_loop
        self._counts = {
            "epochs": self._fit.epoch_progress,
            "batches": epoch.batch_progress,
            "schedulers": epoch.scheduler_progress,
            "automatic": epoch.automatic_optimization.optim_progress,
            "manual": epoch.manual_optimization.optim_step_progress,
            "validation": epoch.val_loop.batch_progress,
        }
        self._earlier_sums: dict[str, dict[str, Any]] = {}

    def begin_at(self, epoch: int) -> None:
        """Whatever `ckpt_path` has restored."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()
        counts = dict.fromkeys(("ready", "started", "processed", "completed"), epoch)
        self._fit.epoch_progress.load_state_dict({"total": counts, "current": counts})
        self._epoch.automatic_optimization.optim_progress.optimizer.step.total.reset()
        self._epoch.manual_optimization.optim_step_progress.total.reset()

    def state_dict(self) -> dict[str, Any]:
        results = {key: each for key, each in self._epoch._results.items() if each.is_tensor and each.meta.on_epoch}
        sums = {
            key: {name: getattr(each, name) for name in _SUMS if hasattr(each, name)} for key, each in results.items()
        }
        return {
            "counts": {name: _as_dict(each) for name, each in self._counts.items()},
            "stepped": self._epoch._batches_that_stepped,
            "should_stop": self._trainer.should_stop,
            "metrics": dict(self._trainer.callback_metrics),
            "sums": self._earlier_sums | sums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, each in self._counts.items():
            each.load_state_dict(state["counts"][name])
        self._epoch._batches_that_stepped, self._trainer.should_stop = state["stepped"], state["should_stop"]
        self._trainer.callback_metrics.update(state["metrics"])
        self._earlier_sums = state["sums"]

    def add_earlier_sums(self) -> None:
        """After each batch, since a sum exists only once its name has been logged."""
        for key in self._earlier_sums.keys() & self._epoch._results.keys():
            result = self._epoch._results[key]
            is_extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
            for name, earlier in self._earlier_sums.pop(key).items():
                now = getattr(result, name)
                setattr(result, name, (result.meta.reduce_fx if is_extreme else torch.add)(earlier.to(now), now))

    def end_epoch(self) -> None:
        self._earlier_sums = {}


def _as_dict(counts: Any) -> Any:
    """As its `state_dict`, in a tenth of the time."""
    return {name: _as_dict(each) for name, each in vars(counts).items()} if hasattr(counts, "__dict__") else counts


def _callback_for(run: _Run, library: Any) -> Any:
    from kubetrain.lightning import ReportCallback

    reports: Any = ReportCallback()

    class RecoveryCallback(library.Callback):  # type: ignore[misc]
        """It reports only during the session, or a script that goes on for long after it would seem to have stalled."""

        def on_train_start(self, trainer: Any, module: Any) -> None:
            run.open()
            if run.recovery and 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
                run.recovery.progress.total = int(steps)

        def on_train_batch_end(self, *arguments: Any) -> None:
            run.loop.add_earlier_sums()
            self._report("on_train_batch_end", *arguments)

        def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
            pulse.enter(Stage.SLOW)

        def on_validation_end(self, *arguments: Any) -> None:
            self._report("on_validation_end", *arguments)

        def on_train_epoch_end(self, *_: Any) -> None:
            run.loop.end_epoch()
            pulse.enter(Stage.SLOW)

        def on_train_end(self, *arguments: Any) -> None:
            self._report("on_train_end", *arguments)
            run.close()

        def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
            """Before Lightning tears down, which may wait for the lost peer."""
            run.stack.__exit__(type(error), error, error.__traceback__)

        def _report(self, hook: str, *arguments: Any) -> None:
            if run.recovery and not run.recovery.progress.finished:
                getattr(reports, hook)(*arguments)

    return RecoveryCallback()
