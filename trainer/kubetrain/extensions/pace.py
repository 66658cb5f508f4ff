"""Keeps what only displays progress from running on every iteration."""

import time


class Pace:
    """Each rank has its own clock, so never put a collective behind this."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._next = seconds, 0.0

    def is_due(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + self._seconds
        return True
