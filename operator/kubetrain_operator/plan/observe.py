"""Notes in status what the pods have done. It decides nothing."""

from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import MAX_METRIC_NAME, MAX_WARNING, Heartbeat
from kubetrain_operator.model.pod import Pod
from kubetrain_operator.model.text import clip, format_time
from kubetrain_operator.plan.scene import Scene


def note_pods(scene: Scene) -> Scene:
    gang, members = scene.gang, scene.members
    if gang.closed:
        return scene
    now = format_time(scene.now)
    finished = {*gang.finished, *(replica for replica, pod in enumerate(members) if pod and _succeeded(pod))}
    started = all(replica in finished or (pod and pod.started) for replica, pod in enumerate(members))
    if started and not scene.status.start_time:
        scene = scene.with_status(start_time=now, image=_pinned(scene.status.image, members[0]))
    placed = all(replica in finished or (pod and pod.node) for replica, pod in enumerate(members))
    return scene.with_gang(
        created=gang.created or all(members),
        placed_at=gang.placed_at or (now if placed else None),
        started_at=gang.started_at or (now if started else None),
        finished=sorted(finished),
    )


def _succeeded(pod: Pod) -> bool:
    if not pod.exit or pod.exit.code != 0:
        return False
    if pod.exit.last_word:
        return pod.exit.last_word.state == TrainerState.FINISHED
    # Many programs answer SIGTERM by saving and exiting with 0, well short of the end.
    if pod.delete_requested_at is not None:
        return pod.exit.time < pod.delete_requested_at
    return not pod.disruption


def _pinned(image: str | None, pod: Pod | None) -> str | None:
    """The image with its digest, where the node got it from a registry, as a tag can move."""
    if not image or "@" in image or not pod:
        return image
    pulled_from, _, digest = (pod.image_id or "").partition("@")
    repository = image.rpartition(":")[0] if ":" in image.rpartition("/")[2] else image
    return f"{image}@{digest}" if digest and f"/{pulled_from}".endswith(f"/{repository}") else image


def latest_heartbeat(scene: Scene) -> Heartbeat | None:
    leader = scene.members[0] if scene.members else None
    if leader is None:  # Status has its last word by now, and the last poll is older than that.
        return None
    last_word = leader.exit.last_word if leader.exit else None
    return next((beat for beat in (last_word, scene.heartbeat) if beat and scene.is_current(beat)), None)


def shows_training(beat: Heartbeat) -> bool:
    return beat.state in (TrainerState.RUNNING, TrainerState.FINISHED)


def note_heartbeat(scene: Scene) -> Scene:
    """What a heartbeat leaves out stays as it was, so a restart does not blank the last known values."""
    beat, status = latest_heartbeat(scene), scene.status
    if beat is None:
        return scene
    if beat.progress and beat.progress.iteration < scene.gang.iteration:
        scene = scene.with_gang(iteration=beat.progress.iteration)
    return scene.with_status(
        progress=beat.progress or status.progress,
        metrics={clip(name, MAX_METRIC_NAME * 2): value for name, value in beat.metrics.items()} or status.metrics,
        checkpoint=clip(beat.checkpoint, 1100) if beat.checkpoint else status.checkpoint,
    )


def heartbeat_warnings(scene: Scene) -> list[str] | None:
    beat = latest_heartbeat(scene)
    return [clip(warning, MAX_WARNING) for warning in beat.warnings] if beat else None
