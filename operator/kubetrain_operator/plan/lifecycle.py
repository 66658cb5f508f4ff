"""What the spec asks for: to be checked, suspended, resized, cut off and removed."""

from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError
from kubetrain.api.faults import KILLED_WHILE_STOPPING
from kubetrain.api.heartbeat import MISCONFIGURED
from kubetrain.api.status import GangState, Phase
from kubetrain.api.times import format_time, parse_time
from kubetrain_operator.builders.pod import build_pod
from kubetrain_operator.builders.scheduling import gang_scheduler_of
from kubetrain_operator.builders.storage import outlives_the_pod
from kubetrain_operator.model import reasons
from kubetrain_operator.plan.cleanup import in_the_way
from kubetrain_operator.plan.gang import close_gang, deactivate_gang, note_pod_group, open_gang, suspend_gang
from kubetrain_operator.plan.observe import news_of_the_end
from kubetrain_operator.plan.outcomes import fail, succeed
from kubetrain_operator.plan.scene import Scene

NO_DURABLE_OUTPUT = "Nothing that this job saves outlives its pods"
_FLUSHING_SECONDS = 600
_RESUME = "set spec.suspend to false"


def refuse_unusable(scene: Scene) -> Scene | None:
    job = scene.job
    if not scene.settings.allows_jobs_in(job.namespace):
        message = f"{job.namespace} is the operator's own namespace. Apply the job in another one."
        return fail(scene, MISCONFIGURED, message)
    return fail(scene, MISCONFIGURED, job.problem) if job.problem else None


def handle_success(scene: Scene) -> Scene | None:
    gang = scene.gang
    if gang.state is GangState.CLOSED:
        return None
    if (limit := stragglers_end_at(scene)) is None:
        return None if scene.unfinished else succeed(scene)
    # A replacement that came too late took no part, and would wait for ever.
    news = news_of_the_end(scene)
    last = max((word.generation for word in news), default=gang.generation)
    absent = {replica for word in news for replica in word.absent}
    took_part = [
        pod for at, pod in scene.unfinished.items() if pod and gang.generation_of(at) <= last and at not in absent
    ]
    ending = any(pod.running and not pod.node_silent for pod in took_part)
    return scene if ending and scene.now < limit else succeed(scene)


def stragglers_end_at(scene: Scene) -> float | None:
    """Once all workers have finished, the agents may still be flushing loggers."""
    finished_at = scene.gang.finished_at
    return parse_time(finished_at) + _FLUSHING_SECONDS if finished_at else None


def deadline_at(scene: Scene) -> float | None:
    limit, status = scene.job.spec.active_deadline_seconds, scene.status
    if limit is None or not status.active_since:
        return None
    return parse_time(status.active_since) + limit - (status.active_seconds or 0)


def handle_deadline(scene: Scene) -> Scene | None:
    if (limit := deadline_at(scene)) is None or scene.now < limit:
        return None
    seconds = scene.job.spec.active_deadline_seconds
    return fail(scene, reasons.DEADLINE_EXCEEDED, f"the job was still active after {seconds} s (activeDeadlineSeconds)")


def run_deadline_clock(scene: Scene) -> Scene:
    status = scene.status
    holds_pods = scene.gang.waiting_since and scene.gang.state is not GangState.CLOSED
    active = not (scene.job.ended or scene.job.spec.suspend or (status.reason == reasons.QUEUED and not holds_pods))
    if active:
        return scene if status.active_since else scene.with_status(active_since=format_time(scene.now))
    if not status.active_since:
        return scene
    spent = (status.active_seconds or 0) + max(0, scene.now - parse_time(status.active_since))
    return scene.with_status(active_since=None, active_seconds=round(spent, 3))


def expires_at(scene: Scene) -> float | None:
    ttl, ended = scene.job.spec.ttl_seconds_after_finished, scene.status.completion_time
    return parse_time(ended) + ttl if ended and ttl is not None else None


def handle_deactivation(scene: Scene) -> Scene | None:
    """New pods would be a new Workload, which would undo a time limit or a `kueuectl stop`."""
    if scene.job.spec.suspend:
        return None
    if scene.gang.deactivated:
        return scene
    why = next((pod.disruption for pod in scene.members if pod and pod.deactivated), None)
    if why is None or scene.gang.state is GangState.CLOSED:
        return None
    return deactivate_gang(scene, f"Kueue has stopped the job. {why.message.rstrip('.')}. To queue it anew, {_RESUME}")


def handle_suspend(scene: Scene) -> Scene | None:
    """The phase turns only once the pods are gone, so whoever waits for it finds the checkpoint saved."""
    if not scene.job.spec.suspend:
        return None
    scene, is_stopping = suspend_gang(scene), in_the_way(scene)
    if scene.status.reason != reasons.DEACTIVATED:
        stopping = reasons.SUSPENDING, "waiting for the pods to stop"
        reason, message = stopping if is_stopping else (None, f"{_RESUME} to go on")
        scene = scene.with_status(reason=reason, message=message)
    state = TrainerState.INTERRUPTED if scene.status.start_time else TrainerState.INITIALIZING
    return scene if is_stopping else scene.with_status(phase=Phase.SUSPENDED, state=state)


def handle_change(scene: Scene) -> Scene | None:
    gang, replicas = scene.gang, scene.job.spec.replicas
    if gang.state is GangState.CLOSED or gang.fingerprint == scene.job.fingerprint:
        return None
    if gang.replicas != scene.job.spec.pod_count:
        return close_gang(scene, reasons.RESIZING, f"stopping {gang.replicas} pods, to go on with {replicas}")
    return close_gang(scene, reasons.STARTING, "replacing the pods, as the pod fields have changed")


def handle_moved_branch(scene: Scene) -> Scene | None:
    """Pods that were made before the commit was pinned have each looked up the ref for themselves."""
    commit = scene.status.commit
    if commit and any(pod and pod.commit not in (None, commit) for pod in scene.members):
        return close_gang(scene, reasons.STARTING, "replacing the pods, as the branch moved while they started")
    return None


def start_next_generation(scene: Scene) -> Scene | None:
    """Two gangs never run together: the old one may still be saving, and holds what the new one needs."""
    gang = scene.gang
    if gang.state is not GangState.CLOSED:
        return None
    if scene.status.reason in (reasons.SUSPENDING, reasons.DEACTIVATED) and scene.status.phase is not Phase.SUSPENDED:
        scene = close_gang(scene, reasons.STARTING, "resumed before the pods had stopped")
    if (scene.backing_off and gang.fingerprint == scene.job.fingerprint) or in_the_way(scene) or gang.pod_group:
        return scene
    opened = open_gang(scene)
    try:
        scene.job.spec.check_output()
        first = build_pod(opened.job, opened.gang, 0, opened.status.image or "", scene.settings)
    except FieldError as error:
        return fail(scene, MISCONFIGURED, str(error))
    opened = note_pod_group(opened, gang_scheduler_of(first, scene.settings))
    spec, pod, warnings = scene.job.spec, first["spec"], []
    if spec.is_recovered and not (spec.output and outlives_the_pod(spec.output, pod, pod["containers"][0])):
        cause = f"spec.output ({spec.output[:100]}) is on no durable volume" if spec.output else "it has no spec.output"
        warnings = [f"{NO_DURABLE_OUTPUT}, so a restart begins afresh: {cause}. Write output: pvc://CLAIM/FOLDER."]
    losses = [warning for warning in scene.status.warnings if warning.startswith(KILLED_WHILE_STOPPING)]
    return opened.with_status(warnings=warnings + losses[:1])
