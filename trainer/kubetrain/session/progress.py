"""How far a run has come, and where this worker's time has gone."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from kubetrain.api.heartbeat import BEGINNING, MAX_METRIC_NAME, MAX_METRICS, Resumption
from kubetrain.data.batches import POSITION
from kubetrain.data.order import Position
from kubetrain.reporting import Observation

log = logging.getLogger("kubetrain")

_SAVED_AS_THEY_ARE = ("paused", "skipped", "skipped_in_a_row", "validated_at", "stopped", "changes")
_SAVED_IF_SET = ("micro_batch_size", "audited_at")


@dataclass(frozen=True)
class Length:
    """Whichever of the two ends first."""

    epochs: int | None
    iterations: int | None

    def is_reached(self, position: Position) -> bool:
        return position.epoch >= (self.epochs or math.inf) or position.iteration >= (self.iterations or math.inf)

    def total(self, start: Position, epoch_size: int | None, batch_size: int, *, drop_last: bool) -> int | None:
        """The run's last iteration, counted from `start` because the batch size may have been another before it."""
        if self.epochs is None or epoch_size is None:
            return self.iterations
        rounded = math.floor if drop_last else math.ceil
        in_this_epoch = rounded(max(epoch_size - start.offset, 0) / batch_size)
        left = in_this_epoch + (self.epochs - start.epoch - 1) * rounded(epoch_size / batch_size)
        return min(start.iteration + max(left, 0), self.iterations or 2**63)


class Counts(NamedTuple):
    """Totals of the whole run, the same on every rank."""

    iteration: int = 0
    epoch: int = 0
    samples: int = 0
    weight: float = 0.0
    elapsed: float = 0.0


@dataclass
class Meter:
    """What this worker has measured or been told. None of it is saved."""

    resumed: Resumption = field(default_factory=lambda: Resumption(source=BEGINNING))
    first_counts: Counts | None = None
    iterations: int = 0
    samples: int = 0
    data_seconds: float = 0.0
    update_seconds: float = 0.0
    saves: int = 0
    failed_saves: int = 0
    safe_at: float | None = None
    """When the output last held all progress, in seconds since 1970."""
    last_save_seconds: float | None = None
    last_pause_seconds: float | None = None
    pause_seconds: float = 0.0
    snapshot_at: int = 0
    """The iteration of the last whole snapshot."""
    snapshot_bytes: int = 0
    has_spare_replica: bool = False
    """Whether a survivor of any one fault would hand on the whole state."""
    gradient_norms: dict[str, Tensor] | None = None
    """This iteration's, by objective. None unless an extension wants them measured."""
    has_warned_of_names: bool = False
    wants_audit: bool = False
    can_audit: bool = True


@dataclass
class RunProgress:
    position: Position = field(default_factory=Position)
    total: int | None = None
    counts: Counts = field(default_factory=Counts)
    before: Counts = field(default_factory=Counts)
    """The counts before the latest iteration."""
    paused: float = 0.0
    """The part of the elapsed time that went to saving."""
    observation: Observation = field(default_factory=Observation)
    earlier: Observation = field(default_factory=Observation)
    """The last value of every name, from before this iteration."""
    skipped: int = 0
    skipped_in_a_row: int = 0
    validated_at: int | None = None
    stopped: bool = False
    """Whether `trainer.stop()` has ended the run."""
    finished: bool = False
    changes: list[str] = field(default_factory=list)
    """Every setting that a resume has changed."""
    notes: tuple[str, ...] = ()
    """Those that this resume has changed."""
    checkpoint: str | None = None
    """The location of the last good one."""
    saved_at: int = 0
    """Its iteration."""
    micro_batch_size: int | None = None
    """The one that the trainer has chosen for good."""
    audited_at: int | None = None
    """The last iteration that audits vouch for. None in a run with none."""
    meter: Meter = field(default_factory=Meter)

    @property
    def samples(self) -> int:
        return self.counts.samples

    @property
    def loss_weight(self) -> float:
        return self.counts.weight

    @property
    def latest(self) -> Observation:
        """The last value of every name."""
        return Observation(self.earlier.unread | self.observation.unread)

    @property
    def headline(self) -> dict[str, float]:
        """The latest values that fit in a status, the most telling first."""
        latest = self.latest
        names = [name for name in latest if 0 < len(name) <= MAX_METRIC_NAME and name.isprintable()]
        names.sort(key=lambda name: (name != "loss", not name.startswith(("val_", "test_"))))
        if min(len(names), MAX_METRICS) < len(latest) and not self.meter.has_warned_of_names:
            self.meter.has_warned_of_names = True
            log.warning(
                f"Status and Prometheus show at most {MAX_METRICS} reported names, of up to {MAX_METRIC_NAME} "
                "printable characters. log.jsonl has them all."
            )
        return {name: latest[name] for name in names[:MAX_METRICS]}

    @property
    def unprotected_iterations(self) -> int:
        kept = max(self.saved_at, self.meter.snapshot_at)
        return 0 if self.meter.has_spare_replica else max(self.position.iteration - kept, 0)

    @property
    def eta_seconds(self) -> int | None:
        """From the pace since this process's first iteration, which is itself too slow to count."""
        first, now = self.meter.first_counts, self.counts
        if not (self.total and first and now.iteration > first.iteration):
            return None
        pace = (now.elapsed - first.elapsed) / (now.iteration - first.iteration)
        return round(max(self.total - now.iteration, 0) * pace)

    def advance(self, position: Position, samples: int, weight: float, elapsed: float, paused: float) -> None:
        before, meter = self.counts, self.meter
        counts = Counts(position.iteration, position.epoch, before.samples + samples, before.weight + weight, elapsed)
        self.position, self.before, self.counts, self.paused = position, before, counts, paused
        meter.first_counts = meter.first_counts or counts
        meter.iterations += 1
        meter.samples += samples

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _SAVED_AS_THEY_ARE}
        state |= {name: getattr(self, name) for name in _SAVED_IF_SET if getattr(self, name) is not None}
        return state | {
            POSITION: self.position._asdict(),
            "counts": self.counts._asdict(),
            "before": self.before._asdict(),
            "observation": dict(self.observation),
            "earlier": dict(self.earlier),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED_AS_THEY_ARE:
            setattr(self, name, state[name])
        for name in _SAVED_IF_SET:
            setattr(self, name, state.get(name))
        self.position, self.notes, self.meter.first_counts = Position(**state[POSITION]), (), None
        self.counts, self.before = Counts(**state["counts"]), Counts(**state["before"])
        self.observation, self.earlier = Observation(state["observation"]), Observation(state["earlier"])
