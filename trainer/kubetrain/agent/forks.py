"""A task's workers as their agent sees them: forks of a warm parent, which has imported torch and done nothing else."""

import contextlib
import json
import math
import multiprocessing
import multiprocessing.context
import multiprocessing.forkserver
import os
import shutil
import signal
import socket
import struct
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from kubetrain.agent.group import COPIES_FOLDER, RESCUE_FOLDER, Launcher, Round, WorkerGroup
from kubetrain.agent.memory import PodMemory
from kubetrain.agent.rounds import Regrouping, Stall
from kubetrain.agent.watchdog import Watchdog, stacks_of
from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.enums import TrainerState
from kubetrain.api.faults import fault_of_exit
from kubetrain.api.heartbeat import STALLED, Fault, Heartbeat
from kubetrain.api.link import BREAK_OUT, METRICS, REGROUP, SAVE_AND_REGROUP, SIGNALLED, Pulse, Stage
from kubetrain.api.metrics import Sample
from kubetrain.api.printing import drop_what_cannot_be_printed
from kubetrain.api.processes import (
    SECONDS_TO_EXPLAIN,
    Children,
    Forked,
    is_being_killed,
    is_stopped,
    send_signal,
    threads_for,
)
from kubetrain.api.rendezvous import RankInfo
from kubetrain.api.spec.lifecycle import FailurePolicy, seconds_in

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

_SECONDS_TO_DIE = 120.0
_SECONDS_TO_HAND_ON = 30.0
"""How long a survivor may show no sign of life, unless `stallTimeout` is less."""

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

    drop_what_cannot_be_printed()
    getattr(worker, name)(*arguments)


def _reap_orphans() -> None:
    """As process 1, the agent inherits what dead workers had started. Its own children are in its own group."""
    if os.getpid() == 1:
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getpgid(int(entry.name)) != os.getpgrp():
                    os.waitpid(int(entry.name), os.WNOHANG)


class ForkLauncher(Launcher):
    def __init__(self, assignment: Assignment, folder: Path) -> None:
        self._assignment, self._rescue_folder, self._watchdog = assignment, folder / RESCUE_FOLDER, Watchdog()
        self._rescue_folder.mkdir()
        self._memory = PodMemory(assignment.spec.device_count)
        for name, value in _NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
        warm_up(assignment.spec.device_count)
        self.is_ready = False
        self._last_round: Round | None = None
        for duty in (self._wait_until_warm, _keep_parent_awake):
            threading.Thread(target=duty, name=duty.__name__, daemon=True).start()

    def start(self, round: Round, store: socket.socket | None) -> WorkerGroup:
        _reap_orphans()
        self._last_round = round
        shutil.rmtree(round.folder / COPIES_FOLDER, ignore_errors=True)
        (round.folder / COPIES_FOLDER).mkdir(exist_ok=True)
        if not round.membership.failure_policy.rescue:
            self._memory.release()
        return ForkedWorkers(round, store, _forks, self._watchdog, self._memory)

    def forget(self) -> None:
        self._memory.release()
        for store in self._rescue_folder.iterdir():
            shutil.rmtree(store, ignore_errors=True)

    def save(self, membership: Membership) -> None:
        has_state = any(self._rescue_folder.iterdir()) or self._memory.is_in_use
        if (round := self._last_round) and self._assignment.spec.output and has_state:
            saver = Forked(_forks, _call, "save", replace(round, membership=membership), self._memory.paths)
            saver.join(max(seconds_in(membership.failure_policy.startup_timeout), _LEAST_SECONDS_TO_SAVE))
            saver.kill()

    def _wait_until_warm(self) -> None:
        with contextlib.suppress(OSError, EOFError):  # The first round meets the same error, and reports it.
            process = _forks.Process()
            process.start()
            process.join()
        self.is_ready = True


def _keep_parent_awake() -> None:
    """Forks and exit codes come through it, so the agent would wait for ever for one that a signal has stopped."""
    server: Any = multiprocessing.forkserver._forkserver
    while True:
        time.sleep(1)
        if (pid := server._forkserver_pid) and is_stopped(pid):
            send_signal(pid, signal.SIGCONT)


