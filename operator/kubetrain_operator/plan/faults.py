"""What follows a failure: a restart, free or counted, or the end."""

from kubetrain.api.status import Failure
from kubetrain_operator.model.text import format_time, parse_time
from kubetrain_operator.plan.blame import Blame, Kind, find_cause
from kubetrain_operator.plan.scene import Scene
from kubetrain_operator.plan.transitions import back_off, close_gang, fail, record

# How long to wait for a better explanation while other pods seem to run. A dead node takes 50 s to show.
PATIENCE = {Kind.PROGRAM: 3.0, Kind.EFFECT: 75.0}
STEADY_AFTER = 60.0  # A command reports no iterations, so running this long stands for progress.


def handle_failure(scene: Scene) -> Scene | None:
    """Closing the gang and counting its fault are one write, so no fault can be counted twice."""
    cause = find_cause(scene)
    if cause is None:
        return scene.with_gang(suspect=None, suspected_at=None) if scene.gang.suspect else None
    if not scene.gang.suspect:
        scene = scene.with_gang(suspect=cause.failure.pod, suspected_at=format_time(scene.now))
    others_may_speak = any(pod and pod.live for pod in scene.unfinished.values())
    if others_may_speak and scene.now < patient_until(scene, cause):
        return scene

    failure, status = cause.failure, scene.status
    scene, story = record(scene, failure), _story(failure)
    if cause.kind is Kind.CONFIGURATION:
        return fail(scene, failure.reason, failure.message)
    pause = 0.0 if _progressed(scene) else back_off(scene, first=2, longest=300)
    if cause.kind is Kind.START:
        return close_gang(scene, failure.reason, story, back_off(scene, first=2, longest=60), clock_runs=True)
    if cause.kind is not Kind.INFRASTRUCTURE:
        spent, allowed = status.counted_restarts or 0, scene.job.spec.failure_policy.max_restarts
        if spent >= allowed:
            return fail(
                scene, failure.reason, f"{story}\nNo restarts are left: failurePolicy.maxRestarts is {allowed}."
            )
        scene = scene.with_status(counted_restarts=spent + 1)
    if cause.kind is not Kind.INFRASTRUCTURE or scene.gang.started_at:
        by_reason = {**status.restarts_by_reason, failure.reason: status.restarts_by_reason.get(failure.reason, 0) + 1}
        scene = scene.with_status(restarts=status.restarts + 1, restarts_by_reason=by_reason)
    return close_gang(scene, failure.reason, story, pause)


def patient_until(scene: Scene, cause: Blame) -> float:
    since = parse_time(scene.gang.suspected_at) if scene.gang.suspected_at else scene.now
    return since + PATIENCE.get(cause.kind, 0.0)


def _progressed(scene: Scene) -> bool:
    gang, progress = scene.gang, scene.status.progress
    if progress:
        return progress.iteration > gang.iteration
    return not scene.job.spec.task and bool(gang.started_at and scene.now - parse_time(gang.started_at) >= STEADY_AFTER)


def _story(failure: Failure) -> str:
    where = f"pod {failure.pod}" + (f" on {failure.node}" if failure.node else "")
    return (where if failure.rank is None else f"rank {failure.rank} in {where}") + f": {failure.message}"
