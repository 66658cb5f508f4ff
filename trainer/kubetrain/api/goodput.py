"""Reads a job's times up to the present. Status has them only up to its last change."""

from kubetrain.api.spec import Spec
from kubetrain.api.status import Goodput, Status, Stopwatch
from kubetrain.api.times import parse_time

IN_PLACE = "interrupted"
"""The stopwatch's word for recovering with no pod replaced, which the agent times too, and more exactly."""


def seconds_by_activity(spec: Spec, status: Status, now: float) -> dict[str, float]:
    """Up to now. For a task that runs, up to its last heartbeat: only the next can tell what it has done since."""
    watch = status.stopwatch
    unknown = spec.task and watch and watch.activity == "running"
    return with_open_interval(spec, status, None if unknown else now)


def with_open_interval(spec: Spec, status: Status, now: float | None) -> dict[str, float]:
    seconds = {name.removesuffix("_seconds"): value for name, value in vars(status.goodput or Goodput()).items()}
    watch = status.stopwatch
    if now is not None and watch and watch.activity:
        running = "redone" if spec.task else "training"  # A task's heartbeat then claims its share.
        name = {"running": running, IN_PLACE: "recovering"}.get(watch.activity, watch.activity)
        seconds[name] += open_seconds(watch, now)
    return seconds


def open_seconds(watch: Stopwatch, now: float) -> float:
    return max(0.0, now - parse_time(watch.since)) if watch.since else 0.0
