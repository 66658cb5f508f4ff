"""Starts the ranks from `fit()` itself, and takes the result back.

The trainer travels by cloudpickle to fresh interpreters. So a task from a notebook's cell works, no script is run a
second time, and it does not matter whether the caller has used threads or CUDA.
"""

import contextlib
import io
from functools import partial
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.seeds import generators_kept
from kubetrain.distributed.world import World
from kubetrain.state.deferred import settle_changed
from kubetrain.training.adapter import attached
from kubetrain.training.launch import RankError, call_on_ranks

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


def is_needed(trainer: "Trainer") -> bool:
    return trainer.strategy.spawns and trainer.world_size > 1 and not World.is_launched()


def call(trainer: "Trainer", method: str, **arguments: Any) -> Any:
    if method == "fit" and trainer.iteration and not trainer._parts.settings.output:
        raise MisconfigurationException(
            "The optimizer's state ended with the spawned processes. To resume, give an output."
        )
    try:
        function = cloudpickle.dumps(partial(_call_on_this_rank, trainer, method, arguments))
    except Exception as error:
        sent = "the dataset, the task" if arguments else "the task"
        raise MisconfigurationException(
            f"{trainer.strategy.name} sends {sent}, extensions and plugins to other processes, but: {error}. "
            "Open such things in initialize() or train_data(), or use `kubetrain run`."
        ) from error
    outcome = cloudpickle.loads(_run_ranks(trainer, function)[0])
    if "weights" in outcome:
        _take_over(trainer, method, outcome)
    if trainer._stop.by_keyboard:
        raise KeyboardInterrupt
    return outcome["result"]


def _take_over(trainer: "Trainer", method: str, outcome: dict[str, Any]) -> None:
    if adapter := trainer._parts.adapter:
        with attached(trainer, method), generators_kept(torch.device("cpu")):
            adapter.set_up_for_results()
    trainer.task.load_state_dict(outcome["weights"])
    settle_changed(trainer.task)
    trainer._extensions.load_state_dict(outcome["extensions"])
    trainer._progress, trainer._parts.has_weights = outcome["run"], True
    if method == "fit":
        trainer.state = outcome["state"]


def _run_ranks(trainer: "Trainer", function: bytes) -> list[Any]:
    size, stop = trainer.world_size, trainer._stop

    def take_signal() -> bool:
        if was_signalled := stop.signalled:
            stop.signalled = False
        return was_signalled

    try:
        with stop.listening(to_keyboard=True):
            return call_on_ranks(function, 1, size, take_signal=take_signal)
    except RankError as failure:
        fault, pickled, has_raised = failure.fault, failure.pickled, bool(failure.trace)
    where = RuntimeError(f"rank {fault.rank} raised {fault.message}" if has_raised else fault.message)
    error: BaseException = where
    with contextlib.suppress(Exception):  # Not every exception can be rebuilt.
        error = cloudpickle.loads(pickled)
    raise error from (None if error is where else where)


def _pickled_for_parent(outcome: object) -> bytes:
    """An XLA tensor would start the runtime in the parent, which would then keep a chip from the next call's ranks."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.device.type == "xla":
                return value.detach().cpu().__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)
            return super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(outcome)
    return file.getvalue()


def _call_on_this_rank(trainer: "Trainer", method: str, arguments: dict[str, Any]) -> bytes | None:
    trainer.strategy.world = World.of_this_process(trainer.device.type, lanes=1)
    result, pickled = getattr(trainer, method)(**arguments), None
    if method == "predict":  # It changes no weights, so they are not gathered.
        trainer.strategy.world.barrier()
        return None if trainer.rank else _pickled_for_parent({"result": result})
    with trainer.strategy.unsharded(only_first=True):
        if trainer.rank == 0:
            weights = trainer.task.state_dict()
            outcome = {
                "result": result,
                "state": trainer.state,
                "run": trainer._progress,
                "weights": {name: each.cpu() if hasattr(each, "cpu") else each for name, each in weights.items()},
                "extensions": trainer._extensions.state_dict(),
            }
            pickled = _pickled_for_parent(outcome)
    trainer.strategy.world.barrier()
    return pickled
