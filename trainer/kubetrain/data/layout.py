"""How a global batch is cut into micro-batches, and who runs each."""


class Layout:
    """Micro-batches are dealt to all devices in turn. A *pass* runs one on each device; a *lane* is a rank's device."""

    def __init__(self, batch_size: int, micro_batch_size: int | None, rank: int, ranks: int, lanes: int) -> None:
        self.batch_size, self.lanes, self.devices = batch_size, lanes, ranks * lanes
        self._micro_batch_size = micro_batch_size
        self._own_devices = range(rank * lanes, (rank + 1) * lanes)
        self._cuts: dict[int, tuple[list[slice], list[list[int]]]] = {}

    def spans(self, samples: int) -> list[slice]:
        """The micro-batches of a batch of so many samples, in the order of their numbers."""
        return self._cut(samples)[0]

    def passes(self, samples: int) -> list[list[int]]:
        """For each pass, the numbers of this rank's micro-batches. All ranks have equally many passes."""
        return self._cut(samples)[1]

    def _cut(self, samples: int) -> tuple[list[slice], list[list[int]]]:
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
            self._cuts[samples] = spans, passes
        return self._cuts[samples]
