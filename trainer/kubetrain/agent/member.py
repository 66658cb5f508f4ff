"""One pod's part in the rounds: it starts and ends crews as it is ordered to, and reports how they fare."""

import socket
import time
from pathlib import Path

from kubetrain.agent.crew import Crew, Launcher, Round
from kubetrain.agent.messages import Action, Order, Report, Stall, Standing
from kubetrain.agent.record import Record
from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.heartbeat import STALLED, Fault
from kubetrain.api.rendezvous import RankInfo
from kubetrain.reporting import Pace


class Member:
    def __init__(self, assignment: Assignment, launcher: Launcher, folder: Path, record: Record) -> None:
        self._assignment, self._launcher, self._folder, self._record = assignment, launcher, folder, record
        self.crew: Crew | None = None
        self.fault: Fault | None = None
        """The first in this pod in the latest round, until the ledger has that round."""
        self.idle_since: float | None = None
        """Since when it has been waiting for the pods of its generation."""
        self._round = self._generation = 0
        self._is_broken_off = self._lost_touch = False
        self._stall: Stall | None = None
        self._looks, self._looks_pace = list[tuple[int, int]](), Pace(1.0)

    def poll(self, membership: Membership) -> None:
        if crew := self.crew:
            self._stall = crew.poll(membership.failure_policy)
            if crew.faults:
                self.fault = min([*crew.faults, *filter(None, [self.fault])], key=lambda each: each.blame_order)
                self.break_off(self.fault)
            self._record.follow(crew, self._generation, is_broken_off=self._is_broken_off)
            if self._looks_pace.is_due():
                self._looks = crew.looks()

    def retire_crew(self) -> None:
        """A crew that has finished is kept until all have, as only then is the run known to be over."""
        if (crew := self.crew) and not crew.is_running and (self._is_broken_off or not crew.has_finished):
            self._record.follow(crew, self._generation, is_broken_off=True)
            crew.kill()
            self.crew, self.idle_since, self._looks, self._stall = None, time.monotonic(), [], None

    def report(self) -> Report:
        standing = Standing.BUSY
        if self.crew is None and self._launcher.is_ready:
            standing = Standing.READY
        elif self.crew and self.crew.has_finished and not self._is_broken_off:
            standing = Standing.FINISHED
        return Report(
            standing=standing,
            round=self._round,
            generation=self._generation,
            fault=self.fault,
            stall=self._stall,
            lost_touch=self._lost_touch,
            looks=self._looks,
            ledger=None if self.crew else self._record.ledger,
        )

    def obey(self, order: Order, membership: Membership, store: socket.socket | None) -> None:
        if order.ledger.restarts > self._record.ledger.restarts:
            self._record.ledger = order.ledger
            self.fault = self.fault if order.cause else None
        if order.round > self._round and self.crew is None:
            self._round, self._generation = order.round, membership.generation
            self.fault, self._is_broken_off, self._lost_touch = None, False, False
            if order.action is Action.WORK:
                self._start(order, membership, store)
        elif order.action is Action.BREAK and self.crew and not self._is_broken_off:
            if order.cause and order.cause.reason == STALLED:
                self.fault = order.cause  # Only replica 0 knew. Now it is not lost with it.
            self.break_off(order.cause)

    def lose_touch(self) -> None:
        self._lost_touch = True
        self.break_off(None)

    def break_off(self, cause: Fault | None) -> None:
        if self.crew and not self._is_broken_off:
            self._is_broken_off = True
            self.crew.break_off(cause)

    def _start(self, order: Order, membership: Membership, store: socket.socket | None) -> None:
        replica, devices = self._assignment.replica, self._assignment.spec.device_count
        host = "127.0.0.1" if membership.replicas == 1 else str(membership.leader)
        seats = [
            RankInfo(replica, membership.replicas, each, devices, host, order.store_port) for each in range(devices)
        ]
        ledger = self._record.ledger
        self._record.begin_round()
        try:
            self.crew = self._launcher.start(
                Round(
                    assignment=self._assignment, membership=membership, ledger=ledger, seats=seats, folder=self._folder
                ),
                store,
            )
        finally:
            if store:
                store.close()
        self.idle_since = None
