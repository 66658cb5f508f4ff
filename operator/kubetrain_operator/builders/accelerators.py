"""What a pod needs to get its devices."""

from typing import Any

from kubetrain.api.enums import DeviceType
from kubetrain.api.errors import FieldError
from kubetrain.api.spec import Spec
from kubetrain.api.spec.pods import GPU_RESOURCE
from kubetrain_operator.builders.merge import merge
from kubetrain_operator.model.job import Job


def resources_of(spec: Spec) -> dict[str, Any]:
    wanted = spec.device_count if spec.device_type == DeviceType.GPU else 0
    if spec.requested_gpus not in (0, wanted):
        raise FieldError(
            ("spec", "resources"),
            f"it asks for {spec.requested_gpus} of {GPU_RESOURCE}, but accelerator and devices ask for {wanted}. "
            "Remove one of them, or make them agree.",
        )
    return merge({"limits": {GPU_RESOURCE: wanted}} if wanted else {}, spec.resources, ("spec", "resources"))


def device_variables(job: Job, replica: int) -> dict[str, str]:
    return {}


def device_placement(spec: Spec) -> dict[str, Any]:
    """Fields of the pod's spec, which the user's own are merged into."""
    gpu_nodes = [{"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}]
    return {"tolerations": gpu_nodes if spec.device_type == DeviceType.GPU else []}
