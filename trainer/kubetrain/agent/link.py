"""A lasting connection between two agents, over which each keeps the other told of its latest message."""

import json
import socket
import time
from typing import Generic, TypeVar

from kubetrain.api.codec import decode, encode
from kubetrain.api.errors import FieldError

T = TypeVar("T")

_MOST_BYTES = 2**20
_KEEP_ALIVE_SECONDS = 1.0
LEAST_SILENCE_SECONDS = 5.0


class Link(Generic[T]):
    """Lines of JSON. It never blocks, so no peer can hold up an agent."""

    def __init__(self, connection: socket.socket, kind: type[T]) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._kind = connection, kind
        self._inbox = self._outbox = b""
        self._sent: object = None
        self._sent_at = self._heard_at = time.monotonic()
        self._latest: T | None = None
        self.is_open = True

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self.is_open = False
        self._connection.close()

    def send(self, message: object) -> None:
        now = time.monotonic()
        if message != self._sent:
            self._outbox += json.dumps(encode(message)).encode() + b"\n"
            self._sent, self._sent_at = message, now
        elif now - self._sent_at > _KEEP_ALIVE_SECONDS:
            self._outbox, self._sent_at = self._outbox + b"\n", now
        try:
            if self._outbox and self.is_open:
                self._outbox = self._outbox[self._connection.send(self._outbox) :]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox = b""  # `receive` finds out, after it has read the peer's last words.

    def receive(self, patience: float) -> T | None:
        """The peer's latest message. The link closes if the peer has gone, talks nonsense or has long been silent."""
        try:
            while self.is_open:
                if not (data := self._connection.recv(65536)):
                    raise ConnectionError
                *lines, self._inbox = (self._inbox + data).split(b"\n")
                if len(self._inbox) > _MOST_BYTES:
                    raise ConnectionError
                if line := next(filter(None, reversed(lines)), None):
                    self._latest = decode(self._kind, json.loads(line), lenient=True)
                self._heard_at = time.monotonic()
        except BlockingIOError:
            if time.monotonic() - self._heard_at > max(patience, LEAST_SILENCE_SECONDS):
                self.close()
        except (OSError, ValueError, RecursionError, FieldError):
            self.close()
        return self._latest
