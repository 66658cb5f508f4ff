"""What a pod needs to get its devices, and what GKE needs to know of a job that fills one TPU slice."""

import math
import re
from typing import Any

from kubetrain.api.devices import request_of
from kubetrain.api.enums import DeviceType
from kubetrain.api.errors import FieldError
from kubetrain.api.merge import merge
from kubetrain.api.names import JOB_LABEL
from kubetrain.api.spec import Spec
from kubetrain_operator.builders.names import host_name, service_name
from kubetrain_operator.model.job import TrainingJob

_RESOURCES = ("spec", "resources")
TYPE_LABEL = "cloud.google.com/gke-tpu-accelerator"
TOPOLOGY_LABEL = "cloud.google.com/gke-tpu-topology"
POOL_LABEL = "cloud.google.com/gke-nodepool"

_PLANES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_BLOCKS = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4")  # Larger slices come in several shapes.
_TOPOLOGIES = {
    "tpu-v4-podslice": _BLOCKS,
    "tpu-v5p-slice": _BLOCKS,
    "tpu-v5-lite-device": _PLANES[:3],
    "tpu-v5-lite-podslice": _PLANES,
    "tpu-v6e-slice": _PLANES,
}


def resources_of(job: TrainingJob) -> dict[str, Any]:
    request = None if job.status.claimed_gpus else request_of(job.spec)
    return merge({"limits": {request.resource: request.amount}} if request else {}, job.spec.resources, _RESOURCES)


def device_variables(job: TrainingJob, replica: int) -> dict[str, str]:
    return _tpu_variables(job, replica) if job.spec.device_type == DeviceType.TPU else {}


def device_placement(spec: Spec) -> dict[str, Any]:
    """Fields of the pod's spec, which the user's own are merged into."""
    if spec.is_flexible and spec.device_type == DeviceType.TPU:
        field = "minReplicas" if spec.min_replicas else "spares"
        raise FieldError(("spec", field), "a slice of TPUs works only whole, and has no host to spare. Remove this.")
    if not (request := request_of(spec)):
        return {"tolerations": []}
    return {"tolerations": request.tolerations, **(_slice_placement(spec) if request.kind == DeviceType.TPU else {})}


def _tpu_variables(job: TrainingJob, replica: int) -> dict[str, str]:
    """GKE's webhook sets the last two only for the pods of an indexed Job."""
    replicas = job.spec.replicas
    hosts = [f"{host_name(job, each)}.{service_name(job)}" for each in range(replicas)]
    return {
        "PJRT_DEVICE": "TPU",
        "TPU_WORKER_ID": str(replica),
        "TPU_WORKER_HOSTNAMES": ",".join(hosts) if replicas > 1 else "localhost",
    }


def _slice_placement(spec: Spec) -> dict[str, Any]:
    """Nothing unless the job names a type of TPU or a topology: other clusters than GKE have no such labels."""
    if not spec.node_selector.keys() & {TYPE_LABEL, TOPOLOGY_LABEL}:
        return {}
    placement: dict[str, Any] = {"nodeSelector": {TOPOLOGY_LABEL: _topology(spec)}}
    if spec.replicas > 1:
        # A slice of several hosts is a node pool. All pods need the same one, and half of it is of no use to a job.
        jobs = {"matchExpressions": [{"key": JOB_LABEL, "operator": "Exists"}]}
        term = {"topologyKey": POOL_LABEL}
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        placement["affinity"] = {
            "podAffinity": {required: [{**term, "labelSelector": {}, "matchLabelKeys": [JOB_LABEL]}]},
            "podAntiAffinity": {required: [{**term, "labelSelector": jobs, "mismatchLabelKeys": [JOB_LABEL]}]},
        }
    return placement


def _topology(spec: Spec) -> str:
    chips, path = spec.replicas * spec.device_count, ("spec", "nodeSelector")
    asked = f"replicas and devices make {chips} chip(s)"
    if (written := spec.node_selector.get(TOPOLOGY_LABEL)) is not None:
        if not re.fullmatch(r"[0-9]{1,4}(x[0-9]{1,4}){1,2}", written):
            raise FieldError(path, f'{TOPOLOGY_LABEL} is "{written:.63}". Write a shape such as 2x4 or 2x2x2.')
        if _chips(written) != chips:
            raise FieldError(path, f"a slice of {written} has {_chips(written)} chip(s), but {asked}. Make them agree.")
        return written
    kind = spec.node_selector[TYPE_LABEL]
    for topology in _TOPOLOGIES.get(kind, ()):
        if _chips(topology) == chips:
            return topology
    raise FieldError(
        path, f"{asked}, and no slice of {kind:.63} is known to have that many. Change them, or add {TOPOLOGY_LABEL}."
    )


def _chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))
