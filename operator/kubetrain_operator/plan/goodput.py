"""Divides a job's time among what it was doing. The books change only when the job does, so waiting costs no writes."""

from dataclasses import replace

from kubetrain.api.enums import TrainerState
from kubetrain.api.goodput import IN_PLACE, open_seconds, with_open_interval
from kubetrain.api.status import GangState, Goodput, Phase, Stopwatch
from kubetrain.api.times import format_time, parse_time
from kubetrain_operator.model import reasons
from kubetrain_operator.plan.gang import note_recovering_time, note_saving_time
from kubetrain_operator.plan.observe import latest_heartbeat, shows_training
from kubetrain_operator.plan.scene import Scene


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
    seconds = with_open_interval(scene.job.spec, replace(scene.status, stopwatch=watch), scene.now)
    clocked = watch.interrupted_seconds + (open_seconds(watch, scene.now) if watch.activity == IN_PLACE else 0.0)
    seconds["redone"] += watch.unclaimed_seconds
    if recovered:
        # Most restarts in place are over between two heartbeats, and our own clock saw only running.
        source = "redone" if scene.job.spec.task else "training"
        moved = min(recovered - clocked, seconds[source])
        seconds[source], seconds["recovering"] = seconds[source] - moved, seconds["recovering"] + moved
        scene = note_recovering_time(scene, settled)
    inherited, unclaimed = watch.inherited_seconds, 0.0
    if scene.job.spec.task and scene.status.start_time:
        # Training that is older than this job was done by another, on the same output.
        inherited = max(inherited, round(reported - (scene.now - parse_time(scene.status.start_time)), 3))
        ran = seconds["training"] + seconds["saving"] + seconds["redone"]
        seconds["training"], seconds["saving"] = max(0.0, reported - inherited), seconds["saving"] + saved
        rest = ran - seconds["training"] - seconds["saving"]
        seconds["redone"] = max(0.0, rest)
        if not _has_lost_work(scene, watch, reported):
            # It is only the heartbeat's age, and at last the time that writing the results or stopping took.
            unclaimed, seconds["redone"] = seconds["redone"], 0.0
            if activity is None:
                seconds["saving"], unclaimed = seconds["saving"] + unclaimed, 0.0
        if rest < 0:  # It began to train before we heard of it.
            late = "recovering" if watch.activity in ("recovering", IN_PLACE) else "starting"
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
            interrupted_seconds=round(clocked, 3) if activity == IN_PLACE else 0.0,
            unclaimed_seconds=round(unclaimed, 3),
        ),
    )


def _has_lost_work(scene: Scene, watch: Stopwatch, reported: float) -> bool:
    status = scene.status
    redone = status.goodput.redone_seconds if status.goodput else 0.0
    return bool(status.restarts or redone or reported < watch.reported_seconds or status.phase is Phase.FAILED)


def _activity(scene: Scene, *, recovering: bool) -> str | None:
    status = scene.status
    if scene.job.ended or status.phase is Phase.SUSPENDED:
        return None
    if status.state == TrainerState.RUNNING:
        return "running"
    if recovering:
        return "recovering"
    if status.state == TrainerState.INTERRUPTED and scene.gang.state is not GangState.CLOSED:
        return IN_PLACE
    return "starting" if scene.gang.placed_at or scene.gang.started_at else "queueing"
