"""A task's workers in one round, as their agent sees them."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from kubetrain.agent.crew import Crew, Round
from kubetrain.agent.messages import Stall
from kubetrain.agent.stacks import stacks_of
from kubetrain.agent.watchdog import Watchdog, Watched
from kubetrain.api.enums import TrainerState
from kubetrain.api.faults import fault_of_exit
from kubetrain.api.heartbeat import MISCONFIGURED, STALLED, Fault, Heartbeat
from kubetrain.api.link import METRICS, SIGNALLED, Pulse, Stage
from kubetrain.api.metrics import Sample
from kubetrain.api.processes import SECONDS_TO_EXPLAIN, is_alive, is_stopped
from kubetrain.api.spec.lifecycle import FailurePolicy, seconds_in

_NO_EXIT_CODE = 255
"""What multiprocessing says of all its workers once the warm parent has died, even of those that live."""

_SECONDS_TO_DIE = 120.0
_SECONDS_TO_HAND_ON = 30.0
"""How long a survivor may show no sign of life, unless `stallTimeout` is less."""


@dataclass
class _Worker:
    watched: Watched
    process: Any
    line: Any
    tether: Any  # The worker is killed when this closes, as it does however the agent ends.
    beat: Heartbeat = field(default_factory=Heartbeat)
    samples: list[Sample] = field(default_factory=list)
    has_ended: bool = False
    condemned_at: float | None = None
    last_seen: tuple[int, float] = (-1, 0.0)
    """After the round was broken off: its ticks, and when they last changed."""

    def exit_code(self) -> int | None:
        code: int | None = self.process.exitcode
        return None if code == _NO_EXIT_CODE and is_alive(self.watched.pid) else code

    def send(self, number: int) -> None:
        if self.exit_code() is None:
            with contextlib.suppress(OSError):
                os.kill(self.watched.pid, number)

    def condemn(self) -> None:
        """It leads a process group, so what it has started goes with it."""
        self.condemned_at = self.condemned_at or time.monotonic()
        self.send(signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.killpg(self.watched.pid, signal.SIGKILL)


class Workers(Crew):
    def __init__(self, round: Round, store: socket.socket | None, fork: Callable[..., Any], watchdog: Watchdog) -> None:
        super().__init__()
        self._workers: list[_Worker] = []
        self._watchdog, self._is_broken_off = watchdog, False
        watchdog.reset()
        for seat in round.seats:
            pulse_file, stack_file = (round.folder / f"{name}-{seat.local_rank}" for name in ("pulse", "stack"))
            pulse_file.unlink(missing_ok=True)
            pulse, (ours, theirs) = Pulse().share(pulse_file), multiprocessing.Pipe()
            their_tether, tether = multiprocessing.Pipe(duplex=False)
            with theirs, their_tether:
                hosted = None if seat.rank else store
                process = fork("main", round, seat, pulse_file, stack_file, theirs, their_tether, hosted)
            _never_wait_long_on(ours)
            self._workers.append(_Worker(Watched(seat.rank, process.pid, pulse, stack_file), process, ours, tether))

    def waitables(self) -> list[Any]:
        running = self._running()
        lines = [each.line for each in running if not each.line.closed]
        return lines + [each.process.sentinel for each in running if each.process.exitcode != _NO_EXIT_CODE]

    def poll(self, policy: FailurePolicy) -> Stall | None:
        for worker in self._running():
            exit_code = worker.exit_code()  # Read first, so that no last message is missed.
            self._receive(worker)
            if exit_code is not None:
                self._note_end(worker, exit_code)
            elif self._is_broken_off:
                self._bound(worker, min(seconds_in(policy.stall_timeout), _SECONDS_TO_HAND_ON))
            elif worker.beat.state is TrainerState.FINISHED and is_stopped(worker.watched.pid):
                worker.send(signal.SIGCONT)
        if self._is_broken_off:
            return None
        at_work = [each.watched for each in self._running() if each.beat.state is not TrainerState.FINISHED]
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
        for worker in self._running():
            worker.send(signal.SIGTERM)

    def break_off(self, cause: Fault | None) -> None:
        self._is_broken_off = True
        for worker in self._running():
            is_stuck = cause and cause.reason == STALLED and cause.rank == worker.watched.rank
            has_more_to_say = worker.beat.fault or (cause and cause.reason == MISCONFIGURED)
            if is_stuck or (worker.watched.pulse.stage is Stage.STARTING and not has_more_to_say):
                worker.condemn()
            else:
                with contextlib.suppress(OSError):
                    worker.line.send_bytes(b"")

    def kill(self) -> None:
        for worker in self._running():
            worker.condemn()
            worker.process.join(SECONDS_TO_EXPLAIN)
        for worker in self._workers:
            worker.line.close()
            worker.tether.close()

    def heartbeat(self) -> Heartbeat:
        return self._workers[0].beat

    def samples(self) -> list[Sample]:
        return [sample for worker in self._workers for sample in worker.samples]

    def looks(self) -> list[tuple[int, int]]:
        return [worker.watched.pulse.stack_samples for worker in self._running()]

    def _running(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.has_ended]

    def _bound(self, worker: _Worker, patience: float) -> None:
        pulse, now = worker.watched.pulse, time.monotonic()
        if pulse.ticks != worker.last_seen[0]:
            worker.last_seen = pulse.ticks, now
        # One that is starting has nothing to hand on, but may have something to say and a claim to give up.
        allowed = SECONDS_TO_EXPLAIN if pulse.stage is Stage.STARTING else patience
        if worker.condemned_at and now - worker.condemned_at > _SECONDS_TO_DIE:
            raise TimeoutError(f"rank {worker.watched.rank} cannot be killed. Check its node's driver and volumes.")
        if is_stopped(worker.watched.pid):
            worker.condemn()
        elif now - worker.last_seen[1] > allowed and not worker.condemned_at:
            [stack] = stacks_of({worker.watched.pid: worker.watched.stack_file}).values()
            said = f"kubetrain: rank {worker.watched.rank} has not left its round in {allowed:.0f} s, and is killed in:"
            print(said, *stack[7::-1], sep="\n", file=sys.stderr)
            worker.condemn()

    def _receive(self, worker: _Worker) -> None:
        try:
            while not worker.line.closed and worker.line.poll():
                message = worker.line.recv_bytes()
                if message[:1] == METRICS:
                    worker.samples = json.loads(message[1:])
                elif message[:1] == SIGNALLED:
                    self.was_signalled = True
                elif beat := Heartbeat.parse(message[1:]):
                    if beat.fault and not worker.beat.fault:
                        self.faults.append(replace(beat.fault, iteration=worker.watched.pulse.iteration))
                    # A last word says nothing of progress, which still stands.
                    known = beat if beat.progress or beat.state is TrainerState.RUNNING else worker.beat
                    worker.beat = replace(known, state=beat.state, fault=worker.beat.fault or beat.fault)
        except (OSError, EOFError):
            worker.line.close()

    def _note_end(self, worker: _Worker, exit_code: int) -> None:
        is_explained = worker.condemned_at or worker.beat.state in (TrainerState.FINISHED, TrainerState.INTERRUPTED)
        worker.condemn()
        worker.has_ended = True
        if exit_code == -signal.SIGTERM:  # Before training there is nothing to save, so SIGTERM simply ends a worker.
            self.was_signalled = True
            self.break_off(None)
        elif not is_explained:
            rank, iteration = worker.watched.rank, worker.watched.pulse.iteration
            fault = fault_of_exit(f"rank {rank}", exit_code, " before it had finished.", rank=rank)
            self.faults.append(replace(fault, iteration=iteration))


def _never_wait_long_on(line: Any) -> None:
    """A worker can freeze in the middle of a message."""
    with socket.socket(fileno=os.dup(line.fileno())) as same:
        same.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(SECONDS_TO_EXPLAIN), 0))
