"""Starts the ranks from `fit()` itself, and takes the result back.

The trainer travels by cloudpickle to fresh interpreters. So a task from a notebook's cell works, no script is run a
second time, and it does not matter whether the caller has used threads or CUDA.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.faults import fault_of_exit
from kubetrain.api.heartbeat import PEER_LOST
from kubetrain.api.processes import SECONDS_TO_EXPLAIN
from kubetrain.api.seat import ON_LOOPBACK, Seat, listen, usable_cpus
from kubetrain.distributed.world import World

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


def is_needed(trainer: "Trainer") -> bool:
    return trainer.strategy.spawns and trainer.world_size > 1 and not World.is_launched()


def call(trainer: "Trainer", method: str) -> Any:
    if method == "fit" and trainer.iteration and not trainer._parts.settings.output:
        raise MisconfigurationException(
            "The optimizer's state ended with the spawned processes. To resume, give an output."
        )
    with tempfile.TemporaryDirectory(prefix="kubetrain-") as name:
        folder = Path(name)
        try:
            (folder / "call").write_bytes(cloudpickle.dumps((trainer, method)))
        except Exception as error:
            raise MisconfigurationException(
                f"{trainer.strategy.name} sends the task, extensions and plugins to other processes, but: {error}. "
                "Open such things in initialize() or train_data(), or use `kubetrain run`."
            ) from error
        _raise_first_failure(folder, _run_ranks(trainer, folder))
        outcome = cloudpickle.loads((folder / "outcome").read_bytes())
    trainer.task.load_state_dict(outcome["weights"])
    trainer._extensions.load_state_dict(outcome["extensions"])
    trainer._run, trainer._parts.has_weights = outcome["run"], True
    if method == "fit":
        trainer.state = outcome["state"]
    if trainer._stop.by_keyboard:
        raise KeyboardInterrupt
    return outcome["result"]


def _run_ranks(trainer: "Trainer", folder: Path) -> list[int]:
    size, stop = trainer.world_size, trainer._stop
    ranks: list[subprocess.Popen[bytes]] = []
    with listen("127.0.0.1") as listener, stop.listening(to_keyboard=True):
        shared = {
            "OMP_NUM_THREADS": str(max(usable_cpus() // size, 1)),
            **ON_LOOPBACK,
            **os.environ,
            "PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path),
        }
        try:
            for rank in range(size):
                seat = Seat(0, 1, rank, size, "127.0.0.1", listener.getsockname()[1])
                command = [sys.executable, "-m", "kubetrain.training.spawned", str(folder), str(listener.fileno())]
                ranks.append(
                    subprocess.Popen(
                        command,
                        env=shared | seat.variables(),
                        stdin=subprocess.PIPE,  # Closes when this process ends, however it ends.
                        pass_fds=[listener.fileno()],
                        start_new_session=True,
                    )
                )
            _watch(ranks, trainer)
        finally:
            for process in ranks:
                with process:
                    process.kill()
    return [process.returncode for process in ranks]


def _watch(ranks: list[subprocess.Popen[bytes]], trainer: "Trainer") -> None:
    deadline = float("inf")
    while None in (codes := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if trainer._stop.signalled:
            trainer._stop.signalled = False
            for process in ranks:
                process.terminate()
        if any(codes):
            deadline = min(deadline, time.monotonic() + SECONDS_TO_EXPLAIN)
        time.sleep(0.02)


def _raise_first_failure(folder: Path, codes: list[int]) -> None:
    if not any(codes):
        return
    failures = sorted(
        (cloudpickle.loads(path.read_bytes()) for path in folder.glob("failure-*")),
        key=lambda each: each[0].blame_order,
    )
    explained = {fault.rank for fault, _ in failures}
    silent = [(rank, code) for rank, code in enumerate(codes) if code and rank not in explained]
    if failures and (failures[0][0].reason != PEER_LOST or not silent):
        fault, pickled = failures[0]
        where = RuntimeError(f"rank {fault.rank} raised {fault.message}")
        error: BaseException = where
        with contextlib.suppress(Exception):  # Not every exception can be rebuilt.
            error = cloudpickle.loads(pickled)
        raise error from (None if error is where else where)
    rank, code = silent[0]
    raise RuntimeError(fault_of_exit(f"rank {rank}", code).message)
