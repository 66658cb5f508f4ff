"""What a pod has to show, carried from round to round so that a restart blanks nothing and resets no counter."""

import sys
import time
from dataclasses import replace

from kubetrain.agent.group import WorkerGroup
from kubetrain.api import metrics
from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import Heartbeat, Ledger
from kubetrain.api.metrics import Sample

# The others are the run's own totals, which a worker goes on from by itself.
_COUNTED_BY_WORKER = {each.name for each in metrics.TRAINER_METRICS if each.kind == "counter"} - {
    metrics.ITERATIONS.name,
    metrics.SKIPPED.name,
}
_SECONDS_TO_WARN = 60.0
_Series = tuple[str, tuple[str, ...]]


class PodRecord:
    """The main thread updates it, and the server's threads read `heartbeat`, `warning` and `samples`."""

    def __init__(self) -> None:
        self.heartbeat, self.ledger = Heartbeat(), Ledger()
        self.warning: str | None = None
        self._warned_at = 0.0
        self._earlier: dict[_Series, float] = {}
        self._samples: tuple[dict[_Series, float], list[Sample]] = {}, []
        self._saved_before = 0.0
        self._broken_at: tuple[int, float] | None = None

    def follow(self, group: WorkerGroup, generation: int, *, is_broken_off: bool) -> None:
        beat, last = group.heartbeat(), self.heartbeat
        self._samples = self._earlier, group.samples()
        state, recovering = last.state, last.recovering_seconds
        if is_broken_off or beat.state is TrainerState.INTERRUPTED:
            state, self._broken_at = TrainerState.INTERRUPTED, self._broken_at or (generation, time.monotonic())
        elif beat.state is not TrainerState.INITIALIZING:
            if self._broken_at and self._broken_at[0] == generation:
                recovering += time.monotonic() - self._broken_at[1]
            state, self._broken_at = TrainerState.RUNNING, None
        if beat.resumed and any(fault.resumed is None for fault in self.ledger.faults):
            faults = [replace(fault, resumed=fault.resumed or beat.resumed) for fault in self.ledger.faults]
            self.ledger = replace(self.ledger, faults=faults)
        shown = (
            replace(beat, saving_seconds=self._saved_before + beat.saving_seconds)
            if beat.progress or beat.metrics
            else replace(last, warnings=beat.warnings or last.warnings)
        )
        self.heartbeat = replace(
            shown,
            generation=generation,
            state=state,
            fault=None,
            resumed=beat.resumed,
            recovering_seconds=round(recovering, 3),
        )

    def note_warning(self, warning: str | None) -> None:
        """It stays for a while, as a new round has no evidence yet, and weak evidence comes and goes."""
        if warning:
            if warning != self.warning:
                print(f"kubetrain: {warning}", file=sys.stderr)
            self.warning, self._warned_at = warning, time.monotonic()
        elif time.monotonic() - self._warned_at > _SECONDS_TO_WARN:
            self.warning = None

    def change_ranks(self) -> None:
        """Other pods now speak for the ranks that this one had."""
        self._earlier, self._samples = {}, ({}, [])

    def begin_round(self) -> None:
        self._earlier = {(name, tuple(labels)): value for name, labels, value in self.samples()}
        self._samples, self._saved_before = (self._earlier, []), self.heartbeat.saving_seconds

    def samples(self) -> list[Sample]:
        earlier, latest = self._samples
        values = dict(earlier)
        for name, labels, value in latest:
            series = name, tuple(labels)
            values[series] = value + (earlier.get(series, 0.0) if name in _COUNTED_BY_WORKER else 0.0)
        return [(name, labels, value) for (name, labels), value in values.items()]
