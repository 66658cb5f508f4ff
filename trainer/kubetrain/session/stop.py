"""A wish to stop, from `trainer.stop()` or a signal, on its way from one rank to the vote of all."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Stop:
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
