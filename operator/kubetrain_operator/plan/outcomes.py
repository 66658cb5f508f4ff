"""Records in status a failure, a restart, and the end of the job."""

from dataclasses import replace

from kubetrain.api.enums import TrainerState
from kubetrain.api.status import Failure, Phase
from kubetrain.api.times import format_time
from kubetrain_operator.model.text import clip
from kubetrain_operator.plan.gang import end_gang
from kubetrain_operator.plan.scene import Scene

_FAILURES_KEPT = 10
_OLDER_MESSAGE = 400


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
    return end_gang(scene).with_status(
        phase=phase, state=state, reason=reason, message=message, completion_time=format_time(scene.now)
    )
