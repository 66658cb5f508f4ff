"""A pod's workers, forked from a warm parent, as the agent sees them."""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import multiprocessing.context
import multiprocessing.forkserver
import os
import signal
import socket
import time
from dataclasses import dataclass, field, replace
from typing import Any

from kubetrain.api.assignment import Assignment
from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import WORKER_ERROR, WORKER_KILLED, Fault, Heartbeat
from kubetrain.api.seat import Seat, usable_cpus
from kubetrain.extensions.exposition import Sample

HEARTBEAT, METRICS = b"H", b"M"
"""The first byte of a worker's message."""

_SECONDS_TO_EXPLAIN = 3.0
"""After a fault, how long the other workers get to say what they saw before they are killed."""
_SECONDS_TO_EXIT = 600.0
"""After the run has finished: long enough for a logger's last upload, but a stray thread does not hold the pod."""

_forks = multiprocessing.get_context("forkserver")


def warm_up(workers: int) -> multiprocessing.context.ForkServerContext:
    """Start the warm parent, which imports torch while the agents find each other."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cpus() // workers, 1)))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.environ.setdefault(
        "PYTORCH_NVML_BASED_CUDA_CHECK", "1"
    )  # The other check would make CUDA unusable after a fork.
    _forks.set_forkserver_preload(["kubetrain.agent.warm"])
    multiprocessing.forkserver.ensure_running()
    return _forks


def _work(*arguments: Any) -> None:
    from kubetrain.agent.worker import main  # The warm parent has it already. The agent must not.

    main(*arguments)


@dataclass
class _Worker:
    rank: int
    process: Any
    line: Any
    beat: Heartbeat = field(default_factory=Heartbeat)
    samples: list[Sample] = field(default_factory=list)
    has_ended: bool = False


class Workers:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._workers: list[_Worker] = []
        self._deadline = float("inf")
        self.faults: list[Fault] = []

    def start(self, seats: list[Seat], generation: int, store: socket.socket) -> None:
        for seat in seats:
            ours, theirs = _forks.Pipe()
            listener = store if seat.rank == 0 else None
            process = _forks.Process(target=_work, args=(self._assignment, seat, generation, theirs, listener))
            process.start()
            theirs.close()
            self._workers.append(_Worker(seat.rank, process, ours))

    def are_running(self) -> bool:
        return time.monotonic() < self._deadline and not all(worker.has_ended for worker in self._workers)

    def have_finished(self) -> bool:
        states = {worker.beat.state for worker in self._workers}
        return states == {TrainerState.FINISHED} and not self.faults

    def listen(self, seconds: float) -> None:
        running = [worker for worker in self._workers if not worker.has_ended]
        lines = [worker.line for worker in running if not worker.line.closed]
        multiprocessing.connection.wait([*lines, *(worker.process.sentinel for worker in running)], seconds)
        for worker in running:
            exit_code = worker.process.exitcode  # Read first, so that no last message is missed.
            self._receive(worker)
            if exit_code is not None:
                worker.has_ended = True
                self._note_end(worker, exit_code)
        if self.have_finished():
            self._give_up_in(_SECONDS_TO_EXIT)

    def stop(self) -> None:
        """Ask for a save and a stop. The bound on that is the pod's grace period."""
        for worker in self._workers:
            worker.process.terminate()

    def kill(self) -> None:
        for worker in self._workers:
            worker.process.kill()
            worker.process.join()

    def samples(self) -> list[Sample]:
        return [sample for worker in self._workers for sample in worker.samples]

    def heartbeat(self) -> Heartbeat:
        beat = self._workers[0].beat if self._workers else Heartbeat()
        if self.faults:
            return replace(
                beat, state=TrainerState.INTERRUPTED, fault=min(self.faults, key=lambda each: each.blame_order)
            )
        if beat.state is TrainerState.FINISHED and not self.have_finished():
            return replace(beat, state=TrainerState.RUNNING)
        return beat

    def _receive(self, worker: _Worker) -> None:
        with contextlib.suppress(OSError):
            while not worker.line.closed and worker.line.poll():
                try:
                    message = worker.line.recv_bytes()
                except EOFError:
                    worker.line.close()
                    return
                if message[:1] == METRICS:
                    worker.samples = json.loads(message[1:])
                elif beat := Heartbeat.parse(message[1:]):
                    if beat.fault and not worker.beat.fault:
                        self._note_fault(beat.fault)
                    # A fault's report says nothing of progress, which still stands.
                    worker.beat = beat if beat.progress else replace(worker.beat, state=beat.state, fault=beat.fault)

    def _note_end(self, worker: _Worker, exit_code: int) -> None:
        if worker.beat.state in (TrainerState.FINISHED, TrainerState.INTERRUPTED):
            return
        if exit_code == -signal.SIGTERM:
            # Before training there is nothing to save, so SIGTERM simply ends a worker. Its peers would wait for ever.
            self._give_up_in(_SECONDS_TO_EXPLAIN)
            return
        if exit_code < 0:
            reason, message = WORKER_KILLED, f"rank {worker.rank} was killed by {signal.Signals(-exit_code).name}."
        else:
            reason, message = WORKER_ERROR, f"rank {worker.rank} exited with code {exit_code} before it had finished."
        code = 128 - exit_code if exit_code < 0 else exit_code
        self._note_fault(Fault(reason=reason, message=message, rank=worker.rank, exit_code=code, time=time.time()))

    def _note_fault(self, fault: Fault) -> None:
        self.faults.append(fault)
        self._give_up_in(_SECONDS_TO_EXPLAIN)

    def _give_up_in(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
