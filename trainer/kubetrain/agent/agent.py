"""The agent's life: join the others, run the workers, and leave a last word."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

from prometheus_client import generate_latest

from kubetrain.agent.rounds import Gathering, ask_to_join
from kubetrain.agent.server import Server
from kubetrain.agent.workers import Workers, warm_up
from kubetrain.api import assignment as api
from kubetrain.api.codec import decode
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError
from kubetrain.api.faults import fault_from
from kubetrain.api.heartbeat import MISCONFIGURED, TERMINATION_MESSAGE_BYTES, Heartbeat
from kubetrain.api.seat import Seat, listen
from kubetrain.extensions.exposition import registry_of

_POLL_SECONDS = 0.05


class Agent:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._assignment = decode(api.Assignment, json.loads((folder / api.ASSIGNMENT_FILE).read_bytes()), lenient=True)
        self._generation = 0
        self._workers = Workers(self._assignment)
        self._gathering = Gathering(self._assignment.job)
        self._is_stopping = False
        self._parent = os.getppid()

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
        try:
            self._membership()
            warm_up(self._assignment.spec.device_count)
            self._serve()
            self._train()
        except Exception as error:
            if not self._is_stopping:  # A signal to the whole group may have taken the warm parent.
                self._workers.faults.append(fault_from(error, None))
        finally:
            self._workers.kill()
        return self._last_word()

    def heartbeat(self) -> Heartbeat:
        return replace(self._workers.heartbeat(), job=self._assignment.job, generation=self._generation)

    def _serve(self) -> None:
        listener = listen(self._assignment.host, self._assignment.port)
        if not self._assignment.port:
            draft = self._folder / f"{api.PORT_FILE}.draft"
            draft.write_text(str(listener.getsockname()[1]))
            draft.rename(self._folder / api.PORT_FILE)
        registry = registry_of(self._assignment.namespace, self._assignment.name, self._workers.samples)
        Server(listener, self.heartbeat, lambda: generate_latest(registry), self._gathering).start()

    def _train(self) -> None:
        with listen(self._assignment.host) as store:
            if not (seats := self._join(store)):
                return
            self._workers.start(seats, self._generation, store)
        has_passed_on = False
        while self._workers.are_running() and not self._is_orphaned():
            if self._is_stopping and not has_passed_on:
                self._workers.stop()
                has_passed_on = True
            self._workers.listen(_POLL_SECONDS)

    def _join(self, store: socket.socket) -> list[Seat]:
        """Wait until every replica is there. How long a job may take to start is the operator's call."""
        replica, devices = self._assignment.replica, self._assignment.spec.device_count
        while not self._is_stopping and not self._is_orphaned():
            membership, port = self._membership(), None
            leader = membership and ("127.0.0.1" if membership.replicas == 1 else membership.leader)
            if membership and leader:
                if replica == 0:
                    port = self._gathering.open(membership, store.getsockname()[1])
                else:
                    port = ask_to_join(self._assignment, membership)
                if port:
                    return [Seat(replica, membership.replicas, each, devices, leader, port) for each in range(devices)]
            time.sleep(_POLL_SECONDS)
        return []

    def _membership(self) -> api.Membership | None:
        try:
            membership = decode(
                api.Membership, json.loads((self._folder / api.MEMBERSHIP_FILE).read_bytes()), lenient=True
            )
        except (OSError, ValueError, FieldError):
            return None
        self._generation = membership.generation
        return membership

    def _is_orphaned(self) -> bool:
        """`kubetrain run` was killed."""
        return os.getppid() != self._parent

    def _last_word(self) -> int:
        beat = self.heartbeat()
        if not self._workers.have_finished():
            beat = replace(beat, state=TrainerState.INTERRUPTED)
        with contextlib.suppress(OSError):
            Path(self._assignment.last_word).write_bytes(beat.to_bytes(TERMINATION_MESSAGE_BYTES))
        if beat.fault is None:
            return api.EXIT_FINISHED if beat.state is TrainerState.FINISHED else api.EXIT_INTERRUPTED
        if self._assignment.port:  # In a pod. `kubetrain run` says this itself, once.
            print(f"kubetrain: {beat.fault.reason}: {beat.fault.message}", file=sys.stderr)
        return api.EXIT_MISCONFIGURED if beat.fault.reason == MISCONFIGURED else api.EXIT_FAILED
