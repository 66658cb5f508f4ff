"""A training pod: our defaults, then the spec's pod fields, then `podTemplate`."""

import json
from collections.abc import Collection
from typing import Any

from kubetrain.api.assignment import ADDRESS_VARIABLE, NODE_VARIABLE, Assignment, for_agent
from kubetrain.api.codec import encode
from kubetrain.api.errors import FieldError
from kubetrain.api.heartbeat import CORRUPTION, TERMINATION_MESSAGE_BYTES
from kubetrain.api.merge import merge
from kubetrain.api.names import (
    ASSIGNMENT_ANNOTATION,
    JOB_LABEL,
    MEMBERSHIP_ANNOTATION,
    REPLICA_LABEL,
    TRAINER_CONTAINER,
)
from kubetrain.api.status import POD_REVISION, Gang
from kubetrain_operator.builders.accelerators import device_placement
from kubetrain_operator.builders.container import add_command, add_probes, build_trainer
from kubetrain_operator.builders.membership import membership_text
from kubetrain_operator.builders.names import child_metadata, host_name, pod_names, service_name
from kubetrain_operator.builders.network import agent_port
from kubetrain_operator.builders.runtime import add_code
from kubetrain_operator.builders.scheduling import add_scheduling, keep_off
from kubetrain_operator.builders.secret import mount_secret, secret_file
from kubetrain_operator.builders.security import restrict
from kubetrain_operator.builders.storage import add_storage, outlives_the_pod
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.settings import OperatorSettings

_TEMPLATE = ("spec", "podTemplate")
_NODE_PATIENCE = 30  # Seconds that a pod stays on a node that is down. Kubernetes' own default is 300.
_MESSAGE_BYTES_IN_A_POD = 12 * 1024  # The kubelet shares them out among the termination messages of all containers.
# With these on a pod, Helm, Argo CD or `kubectl apply --prune` would take it for an object of their own.
_TRACKING_LABELS = ("app.kubernetes.io/instance", "app.kubernetes.io/managed-by", "applyset.", "argocd.argoproj.io/")


def build_pod(
    job: TrainingJob, gang: Gang, replica: int, image: str, settings: OperatorSettings, avoided: Collection[str] = ()
) -> dict[str, Any]:
    """The trainer is the first container. Raises FieldError where the pod fields make no sense."""
    _check_template(job.spec.pod_template)
    labels = {key: value for key, value in job.labels.items() if not key.startswith(_TRACKING_LABELS)}
    port = agent_port(gang)
    base = {"metadata": {"labels": labels}, "spec": _base_spec(job, replica, image, port, settings)}
    merged = merge(base, job.spec.pod_template, _TEMPLATE)
    pod, trainer = merged["spec"], merged["spec"]["containers"][0]
    if image.startswith(f"{job.template_image}@"):  # The template's own, with the digest that it had at first.
        trainer["image"] = image

    add_storage(job.spec, pod, trainer)
    add_command(job.spec, trainer, add_code(job, pod, trainer, settings), port)
    for container in pod.get("initContainers", []):  # So that status can quote its log.
        container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    mount_secret(job, gang, pod, trainer)
    add_probes(job.spec, trainer, port)
    restrict(pod, trainer)
    _tolerate_briefly_a_node_that_is_down(pod)
    if pod.get("hostNetwork"):
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        _add_field(trainer, ADDRESS_VARIABLE, "status.podIP")
    if job.spec.is_recovered:  # So that a snapshot's copy goes to another node.
        _add_field(trainer, NODE_VARIABLE, "spec.nodeName")
    if job.spec.command and job.spec.min_replicas:  # By its host name, torchrun would take it for the pod it replaces.
        _add_field(trainer, "PET_LOCAL_ADDR", "status.podIP")
    if not pod.get("hostPID") and (not job.spec.task or len(pod["containers"]) > 1):
        # As process 1, a program with no handler for SIGTERM would ignore it, and sit out the grace period.
        pod.setdefault("shareProcessNamespace", True)
    metadata = _metadata(job, gang, _assignment(job, gang, replica, pod), merged.get("metadata", {}))
    keep_off(avoided, pod, metadata)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}


def _add_field(container: dict[str, Any], variable: str, path: str) -> None:
    container["env"] = [*container.get("env", []), {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}]


