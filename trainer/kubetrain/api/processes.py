"""A process on this machine, seen from outside: whether it lives, and how it ends."""

import contextlib
import fcntl
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

SECONDS_TO_EXPLAIN = 3.0
"""How long a process gets to say why it fails, as the effects of a fault are often heard of before its cause."""


class Stat(NamedTuple):
    state: str
    parent: int
    session: int

    @property
    def is_zombie(self) -> bool:
        return self.state == "Z"


def stat_of(pid: int) -> Stat | None:
    """None if there is no such process, or no /proc."""
    try:
        line = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    state, parent, _, session = line.rpartition(b")")[2].split()[:4]  # After the name, which can hold any bytes.
    return Stat(state.decode(), int(parent), int(session))


def is_alive(pid: int) -> bool:
    return (stat := stat_of(pid)) is not None and not stat.is_zombie


def is_stopped(pid: int) -> bool:
    return (stat := stat_of(pid)) is not None and stat.state == "T"


def kill_when_closed(pipe: int, pid: int) -> None:
    """Have the kernel kill `pid`, or the group `-pid`, once the pipe's other end closes. Nobody may write to the pipe.

    A thread that watches cannot act in a process that is stopped, or stuck with the interpreter's lock.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A sandbox may refuse, which leaves the thread.
            fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def as_in_a_shell(exit_code: int) -> int:
    """128 + N for signal N, where Python has -N."""
    return 128 - exit_code if exit_code < 0 else exit_code


def signal_name(number: int) -> str:
    """Most real-time signals have none."""
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
