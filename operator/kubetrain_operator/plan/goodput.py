"""Divides a job's time among what it was doing. The books change only when the job does, so waiting costs no writes."""

from dataclasses import replace

from kubetrain.api.enums import TrainerState
from kubetrain.api.status import GangState, Goodput, Phase, Stopwatch
from kubetrain_operator.model import reasons
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.text import format_time, parse_time
from kubetrain_operator.plan.gang import note_recovering_time, note_saving_time
from kubetrain_operator.plan.observe import latest_heartbeat, shows_training
from kubetrain_operator.plan.scene import Scene

_INTERRUPTED = "interrupted"  # Recovering with no pod replaced, which the agent times too, and more exactly.


def account_for_time(scene: Scene, *, restarted: bool) -> Scene:
    watch, beat = scene.status.stopwatch or Stopwatch(), latest_heartbeat(scene)
    activity = _activity(scene, recovering=restarted or watch.activity == "recovering")
    # Until the trainer has loaded its checkpoint it reports 0, which is no news.
    reported = beat.training_seconds if beat and beat.progress and beat.training_seconds else watch.reported_seconds
    saved = max(0.0, beat.saving_seconds - scene.gang.saving_seconds) if beat else 0.0
    settled = beat.recovering_seconds if beat and shows_training(beat) else 0.0
    recovered = max(0.0, settled - scene.gang.recovering_seconds)
    if (activity, reported, saved, recovered) == (watch.activity, watch.reported_seconds, 0.0, 0.0):
        return scene

    if restarted and watch.activity == "running" and scene.job.spec.task and scene.status.reason == reasons.NODE_LOST:
        watch = replace(watch, activity="recovering")  # The node went with the last news, long before it was missed.
    seconds = _with_open_interval(scene.with_status(stopwatch=watch).job, scene.now)
    clocked = watch.interrupted_seconds + (_open_seconds(watch, scene.now) if watch.activity == _INTERRUPTED else 0.0)
    if recovered:
        # Most restarts in place are over between two heartbeats, and our own clock saw only running.
        source = "redone" if scene.job.spec.task else "training"
        moved = min(recovered - clocked, seconds[source])
        seconds[source], seconds["recovering"] = seconds[source] - moved, seconds["recovering"] + moved
        scene = note_recovering_time(scene, settled)
    inherited = watch.inherited_seconds
    if scene.job.spec.task and scene.status.start_time:
        # Training that is older than this job was done by another, on the same output.
        inherited = max(inherited, round(reported - (scene.now - parse_time(scene.status.start_time)), 3))
        ran = seconds["training"] + seconds["saving"] + seconds["redone"]
        seconds["training"], seconds["saving"] = max(0.0, reported - inherited), seconds["saving"] + saved
        rest = ran - seconds["training"] - seconds["saving"]
        seconds["redone"] = max(0.0, rest)
        if rest < 0:  # It began to train before we heard of it.
            late = "recovering" if watch.activity in ("recovering", _INTERRUPTED) else "starting"
            seconds[late] = max(0.0, seconds[late] + rest)
    if beat and saved:
        scene = note_saving_time(scene, beat.saving_seconds)
    since = format_time(scene.now) if activity else None
    return scene.with_status(
        goodput=Goodput(**{f"{name}_seconds": round(value, 3) for name, value in seconds.items()}),
        stopwatch=Stopwatch(
            activity=activity,
            since=since,
            reported_seconds=reported,
            inherited_seconds=inherited,
            interrupted_seconds=round(clocked, 3) if activity == _INTERRUPTED else 0.0,
        ),
    )


def seconds_by_activity(job: TrainingJob, now: float) -> dict[str, float]:
    """Up to now. For a task that runs, up to its last heartbeat: only the next can tell what it has done since."""
    watch = job.status.stopwatch
    unknown = job.spec.task and watch and watch.activity == "running"
    return _with_open_interval(job, None if unknown else now)


def _with_open_interval(job: TrainingJob, now: float | None) -> dict[str, float]:
    seconds = {name.removesuffix("_seconds"): value for name, value in vars(job.status.goodput or Goodput()).items()}
    watch = job.status.stopwatch
    if now is not None and watch and watch.activity:
        running = "redone" if job.spec.task else "training"  # A task's heartbeat then claims its share.
        name = {"running": running, _INTERRUPTED: "recovering"}.get(watch.activity, watch.activity)
        seconds[name] += _open_seconds(watch, now)
    return seconds


def _open_seconds(watch: Stopwatch, now: float) -> float:
    return max(0.0, now - parse_time(watch.since)) if watch.since else 0.0


def _activity(scene: Scene, *, recovering: bool) -> str | None:
    status = scene.status
    if scene.job.ended or status.phase is Phase.SUSPENDED:
        return None
    if status.state == TrainerState.RUNNING:
        return "running"
    if recovering:
        return "recovering"
    if status.state == TrainerState.INTERRUPTED and scene.gang.state is not GangState.CLOSED:
        return _INTERRUPTED
    return "starting" if scene.gang.placed_at or scene.gang.started_at else "queueing"
