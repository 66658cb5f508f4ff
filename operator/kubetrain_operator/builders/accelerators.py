"""What a pod needs to get its devices."""

from typing import Any

from kubetrain.api.devices import DEFAULT_RESOURCES, DeviceRequest, device_requests
from kubetrain.api.enums import DeviceType
from kubetrain.api.errors import FieldError
from kubetrain.api.spec import Spec
from kubetrain_operator.builders.merge import merge
from kubetrain_operator.builders.tpu_slices import slice_placement, worker_variables
from kubetrain_operator.model.job import Job

_RESOURCES = ("spec", "resources")


def resources_of(spec: Spec) -> dict[str, Any]:
    request = _request_of(spec)
    return merge({"limits": {request.resource: request.amount}} if request else {}, spec.resources, _RESOURCES)


def device_variables(job: Job, replica: int) -> dict[str, str]:
    return worker_variables(job, replica) if job.spec.device_type == DeviceType.TPU else {}


def device_placement(spec: Spec) -> dict[str, Any]:
    """Fields of the pod's spec, which the user's own are merged into."""
    if not (request := _request_of(spec)):
        return {"tolerations": []}
    # Nodes are tainted with their resource's name, or, where GPUs are sliced, with that of a whole one.
    whole = [f"{request.resource.partition('/')[0]}/gpu"] if request.kind == DeviceType.GPU else []
    taints = dict.fromkeys([request.resource, *whole])
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    return {"tolerations": tolerations, **(slice_placement(spec) if request.kind == DeviceType.TPU else {})}


def _request_of(spec: Spec) -> DeviceRequest | None:
    kind, count, requests = spec.device_type, spec.device_count, device_requests(spec.resources)
    if not requests:
        return None if kind == DeviceType.CPU else DeviceRequest(DEFAULT_RESOURCES[kind], kind, count)
    first, *others = requests
    if others:
        raise FieldError(_RESOURCES, f"it asks for both {first.resource} and {others[0].resource}. Keep one.")
    if (first.kind, first.devices) != (kind, count):
        raise FieldError(
            _RESOURCES,
            f"it asks for {first.amount} of {first.resource}, but accelerator and devices ask for {count} "
            f"{kind.lower()}. Remove one of them, or make them agree.",
        )
    return first
