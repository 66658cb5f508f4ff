"""Replaces a lost pod alone, while the other agents keep their state and wait."""

from kubetrain.api.spec.lifecycle import seconds_in
from kubetrain.api.status import GangState
from kubetrain.api.times import parse_time
from kubetrain_operator.model import reasons
from kubetrain_operator.model.pod import KUEUE_FINALIZER, Pod
from kubetrain_operator.plan.blame import Blame, Kind
from kubetrain_operator.plan.cleanup import may_run
from kubetrain_operator.plan.gang import back_off, close_gang, postpone_replacement, rename_pods
from kubetrain_operator.plan.observe import trains_on
from kubetrain_operator.plan.scene import Scene
from kubetrain_operator.plan.startup import why_in_status, why_waiting


def others_can_wait(scene: Scene, blames: dict[int, Blame]) -> bool:
    gang, pods = scene.gang, {replica: pod for replica, pod in enumerate(scene.members) if pod}
    if gang.state not in (GangState.RUNNING, GangState.REPLACING) or gang.finished:
        return False
    if not scene.job.spec.has_agent:  # An elastic launcher goes on without a lost pod, and waits for none.
        are_left = scene.are_enough(pod and pod.running and at not in blames for at, pod in enumerate(scene.members))
        return are_left and all(each.kind in (Kind.INFRASTRUCTURE, Kind.START) for each in blames.values())
    # One that could not meet the others has given up only for itself, if they train.
    given_up = [each for each in blames.values() if each.gave_up]
    if any(each.kind is not Kind.EFFECT or not (gang.flexible and trains_on(scene)) for each in given_up):
        return False
    # Kueue would not take a replacement with another affinity for one of the group.
    moves = any(each.leaves_node for each in blames.values())
    if any(pod.group_stopped or (pod.in_kueue and moves) for pod in pods.values()):
        return False
    return any(pod.running for replica, pod in pods.items() if replica not in blames)


def rename_half_made(scene: Scene) -> Scene | None:
    """Nobody knows whether a missing replacement was never made or was lost, so the next try has another name."""
    return rename_pods(scene, scene.gang.unmade) if scene.in_doubt and scene.gang.unmade else None


def handle_refusal(scene: Scene) -> Scene | None:
    """A quota often has room only once the old pod has gone, so the others stay."""
    if (refusal := scene.refusal) is None or not scene.gang.waiting_since:
        return None
    waited = scene.now - parse_time(scene.gang.waiting_since)
    scene = postpone_replacement(scene, min(max(1, waited / 2), 10))
    return scene.with_status(reason=reasons.FAILED_CREATE, message=refusal.message)


def to_make(scene: Scene) -> list[int]:
    """A replacement starts while the old pod still stops, except under Kueue, which would delete it as surplus."""
    return [] if any(pod.in_kueue and pod.live for pod in scene.retired) else scene.gang.unmade


def release_at(scene: Scene) -> float | None:
    gang = scene.gang
    if gang.state is GangState.CLOSED or not gang.waiting_since:
        return None
    return parse_time(gang.waiting_since) + seconds_in(scene.job.spec.failure_policy.startup_timeout)


def release_the_others(scene: Scene) -> Scene | None:
    """They save what they hold when they are told to stop."""
    if (limit := release_at(scene)) is None:
        return None
    if any(_lingers_in_kueue(pod, scene.now) for pod in scene.retired):
        message = f"Kueue still counts the lost pod, so all start anew. {scene.status.message}"
        return close_gang(scene, scene.status.reason or reasons.STARTING, message)
    return None if scene.now < limit else release(scene)


def _lingers_in_kueue(pod: Pod, now: float) -> bool:
    """Kueue's own finalizer is removed from a pod that was given up, but no other."""
    return pod.in_kueue and pod.live and not may_run(pod, now) and bool(set(pod.finalizers) - {KUEUE_FINALIZER})


def release(scene: Scene) -> Scene:
    why = why_in_status(scene) if scene.gang.unmade else why_waiting(scene)
    timeout = scene.job.spec.failure_policy.startup_timeout
    message = f"a lost pod was not replaced within {timeout} (failurePolicy.startupTimeout), so all were released."
    return close_gang(scene, why.reason, f"{message} {why.message}", back_off(scene, first=10, longest=300))


def describe(scene: Scene) -> Scene | None:
    """The failure stays the reason, unless something holds the replacement up."""
    if scene.gang.state is not GangState.REPLACING:
        return None
    why, failures = why_waiting(scene), scene.status.failures
    shows_failure = bool(failures) and scene.status.reason == failures[-1].reason
    if why.reason == reasons.STARTING and (shows_failure or scene.gang.unmade):
        return scene
    return scene.with_status(reason=why.reason, message=why.message)
