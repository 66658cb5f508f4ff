"""A run's output while it holds the lock. `trainer.output` is this."""

import contextlib
import errno
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from kubetrain.api.errors import FieldError
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.location import LOG_FILE, is_in_object_store
from kubetrain.api.status import Status
from kubetrain.distributed.world import World
from kubetrain.session.link import AgentLink
from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.lock import LockLost, OutputLock, token_in
from kubetrain.state.manifest import Manifest
from kubetrain.state.status_file import STATUS_FILE, status_after, status_bytes
from kubetrain.state.storage import open_storage

_STATUS_SECONDS = 1.0
_VISIBILITY_SECONDS = 5.0
_LASTING = (PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError)


class Output:
    def __init__(self, location: str, world: World) -> None:
        self.storage, self._world = open_storage(location), world
        self.location, self.checkpoints = self.storage.location, Checkpoints(self.storage)
        self._lock = OutputLock(self.storage, AgentLink.current.holder if AgentLink.current else None)
        self._beat: Heartbeat | None = None
        self._status: Status | None = None
        self._closed = threading.Event()

    @contextlib.contextmanager
    def held(self) -> Iterator["Output"]:
        """Lock the output, and make sure that every rank sees it and can write to it."""
        token = self._world.by_first(self._take)
        writer = threading.Thread(target=self._keep_status, name="status", daemon=True)
        writer.start()
        try:
            problems = [problem for problem in self._world.gather(self._probe(token)) if problem]
            if problems:
                raise FieldError(("output",), problems[0])
            yield self
        finally:
            self._closed.set()
            writer.join()
            if self._world.rank == 0:
                self._write_status()
                self._lock.release()

    def confirm(self) -> None:
        """On rank 0: raise unless the output is still ours."""
        self._lock.confirm()

    def replacing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """A path to write to. The file takes the place of `name` when the block ends, whole or not at all."""
        return self.storage.replacing(name)

    def local_copy(self, name: str, *, fetch: bool = True) -> Path:
        """A path on this machine for a file or folder. Changes to it are only safe after `publish`."""
        return self.storage.local_copy(name, fetch=fetch)

    def publish(self, name: str) -> None:
        self.storage.publish(name)

    def commit(self, manifest: Manifest) -> set[str]:
        """On rank 0: make a checkpoint of the files that the ranks have written. Returns all that it consists of."""
        self.confirm()
        self.publish(LOG_FILE)
        return self.checkpoints.commit(manifest)

    def show_status(self, beat: Heartbeat) -> None:
        """Written from a thread, so that a slow store does not hold up training."""
        self._beat = beat

    def _take(self) -> str:
        try:
            self._lock.take()
        except OSError as error:
            if isinstance(error, _LASTING) or error.errno == errno.EROFS:
                raise FieldError(("output",), self._cannot_write(error)) from None
            raise
        return self._lock.holder.token

    def _probe(self, token: str) -> str | None:
        rank = self._world.rank
        if rank == 0:
            return None
        deadline = time.monotonic() + _VISIBILITY_SECONDS  # A network file system may show a new file late.
        try:
            while token_in(self.storage) != token:
                if time.monotonic() > deadline:
                    return (
                        f"rank {rank} does not see what rank 0 wrote to {self.storage.location}. "
                        "All pods must share the output: use a ReadWriteMany claim (pvc://) or a bucket (s3://)."
                    )
                time.sleep(0.2)
            self.storage.write(f".probe-{rank}", [b""])
            self.storage.remove(f".probe-{rank}")
        except ConnectionError:
            raise
        except OSError as error:
            return self._cannot_write(error)
        return None

    def _cannot_write(self, error: OSError) -> str:
        if is_in_object_store(self.storage.location):
            advice = "Check that the bucket exists, and the credentials and the endpoint in env or envFrom."
        else:
            advice = "Choose a folder that this user may write. For a claim, set fsGroup or runAsUser in podTemplate."
        return f"rank {self._world.rank} cannot write to {self.storage.location} ({error}). {advice}"

    def _keep_status(self) -> None:
        while not self._closed.wait(_STATUS_SECONDS):
            self._write_status()

    def _write_status(self) -> None:
        may_restart = AgentLink.current is not None and AgentLink.current.may_restart
        if self._beat and (status := status_after(self._beat, self._status, may_restart=may_restart)) != self._status:
            with contextlib.suppress(OSError, LockLost):  # The next save reports either.
                self.confirm()
                self.storage.write(STATUS_FILE, [status_bytes(status)])
                self._status = status
