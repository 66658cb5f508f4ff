"""What a pod needs to get its devices."""

from typing import Any

from kubetrain.api.devices import request_of
from kubetrain.api.enums import DeviceType
from kubetrain.api.spec import Spec
from kubetrain_operator.builders.merge import merge
from kubetrain_operator.builders.tpu_slices import slice_placement, worker_variables
from kubetrain_operator.model.job import Job

_RESOURCES = ("spec", "resources")


def resources_of(spec: Spec) -> dict[str, Any]:
    request = request_of(spec)
    return merge({"limits": {request.resource: request.amount}} if request else {}, spec.resources, _RESOURCES)


def device_variables(job: Job, replica: int) -> dict[str, str]:
    return worker_variables(job, replica) if job.spec.device_type == DeviceType.TPU else {}


def device_placement(spec: Spec) -> dict[str, Any]:
    """Fields of the pod's spec, which the user's own are merged into."""
    if not (request := request_of(spec)):
        return {"tolerations": []}
    return {"tolerations": request.tolerations, **(slice_placement(spec) if request.kind == DeviceType.TPU else {})}
