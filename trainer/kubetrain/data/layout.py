"""How a global batch is cut into micro-batches, and who runs each."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Cut:
    spans: list[slice]
    """The micro-batches, in the order of their numbers."""
    passes: list[list[int]]
    """For each pass, the numbers of this rank's micro-batches. All ranks have equally many passes."""
    own: list[int]
    """The same numbers in one list."""


class Layout:
    """Micro-batches are dealt to all devices in turn. A *pass* runs one on each device; a *lane* is a rank's device."""

    def __init__(self, batch_size: int, micro_batch_size: int | None, rank: int, ranks: int, lanes: int) -> None:
        self.batch_size, self.devices = batch_size, ranks * lanes
        self._micro_batch_size = micro_batch_size
        self._own_devices = range(rank * lanes, (rank + 1) * lanes)
        self._cuts: dict[int, Cut] = {}

    def cut(self, samples: int) -> Cut:
        if samples not in self._cuts:
            if self._micro_batch_size:
                starts = list(range(0, samples, self._micro_batch_size))
            else:
                parts = min(self.devices, samples)
                starts = [-(-part * samples // parts) for part in range(parts)]
            spans = [slice(start, stop) for start, stop in zip(starts, [*starts[1:], samples], strict=True)]
            passes = [
                [first + device for device in self._own_devices if first + device < len(spans)]
                for first in range(0, len(spans), self.devices)
            ]
            self._cuts[samples] = Cut(spans, passes, [number for numbers in passes for number in numbers])
        return self._cuts[samples]
