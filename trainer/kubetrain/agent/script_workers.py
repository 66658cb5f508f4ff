"""A script's ranks in one round. Each is offered a link to the agent, which it takes up if it opens a session.

While it is in a session, a rank is watched and broken off like a task's worker. Before and after, it is any program.
"""

import contextlib
import math
import pickle
import socket
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from kubetrain.agent.group import COPIES_FOLDER, Round
from kubetrain.agent.links import LinkedWorker, terms_of
from kubetrain.agent.memory import PodMemory
from kubetrain.agent.programs import Program, Programs, Start
from kubetrain.agent.rounds import Regrouping, Stall
from kubetrain.agent.watchdog import Watchdog
from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import PEER_LOST, STALLED, Fault, Heartbeat
from kubetrain.api.link import BREAK_OUT, LINK_VARIABLE, REGROUP, SAVE_AND_REGROUP, LinkOffer
from kubetrain.api.metrics import Sample
from kubetrain.api.processes import SECONDS_TO_EXPLAIN
from kubetrain.api.rendezvous import RankInfo
from kubetrain.api.spec.lifecycle import FailurePolicy


class _ScriptWorker(LinkedWorker, Program):
    rank: int

    def __init__(self, round: Round, info: RankInfo, address: str) -> None:
        super().__init__(f"rank {info.rank}", info.rank)
        self.prepare_link(round, info)
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(address)
        self.listener.listen()
        self.listener.setblocking(False)
        self._left_at = math.inf

    @property
    def has_explained(self) -> bool:
        return self.beat.state is TrainerState.INTERRUPTED

    def due_to_stop(self, as_any_program: float) -> float:
        """When it gets SIGTERM after the round was broken off. The cause has a moment to print its traceback."""
        if self.is_in_session or self.has_explained:
            is_cause = self.beat.fault and self.beat.fault.reason != PEER_LOST
            return self._left_at + (SECONDS_TO_EXPLAIN if is_cause else 0.0)
        return as_any_program

    def receive(self) -> list[Fault]:
        with contextlib.suppress(BlockingIOError):
            if not self.pipe:
                connection, _ = self.listener.accept()
                connection.setblocking(True)
                self.link(Connection(connection.detach()))
        faults = super().receive()
        self._left_at = math.inf if self.is_in_session or not self.pipe else min(self._left_at, time.monotonic())
        return faults


class ScriptWorkers(Programs):
    def __init__(
        self, round: Round, watchdog: Watchdog, memory: PodMemory, reserved: socket.socket | None, hints: list[str]
    ) -> None:
        super().__init__(leads=round.ranks[0].rank == 0, reserved=reserved)
        self._round, self._watchdog, self._memory, self._hints = round, watchdog, memory, hints
        self._ranks: list[_ScriptWorker] = []
        watchdog.reset()

    def add_rank(self, info: RankInfo, start: Start, variables: dict[str, str]) -> None:
        round, address = self._round, f"{self._reports.path}-link-{info.local_rank}"
        worker, file = _ScriptWorker(round, info, address), round.folder / f"link-{info.local_rank}"
        terms = terms_of(round, info, self._memory.paths[info.local_rank])
        places = round.folder, round.folder / COPIES_FOLDER, worker.pulse_file, worker.stack_file
        offer = LinkOffer(info, address, *places, round.assignment.spec.checkpoint, terms)
        file.write_bytes(pickle.dumps(offer))
        self.add(worker, start, {**variables, LINK_VARIABLE: str(file)})
        self._ranks.append(worker)

    def waitables(self) -> list[Any]:
        alive = [each for each in self._ranks if each.exit_code is None]
        links = [each for worker in alive for each in (worker.open_pipes if worker.pipe else [worker.listener])]
        return super().waitables() + links

    def poll(self, policy: FailurePolicy) -> Stall | None:
        for worker in self._ranks:
            has_exited = worker.exit_code is not None  # Read first, so that no last message is missed.
            self.faults += worker.receive()
            self.was_signalled |= worker.was_signalled
            worker.is_in_session &= not has_exited
            if has_exited and worker.killed_at:
                worker.is_accounted_for = True
            elif self._is_broken_off and worker.is_in_session:
                worker.bound(policy)
        if in_session := self._in_session():
            self._quiet = 0.0  # Their reports do not come this way, and their pulses are watched instead.
        stall = super().poll(policy)
        if self._is_broken_off or not in_session:
            return stall
        stall = self._watchdog.check(in_session, policy)
        self.faults += filter(None, [self._watchdog.frozen])
        return stall

    def break_off(self, cause: Fault | None) -> None:
        super().break_off(cause)
        self._job_has_stalled &= not self._in_session()
        for worker in self._in_session():
            if cause and cause.reason == STALLED and cause.rank == worker.rank:
                worker.kill()
            else:
                worker.tell(BREAK_OUT)

    def regroup(self, how: Regrouping) -> None:
        if self._in_session() != self._ranks:
            self.break_off(None)
        for worker in self._in_session():
            worker.tell(REGROUP if how is Regrouping.KEEP else SAVE_AND_REGROUP)

    def kill(self) -> None:
        super().kill()
        for worker in self._ranks:
            worker.listener.close()
            for pipe in worker.open_pipes:
                pipe.close()

    def heartbeat(self) -> Heartbeat:
        reported, beat = super().heartbeat(), self._ranks[0].beat
        warnings = [*self._hints, *self._reports.warnings, *beat.warnings]
        if not beat.progress:
            return replace(reported, warnings=warnings)
        metrics = beat.metrics if self._in_session() else beat.metrics | reported.metrics
        return replace(beat, state=reported.state, fault=None, metrics=metrics, warnings=warnings)

    def samples(self) -> list[Sample]:
        """For each series, a session's word counts."""
        samples = [*super().samples(), *(sample for worker in self._ranks for sample in worker.samples)]
        return list({(name, *labels): (name, labels, value) for name, labels, value in samples}.values())

    def stack_samples(self) -> list[tuple[int, int]]:
        return [worker.pulse.stack_samples for worker in self._in_session()]

    def _in_session(self) -> list[_ScriptWorker]:
        return [worker for worker in self._ranks if worker.is_in_session]

    def _due_to_stop(self, now: float) -> list[Program]:
        if self._is_stopping or not self._is_broken_off:
            return super()._due_to_stop(now)
        return [worker for worker in self._ranks if now >= worker.due_to_stop(self._stop_at)]
