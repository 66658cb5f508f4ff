"""Lets any rank ask for a stop, and makes all of them stop at the same iteration."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from kubetrain.distributed.vote import Ballot, Means, Verdict, vote
from kubetrain.distributed.world import World


class CutShort(BaseException):
    """Leaves a long evaluation on all ranks at once, after a signal. `except Exception` does not catch it."""


class StopVote:
    def __init__(self) -> None:
        self.requested = False
        """Whether `trainer.stop()` was called on this rank."""
        self.signalled = False
        """Whether a signal has reached this rank."""
        self.was_signalled = False
        """The same, and still set after the run."""
        self.ends = False
        """Whether the last vote found a request on any rank."""
        self.interrupts = False
        """Whether the last vote found a signal on any rank: the run is to be saved, and to go on later."""
        self.by_keyboard = False

    def vote(self, world: World, means: Means | None = None, **fields: Any) -> Verdict:
        verdict = vote(world, Ballot(stop=self.requested, signal=self.signalled, **fields), means)
        self.ends, self.interrupts = verdict.stop, verdict.signal
        return verdict

    @property
    def is_wanted(self) -> bool:
        """On this rank."""
        return self.requested or self.signalled

    @property
    def agreed(self) -> bool:
        return self.ends or self.interrupts

    @contextlib.contextmanager
    def listening(self, *, to_keyboard: bool) -> Iterator[None]:
        """A first Ctrl-C can also wait for the iteration's end, so that it is saved. A second does not wait."""
        self.signalled = self.interrupts = self.by_keyboard = False
        numbers = [signal.SIGTERM]
        if to_keyboard and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            numbers.append(signal.SIGINT)
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers if is_main_thread}
        try:
            yield
        finally:
            self.signalled = False
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT:
            if self.by_keyboard:
                raise KeyboardInterrupt
            self.by_keyboard = True
        self.signalled = self.was_signalled = True
