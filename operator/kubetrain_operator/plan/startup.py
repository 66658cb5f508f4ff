"""Why a job is not running yet, and how long it may stay so."""

from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import MISCONFIGURED
from kubetrain.api.spec.lifecycle import seconds_in
from kubetrain.api.status import GangState, Phase
from kubetrain.api.times import parse_time
from kubetrain_operator.model import reasons
from kubetrain_operator.model.pod import Why
from kubetrain_operator.model.text import format_duration
from kubetrain_operator.plan.gang import back_off, close_gang, note_equipped, retry_creation
from kubetrain_operator.plan.observe import is_interrupted, trains_on
from kubetrain_operator.plan.outcomes import fail
from kubetrain_operator.plan.scene import Scene

HALF_GANG_SECONDS = 180  # Long enough for the victims of a preemption to use a grace period of two minutes.


def handle_refusal(scene: Scene) -> Scene | None:
    """Unless the next try may succeed, the pods that were let in go again: they can do nothing without the rest."""
    if (refusal := scene.refusal) is None:
        return None
    # An admin's edit of a profile replaces the pods of each waiting job, and a mistake in it must not end them all.
    may_be_the_profiles = scene.status.profile and not scene.status.start_time and scene.gang.generation > 1
    if refusal.final and not may_be_the_profiles:
        return fail(scene, MISCONFIGURED, refusal.message)
    scene = note_equipped(scene) if refusal.kind == "Pod" else scene
    if refusal.transient:
        held_up = scene.with_status(reason=reasons.FAILED_CREATE, message=refusal.message)
        return release_half_gang(held_up) or retry_creation(held_up, back_off(scene, first=1, longest=30))
    return close_gang(scene, reasons.FAILED_CREATE, refusal.message, back_off(scene, first=2, longest=30))


def abandon_half_made(scene: Scene) -> Scene | None:
    """Nobody knows whether a missing pod was never made or was lost, and making it again could reuse a name."""
    if scene.in_doubt and scene.gang.state is GangState.CREATING:
        return close_gang(scene, reasons.STARTING, "creating the pods anew, as their creation was cut short")
    return None


def timeout_at(scene: Scene) -> float | None:
    gang = scene.gang
    have_nodes = scene.are_enough(at in gang.finished or (pod and pod.node) for at, pod in enumerate(scene.members))
    if gang.started_at or not gang.placed_at or not (have_nodes or gang.state is GangState.CLOSED):
        return None
    return parse_time(gang.placed_at) + seconds_in(scene.job.spec.failure_policy.startup_timeout)


def handle_timeout(scene: Scene) -> Scene | None:
    if (limit := timeout_at(scene)) is None or scene.now < limit:
        return None
    last = Why(scene.status.reason or "", scene.status.message or "")
    why = last if scene.gang.state is GangState.CLOSED else why_waiting(scene)
    timeout = scene.job.spec.failure_policy.startup_timeout
    message = f"the pods did not start within {timeout} (failurePolicy.startupTimeout). {why.reason}: {why.message}"
    return fail(scene, reasons.STARTUP_TIMEOUT, message)


def release_at(scene: Scene) -> float | None:
    """When to give up the nodes of a gang that has only some."""
    gang, policy = scene.gang, scene.job.spec.failure_policy
    pods = [pod for pod in scene.unfinished.values() if pod]
    placed = [pod.placed_at for pod in pods if pod.placed_at is not None]
    wanted = scene.unfinished if gang.retry_at else pods  # Until a create fails, more pods are on their way.
    if gang.state not in (GangState.CREATING, GangState.STARTING) or not placed or len(placed) == len(wanted):
        return None
    if gang.flexible and scene.are_enough(pod and pod.node for pod in scene.members):
        return None
    if policy.scheduling_timeout:
        return min(placed) + seconds_in(policy.scheduling_timeout)
    if gang.pod_group or any(pod.in_kueue for pod in pods):  # A release would lose the job its place in the queue.
        return None
    return min(placed) + min(HALF_GANG_SECONDS, seconds_in(policy.startup_timeout))


def release_half_gang(scene: Scene) -> Scene | None:
    if (limit := release_at(scene)) is None or scene.now < limit:
        return None
    why = why_waiting(scene) if all(scene.members) else why_in_status(scene)
    pause = back_off(scene, first=10, longest=300)
    message = (
        "not all pods found a node in time (failurePolicy.schedulingTimeout), so all were released, "
        f"to try again after {format_duration(pause)}."
    )
    return close_gang(scene, why.reason, f"{message} {why.message}", pause)


def describe(scene: Scene) -> Scene:
    """Set the phase and the reason of a gang that nothing has happened to."""
    if scene.gang.state is GangState.CREATING:
        return scene
    if scene.gang.state is GangState.STARTING:
        why = _why_incomplete(scene)
        init_failed = scene.gang.placed_at and scene.status.reason == reasons.INIT_CONTAINER_FAILED
        if why.reason == reasons.STARTING and init_failed:
            return scene  # It will most likely fail again, and that is the better answer to "why is it waiting?".
        return scene.with_status(reason=why.reason, message=why.message)
    if not scene.job.spec.has_agent or trains_on(scene):
        scene = scene.with_status(state=TrainerState.RUNNING)
    elif is_interrupted(scene) or scene.status.state == TrainerState.INTERRUPTED:
        if not scene.status.reason:
            scene = scene.with_status(reason=reasons.INTERRUPTED, message="the workers have stopped, to start again")
        return scene.with_status(phase=Phase.RESTARTING, state=TrainerState.INTERRUPTED)
    silent = next((pod for pod in scene.unfinished.values() if pod and pod.node_silent), None)
    if silent:
        message = f"{silent.node} has stopped reporting. Unless it comes back soon, pod {silent.name} is given up"
        return scene.with_status(phase=Phase.RUNNING, reason=reasons.NODE_NOT_READY, message=message)
    if scene.gang.flexible and (why := _why_incomplete(scene)).reason != reasons.STARTING:
        return scene.with_status(phase=Phase.RUNNING, reason=why.reason, message=why.message)
    return scene.with_status(phase=Phase.RUNNING, reason=None, message=None)


def _why_incomplete(scene: Scene) -> Why:
    is_refused = scene.gang.unmade and scene.status.reason == reasons.FAILED_CREATE
    return why_in_status(scene) if is_refused else why_waiting(scene)


def why_in_status(scene: Scene) -> Why:
    """For a pod that was never made, and so cannot say what holds it up."""
    return Why(scene.status.reason or reasons.STARTING, scene.status.message or "")


def why_waiting(scene: Scene) -> Why:
    pods = [pod for pod in scene.unfinished.values() if pod and not pod.started]
    if gated := next((pod for pod in pods if pod.gates), None):
        gates = ", ".join(gated.gates)
        return Why(reasons.QUEUED, f"waiting to be admitted: the pods have the scheduling gate {gates}")
    for pod in sorted(pods, key=lambda pod: bool(pod.node)):
        if why := (scene.complaints.get(pod.uid) if pod.being_set_up else pod.waiting):
            keeps_off = f" It keeps off {', '.join(sorted(pod.avoids))} (status.avoidedNodes)." * bool(pod.avoids)
            return Why(why.reason, f"pod {pod.name}: {why.message}{'' if pod.node else keeps_off}")
    if all(pod.node for pod in pods):
        return Why(reasons.STARTING, "the pods have nodes, and are starting")
    return Why(reasons.STARTING, "waiting for the scheduler")
