"""How a job's pods are reached: its headless Service, its NetworkPolicy and its PodMonitor."""

from typing import Any

from kubetrain.api.assignment import AGENT_PORT
from kubetrain.api.names import JOB_LABEL
from kubetrain.api.status import Gang
from kubetrain_operator.builders.names import child_metadata, service_name
from kubetrain_operator.model.job import TrainingJob


def agent_port(gang: Gang) -> int:
    return gang.agent_port or AGENT_PORT


def build_service(job: TrainingJob) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(job, service_name(job)),
        # Pods look for each other before they are ready.
        "spec": {"clusterIP": "None", "selector": {JOB_LABEL: job.name}, "publishNotReadyAddresses": True},
    }


def build_network_policy(job: TrainingJob, port: int, readers: list[dict[str, Any]]) -> dict[str, Any]:
    """The job's pods reach each other on any port. `readers` reach the agent's port, and nobody else gets in."""
    own_pods = {"podSelector": {"matchLabels": {JOB_LABEL: job.name}}}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": child_metadata(job, service_name(job)),
        "spec": {
            **own_pods,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [own_pods]}, {"from": readers, "ports": [{"protocol": "TCP", "port": port}]}],
        },
    }


def build_pod_monitor(job: TrainingJob, labels: dict[str, str], spec: dict[str, Any]) -> dict[str, Any]:
    """For a Prometheus that lets a monitor see only its own namespace, as OpenShift's does."""
    metadata = child_metadata(job, service_name(job))
    return {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PodMonitor",
        "metadata": {**metadata, "labels": labels | metadata["labels"]},
        "spec": {**spec, "selector": {"matchLabels": {JOB_LABEL: job.name}}},
    }
