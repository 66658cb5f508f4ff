"""A pod's processes as the machine under hack/cluster sees them. Nothing inside a container can kill its process 1."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.kube import Object


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    state: str
    born: int

    @staticmethod
    def read(pid: int) -> "Process | None":
        try:
            head, _, tail = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
        except (FileNotFoundError, ProcessLookupError):
            return None
        fields = tail.split()
        return None if fields[0] in "ZX" else Process(pid, head.partition("(")[2], fields[0], int(fields[19]))

    @property
    def exists(self) -> bool:
        """The kernel gives a process id out again, but never with the same start time."""
        now = Process.read(self.pid)
        return now is not None and now.born == self.born

    def send(self, number: int) -> bool:
        with contextlib.suppress(ProcessLookupError):
            if self.exists:
                os.kill(self.pid, number)
                return True
        return False


def processes_of(pod: Object) -> list[Process]:
    """Those of its first container, oldest first."""
    container = pod["status"].get("containerStatuses", [{}])[0].get("containerID", "").removeprefix("containerd://")
    found = []
    for folder in Path("/proc").glob("[0-9]*") if container else ():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if container in (folder / "cgroup").read_text():
                found.append(Process.read(int(folder.name)))
    return sorted(filter(None, found), key=lambda process: (process.born, process.pid))


def first_process(pod: Object) -> Process | None:
    return next(iter(processes_of(pod)), None)
