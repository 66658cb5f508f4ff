"""One pod's part in the rounds: it starts and ends its workers as the leader decides, and reports how they fare."""

import socket
import time
from dataclasses import replace
from pathlib import Path

from kubetrain.agent.group import Launcher, Round, WorkerGroup
from kubetrain.agent.pod import count_oom_kills
from kubetrain.agent.record import PodRecord
from kubetrain.agent.rounds import Decision, Report, RoundAction, Stall, Standing
from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.heartbeat import OOM_KILLED, STALLED, Fault
from kubetrain.api.rendezvous import RoundPlan
from kubetrain.reporting import Pace

_SIGKILLED = 137


class Member:
    def __init__(self, assignment: Assignment, launcher: Launcher, folder: Path, record: PodRecord) -> None:
        self._assignment, self._launcher, self._folder, self._record = assignment, launcher, folder, record
        self.group: WorkerGroup | None = None
        self.fault: Fault | None = None
        """The first in this pod in the latest round, until the ledger has that round."""
        self.idle_since: float | None = None
        """Since when it has been waiting for the pods of its generation."""
        self._round = self._generation = self._oom_kills = 0
        self._is_broken_off = self._lost_touch = self._is_regrouping = False
        self._first_rank: int | None = None
        self._stall: Stall | None = None
        self._stack_samples, self._samples_pace = list[tuple[int, int]](), Pace(1.0)

    def poll(self, membership: Membership) -> None:
        if group := self.group:
            stall = group.poll(membership.failure_policy)
            self._stall = stall and replace(stall, fault=self._located(stall.fault))
            if group.faults:
                faults = [*map(self._located, group.faults), *filter(None, [self.fault])]
                self.fault = min(faults, key=lambda each: each.blame_order)
                self.break_off(self.fault)
            self._record.follow(group, self._generation, is_broken_off=self._is_broken_off)
            if self._samples_pace.is_due():
                self._stack_samples = group.stack_samples()

    def retire_group(self) -> None:
        """A group that has finished is kept until all have, as only then is the run known to be over."""
        if (group := self.group) and not group.is_running and (self._is_broken_off or not group.has_finished):
            self._record.follow(group, self._generation, is_broken_off=True)
            group.kill()
            self.group, self.idle_since, self._stack_samples, self._stall = None, time.monotonic(), [], None

    def report(self) -> Report:
        standing = Standing.BUSY
        if self.group is None and self._launcher.is_ready:
            standing = Standing.READY
        elif self.group and self.group.has_finished and not self._is_broken_off:
            standing = Standing.FINISHED
        return Report(
            standing=standing,
            round=self._round,
            generation=self._generation,
            fault=self.fault,
            stall=self._stall,
            lost_touch=self._lost_touch or (self._is_regrouping and self.group is None),
            stack_samples=self._stack_samples,
            ledger=None if self.group else self._record.ledger,
        )

    def obey(self, decision: Decision, membership: Membership, leader: str, store: socket.socket | None) -> None:
        """`leader` is its address."""
        if decision.ledger.restarts > self._record.ledger.restarts:
            self._record.ledger = decision.ledger
            self.fault = self.fault if decision.cause else None
        plan = decision.plan or RoundPlan.in_order(membership.replicas)  # An older release's replica 0 sends none.
        stands_by = decision.action is RoundAction.WORK and self._assignment.replica not in plan.replicas
        if stands_by and self.group is None:
            self.idle_since = time.monotonic()
            if self._first_rank is not None:
                self._first_rank = None
                self._launcher.forget()
                self._record.change_ranks()
        if decision.round > self._round and self.group is None:
            self._round, self._generation = decision.round, membership.generation
            self.fault, self._is_broken_off, self._lost_touch, self._is_regrouping = None, False, False, False
            if decision.action is RoundAction.WORK and not stands_by:
                self._start(plan, membership, "127.0.0.1" if len(plan.replicas) == 1 else leader, decision, store)
        elif decision.round > self._round:  # It has missed the end of its own.
            self.break_off(None)
        elif decision.action is RoundAction.WORK and decision.regroup and self.group and not self._is_regrouping:
            self._is_regrouping = True
            self.group.regroup(decision.regroup)
        elif decision.action is RoundAction.BREAK and self.group and not self._is_broken_off:
            if decision.cause and decision.cause.reason == STALLED:
                self.fault = decision.cause  # Only the leader knew. Now it is not lost with it.
            self.break_off(decision.cause)

    def lose_touch(self) -> None:
        self._lost_touch = True
        self.break_off(None)

    def break_off(self, cause: Fault | None) -> None:
        if self.group and not self._is_broken_off:
            self._is_broken_off = True
            self.group.break_off(cause)

    def _located(self, fault: Fault) -> Fault:
        # Under `kubetrain run`, which assigns no port, the count would be that of the whole machine.
        if fault.exit_code == _SIGKILLED and self._assignment.port and count_oom_kills() > self._oom_kills:
            fault = replace(fault, reason=OOM_KILLED, message=f"the pod ran out of memory: {fault.message}")
        return fault if fault.rank is None else replace(fault, replica=self._assignment.replica)

    def _start(
        self, plan: RoundPlan, membership: Membership, host: str, decision: Decision, store: socket.socket | None
    ) -> None:
        assignment, ledger = self._assignment, self._record.ledger
        ranks = plan.ranks_of(assignment.replica, assignment.spec.device_count, host, decision.store_port)
        checkpoint = beat.checkpoint if (beat := self._record.heartbeat).progress else assignment.checkpoint
        round = Round(assignment, membership, ledger, ranks, self._folder, checkpoint, decision.round, plan)
        if self._first_rank != ranks[0].rank:
            self._first_rank = ranks[0].rank
            self._record.change_ranks()
        self._record.begin_round()
        self._oom_kills = count_oom_kills()
        try:
            self.group = self._launcher.start(round, store)
        finally:
            if store:
                store.close()
        self.idle_since = None
