"""Starts a task's workers as forks of a warm parent, which has imported torch and done nothing else."""

import contextlib
import multiprocessing
import multiprocessing.context
import multiprocessing.forkserver
import os
import shutil
import signal
import socket
import threading
import time
from pathlib import Path
from typing import Any

from kubetrain.agent.crew import COPIES_FOLDER, RESCUE_FOLDER, Crew, Launcher, Round
from kubetrain.agent.watchdog import Watchdog
from kubetrain.agent.workers import Workers
from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.processes import is_stopped, threads_for
from kubetrain.api.spec.lifecycle import seconds_in

_LEAST_SECONDS_TO_SAVE = 120
_NCCL_DEFAULTS = {
    # With either on, torch's NCCL watchdog would end a survivor, and its state with it. Ours bounds a hang.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After an error it sleeps four times this long for each unfinished collective, and holds a lock that others need.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
    # The flight recorder then knows which collectives have started, which tells a hung GPU from those that wait for it.
    "TORCH_NCCL_ENABLE_TIMING": "1",
}

_forks = multiprocessing.get_context("forkserver")


def warm_up(workers: int) -> multiprocessing.context.ForkServerContext:
    """Start the warm parent, which imports torch while the agents find each other."""
    os.environ.setdefault("OMP_NUM_THREADS", threads_for(workers))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # The other check makes CUDA unusable after a fork.
    _forks.set_forkserver_preload(["kubetrain.agent.warm"])
    multiprocessing.forkserver.ensure_running()
    return _forks


def _call(name: str, *arguments: Any) -> None:
    from kubetrain.agent import worker  # The warm parent has it already. The agent must not.

    getattr(worker, name)(*arguments)


def _fork(name: str, *arguments: Any) -> Any:
    process = _forks.Process(target=_call, args=(name, *arguments))
    process.start()
    return process


def _reap_orphans() -> None:
    """As process 1, the agent inherits what dead workers had started. Its own children are in its own group."""
    if os.getpid() == 1:
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getpgid(int(entry.name)) != os.getpgrp():
                    os.waitpid(int(entry.name), os.WNOHANG)


class Forks(Launcher):
    def __init__(self, assignment: Assignment, folder: Path) -> None:
        self._assignment, self._rescue_folder, self._watchdog = assignment, folder / RESCUE_FOLDER, Watchdog()
        self._rescue_folder.mkdir()
        for name, value in _NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
        warm_up(assignment.spec.device_count)
        self._is_warm = False
        for duty in (self._wait_until_warm, _keep_parent_awake):
            threading.Thread(target=duty, name=duty.__name__, daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return self._is_warm

    def start(self, round: Round, store: socket.socket | None) -> Crew:
        _reap_orphans()
        shutil.rmtree(round.folder / COPIES_FOLDER, ignore_errors=True)
        (round.folder / COPIES_FOLDER).mkdir(exist_ok=True)
        return Workers(round, store, _fork, self._watchdog)

    def save(self, membership: Membership) -> None:
        if self._assignment.spec.output and any(self._rescue_folder.iterdir()):
            saver = _fork("save", self._assignment, membership.generation, self._rescue_folder)
            saver.join(max(seconds_in(membership.failure_policy.startup_timeout), _LEAST_SECONDS_TO_SAVE))
            saver.kill()

    def _wait_until_warm(self) -> None:
        with contextlib.suppress(OSError, EOFError):  # The first round meets the same error, and reports it.
            process = _forks.Process()
            process.start()
            process.join()
        self._is_warm = True


def _keep_parent_awake() -> None:
    """Forks and exit codes come through it, so the agent would wait for ever for one that a signal has stopped."""
    server: Any = multiprocessing.forkserver._forkserver
    while True:
        time.sleep(1)
        if (pid := server._forkserver_pid) and is_stopped(pid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)
