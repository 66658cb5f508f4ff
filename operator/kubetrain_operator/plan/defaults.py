"""Pins in status what completes a job's spec. The pass ends there, and the next one sees the whole spec."""

from kubetrain.api.devices import device_requests
from kubetrain.api.enums import DeviceType
from kubetrain.api.errors import FieldError
from kubetrain.api.heartbeat import MISCONFIGURED
from kubetrain.api.status import GangState
from kubetrain_operator.model import reasons
from kubetrain_operator.model.profiles import profile_for
from kubetrain_operator.plan.outcomes import fail
from kubetrain_operator.plan.scene import Scene

_SECONDS_BETWEEN_LOOKS = 5


def pin_profile(scene: Scene) -> Scene | None:
    """Until its pods first run, a job follows the chart, so that mending a profile mends the jobs that it holds up."""
    if scene.status.start_time:
        return None
    try:
        profile = profile_for(scene.job, scene.settings.profiles)
    except FieldError as error:  # A job whose profile has been removed since keeps it.
        return None if scene.status.profile else fail(scene, MISCONFIGURED, str(error))
    return None if profile == scene.status.profile else scene.with_status(profile=profile)


def reads_claims(scene: Scene) -> bool:
    """A job that an older release has started without its claims' GPUs goes on as it was."""
    job, status = scene.job, scene.status
    is_due = scene.gang.state is GangState.CLOSED and not (job.ended or job.spec.suspend)
    is_older = status.start_time and not scene.gang.revision
    return is_due and bool(status.claimed_gpus or (job.device_claims and not is_older))


def pin_claimed_gpus(scene: Scene) -> Scene | None:
    if (claimed := scene.claimed) is None:
        return None
    if claimed.missing:
        return scene.with_status(reason=reasons.FAILED_CREATE, message=f"there is no {claimed.missing}")
    spec, count = scene.job.spec, claimed.count
    if device_requests(spec.resources) or (spec.accelerator and spec.device_type != DeviceType.GPU):
        count = 0
    elif count and spec.devices != scene.status.claimed_gpus and (spec.devices or 0) > count:
        return fail(scene, MISCONFIGURED, f"spec.devices: it is {spec.devices}, but the claims have {count} GPU(s).")
    elif count is None and not (count := spec.devices) and not spec.command:
        return fail(scene, MISCONFIGURED, "spec.devices: a resource claim takes all of a node's GPUs, so say how many.")
    return None if (count or None) == scene.status.claimed_gpus else scene.with_status(claimed_gpus=count or None)


def look_again_at(scene: Scene) -> float | None:
    """Nothing watches claims."""
    return scene.now + _SECONDS_BETWEEN_LOOKS if scene.claimed and scene.claimed.missing else None
