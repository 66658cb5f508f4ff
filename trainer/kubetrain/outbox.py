"""Sends what a script or a command reports to the pod's agent."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from kubetrain.api.heartbeat import MAX_METRIC_NAME, MAX_METRICS

_PAUSE_SECONDS = 0.2


class Outbox:
    """Reading a tensor waits for its device, so values are read and sent at most five times a second."""

    def __init__(self, path: str, read: Callable[[object, Any], float]) -> None:
        self._path, self._read = path, read
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.RLock()  # A signal handler may report in the middle of a report.
        self._unsent: dict[str, Any] = {}
        self._due = 0.0
        self._timer: threading.Timer | None = None
        self._refused: set[object] = set()

    def put(self, values: Mapping[str, Any]) -> None:
        with self._lock:
            self._unsent.update(values)
            if time.monotonic() >= self._due:
                self._send()
            elif self._timer is None:
                self._send_later()

    def _send_later(self) -> None:
        """In case no other report follows. Python waits for the thread, so the last values are sent at the exit."""
        self._timer = threading.Timer(2 * _PAUSE_SECONDS, self._send)
        self._timer.daemon = False
        try:
            self._timer.start()
        except RuntimeError:  # Python is exiting.
            self._send()

    def _send(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            unsent, self._unsent, self._timer = self._unsent, {}, None
            self._due = time.monotonic() + _PAUSE_SECONDS
            numbers = {}
            for name, value in unsent.items():
                try:
                    number = self._read(name, value)
                    numbers[name[:MAX_METRIC_NAME]] = repr(number)
                except TypeError as error:
                    # Raising would fail, in a pod, a program that runs well everywhere else.
                    if name not in self._refused:
                        print(f"kubetrain: {error}", file=sys.stderr)
                    self._refused.add(name)
            rank = os.environ.get("RANK", "")
            values = dict(list(numbers.items())[: 2 * MAX_METRICS])
            report = {"rank": int(rank) if rank.isdecimal() else 0, "pid": os.getpid(), "values": values}
            # An agent that is gone, or does not read, must not hold up training.
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
                line.settimeout(_PAUSE_SECONDS)
                line.connect(self._path)
                line.send(json.dumps(report).encode())
