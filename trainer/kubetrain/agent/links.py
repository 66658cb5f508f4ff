"""The agent's end of its link to a worker, whether that runs a task or a script's session."""

import contextlib
import json
import os
import socket
import struct
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kubetrain.agent.group import RESCUE_FOLDER, Round
from kubetrain.agent.watchdog import stacks_of
from kubetrain.api.enums import TrainerState
from kubetrain.api.faults import restarts_left
from kubetrain.api.heartbeat import OOM_KILLED, Fault, Heartbeat
from kubetrain.api.link import JOINED, LEFT, METRICS, SIGNALLED, Pulse, Stage
from kubetrain.api.metrics import Sample
from kubetrain.api.processes import SECONDS_TO_EXPLAIN, Child, is_stopped
from kubetrain.api.rendezvous import RankInfo
from kubetrain.api.spec.lifecycle import FailurePolicy, seconds_in
from kubetrain.state.lock import Holder, holder_for
from kubetrain.state.sides import Side, pod_name

NCCL_DEFAULTS = {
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


class LinkedWorker(Child):
    pipe: Connection | None = None
    is_in_session = was_signalled = False
    killed_at: float | None = None

    def prepare_link(self, round: Round, rank: RankInfo) -> None:
        """Before the process starts."""
        self.pulse_file, self.stack_file = (round.folder / f"{name}-{rank.local_rank}" for name in ("pulse", "stack"))
        self.pulse_file.unlink(missing_ok=True)
        self.rank, self.pulse = rank.rank, Pulse().share(self.pulse_file)
        self.beat, self.samples = Heartbeat(), list[Sample]()
        self._last_seen = -1, 0.0
        """After the round was broken off: its ticks, and when they last changed."""

    def link(self, pipe: Connection) -> None:
        self.pipe = pipe
        with socket.socket(fileno=os.dup(pipe.fileno())) as same:  # A worker can freeze in mid-message.
            same.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(SECONDS_TO_EXPLAIN), 0))

    @property
    def open_pipes(self) -> list[Connection]:
        return [self.pipe] if self.pipe and not self.pipe.closed else []

    def tell(self, message: bytes) -> None:
        for pipe in self.open_pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(message)

    def receive(self) -> list[Fault]:
        """Take in what it has said. Returns its fault, if that is news."""
        had_fault = self.beat.fault
        for pipe in self.open_pipes:
            try:
                while pipe.poll():
                    self._hear(pipe.recv_bytes())
            except (OSError, EOFError):
                pipe.close()
        return [replace(self.beat.fault, iteration=self.pulse.iteration)] if self.beat.fault and not had_fault else []

    def bound(self, policy: FailurePolicy) -> None:
        """After its round was broken off: kill it, unless it is still handing on."""
        pulse, now = self.pulse, time.monotonic()
        if pulse.ticks != self._last_seen[0]:
            self._last_seen = pulse.ticks, now
        patience = min(seconds_in(policy.stall_timeout), _SECONDS_TO_HAND_ON)
        # One that is starting has nothing to hand on, but may have something to say and a claim to give up.
        allowed = SECONDS_TO_EXPLAIN if pulse.stage is Stage.STARTING else patience
        if self.killed_at and now - self.killed_at > _SECONDS_TO_DIE:
            raise TimeoutError(f"rank {self.rank} cannot be killed. Check its node's driver and volumes.")
        if is_stopped(self.pid):
            self.kill()
        elif now - self._last_seen[1] > allowed and not self.killed_at:
            [stack] = stacks_of([self]).values()
            said = f"kubetrain: rank {self.rank} has not left its round in {allowed:.0f} s, and is killed in:"
            print(said, *stack[7::-1], sep="\n", file=sys.stderr)
            self.kill()

    def kill(self) -> None:
        self.killed_at = self.killed_at or time.monotonic()
        super().kill()

    def _hear(self, message: bytes) -> None:
        kind = message[:1]
        if kind == METRICS:
            self.samples = json.loads(message[1:])
        elif kind == SIGNALLED:
            self.was_signalled = True
        elif kind in (JOINED, LEFT):
            self.is_in_session = kind == JOINED
        elif beat := Heartbeat.parse(message[1:]):
            # A last word says nothing of progress, which still stands.
            known = beat if beat.progress or beat.state is TrainerState.RUNNING else self.beat
            fault, warnings = self.beat.fault or beat.fault, beat.warnings or known.warnings
            self.beat = replace(known, state=beat.state, fault=fault, warnings=warnings)


def terms_of(round: Round, info: RankInfo, slots: list[Path]) -> dict[str, Any]:
    """The arguments of the worker's `AgentLink`, but for its pipe."""
    assignment, membership, policy = round.assignment, round.membership, round.membership.failure_policy
    return {
        "has_peers": info.groups * info.local_size > 1,
        "name": assignment.name,
        "namespace": assignment.namespace,
        "holder": holder_in(round),
        "side": _side_of(round),
        "full_size": membership.replicas * info.local_size if assignment.spec.min_replicas else None,
        "policy": policy,
        "ledger": round.ledger,
        "may_restart": restarts_left(policy, membership.counted_restarts + round.ledger.counted) > 0,
        "rescue_folder": round.folder / RESCUE_FOLDER if policy.rescue else None,
        "slots": [each for each in slots if policy.rescue and os.access(each, os.W_OK)],
        "has_run_out_of_memory": bool(membership.has_run_out_of_memory)
        or any(each.reason == OOM_KILLED for each in round.ledger.faults),
        "checkpoint": round.checkpoint,
        "grace_seconds": assignment.spec.termination_grace_period_seconds,
    }


def holder_in(round: Round) -> Holder:
    """A flexible job's round outlasts its generation, and must not be outranked by a pod that has left it."""
    holder = holder_for(round.assignment, round.membership.generation)
    generation = round.plan.generation if round.plan else None
    return replace(holder, generation=generation, round=round.number) if generation else holder


def _side_of(round: Round) -> Side | None:
    if not (round.assignment.spec.is_flexible and round.plan):
        return None
    pods = {replica: pod_name(replica, made_in) for replica, made_in in enumerate(round.membership.roster) if made_in}
    lists = round.plan.replicas, round.plan.side, pods
    return Side(round.assignment.job, *(frozenset(pods[each] for each in pods.keys() & listed) for listed in lists))
