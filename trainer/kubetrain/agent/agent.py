"""The agent's life: meet the others, run round after round, and leave a last word."""

import contextlib
import json
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from prometheus_client import generate_latest

from kubetrain.agent.crew import Launcher
from kubetrain.agent.forks import Forks
from kubetrain.agent.member import Member
from kubetrain.agent.membership import MembershipFile
from kubetrain.agent.messages import Action, Order
from kubetrain.agent.peers import Follower, Leader
from kubetrain.agent.record import Record
from kubetrain.agent.scripts import Scripts
from kubetrain.agent.server import Server
from kubetrain.api import assignment as api
from kubetrain.api.codec import decode
from kubetrain.api.enums import TrainerState
from kubetrain.api.faults import fault_from, in_a_line
from kubetrain.api.heartbeat import MAX_WARNINGS, MISCONFIGURED, PEER_LOST, Fault, Heartbeat
from kubetrain.api.metrics import registry_of
from kubetrain.api.rendezvous import listen
from kubetrain.api.spec.lifecycle import seconds_in

_POLL_SECONDS = 0.05
_SECONDS_TO_EXIT = 600.0
"""After the run has finished: long enough for a logger's last upload, but a stray thread does not hold the pod."""
_OPERATORS_LEAD_SECONDS = 240.0
"""Pods that wait too long are the operator's to release, whose clock starts later. Failing that, they leave."""


def _launcher_for(assignment: api.Assignment, folder: Path) -> Launcher:
    return Scripts() if assignment.spec.script else Forks(assignment, folder)