def _check_template(template: dict[str, Any]) -> None:
    for key in template.keys() - {"metadata", "spec"}:
        raise FieldError((*_TEMPLATE, key), "no such field. Put a pod's fields under podTemplate.spec.")
    pod = template.get("spec", {})
    if not isinstance(pod, dict) or pod.get("containers", ()) is None:
        raise FieldError((*_TEMPLATE, "spec"), "expected the spec of a pod.")
    for key in pod.keys() & {"hostname", "subdomain"}:
        raise FieldError((*_TEMPLATE, "spec", key), "the pods find each other by this, so remove it.")
    if pod.get("restartPolicy", "Never") != "Never":
        raise FieldError((*_TEMPLATE, "spec", "restartPolicy"), "remove it, and set failurePolicy.maxRestarts.")


def _base_spec(job: TrainingJob, replica: int, image: str, port: int, settings: OperatorSettings) -> dict[str, Any]:
    spec, trainer = job.spec, build_trainer(job, replica, image, port)
    if not spec.image and settings.trainer_pull_policy:
        trainer["imagePullPolicy"] = settings.trainer_pull_policy
    ours = {
        "containers": [trainer],
        "restartPolicy": "Never",
        "hostname": host_name(job, replica),
        "subdomain": service_name(job),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [] if spec.image else settings.trainer_pull_secrets,
        **device_placement(spec),
    }
    written = {
        "imagePullSecrets": spec.image_pull_secrets,
        "nodeSelector": spec.node_selector,
        "serviceAccountName": spec.service_account_name,
        "terminationGracePeriodSeconds": spec.termination_grace_period_seconds,
        "tolerations": spec.tolerations,
        "volumes": spec.volumes,
    }
    return merge(ours, written, ("spec",))


def _tolerate_briefly_a_node_that_is_down(pod: dict[str, Any]) -> None:
    chosen = pod.get("tolerations", [])
    pod["tolerations"] = chosen + [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _NODE_PATIENCE}
        for key in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
        if all(toleration.get("key") != key for toleration in chosen)
    ]


def _assignment(job: TrainingJob, gang: Gang, replica: int, pod: dict[str, Any]) -> Assignment:
    share = _MESSAGE_BYTES_IN_A_POD // len(pod["containers"] + pod.get("initContainers", []))
    is_durable = job.spec.output and outlives_the_pod(job.spec.output, pod, pod["containers"][0])
    may_lead = replica == 0 or gang.flexible
    has_gone_back = any(failure.reason == CORRUPTION for failure in job.status.failures[-1:])
    return Assignment(
        job=job.uid,
        name=job.name,
        namespace=job.namespace,
        replica=replica,
        spec=for_agent(job.spec),
        port=agent_port(gang),
        secret_file=secret_file(job, gang),
        last_word_bytes=min(max(share, 512), TERMINATION_MESSAGE_BYTES),
        commit=job.status.commit,
        checkpoint=job.status.checkpoint if is_durable and may_lead and not has_gone_back else None,
        generation=gang.generation_of(replica) if gang.flexible else None,
    )


def _metadata(job: TrainingJob, gang: Gang, assignment: Assignment, written: dict[str, Any]) -> dict[str, Any]:
    """Of the template's metadata only labels and annotations count, and never in place of ours."""
    replica = assignment.replica
    labels = {**written.get("labels", {}), JOB_LABEL: job.name, REPLICA_LABEL: str(replica)}
    annotations = {"kubectl.kubernetes.io/default-container": TRAINER_CONTAINER, **written.get("annotations", {})}
    annotations[ASSIGNMENT_ANNOTATION] = json.dumps(encode(assignment))
    annotations[MEMBERSHIP_ANNOTATION] = membership_text(job, gang, None)
    metadata = {**child_metadata(job, pod_names(job, gang)[replica]), "labels": labels, "annotations": annotations}
    add_scheduling(job, gang, metadata)
    return metadata


def sample_pod(body: dict[str, Any]) -> dict[str, Any]:
    """A job's first pod, to try out. It has a stand-in for the image that only the operator knows."""
    job, settings = TrainingJob.parse(body), OperatorSettings(namespace="", trainer_image="kubetrain-trainer")
    gang = Gang(generation=1, replicas=1, fingerprint="", revision=POD_REVISION)
    return build_pod(job, gang, 0, job.spec.image or settings.trainer_image, settings)
