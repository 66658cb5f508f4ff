"""What follows a failed or lost pod: a restart, free or counted, of that pod or of all, or the end."""

from kubetrain.api.faults import restarts_left
from kubetrain.api.status import GangState
from kubetrain.api.times import parse_time
from kubetrain_operator.plan.blame import Blame, Kind, find_blames, find_cause
from kubetrain_operator.plan.gang import back_off, close_gang, note_suspect, replace_pods
from kubetrain_operator.plan.nodes import avoid_nodes, doubt_device_faults
from kubetrain_operator.plan.observe import latest_heartbeat, trains_on
from kubetrain_operator.plan.outcomes import count_restarts, fail, record, story_of
from kubetrain_operator.plan.replacement import others_can_wait, release
from kubetrain_operator.plan.scene import Scene

# How long to wait for a better explanation while other pods seem to run. A dead node takes 50 s to show.
PATIENCE = {Kind.PROGRAM: 3.0, Kind.EFFECT: 75.0}
STEADY_AFTER = 60.0  # A command reports no iterations, so running this long stands for progress.


def handle_failure(scene: Scene) -> Scene | None:
    """Giving up the pods and counting their fault are one write, so no fault can be counted twice."""
    blames, state = doubt_device_faults(scene, find_blames(scene)), scene.gang.state
    if not blames:
        return note_suspect(scene, None) if scene.gang.suspect else None
    cause, alone = find_cause(scene, blames.values()), others_can_wait(scene, blames)
    if cause.kind is Kind.EFFECT and state is GangState.REPLACING:  # The others have given up waiting before we did.
        return release(scene)
    if not scene.gang.suspect:
        scene = note_suspect(scene, cause.failure.pod)
    # Agents that wait have nothing to add. The kubelet may, until it has done with the pod.
    witnesses = [scene.members[replica] for replica in (blames if alone else scene.unfinished)]
    if any(pod and pod.live for pod in witnesses) and scene.now < _patient_until(scene, cause):
        return scene

    failure = cause.failure
    is_harmless = alone and not any(_was_training(scene, replica, blame) for replica, blame in blames.items())
    scene, story = avoid_nodes(record(scene, failure), blames), story_of(failure)
    if cause.kind is Kind.CONFIGURATION or cause.is_final:
        return fail(scene, failure.reason, failure.message)
    if cause.kind > Kind.START and not is_harmless:
        spent, policy = scene.status.counted_restarts or 0, scene.job.spec.failure_policy
        if not restarts_left(policy, spent):
            message = f"{story}\nNo restarts are left: failurePolicy.maxRestarts is {policy.max_restarts}."
            return fail(scene, failure.reason, message)
        scene = scene.with_status(counted_restarts=spent + 1)
    # Pods that go one after the other, as in a drain, make one restart.
    is_restart = cause.kind > Kind.START or (cause.kind is Kind.INFRASTRUCTURE and state is GangState.RUNNING)
    if is_restart and not is_harmless:
        scene = count_restarts(scene, failure.reason)
    if alone:
        return replace_pods(scene, list(blames), failure.reason, story, _pause_alone(scene, cause, blames))
    if cause.kind is Kind.START:
        pause = back_off(scene, first=2, longest=60)
        return close_gang(scene, failure.reason, story, pause, clock_runs=not scene.gang.started_at)
    return close_gang(scene, failure.reason, story, 0 if _progressed(scene) else back_off(scene, first=2, longest=300))


def _was_training(scene: Scene, replica: int, blame: Blame) -> bool:
    if not scene.gang.flexible:
        return True
    if blame.kind is Kind.EFFECT and trains_on(scene):  # It could not meet those that do.
        return False
    pod, beat = scene.members[replica], latest_heartbeat(scene)
    return (pod is None or pod.started) and not (beat and beat.lineup and replica in beat.lineup.standing_by)


def _patient_until(scene: Scene, cause: Blame) -> float:
    since = parse_time(scene.gang.suspected_at) if scene.gang.suspected_at else scene.now
    return since + PATIENCE.get(cause.kind, 0.0)


def _pause_alone(scene: Scene, cause: Blame, blames: dict[int, Blame]) -> float:
    """The others hold their GPUs meanwhile, so there is a pause only where the same would likely happen again."""
    had_started = all(pod.started for replica in blames if (pod := scene.members[replica]))
    bad_luck = had_started and (cause.kind is Kind.INFRASTRUCTURE or _progressed(scene))
    return 0.0 if bad_luck else back_off(scene, first=2, longest=60)


def _progressed(scene: Scene) -> bool:
    gang, progress = scene.gang, scene.status.progress
    if progress:
        return progress.iteration > gang.iteration
    return not scene.job.spec.task and bool(gang.started_at and scene.now - parse_time(gang.started_at) >= STEADY_AFTER)
