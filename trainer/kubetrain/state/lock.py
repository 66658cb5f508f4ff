"""The lock that gives an output one writer.

The holder is whoever's token is in the lock file, and it renews that file to show life. It confirms that it is still
the holder before each write that could harm another. A later generation of the same job takes the lock at once, and
an earlier one never gets it back. Anyone else gets it only once the holder is known to be dead, or has long been quiet.
While the file is missing or cannot be read, the holder writes nothing, but it has not lost the lock.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kubetrain.api.assignment import Assignment
from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError, MisconfigurationException, Outvoted
from kubetrain.api.processes import is_alive
from kubetrain.state.sides import Side, take_side
from kubetrain.state.storage import Storage

LOCK_FILE = ".claim.json"
_FENCE_FILE = ".fence.json"
"""The latest generation that has held the lock. Unlike the lock file, it stays."""
RENEWAL_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
_CLOCK_TOLERANCE_SECONDS = 600.0
_SECONDS_TO_REPLACE = 0.05


class LockLost(RuntimeError):
    """Another writer has the output now."""


class LockMissing(OSError):
    """The output may come back."""

    def __init__(self, *_: object) -> None:
        super().__init__("the output has vanished. It was deleted or moved, or its volume is not mounted.")


class LockBusy(OSError):
    """Its holder is expected to let go soon."""


@dataclass(frozen=True, kw_only=True)
class Holder:
    name: str
    job: str = ""
    """Shared by a job's restarts, which need not wait for each other."""
    generation: int = 0
    round: int = 0
    """In a flexible job, whose rounds can overlap across a partition."""
    token: str = ""
    machine: str = ""
    pid: int = 0
    renewed: float = 0.0
    is_in_a_pod: bool = False
    is_ending: bool = False
    """Whether it has been told to stop, and only saves."""

    @property
    def turn(self) -> tuple[int, int]:
        return self.generation, self.round

    def is_known_dead(self) -> bool:
        return bool(self.machine) and self.machine == _this_machine() and not is_alive(self.pid)


def holder_for(assignment: Assignment, generation: int) -> Holder:
    name = f"the job {assignment.namespace}/{assignment.name}"
    return Holder(name=name, job=assignment.job, generation=generation, is_in_a_pod=bool(assignment.port))


