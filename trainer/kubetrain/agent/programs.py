"""The processes of a script or a command in one round: how they end, and whether they have stalled."""

import contextlib
import os
import socket
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kubetrain.agent import autopsy
from kubetrain.agent.crew import Crew
from kubetrain.agent.inbox import Inbox
from kubetrain.agent.link import LEAST_SILENCE_SECONDS
from kubetrain.agent.messages import Stall
from kubetrain.agent.program import Program
from kubetrain.api.assignment import OUTPUT_VARIABLE
from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import PEER_LOST, STALLED, Fault, Heartbeat
from kubetrain.api.link import REPORTS_VARIABLE, is_waiting_in
from kubetrain.api.metrics import Sample
from kubetrain.api.processes import SECONDS_TO_EXPLAIN
from kubetrain.api.spec.lifecycle import FailurePolicy, seconds_in

_SECONDS_TO_END = 30.0
"""From SIGTERM to SIGKILL after a fault, as under torchrun. A pod that is stopped has its whole grace period."""


@dataclass
class _Worker:
    name: str
    rank: int | None
    program: Program
    is_accounted_for: bool = False  # It has ended, or however it ends will be our doing.
    has_finished: bool = False


class Programs(Crew):
    def __init__(self, *, leads: bool, has_judge: bool = True, reserved: socket.socket | None = None) -> None:
        """The pod that `leads` speaks for the job. The judge is replica 0's agent. `reserved` closes with the crew."""
        super().__init__()
        self._leads, self._has_judge, self._reserved = leads, has_judge, reserved
        self._inbox = Inbox()
        self._workers: list[_Worker] = []
        self._policy = FailurePolicy()
        self._quiet, self._longest_gap, self._looked_at = 0.0, 0.0, time.monotonic()
        self._stall: Stall | None = None
        self._stop_at = self._kill_at = float("inf")
        self._is_stopping = self._is_broken_off = self._has_leftovers = self._job_has_stalled = False
        if (output := os.environ.get(OUTPUT_VARIABLE)) and "://" not in output:
            with contextlib.suppress(OSError):  # The program will say so, if it means to write there.
                Path(output).mkdir(parents=True, exist_ok=True)

    def add(self, name: str, rank: int | None, words: list[str], variables: dict[str, str]) -> Program:
        defaults = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        program = Program(words, {**defaults, **os.environ, **variables, REPORTS_VARIABLE: self._inbox.path})
        self._workers.append(_Worker(name, rank, program))
        return program

    def waitables(self) -> list[Any]:
        return [self._inbox.socket]

    def poll(self, policy: FailurePolicy) -> Stall | None:
        now, self._policy = time.monotonic(), policy
        ended = [each for each in self._at_work() if each.program.exit_code is not None]  # First, to miss no report.
        passed, self._looked_at = min(now - self._looked_at, 1.0), now  # A pause of the agent's own is no stall.
        if self._inbox.receive():
            self._longest_gap, self._quiet = max(self._longest_gap, self._quiet), 0.0
        elif self._inbox.reporters:
            self._quiet += passed
        for worker in ended:
            worker.is_accounted_for, worker.has_finished = True, worker.program.exit_code == 0
            if code := worker.program.exit_code:
                self._note(autopsy.fault_of(worker.name, worker.rank, code, worker.program.last_output()))
        if self._job_has_stalled or (not self._is_broken_off and self._quiet >= self._patience()):
            self._examine_stall()
        if now >= self._stop_at:
            self._terminate()
        if now >= self._kill_at and not self._is_stopping:
            for worker in self._workers:
                worker.program.kill()
        is_stalled = self._quiet >= seconds_in(policy.stall_timeout) and self._at_work() and not self._is_broken_off
        self._stall = (self._stall or self._unexamined_stall()) if is_stalled else None
        return self._stall

    @property
    def is_running(self) -> bool:
        return self._has_leftovers or bool(self._at_work())

    @property
    def has_finished(self) -> bool:
        return not self.faults and all(worker.has_finished for worker in self._workers)

    def stop(self) -> None:
        self._is_stopping, self._stop_at = True, 0.0

    def break_off(self, cause: Fault | None) -> None:
        self._is_broken_off, self._job_has_stalled = True, cause is not None and cause.reason == STALLED
        # While only lost peers have been heard of, the cause may still be on its way out.
        pause = SECONDS_TO_EXPLAIN if cause and cause.reason == PEER_LOST else 0.0
        self._stop_at = min(self._stop_at, time.monotonic() + pause)
        self._kill_at = time.monotonic() + pause + _SECONDS_TO_END

    def kill(self) -> None:
        for worker in self._workers:
            worker.program.kill()
        self._inbox.close()
        if self._reserved:
            self._reserved.close()

    def heartbeat(self) -> Heartbeat:
        state = TrainerState.FINISHED if self.has_finished else TrainerState.RUNNING
        if not self._leads:
            return Heartbeat(state=state)
        return Heartbeat(state=state, progress=self._inbox.progress(), metrics=self._inbox.metrics())

    def samples(self) -> list[Sample]:
        return self._inbox.samples() if self._leads else []

    def _at_work(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.is_accounted_for]

    def _note(self, fault: Fault) -> None:
        progress = self._inbox.progress()
        self.faults.append(replace(fault, iteration=progress.iteration if progress else None))

    def _terminate(self) -> None:
        for worker in self._at_work():
            worker.is_accounted_for = True
            # It has failed, and is slow to exit: a logger uploads, or a collective waits.
            if not self._is_stopping and autopsy.ends_in_a_traceback(output := worker.program.last_output(0)):
                self._note(autopsy.fault_of(worker.name, worker.rank, 1, output))
        self._has_leftovers = any([worker.program.stop() for worker in self._workers])  # noqa: C419  Each is told.

    def _patience(self) -> float:
        """After this much silence a stall is a fault, unjudged: pods that never report never agree that it is one.

        If a peer was cut off, that was before the next report was due, and by now the agents have given it up.
        """
        limit = seconds_in(self._policy.stall_timeout)
        return self._longest_gap + max(limit, LEAST_SILENCE_SECONDS) + SECONDS_TO_EXPLAIN if self._has_judge else limit

    def _unexamined_stall(self) -> Stall:
        """A stack costs the worker its life, so it has to wait for the verdict. This is dated to yield to it."""
        message = f"no call of kubetrain.report for {self._policy.stall_timeout} (failurePolicy.stallTimeout)."
        progress, later = self._inbox.progress(), time.time() + self._patience() - self._quiet + _SECONDS_TO_END
        fault = Fault(reason=STALLED, message=message, iteration=progress.iteration if progress else None, time=later)
        return Stall(fault=fault, is_waiting=True)

    def _examine_stall(self) -> None:
        """Abort the workers for their stacks. One that is not waiting for the others is dated back, as the cause."""
        limit, workers = self._policy.stall_timeout, self._at_work()
        ranks = [worker.program.abort(self._inbox.reporters) for worker in workers]
        for worker, reporter in zip(workers, ranks, strict=True):
            worker.is_accounted_for = True
            rank = worker.rank if reporter is None else reporter
            stack = autopsy.aborted_stack(worker.program.last_output(1.0 if worker is workers[0] else 0.2))
            is_stuck = bool(stack) and not is_waiting_in(stack[-1])
            who = worker.name if rank is None else f"rank {rank}"
            state = "is stuck" if is_stuck else "waits for the others" if stack else "gives no stack"
            headline = f"no call of kubetrain.report for {limit} (failurePolicy.stallTimeout): {who} {state}."
            since = time.time() - (seconds_in(limit) + SECONDS_TO_EXPLAIN if is_stuck else 0)
            self._note(Fault(reason=STALLED, message=autopsy.message_of(headline, stack), rank=rank, time=since))
            worker.program.kill()
