"""An agent's dealings with the others of its generation: replica 0 leads, and the rest call it and follow."""

import contextlib
import json
import queue
import socket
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
from kubetrain.api.spec.lifecycle import seconds_in

T = TypeVar("T")

_MOST_BYTES = 2**20
_KEEP_ALIVE_SECONDS = 1.0
LEAST_SILENCE_SECONDS = 5.0
_DIAL_SECONDS = 1.0
_REDIAL_SECONDS = 0.05


class PeerLink(Generic[T]):
    """Over this, each of two agents keeps the other told of its latest message, in lines of JSON. It never blocks."""

    def __init__(self, connection: socket.socket, kind: type[T]) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
    def __init__(self, assignment: Assignment, membership: Membership, results: Callable[[], Heartbeat]) -> None:
        self._assignment, self._membership, self._results = assignment, membership, results
        self._coordinator = Coordinator(self._open_store)
        self._arrivals: queue.SimpleQueue[tuple[int, socket.socket]] = queue.SimpleQueue()
        self._links: dict[int, PeerLink[Report]] = {}
        self._reports: list[Report | None] = []
        self._addresses = {0: str(membership.leader)}
        self._gate: Gate | None = None
        self.credentials = Credentials(assignment, membership)
        self.store: socket.socket | None = None
        """The socket on which this round's ranks meet."""

    def expects(self, job: object, generation: object, replica: object) -> bool:
        is_ours = (job, generation) == (self._assignment.job, self._membership.generation)
        return is_ours and type(replica) is int and 0 < replica < self._membership.replicas

    def admit(self, replica: int, connection: socket.socket) -> None:
        """From the server's thread."""
        self._addresses[replica] = peer_address(connection)
        self._arrivals.put((replica, connection))

    def exchange(self, own: Report, membership: Membership) -> tuple[Decision | None, bool]:
        """The decision that stands, and whether all are in touch."""
        while not self._arrivals.empty():
            replica, connection = self._arrivals.get()
            if replica in self._links:
                self._links[replica].close()
            self._links[replica] = PeerLink(connection, Report)
        patience = seconds_in(membership.failure_policy.stall_timeout)
        heard = {replica: link.receive(patience) for replica, link in self._links.items()}
        self._links = {replica: link for replica, link in self._links.items() if link.is_open}
        self._reports = [own, *(heard[each] if each in self._links else None for each in range(1, membership.replicas))]
        decision = self._coordinator.decide(membership, self._reports, time.monotonic())
        if decision.action is RoundAction.FINISH and decision.results is None:
            decision = self._coordinator.decision = replace(decision, results=self._results())
        for link in self._links.values():
            link.send(decision)
        return decision, all(self._reports)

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

    def _open_store(self) -> int:
        if self.store:
            self.store.close()
        self._close_gate()
        is_guarded = self.credentials.are_required and self._assignment.spec.task  # A script's rank 0 opens its own.
        if is_guarded and self._membership.replicas == 1:
            self.store = listen("127.0.0.1")
        elif is_guarded:
            self._gate = Gate(self._addresses[0], lambda address: address in list(self._addresses.values()))
            self.store = self._gate.store
        else:
            self.store = listen(self._assignment.host)
        return int(self.store.getsockname()[1])

    def _close_gate(self) -> None:
        if self._gate:
            self._gate.close()
        self._gate = None


class Follower:
    store = None

    def __init__(self, assignment: Assignment, membership: Membership) -> None:
        self._address = str(membership.leader), membership.leader_port
        self._assignment, self._membership = assignment, membership
        self._link: PeerLink[Decision] | None = None
        self._closed = threading.Event()
        self._redial()

    def exchange(self, own: Report, membership: Membership) -> tuple[Decision | None, bool]:
        """The decision that stands, and whether replica 0 is in touch."""
        if (link := self._link) is None:
            return None, False
        link.send(own)
        decision = link.receive(seconds_in(membership.failure_policy.stall_timeout))
        if not link.is_open:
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
        while not self._closed.is_set():
            with contextlib.suppress(OSError), socket.create_connection(self._address, _DIAL_SECONDS) as connection:
                connection.settimeout(LEAST_SILENCE_SECONDS)  # Replica 0 may have a thousand others to answer first.
                if ask_to_join(connection, self._assignment, self._membership) and not self._closed.is_set():
                    self._link = PeerLink(connection.dup(), Decision)
                    return
            self._closed.wait(_REDIAL_SECONDS)
