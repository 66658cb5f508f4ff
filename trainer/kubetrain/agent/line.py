"""The pipe between a task's worker and its agent."""

import os
import socket
import struct
from typing import Any

from kubetrain.api.processes import SECONDS_TO_EXPLAIN

HEARTBEAT, METRICS, SIGNALLED = b"H", b"M", b"S"
"""The first byte of a worker's message. The agent has only one thing to say: the round is broken off."""


def never_wait_long_on(line: Any) -> None:
    """A worker can freeze in the middle of a message."""
    with socket.socket(fileno=os.dup(line.fileno())) as same:
        same.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(SECONDS_TO_EXPLAIN), 0))
