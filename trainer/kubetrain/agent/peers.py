"""An agent's dealings with the others of its generation: one leads, and the rest call it and follow.

A peer is silent when its *kernel* has acknowledged nothing for a few seconds, and something is sent each second. A busy
or a frozen agent's kernel still does, so that one is given up only after `stallTimeout`.
"""

import json
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar

from kubetrain.agent.gate import Gate, peer_address
from kubetrain.agent.joining import Credentials, ask_to_join
from kubetrain.agent.rounds import Coordinator, Decision, Report, RoundAction
from kubetrain.agent.watchdog import straggler_warning
from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.codec import decode, encode
from kubetrain.api.errors import FieldError
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.rendezvous import listen
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import seconds_in

T = TypeVar("T")

_MOST_BYTES = 2**20
_KEEP_ALIVE_SECONDS = 1.0
_UNACKNOWLEDGED_SECONDS = 4.0
LEAST_SILENCE_SECONDS = 5.0
_DIAL_SECONDS = 1.0
_REDIAL_SECONDS = 0.05


class PeerLink(Generic[T]):
    """Over this, each of two agents keeps the other told of its latest message, in lines of JSON. It never blocks."""

    def __init__(self, connection: socket.socket, kind: type[T], spec: Spec) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A script that cannot go on without the peer would only lose its work to a short outage.
        if (spec.task or spec.is_flexible) and sys.platform == "linux":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * _UNACKNOWLEDGED_SECONDS))
        self._connection, self._kind = connection, kind
        self._unread = self._unsent = b""
        self._sent: object = None
        self._sent_at = self._heard_at = time.monotonic()
        self._latest: T | None = None
        self.is_open = True

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self.is_open = False
        self._connection.close()

    def send(self, message: object) -> None:
        now = time.monotonic()
        if message != self._sent:
            self._unsent += json.dumps(encode(message)).encode() + b"\n"
            self._sent, self._sent_at = message, now
        elif now - self._sent_at > _KEEP_ALIVE_SECONDS:
            self._unsent, self._sent_at = self._unsent + b"\n", now
        try:
            if self._unsent and self.is_open:
                self._unsent = self._unsent[self._connection.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent = b""  # `receive` finds out, after it has read the peer's last words.

    def receive(self, patience: float) -> T | None:
        """The peer's latest message. The link closes if the peer has gone, talks nonsense or has long been silent."""
        try:
            while self.is_open:
                if not (data := self._connection.recv(65536)):
                    raise ConnectionError
                *lines, self._unread = (self._unread + data).split(b"\n")
                if len(self._unread) > _MOST_BYTES:
                    raise ConnectionError
                if line := next(filter(None, reversed(lines)), None):
                    self._latest = decode(self._kind, json.loads(line), lenient=True)
                self._heard_at = time.monotonic()
        except BlockingIOError:
            if time.monotonic() - self._heard_at > max(patience, LEAST_SILENCE_SECONDS):
                self.close()
        except (OSError, ValueError, RecursionError, FieldError):
            self.close()
        return self._latest


class Leader:
    leads = True

    def __init__(self, assignment: Assignment, membership: Membership, results: Callable[[], Heartbeat]) -> None:
        self._assignment, self._membership, self._results = assignment, membership, results
        self._coordinator = Coordinator(self._open_store)
        self._arrivals: queue.SimpleQueue[tuple[int, socket.socket]] = queue.SimpleQueue()
        self._links: dict[int, PeerLink[Report]] = {}
        self._reports: list[Report | None] = []
        self._addresses = {0: str(membership.leader)}
        self._gate: Gate | None = None
        self.store: socket.socket | None = None
        """The socket on which this round's ranks meet."""

    @property
    def leader(self) -> "Leader":
        """Whoever admits the agents that call this pod."""
        return self

    @property
    def address(self) -> str:
        return self._addresses[self._assignment.replica]

    @property
    def absent(self) -> list[int]:
        reports = self._reports
        return (
            [at for at, each in enumerate(reports) if not each] if any(each and each.round for each in reports) else []
        )

    def credentials_for(self, generation: int) -> Credentials:
        return Credentials(self._assignment, self._membership)

    def expects(self, job: object, generation: object, replica: object) -> bool:
        is_ours = (job, generation) == (self._assignment.job, self._membership.generation)
        return is_ours and type(replica) is int and 0 < replica < self._membership.replicas

    def admit(self, replica: int, connection: socket.socket) -> None:
        """From the server's thread."""
        self._addresses[replica] = peer_address(connection)
        self._arrivals.put((replica, connection))

    def exchange(self, own: Report, membership: Membership) -> tuple[Decision | None, bool]:
        """The decision that stands, and whether all are in touch."""
        heard = self._hear(membership)
        self._reports = [own, *map(heard.get, range(1, membership.replicas))]
        return self._decide(membership), all(self._reports)

    def waitables(self) -> list[Any]:
        return list(self._links.values())

    def warning(self) -> str | None:
        plan = self._coordinator.decision.plan
        return straggler_warning(plan, [each.stack_samples if each else [] for each in self._reports]) if plan else None

    def close(self, *, lingers: bool = False) -> None:
        """With `lingers`, the others first get a moment to hear the last decision and hang up."""
        deadline = time.monotonic() + (LEAST_SILENCE_SECONDS if lingers else 0)
        for link in self._links.values():
            while link.is_open and time.monotonic() < deadline:
                link.send(self._coordinator.decision)
                link.receive(LEAST_SILENCE_SECONDS)
                time.sleep(0.005)
            link.close()
        self._close_gate()

    def _hear(self, membership: Membership) -> dict[int, Report | None]:
        """By replica, for each whose link is open."""
        while not self._arrivals.empty():
            replica, connection = self._arrivals.get()
            if replica in self._links:
                self._links[replica].close()
            self._links[replica] = PeerLink(connection, Report, self._assignment.spec)
        patience = seconds_in(membership.failure_policy.stall_timeout)
        heard = {replica: link.receive(patience) for replica, link in self._links.items()}
        self._links = {replica: link for replica, link in self._links.items() if link.is_open}
        return {replica: heard[replica] for replica in self._links}

    def _decide(self, membership: Membership) -> Decision:
        decision = self._coordinator.decide(membership, self._reports, time.monotonic())
        if decision.action is RoundAction.FINISH and decision.results is None:
            decision = self._coordinator.decision = replace(decision, results=self._results())
        for link in self._links.values():
            link.send(decision)
        return decision

    def _open_store(self) -> int:
        if self.store:
            self.store.close()
        self._close_gate()
        is_guarded = self._assignment.secret_file and self._assignment.spec.task  # A script's rank 0 opens its own.
        if is_guarded and (plan := self._coordinator.decision.plan) and len(plan.replicas) == 1:
            self.store = listen("127.0.0.1")
        elif is_guarded:
            self._gate = Gate(self.address, lambda address: address in list(self._addresses.values()))
            self.store = self._gate.store
        else:
            self.store = listen(self._assignment.host)
        return int(self.store.getsockname()[1])

    def _close_gate(self) -> None:
        if self._gate:
            self._gate.close()
        self._gate = None


class Follower:
    store = leader = None
    leads = False

    def __init__(self, assignment: Assignment, membership: Membership) -> None:
        self.address, self.is_there = str(membership.leader), True
        """False from a silence until the leader next answers, if only with a refusal."""
        self._assignment, self._membership = assignment, membership
        self._link: PeerLink[Decision] | None = None
        self._closed = threading.Event()
        self._redial()

    @property
    def absent(self) -> list[int]:
        return [] if self.is_there else [0]

    def exchange(self, own: Report, membership: Membership) -> tuple[Decision | None, bool]:
        """The decision that stands, and whether the leader is in touch."""
        if (link := self._link) is None:
            return None, False
        link.send(own)
        decision = link.receive(seconds_in(membership.failure_policy.stall_timeout))
        if not link.is_open:
            self.is_there = False
            self._redial()
        return decision, link.is_open

    def waitables(self) -> list[Any]:
        return [link] if (link := self._link) else []

    def close(self, *, lingers: bool = False) -> None:
        self._closed.set()
        if self._link:
            self._link.close()

    def _redial(self) -> None:
        self._link = None
        threading.Thread(target=self._dial, name="join", daemon=True).start()

    def _dial(self) -> None:
        address = self.address, self._membership.leader_port
        while not self._closed.is_set():
            try:
                with socket.create_connection(address, _DIAL_SECONDS) as connection:
                    connection.settimeout(LEAST_SILENCE_SECONDS)  # It may have a thousand others to answer first.
                    is_admitted, self.is_there = ask_to_join(connection, self._assignment, self._membership), True
                    if is_admitted and not self._closed.is_set():
                        self._link = PeerLink(connection.dup(), Decision, self._assignment.spec)
                        return
            except OSError:
                self.is_there = False
            self._closed.wait(_REDIAL_SECONDS)
