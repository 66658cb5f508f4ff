"""The ways in which a job's status moves on."""

import zlib
from dataclasses import replace

from kubetrain.api.enums import TrainerState
from kubetrain.api.status import Failure, Gang, Phase
from kubetrain_operator.model import reasons
from kubetrain_operator.model.text import clip, format_time
from kubetrain_operator.plan.scene import Scene

_FAILURES_KEPT = 10
_OLDER_MESSAGE = 400


def open_gang(scene: Scene) -> Scene:
    """Start the next generation. The reason for the last one's end stays until the new pods have one of their own."""
    status, spec, last = scene.status, scene.job.spec, scene.gang
    changed = last.fingerprint != scene.job.fingerprint
    gang = Gang(
        generation=last.generation + 1,
        replicas=spec.replicas,
        fingerprint=scene.job.fingerprint,
        template_image=scene.job.template_image,
        iteration=status.progress.iteration if status.progress else 0,
        setbacks=0 if changed else last.setbacks,
        placed_at=None if changed else last.placed_at,
        heard=last.heard,
        seed=last.heard,
    )
    if not status.start_time or gang.template_image != last.template_image:
        scene = scene.with_status(image=gang.template_image or spec.image or scene.settings.trainer_image)
    if not (status.start_time and status.runtime_image):
        may_need_runtime = spec.image or spec.pip or spec.pod_template or (spec.source and spec.source.git)
        scene = scene.with_status(runtime_image=scene.settings.runtime_image if may_need_runtime else None)
    if status.phase is Phase.SUSPENDED or not status.reason:
        scene = scene.with_status(phase=Phase.PENDING, reason=reasons.STARTING, message="creating the pods")
    return scene.with_status(gang=gang, state=TrainerState.INITIALIZING)


def close_gang(scene: Scene, reason: str, message: str, pause: float = 0.0, *, clock_runs: bool = False) -> Scene:
    """Stop the pods, to start new ones after `pause` seconds. With `clock_runs`, the start-up timeout carries over."""
    status, gang = scene.status, scene.gang
    scene = scene.with_gang(
        closed=True,
        retry_at=format_time(scene.now + pause) if pause else None,
        setbacks=gang.setbacks + 1 if pause else 0,
        placed_at=gang.placed_at if clock_runs else None,
    )
    if gang.started_at:
        scene = scene.with_status(phase=Phase.RESTARTING, state=TrainerState.INTERRUPTED)
    return scene.with_status(reason=reason or status.reason, message=message)


def back_off(scene: Scene, first: float, longest: float) -> float:
    """Doubles with each setback. Jobs differ by up to a fifth, so two that are in each other's way fall out of step."""
    spread = zlib.crc32(f"{scene.job.uid}/{scene.gang.generation}".encode()) / 2**32
    return min(first * 2.0 ** min(scene.gang.setbacks, 16), longest) * (1 - spread / 5)


def record(scene: Scene, failure: Failure) -> Scene:
    earlier = scene.status.failures[-(_FAILURES_KEPT - 1) :]
    shortened = [replace(old, message=clip(old.message, _OLDER_MESSAGE)) for old in earlier]
    return scene.with_status(failures=[*shortened, replace(failure, time=format_time(scene.now, "seconds"))])


def count_restarts(scene: Scene, reason: str, count: int = 1) -> Scene:
    by_reason = scene.status.restarts_by_reason
    return scene.with_status(
        restarts=scene.status.restarts + count,
        restarts_by_reason={**by_reason, reason: by_reason.get(reason, 0) + count},
    )


def story_of(failure: Failure) -> str:
    pod = failure.pod and f"pod {failure.pod}" + (f" on {failure.node}" if failure.node else "")
    rank = None if failure.rank is None else f"rank {failure.rank}"
    where = " in ".join(filter(None, (rank, pod))) or "a worker"
    when = "" if failure.iteration is None else f", at iteration {failure.iteration}"
    return f"{where}{when}: {failure.message}"


def succeed(scene: Scene) -> Scene:
    return _end(scene, Phase.SUCCEEDED, TrainerState.FINISHED, None, None)


def fail(scene: Scene, reason: str, message: str) -> Scene:
    return _end(scene, Phase.FAILED, TrainerState.INTERRUPTED, reason, message)


def _end(scene: Scene, phase: Phase, state: TrainerState, reason: str | None, message: str | None) -> Scene:
    if scene.status.gang:
        scene = scene.with_gang(closed=True, retry_at=None)
    return scene.with_status(
        phase=phase, state=state, reason=reason, message=message, completion_time=format_time(scene.now)
    )