def _this_machine() -> str:
    """Tells whether a process id means the same to two processes. Empty where that cannot be known."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return ""


class OutputLock:
    def __init__(self, storage: Storage, holder: Holder | None) -> None:
        holder = holder or Holder(name=f"process {os.getpid()} on {socket.gethostname()}")
        self._storage = storage
        self.holder = replace(holder, token=uuid.uuid4().hex, machine=_this_machine(), pid=os.getpid())
        self._released, self._loss = threading.Event(), ""
        self._file_access = threading.Lock()  # On a FUSE mount, a file can be missing while it is replaced.
        self._renewer = threading.Thread(target=self._keep_fresh, name="lock", daemon=True)

    def take(self, side: Side | None = None) -> None:
        """Refuse if the holder shows life. That is judged by watching its file, as two machines' clocks may differ."""
        first_seen, since, own = None, time.monotonic(), self.holder
        if own.generation < (reached := self._generation_reached()):
            kind = Outvoted if side else MisconfigurationException  # A flexible job's pod may hear of it late.
            raise kind(f"output: {self._storage.location} is in use by {own.name}, in a later generation.")
        if side:
            take_side(self._storage, side)
        while True:
            if (data := self._storage.read_if_there(LOCK_FILE)) is None:
                try:
                    self._write(must_be_new=True)
                    break
                except FileExistsError:
                    if not self._storage.exists(LOCK_FILE):
                        raise
                    continue
            other = _parse(data)
            # A file that names nobody is being made this moment, or its maker has failed.
            expiry = EXPIRY_SECONDS if other else min(RENEWAL_SECONDS, EXPIRY_SECONDS)
            if (other and self._outranks(other)) or time.monotonic() - since > expiry:
                self._write()
                break
            if other and first_seen and other != first_seen:
                # A cluster has one job of a name, so another of this name was deleted, and its pods are stopping.
                if other.is_ending or (own.is_in_a_pod and other.name == own.name):
                    raise LockBusy(f"it is still in use by an earlier run, {other.name}.")
                raise MisconfigurationException(
                    f"output: {self._storage.location} is in use by {other.name}. "
                    "Wait for that to end, or choose another output."
                )
            first_seen = first_seen or other
            time.sleep(RENEWAL_SECONDS / 8)
        if own.generation > max(reached, 1):
            self._storage.write(_FENCE_FILE, [json.dumps(asdict(own)).encode()])
        self._renewer.start()

    def confirm(self) -> None:
        """Call this before anything that would harm another writer."""
        location, own = self._storage.location, self.holder
        if self._loss:
            raise LockLost(self._loss)
        with self._file_access:
            other = _holder_in(self._storage)
        if other is None:
            if own.generation < self._generation_reached():
                raise LockLost(f"{location} was taken over by a later generation of {own.name}.")
            raise LockMissing
        if other.job == own.job and other.turn < own.turn:
            self._write()  # Its renewal crossed with our taking over. It will find out at its next.
        elif other.token != own.token:
            raise LockLost(f"{location} was taken over by {other.name}.")

    def is_abandoned(self) -> bool:
        """Whether no other run can be writing. Silence proves nothing here: on a full disk a holder cannot renew."""
        other = _holder_surely_in(self._storage)
        return other is None or self._succeeds(other)

    def may_be_taken(self) -> bool:
        """At once: no other run can be writing, and no later generation has had it."""
        return self.is_abandoned() and self.holder.generation >= self._generation_reached()

    def announce_end(self) -> None:
        """From the next renewal on, a run that wants the output waits for it, and is not refused."""
        self.holder = replace(self.holder, is_ending=True)

    def restore(self) -> None:
        """Lock the output anew, after it was deleted."""
        self._storage.recreate()
        self._write(must_be_new=not self._storage.exists(LOCK_FILE))

    def give_up(self, why: str) -> None:
        self._loss = why

    def release(self) -> None:
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        with contextlib.suppress(LockLost, OSError):  # A lock that stays behind expires.
            self.confirm()
            self._storage.remove(LOCK_FILE)

    def _generation_reached(self) -> int:
        fence = _parse(self._storage.read_if_there(_FENCE_FILE)) if self.holder.job else None
        return fence.generation if fence and fence.job == self.holder.job else 0

    def _outranks(self, other: Holder) -> bool:
        is_of_this_job = self.holder.job and other.job == self.holder.job
        return self._succeeds(other) or (not is_of_this_job and time.time() - other.renewed > _CLOCK_TOLERANCE_SECONDS)

    def _succeeds(self, other: Holder) -> bool:
        if other.token == self.holder.token:  # From a try that failed later on.
            return True
        if self.holder.job and other.job == self.holder.job:
            return self.holder.turn >= other.turn
        return other.is_known_dead()

    def _write(self, *, must_be_new: bool = False) -> None:
        data = json.dumps(asdict(replace(self.holder, renewed=time.time()))).encode()
        with self._file_access:
            self._storage.write(LOCK_FILE, [data], must_be_new=must_be_new)

    def _keep_fresh(self) -> None:
        with contextlib.suppress(LockLost):
            while not self._released.wait(RENEWAL_SECONDS):
                with contextlib.suppress(OSError):  # An outage of the store is the checkpoints' to report.
                    self.confirm()
                    self._write()


def token_in(storage: Storage) -> str | None:
    holder = _holder_surely_in(storage)
    return holder.token if holder else None


def has_live_holder(storage: Storage) -> bool:
    holder = _holder_in(storage)
    return holder is not None and not holder.is_known_dead()


def _holder_surely_in(storage: Storage) -> Holder | None:
    """It looks more than once, as a renewal can hide the file for a moment."""
    for _ in range(3):
        if holder := _holder_in(storage):
            return holder
        time.sleep(_SECONDS_TO_REPLACE)
    return None


def _holder_in(storage: Storage) -> Holder | None:
    return _parse(storage.read_if_there(LOCK_FILE))


def _parse(data: bytes | None) -> Holder | None:
    try:
        return decode(Holder, json.loads(data or b""), lenient=True)
    except (ValueError, FieldError):
        return None