class Agent:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._assignment = decode(api.Assignment, json.loads((folder / api.ASSIGNMENT_FILE).read_bytes()), lenient=True)
        self._membership, self._membership_file = api.Membership(generation=0, replicas=0), MembershipFile(folder)
        self._peers: Leader | Follower | None = None
        self._record = Record()
        self._fault: Fault | None = None
        self._is_stopping = self._has_finished = False
        self._parent = os.getppid()

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
        try:
            self._serve()
            with tempfile.TemporaryDirectory(prefix="kubetrain-", dir=self._assignment.scratch) as folder:
                self._live(_launcher_for(self._assignment, Path(folder)), Path(folder))
        except Exception as error:
            if not (self._is_stopping or self._has_finished):  # A signal to the group may have taken the warm parent.
                self._fault = self._fault or fault_from(error, None)
        return self._last_word()

    def heartbeat(self) -> Heartbeat:
        beat, ledger, generation = self._record.heartbeat, self._record.ledger, self._membership.generation
        warning = self._record.warning
        is_outdated = beat.generation != generation and beat.state is TrainerState.RUNNING
        state = TrainerState.INTERRUPTED if is_outdated else beat.state
        return replace(
            beat,
            job=self._assignment.job,
            generation=generation,
            state=TrainerState.FINISHED if self._has_finished else state,
            ledger=ledger if ledger.restarts else None,
            warnings=[*beat.warnings, warning][-MAX_WARNINGS:] if warning else beat.warnings,
        )

    def _serve(self) -> None:
        listener = listen(self._assignment.host, self._assignment.port)
        self._follow_membership()
        if not self._assignment.port:
            draft = self._folder / f"{api.PORT_FILE}.draft"
            draft.write_text(str(listener.getsockname()[1]))
            draft.rename(self._folder / api.PORT_FILE)
        registry = registry_of(self._assignment.namespace, self._assignment.name, self._record.samples)
        Server(listener, self.heartbeat, lambda: generate_latest(registry), self._leader).start()

    def _leader(self) -> Leader | None:
        return peers if isinstance(peers := self._peers, Leader) else None

    def _live(self, launcher: Launcher, folder: Path) -> None:
        member = Member(self._assignment, launcher, folder, self._record)
        try:
            order = self._take_part(member)
            if self._peers:
                self._peers.close(lingers=order is not None)
            self._has_finished = order is not None and order.action is Action.FINISH
            if self._has_finished:
                self._see_out(member)
            elif order and order.cause:
                elsewhere = Fault(
                    reason=PEER_LOST, message=f"no restart is left after a fault of replica {order.replica}."
                )
                self._fault = order.cause if order.replica == self._assignment.replica else elsewhere
        finally:
            if member.crew:
                member.crew.kill()
        if not (self._has_finished or self._is_orphaned()):
            launcher.save(self._membership)

    def _take_part(self, member: Member) -> Order | None:
        """Returns the order that ends the job, or None if this pod leaves by itself."""
        has_passed_on = False
        while not self._is_orphaned():
            if self._follow_membership():
                member.lose_touch()
                member.idle_since = time.monotonic() if self._peers or member.idle_since else None
            member.poll(self._membership)
            if member.crew and not has_passed_on and (self._is_stopping or member.crew.was_signalled):
                self._is_stopping = has_passed_on = True
                member.crew.stop()
            report = member.report()
            if order := self._exchange(member):
                return order
            member.retire_crew()
            if member.crew is None and self._must_leave(member):
                return None
            if member.report() == report:
                waitables = [each for holder in (self._peers, member.crew) if holder for each in holder.waitables()]
                multiprocessing.connection.wait(waitables, _POLL_SECONDS)
        return None

    def _exchange(self, member: Member) -> Order | None:
        if self._peers is None:
            return None
        order, is_in_touch = self._peers.exchange(member.report(), self._membership)
        if order and order.action in (Action.FINISH, Action.GIVE_UP):
            return order
        if not is_in_touch:
            member.lose_touch()
        if order and (is_in_touch or self._leader()):
            if self._leader() and order.ledger.restarts > self._record.ledger.restarts and order.ledger.faults:
                print(f"kubetrain: restarting after a fault{in_a_line(order.ledger.faults[-1])}", file=sys.stderr)
            member.obey(order, self._membership, self._peers.store)
        if member.crew and member.crew.heartbeat().state is TrainerState.RUNNING:
            self._record.note_warning(self._peers.warning())
        return None

    def _must_leave(self, member: Member) -> bool:
        fault, timeout = member.fault, self._membership.failure_policy.startup_timeout
        if fault and (fault.reason == MISCONFIGURED or (self._is_stopping and fault.reason != PEER_LOST)):
            self._fault = fault
        elif member.idle_since and time.monotonic() - member.idle_since > seconds_in(timeout) + _OPERATORS_LEAD_SECONDS:
            message = f"the pods have not all met within {timeout} (failurePolicy.startupTimeout)."
            self._fault = Fault(reason=PEER_LOST, message=message, time=time.time())
        return self._is_stopping or self._fault is not None

    def _see_out(self, member: Member) -> None:
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while member.crew and member.crew.is_running and time.monotonic() < deadline and not self._is_orphaned():
            multiprocessing.connection.wait(member.crew.waitables(), _POLL_SECONDS)
            member.poll(self._membership)

    def _follow_membership(self) -> bool:
        """Returns whether the agent has other peers now."""
        if (now := self._membership_file.read_if_changed()) is None:
            return False
        before, self._membership = self._membership, now
        leads = self._assignment.replica == 0
        # Replica 0 needs its own address only for its workers, so with peers it waits for that too.
        is_usable = now.leader is not None or now.replicas == 1
        is_same = now.generation == before.generation and (
            leads or (now.leader, now.leader_port) == (before.leader, before.leader_port)
        )
        if self._peers and is_same:
            return False
        if self._peers:
            self._peers.close()
        self._peers = (Leader if leads else Follower)(self._assignment, now) if is_usable else None
        return True

    def _is_orphaned(self) -> bool:
        """`kubetrain run` was killed."""
        return os.getppid() != self._parent

    def _last_word(self) -> int:
        state = TrainerState.FINISHED if self._has_finished else TrainerState.INTERRUPTED
        beat = replace(self.heartbeat(), state=state, fault=self._fault)
        with contextlib.suppress(OSError):
            Path(self._assignment.last_word).write_bytes(beat.to_bytes(self._assignment.last_word_bytes))
        if beat.fault is None:
            return api.EXIT_FINISHED if self._has_finished else api.EXIT_INTERRUPTED
        if self._assignment.port:  # In a pod. `kubetrain run` says this itself, once.
            print(f"kubetrain: {beat.fault.reason}: {beat.fault.message}", file=sys.stderr)
        return api.EXIT_MISCONFIGURED if beat.fault.reason == MISCONFIGURED else api.EXIT_FAILED
