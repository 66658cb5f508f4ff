"""One process of a user's program, with all that it starts and the end of what it prints."""

import contextlib
import ctypes
import os
import resource
import selectors
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path

from kubetrain.api.processes import stat_of

_FAMILY_VARIABLE = "KUBETRAIN_PROCESS"
_KEPT_BYTES = 256 * 1024  # A launcher prints one traceback for each of its workers, and then its own.
_PR_SET_PDEATHSIG = 1


class Program:
    def __init__(self, words: list[str], variables: dict[str, str]) -> None:
        """Raises OSError if it cannot be run."""
        self._family = uuid.uuid4().hex
        self._told: set[int] = set()
        self._printed = b""
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
        self._process = subprocess.Popen(
            words,
            env={**variables, _FAMILY_VARIABLE: self._family},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))) if prctl else None,
        )
        self._copier = threading.Thread(target=self._copy_output, name="output", daemon=True)
        self._copier.start()

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal."""
        return self._process.poll()

    def last_output(self, seconds: float = 0.2) -> str:
        """Waits a moment for the rest. Not for the end of it, as a child that is left may keep the pipes open."""
        self._copier.join(seconds)
        return self._printed.decode(errors="replace")

    def stop(self) -> bool:
        """Pass on SIGTERM, and say whether anything is left. Call it until nothing is.

        A process gets the signal only once its parent is gone. So the trainer under a shell that does not pass it on
        gets it, and the loader workers under a trainer that is saving do not.
        """
        parents = self._processes()
        for pid in parents.keys() - self._told:
            if parents[pid] not in parents:
                self._told.add(pid)
                _send(pid, signal.SIGTERM)
        return bool(parents)

    def abort(self, reporters: Mapping[int, int]) -> int | None:
        """End the first of `reporters` (ranks by process id) that is ours, or else the program itself.

        Python then prints its stack. Returns the reporter's rank.
        """
        ours = self._processes()
        pid = next((pid for pid in reporters if pid in ours), self._process.pid)
        if pid in ours:
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
            _send(pid, signal.SIGABRT)
            _send(pid, signal.SIGCONT)
        return reporters.get(pid)

    def kill(self) -> None:
        for pid in self._processes():
            _send(pid, signal.SIGKILL)
        self._process.wait()
        self._copier.join(0.2)

    def _processes(self) -> dict[int, int]:
        """Each that lives, with its parent. Those that left the session, as torchrun's do, still have our variable."""
        found = {self._process.pid: 0} if self.exit_code is None else {}
        for folder in Path("/proc").glob("[0-9]*"):
            pid = int(folder.name)
            if (stat := stat_of(pid)) and not stat.is_zombie:
                with contextlib.suppress(OSError):
                    if stat.session == self._process.pid or self._family.encode() in (folder / "environ").read_bytes():
                        found[pid] = stat.parent
        return found

    def _copy_output(self) -> None:
        with selectors.DefaultSelector() as pipes:
            for pipe, log in ((self._process.stdout, 1), (self._process.stderr, 2)):
                assert pipe
                pipes.register(pipe, selectors.EVENT_READ, (pipe, log))
            while pipes.get_map():
                for key, _ in pipes.select():
                    pipe, log = key.data
                    if not (data := os.read(key.fd, 65536)):
                        pipes.unregister(pipe)
                        pipe.close()
                    self._printed = (self._printed + data)[-_KEPT_BYTES:]
                    with contextlib.suppress(OSError):
                        while data:
                            data = data[os.write(log, data) :]


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
