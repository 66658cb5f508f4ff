"""Runs one reconcile per job at a time, however many events ask for one."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from kubetrain_operator.runtime import instruments
from kubetrain_operator.runtime.client import ApiError

log = logging.getLogger(__name__)

WORKERS = 16
PROGRESS_PER_SECOND = 10  # For all jobs together.
_GIVE_WAY_SECONDS = 60
_LONGEST_RETRY = 15


class Queue:
    def __init__(self, gives_way: Callable[[str], bool] = lambda key: False) -> None:
        """While there is a backlog, a job that `gives_way` lets others pass, but not for ever."""
        self._gives_way = gives_way
        self._ready: asyncio.PriorityQueue[tuple[float, str]] = asyncio.PriorityQueue()
        self._wanted: set[str] = set()
        self._running: set[str] = set()
        self._unhurried: dict[str, None] = {}  # An ordered set.
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._errors: dict[str, int] = {}
        instruments.queue_depth.labels("change").set_function(lambda: len(self._wanted))
        instruments.queue_depth.labels("progress").set_function(lambda: len(self._unhurried))

    def add(self, key: str) -> None:
        if key not in self._wanted and key not in self._running:
            self._line_up(key)
        self._wanted.add(key)

    def _line_up(self, key: str) -> None:
        self._ready.put_nowait((time.monotonic() + _GIVE_WAY_SECONDS * self._gives_way(key), key))

    def add_progress(self, key: str) -> None:
        """For news that can wait: it is let in at a fixed rate, and only while nothing else is waiting."""
        self._unhurried[key] = None

    async def run(self, reconcile: Callable[[str], Awaitable[float | None]]) -> None:
        """`reconcile` returns the time, if any, at which it wants to be called again."""
        await asyncio.gather(self._let_progress_in(), *(self._work(reconcile) for _ in range(WORKERS)))

    async def _let_progress_in(self) -> None:
        while True:
            await asyncio.sleep(1 / PROGRESS_PER_SECOND)
            if self._unhurried and not self._wanted and len(self._running) < WORKERS // 2:
                key = next(iter(self._unhurried))
                del self._unhurried[key]
                self.add(key)

    async def _work(self, reconcile: Callable[[str], Awaitable[float | None]]) -> None:
        while True:
            _, key = await self._ready.get()
            self._wanted.discard(key)
            self._running.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                with instruments.reconcile_time.time():
                    wake_at = await reconcile(key)
                self._errors.pop(key, None)
            except Exception as error:  # One job's trouble must not stop the others.
                count = self._errors[key] = self._errors.get(key, 0) + 1
                wake_at = time.time() + min(0.1 * 2 ** min(count, 10), _LONGEST_RETRY)
                log.warning("job %s will be tried again: %s", key, error, exc_info=not isinstance(error, ApiError))
            self._running.discard(key)
            if key in self._wanted:
                self._line_up(key)
            elif wake_at is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(wake_at - time.time(), self.add, key)
