"""Replaces a lost pod alone, while the other agents keep their state and wait."""

from kubetrain.api.enums import TrainerState
from kubetrain.api.spec.lifecycle import seconds_in
from kubetrain.api.status import Phase
from kubetrain_operator.model import reasons
from kubetrain_operator.model.pod import Why
from kubetrain_operator.model.text import format_time, parse_time
from kubetrain_operator.plan.blame import Blame
from kubetrain_operator.plan.cleanup import may_run
from kubetrain_operator.plan.scene import Scene
from kubetrain_operator.plan.startup import why_waiting
from kubetrain_operator.plan.transitions import back_off, close_gang


def others_can_wait(scene: Scene, blames: dict[int, Blame]) -> bool:
    gang, pods = scene.gang, {replica: pod for replica, pod in enumerate(scene.members) if pod}
    if not scene.job.spec.has_agent or not gang.started_at or gang.finished:
        return False
    if any(blame.gave_up for blame in blames.values()) or any(pod.group_stopped for pod in pods.values()):
        return False
    return any(pod.running for replica, pod in pods.items() if replica not in blames)


def replace_pods(scene: Scene, replicas: list[int], reason: str, message: str, pause: float) -> Scene:
    status, gang = scene.status, scene.gang
    scene = _rename(scene, replicas).with_gang(
        waiting_since=gang.waiting_since or format_time(scene.now),
        suspect=None,
        suspected_at=None,
        iteration=status.progress.iteration if status.progress else 0,
        retry_at=format_time(scene.now + pause) if pause else None,
        setbacks=gang.setbacks + 1 if pause else 0,
    )
    # Only a heartbeat ends INTERRUPTED, so a job from which none has ever come stays as it is.
    state = status.state if status.state == TrainerState.INITIALIZING else TrainerState.INTERRUPTED
    return scene.with_status(phase=Phase.RESTARTING, state=state, reason=reason, message=message)


def _rename(scene: Scene, replicas: list[int]) -> Scene:
    """Their old pods are no members from here on, so they are never told of the new generation."""
    gang, generation = scene.gang, scene.gang.generation + 1
    if 0 in replicas:
        scene = scene.with_gang(saving_seconds=0.0, recovering_seconds=0.0)
    return scene.with_gang(
        generation=generation,
        first_generation=gang.opened_in,
        replaced={**gang.replaced, **{str(replica): generation for replica in replicas}},
        unmade=sorted({*gang.unmade, *replicas}),
        seed=gang.heard,
    )


def rename_half_made(scene: Scene) -> Scene | None:
    """Nobody knows whether a missing replacement was never made or was lost, so the next try has another name."""
    return _rename(scene, scene.gang.unmade) if scene.in_doubt and scene.gang.unmade else None


def handle_refusal(scene: Scene) -> Scene | None:
    """A quota often has room only once the old pod has gone, so the others stay."""
    if (refusal := scene.refusal) is None or not scene.gang.waiting_since:
        return None
    waited = scene.now - parse_time(scene.gang.waiting_since)
    scene = scene.with_gang(retry_at=format_time(scene.now + min(max(1, waited / 2), 10)))
    return scene.with_status(reason=reasons.FAILED_CREATE, message=refusal.message)


def to_make(scene: Scene) -> list[int]:
    """A replacement starts while the old pod still stops, except under Kueue, which would delete it as surplus."""
    gang = scene.gang
    if not gang.unmade or (gang.retry_at and scene.now < parse_time(gang.retry_at)):
        return []
    return [] if any(pod.in_kueue and pod.live for pod in scene.retired) else gang.unmade


def release_at(scene: Scene) -> float | None:
    gang = scene.gang
    if gang.closed or not gang.waiting_since:
        return None
    return parse_time(gang.waiting_since) + seconds_in(scene.job.spec.failure_policy.startup_timeout)


def release_the_others(scene: Scene) -> Scene | None:
    """They save what they hold when they are told to stop."""
    if (limit := release_at(scene)) is None:
        return None
    if any(pod.in_kueue and pod.live and not may_run(pod, scene.now) for pod in scene.retired):
        message = f"Kueue still counts the lost pod, so all start anew. {scene.status.message}"
        return close_gang(scene, scene.status.reason or reasons.STARTING, message)
    return None if scene.now < limit else release(scene)


def release(scene: Scene) -> Scene:
    last = Why(scene.status.reason or reasons.STARTING, scene.status.message or "")
    why = last if scene.gang.unmade else why_waiting(scene)
    timeout = scene.job.spec.failure_policy.startup_timeout
    message = f"a lost pod was not replaced within {timeout} (failurePolicy.startupTimeout), so all were released."
    return close_gang(scene, why.reason, f"{message} {why.message}", back_off(scene, first=10, longest=300))


def describe(scene: Scene) -> Scene | None:
    """The failure stays the reason, unless something holds the replacement up."""
    if not scene.gang.waiting_since:
        return None
    why, failures = why_waiting(scene), scene.status.failures
    shows_failure = bool(failures) and scene.status.reason == failures[-1].reason
    if why.reason == reasons.STARTING and (shows_failure or scene.gang.unmade):
        return scene
    return scene.with_status(reason=why.reason, message=why.message)
