"""What makes queues, gang schedulers, autoscalers and service meshes treat a job's pods as one job."""

import copy
from collections.abc import Collection
from typing import Any, NamedTuple

from kubetrain.api.errors import FieldError
from kubetrain.api.names import KUEUE_QUEUE_LABEL, REPLICA_LABEL
from kubetrain.api.profiles import as_map, as_maps
from kubetrain.api.status import Gang
from kubetrain_operator.builders.names import child_metadata, group_name
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.pod import AVOIDS_ANNOTATION
from kubetrain_operator.model.settings import OperatorSettings

KUEUE_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"
ELASTIC_UNDER_KUEUE = (
    "Kueue admits a fixed number of pods, and only all at once, so the job could neither start small nor grow. "
    "Remove this, or write spares."
)
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_KAI_POOL = "kai.scheduler/node-pool"
_ISTIO_KEYS = {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"}
_NO_CONSOLIDATION = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


class _Scheduler(NamedTuple):
    api_version: str
    section: str  # Of a pod's metadata.
    key: str  # There, it names the pod's group.


_SCHEDULERS = {
    "volcano": _Scheduler("scheduling.volcano.sh/v1beta1", "annotations", "scheduling.k8s.io/group-name"),
    "kai": _Scheduler("scheduling.run.ai/v2alpha2", "annotations", "pod-group-name"),
    "coscheduling": _Scheduler("scheduling.x-k8s.io/v1alpha1", "labels", "scheduling.x-k8s.io/pod-group"),
}


def add_scheduling(job: TrainingJob, gang: Gang, metadata: dict[str, Any]) -> None:
    """Complete a pod's labels and annotations. Only those that make the group replace the user's own."""
    labels, annotations = metadata["labels"], metadata["annotations"]
    if job.spec.min_replicas and KUEUE_QUEUE_LABEL in labels:
        raise FieldError(("spec", "minReplicas"), ELASTIC_UNDER_KUEUE)
    for key, value in _NO_CONSOLIDATION.items():
        annotations.setdefault(key, value)
    # Ranks call each other by address, on ports that no Service names, and a mesh may refuse that.
    if gang.revision and not _ISTIO_KEYS.keys() & {*labels, *annotations}:
        labels.update(_ISTIO_KEYS)

    # Also with no queue label: Kueue may add its default queue, and would then admit the pods one by one.
    labels[KUEUE_GROUP_LABEL] = group_name(job, gang)
    annotations["kueue.x-k8s.io/pod-group-total-count"] = str(gang.replicas)
    annotations["kueue.x-k8s.io/pod-group-pod-index-label"] = REPLICA_LABEL  # So neighbouring ranks get close nodes.
    # The next gang is a new group. Without this, a failed one would keep its quota and its finalizers.
    # It takes effect only once no pod runs, so a lost pod can still be replaced.
    annotations["kueue.x-k8s.io/retriable-in-group"] = "false"

    if gang.pod_group:
        scheduler = _SCHEDULERS[gang.pod_group]
        metadata[scheduler.section][scheduler.key] = group_name(job, gang)
    if gang.pod_group == "kai":  # Or KAI would move each pod to a group of its own making.
        annotations["kai.scheduler/skip-podgrouper"] = "true"


def keep_off(nodes: Collection[str], pod: dict[str, Any], metadata: dict[str, Any]) -> None:
    """A node's terms are alternatives, so each gets the condition. The kubelet would refuse a pod that names one."""
    if not nodes:
        return
    metadata["annotations"][AVOIDS_ANNOTATION] = " ".join(sorted(nodes))
    if not pod.get("nodeName"):
        affinity = pod["affinity"] = copy.deepcopy(as_map(pod.get("affinity")))
        of_nodes = affinity["nodeAffinity"] = as_map(affinity.get("nodeAffinity"))
        terms = as_maps(as_map(of_nodes.get(_REQUIRED)).get("nodeSelectorTerms")) or [{}]
        others = [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in sorted(nodes)]
        terms = [{**term, "matchFields": [*as_maps(term.get("matchFields")), *others]} for term in terms]
        of_nodes[_REQUIRED] = {"nodeSelectorTerms": terms}


def gang_scheduler_of(pod: dict[str, Any], settings: OperatorSettings) -> str | None:
    """None also where the user has put the pods into a PodGroup of their own."""
    kind = settings.gang_schedulers.get(str(pod["spec"].get("schedulerName")))
    return None if not kind or _SCHEDULERS[kind].key in pod["metadata"][_SCHEDULERS[kind].section] else kind


def pod_group_identity(job: TrainingJob, gang: Gang) -> dict[str, Any]:
    """Each gang has its own PodGroup, so a group's size never has to change."""
    api_version = _SCHEDULERS[str(gang.pod_group)].api_version
    return {"apiVersion": api_version, "kind": "PodGroup", "metadata": child_metadata(job, group_name(job, gang))}


def build_pod_group(job: TrainingJob, gang: Gang, pod: dict[str, Any]) -> dict[str, Any]:
    """It takes from the pod what the scheduler would have, had it made the group itself."""
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    group, priority = pod_group_identity(job, gang), pod["spec"].get("priorityClassName")
    spec: dict[str, Any] = {"minMember": job.spec.min_replicas or gang.replicas - job.spec.spares}
    if gang.pod_group == "volcano":
        group["metadata"]["labels"] |= _of_volcano(labels)
        group["metadata"]["annotations"] = _of_volcano(annotations)
        tier = str(annotations.get("volcano.sh/network-topology-highest-tier"))
        mode = str(annotations.get("volcano.sh/network-topology-mode", "")).lower() or None
        spec["networkTopology"] = _set(mode=mode, highestTierAllowed=int(tier) if tier.isdecimal() else None)
        spec |= {"queue": annotations.get("scheduling.volcano.sh/queue-name"), "priorityClassName": priority}
    elif gang.pod_group == "kai":
        pool, project = labels.get(_KAI_POOL), labels.get("project")
        group["metadata"]["labels"] |= _set(**{_KAI_POOL: pool})
        of_project = project and "-".join(filter(None, (project, pool)))
        spec["queue"] = labels.get("kai.scheduler/queue") or of_project or "default-queue"
        spec["priorityClassName"] = labels.get("priorityClassName") or priority or "train"
        spec["preemptibility"] = labels.get("kai.scheduler/preemptibility")
        spec["topologyConstraint"] = _set(
            topology=annotations.get("kai.scheduler/topology"),
            requiredTopologyLevel=annotations.get("kai.scheduler/topology-required-placement"),
            preferredTopologyLevel=annotations.get("kai.scheduler/topology-preferred-placement"),
        )
    return {**group, "spec": _set(**spec)}


def _of_volcano(entries: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in entries.items() if key.startswith("volcano.sh/")}


def _set(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, {})}
