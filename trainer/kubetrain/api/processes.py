"""Another process on this machine, seen from outside: whether it lives, and how it ended."""

import signal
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


def as_in_a_shell(exit_code: int) -> int:
    """128 + N for signal N, where Python has -N."""
    return 128 - exit_code if exit_code < 0 else exit_code


def signal_name(number: int) -> str:
    """Most real-time signals have none."""
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
