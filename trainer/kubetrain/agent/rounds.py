"""How a job's agents find each other: each asks replica 0, which answers once all have asked."""

import http.client
import json
import threading

from kubetrain.api.assignment import Assignment, Membership

_TIMEOUT_SECONDS = 2.0


class Refused(Exception):
    """The asker belongs to another job or another generation."""


class Gathering:
    """Replica 0's side."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._lock = threading.Lock()
        self._membership: Membership | None = None
        self._store_port = 0
        self._present: set[int] = set()

    def open(self, membership: Membership, store_port: int) -> int | None:
        """The store's port, once all are present."""
        with self._lock:
            if membership != self._membership:
                self._membership, self._store_port, self._present = membership, store_port, {0}
            return store_port if len(self._present) == membership.replicas else None

    def join(self, job: object, generation: object, replica: object) -> int | None:
        with self._lock:
            membership = self._membership
            if job != self._job:
                raise Refused("this pod belongs to another job")
            if membership is None:
                return None
            if generation != membership.generation or type(replica) is not int or not 0 < replica < membership.replicas:
                raise Refused(f"not a member of generation {membership.generation}")
            self._present.add(replica)
            return self._store_port if len(self._present) == membership.replicas else None


def ask_to_join(assignment: Assignment, membership: Membership) -> int | None:
    """The port of replica 0's store, or None if it is not time yet."""
    question = {"job": assignment.job, "generation": membership.generation, "replica": assignment.replica}
    # Not urllib, which would send this through the user's HTTP proxy.
    connection = http.client.HTTPConnection(str(membership.leader), membership.leader_port, timeout=_TIMEOUT_SECONDS)
    try:
        connection.request("POST", "/join", json.dumps(question))
        port = json.loads(connection.getresponse().read(1024))["storePort"]
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
        return None
    finally:
        connection.close()
    return port if isinstance(port, int) else None
