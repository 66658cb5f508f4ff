"""A few numbers in memory that a worker shares with its agent, so that a hang can be told from slow work."""

import contextlib
import mmap
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

_TICKS, _STAGE, _ITERATION, _LOOKS, _LOOKS_AT_WORK, _GPU = range(6)
_BYTES = 64


class Stage(IntEnum):
    STARTING = 0
    FIRST_ITERATION = 1
    TRAINING = 2
    SLOW = 3
    """An evaluation, a save, or the run's end."""


class GPUActivity(IntEnum):
    UNKNOWN = 0
    """Also where there is no GPU, or it has nothing to do."""
    COMPUTING = 1
    WAITING = 2
    """In a collective that another rank has not reached."""


class Pulse:
    """Until it is shared, nobody reads it."""

    def __init__(self) -> None:
        self._numbers = memoryview(bytearray(_BYTES)).cast("q")

    def share(self, path: Path) -> "Pulse":
        with path.open("a+b") as file:
            file.truncate(_BYTES)
            self._numbers = memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")
        return self

    def tick(self) -> None:
        self._numbers[_TICKS] += 1

    def enter(self, stage: Stage) -> None:
        self._numbers[_STAGE] = stage
        self.tick()

    def begin(self, iteration: int, stage: Stage = Stage.TRAINING) -> None:
        self._numbers[_ITERATION] = iteration
        self.enter(stage)

    @contextlib.contextmanager
    def slow(self) -> Iterator[None]:
        before = self.stage
        self.enter(Stage.SLOW)
        try:
            yield
        finally:
            self.enter(before)

    @property
    def ticks(self) -> int:
        return self._numbers[_TICKS]

    @property
    def stage(self) -> Stage:
        return Stage(self._numbers[_STAGE])

    @property
    def iteration(self) -> int | None:
        """The one that the worker is in."""
        return self._numbers[_ITERATION] or None

    @property
    def looks(self) -> tuple[int, int]:
        """Of the recent looks at the training thread: how many found it not waiting for a peer, and all."""
        return self._numbers[_LOOKS_AT_WORK], self._numbers[_LOOKS]

    @looks.setter
    def looks(self, counts: tuple[int, int]) -> None:
        self._numbers[_LOOKS_AT_WORK], self._numbers[_LOOKS] = counts

    @property
    def gpu(self) -> GPUActivity:
        return GPUActivity(self._numbers[_GPU])

    @gpu.setter
    def gpu(self, activity: GPUActivity) -> None:
        self._numbers[_GPU] = activity


pulse = Pulse()
"""This process's own."""