class _ForkedWorker(Forked):
    def __init__(
        self, context: Any, round: Round, info: RankInfo, store: socket.socket | None, slots: list[Path]
    ) -> None:
        pulse_file, self.stack_file = (round.folder / f"{name}-{info.local_rank}" for name in ("pulse", "stack"))
        pulse_file.unlink(missing_ok=True)
        self.rank, self.pulse = info.rank, Pulse().share(pulse_file)
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            super().__init__(context, _call, "main", round, info, pulse_file, self.stack_file, theirs, store, slots)
        with socket.socket(fileno=os.dup(self.pipe.fileno())) as same:  # A worker can freeze in mid-message.
            same.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(SECONDS_TO_EXPLAIN), 0))
        self.beat, self.samples = Heartbeat(), list[Sample]()
        self.has_ended = False
        self.killed_at: float | None = None
        self.last_seen = -1, 0.0
        """After the round was broken off: its ticks, and when they last changed."""

    def waitables(self) -> list[Any]:
        return super().waitables() + ([] if self.pipe.closed else [self.pipe])

    def tell(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send_bytes(message)

    def kill(self) -> None:
        self.killed_at = self.killed_at or time.monotonic()
        super().kill()


class ForkedWorkers(WorkerGroup):
    def __init__(
        self, round: Round, store: socket.socket | None, context: Any, watchdog: Watchdog, memory: PodMemory
    ) -> None:
        super().__init__()
        self._watchdog, self._is_broken_off = watchdog, False
        self._memory, self._grace = memory, round.assignment.spec.termination_grace_period_seconds
        self._stopped_at = math.inf
        watchdog.reset()
        self._workers = Children(
            _ForkedWorker(context, round, each, None if each.rank else store, memory.paths[each.local_rank])
            for each in round.ranks
        )

    def waitables(self) -> list[Any]:
        return [each for worker in self._running() for each in worker.waitables()]

    def poll(self, policy: FailurePolicy) -> Stall | None:
        for worker in self._running():
            exit_code = worker.exit_code  # Read first, so that no last message is missed.
            self._receive(worker)
            if exit_code is not None:
                self._note_end(worker, exit_code)
                worker.has_ended = True
            elif not worker.killed_at and is_being_killed(worker.pid):
                self._note_end(worker, -signal.SIGKILL)
            elif self._is_broken_off:
                self._bound(worker, min(seconds_in(policy.stall_timeout), _SECONDS_TO_HAND_ON))
            elif worker.beat.state is TrainerState.FINISHED and is_stopped(worker.pid):
                worker.send(signal.SIGCONT)
        if time.monotonic() - self._stopped_at > self._grace / 2:
            self._cut_iteration_short()
        if self._is_broken_off:
            return None
        at_work = [each for each in self._running() if each.beat.state is not TrainerState.FINISHED]
        stall = self._watchdog.check(at_work, policy)
        if frozen := self._watchdog.frozen:
            self.faults.append(frozen)
        return stall

    @property
    def is_running(self) -> bool:
        return bool(self._running())

    @property
    def has_finished(self) -> bool:
        return not self.faults and all(worker.beat.state is TrainerState.FINISHED for worker in self._workers)

    def stop(self) -> None:
        self._stopped_at = min(self._stopped_at, time.monotonic())
        self._workers.stop()

    def break_off(self, cause: Fault | None) -> None:
        self._is_broken_off = True
        for worker in self._running():
            is_stuck = cause and cause.reason == STALLED and cause.rank == worker.rank
            has_more_to_say = worker.beat.fault or (cause and cause.is_final)
            if is_stuck or (worker.pulse.stage is Stage.STARTING and not has_more_to_say):
                worker.kill()
            else:
                worker.tell(BREAK_OUT)

    def regroup(self, how: Regrouping) -> None:
        for worker in self._running():
            worker.tell(REGROUP if how is Regrouping.KEEP else SAVE_AND_REGROUP)

    def kill(self) -> None:
        self._workers.kill(SECONDS_TO_EXPLAIN)
        for worker in self._workers:
            worker.pipe.close()

    def heartbeat(self) -> Heartbeat:
        return self._workers[0].beat

    def samples(self) -> list[Sample]:
        return [sample for worker in self._workers for sample in worker.samples]

    def stack_samples(self) -> list[tuple[int, int]]:
        return [worker.pulse.stack_samples for worker in self._running()]

    def _running(self) -> list[_ForkedWorker]:
        return [worker for worker in self._workers if not worker.has_ended]

    def _cut_iteration_short(self) -> None:
        """One that may outlast the grace period. The rest of that is better spent on writing the snapshots."""
        stages = {worker.pulse.stage for worker in self._running()}
        if stages <= {Stage.FIRST_ITERATION, Stage.TRAINING} and self._memory.is_in_use:
            self._is_broken_off = True
            for worker in self._running():
                worker.kill()

    def _bound(self, worker: _ForkedWorker, patience: float) -> None:
        pulse, now = worker.pulse, time.monotonic()
        if pulse.ticks != worker.last_seen[0]:
            worker.last_seen = pulse.ticks, now
        # One that is starting has nothing to hand on, but may have something to say and a claim to give up.
        allowed = SECONDS_TO_EXPLAIN if pulse.stage is Stage.STARTING else patience
        if worker.killed_at and now - worker.killed_at > _SECONDS_TO_DIE:
            raise TimeoutError(f"rank {worker.rank} cannot be killed. Check its node's driver and volumes.")
        if is_stopped(worker.pid):
            worker.kill()
        elif now - worker.last_seen[1] > allowed and not worker.killed_at:
            [stack] = stacks_of([worker]).values()
            said = f"kubetrain: rank {worker.rank} has not left its round in {allowed:.0f} s, and is killed in:"
            print(said, *stack[7::-1], sep="\n", file=sys.stderr)
            worker.kill()

    def _receive(self, worker: _ForkedWorker) -> None:
        try:
            while not worker.pipe.closed and worker.pipe.poll():
                message = worker.pipe.recv_bytes()
                if message[:1] == METRICS:
                    worker.samples = json.loads(message[1:])
                elif message[:1] == SIGNALLED:
                    self.was_signalled = True
                elif beat := Heartbeat.parse(message[1:]):
                    if beat.fault and not worker.beat.fault:
                        self.faults.append(replace(beat.fault, iteration=worker.pulse.iteration))
                    # A last word says nothing of progress, which still stands.
                    known = beat if beat.progress or beat.state is TrainerState.RUNNING else worker.beat
                    fault, warnings = worker.beat.fault or beat.fault, beat.warnings or known.warnings
                    worker.beat = replace(known, state=beat.state, fault=fault, warnings=warnings)
        except (OSError, EOFError):
            worker.pipe.close()

    def _note_end(self, worker: _ForkedWorker, exit_code: int) -> None:
        is_explained = worker.killed_at or worker.beat.state in (TrainerState.FINISHED, TrainerState.INTERRUPTED)
        worker.kill()
        if exit_code == -signal.SIGTERM:  # Before training there is nothing to save, so SIGTERM simply ends a worker.
            self.was_signalled = True
            self.break_off(None)
        elif not is_explained:
            fault = fault_of_exit(f"rank {worker.rank}", exit_code, " before it had finished.", rank=worker.rank)
            self.faults.append(replace(fault, iteration=worker.pulse.iteration))
