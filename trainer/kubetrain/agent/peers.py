"""An agent's dealings with the others of its generation: replica 0 leads, and the rest call it and follow."""

import contextlib
import json
import queue
import socket
import threading
import time
from typing import Any

from kubetrain.agent.coordinator import Coordinator
from kubetrain.agent.link import LEAST_SILENCE_SECONDS, Link
from kubetrain.agent.messages import Order, Report
from kubetrain.agent.stragglers import straggler_warning
from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.rendezvous import listen
from kubetrain.api.spec.lifecycle import seconds_in

_DIAL_SECONDS = 1.0
_REDIAL_SECONDS = 0.05


class Leader:
    def __init__(self, assignment: Assignment, membership: Membership) -> None:
        self._assignment, self._membership = assignment, membership
        self._coordinator = Coordinator(self._open_store)
        self._arrivals: queue.SimpleQueue[tuple[int, socket.socket]] = queue.SimpleQueue()
        self._links: dict[int, Link[Report]] = {}
        self._reports: list[Report | None] = []
        self.store: socket.socket | None = None
        """The socket on which this round's ranks meet."""

    def expects(self, job: object, generation: object, replica: object) -> bool:
        is_ours = (job, generation) == (self._assignment.job, self._membership.generation)
        return is_ours and type(replica) is int and 0 < replica < self._membership.replicas

    def admit(self, replica: int, connection: socket.socket) -> None:
        """From the server's thread."""
        self._arrivals.put((replica, connection))

    def exchange(self, own: Report, membership: Membership) -> tuple[Order | None, bool]:
        """The order that stands, and whether all are in touch."""
        while not self._arrivals.empty():
            replica, connection = self._arrivals.get()
            if replica in self._links:
                self._links[replica].close()
            self._links[replica] = Link(connection, Report)
        patience = seconds_in(membership.failure_policy.stall_timeout)
        heard = {replica: link.receive(patience) for replica, link in self._links.items()}
        self._links = {replica: link for replica, link in self._links.items() if link.is_open}
        self._reports = [own, *(heard[each] if each in self._links else None for each in range(1, membership.replicas))]
        order = self._coordinator.decide(membership, self._reports, time.monotonic())
        for link in self._links.values():
            link.send(order)
        return order, all(self._reports)

    def waitables(self) -> list[Any]:
        return list(self._links.values())

    def warning(self) -> str | None:
        return straggler_warning([each.looks if each else [] for each in self._reports])

    def close(self, *, lingers: bool = False) -> None:
        """With `lingers`, the others first get a moment to hear the last order and hang up."""
        deadline = time.monotonic() + (LEAST_SILENCE_SECONDS if lingers else 0)
        for link in self._links.values():
            while link.is_open and time.monotonic() < deadline:
                link.send(self._coordinator.order)
                link.receive(LEAST_SILENCE_SECONDS)
                time.sleep(0.005)
            link.close()

    def _open_store(self) -> int:
        if self.store:
            self.store.close()
        self.store = listen(self._assignment.host)
        return int(self.store.getsockname()[1])


class Follower:
    store = None

    def __init__(self, assignment: Assignment, membership: Membership) -> None:
        self._address = str(membership.leader), membership.leader_port
        body = json.dumps({"job": assignment.job, "generation": membership.generation, "replica": assignment.replica})
        self._request = f"POST /join HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        self._link: Link[Order] | None = None
        self._closed = threading.Event()
        self._redial()

    def exchange(self, own: Report, membership: Membership) -> tuple[Order | None, bool]:
        """The order that stands, and whether replica 0 is in touch."""
        if (link := self._link) is None:
            return None, False
        link.send(own)
        order = link.receive(seconds_in(membership.failure_policy.stall_timeout))
        if not link.is_open:
            self._redial()
        return order, link.is_open

    def waitables(self) -> list[Any]:
        return [link] if (link := self._link) else []

    def warning(self) -> None:
        return None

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
                connection.sendall(self._request)
                head = b""
                # Byte by byte, as the first order follows at once.
                while not head.endswith(b"\r\n\r\n") and len(head) < 1024 and (byte := connection.recv(1)):
                    head += byte
                if head.split()[1:2] == [b"200"] and not self._closed.is_set():
                    self._link = Link(connection.dup(), Order)
                    return
            self._closed.wait(_REDIAL_SECONDS)
