"""What the chart tells the operator."""

from dataclasses import dataclass, field
from typing import Any, Literal

SETTINGS_VARIABLE = "KUBETRAIN_OPERATOR_SETTINGS"
GangScheduler = Literal["volcano", "kai", "coscheduling"]


@dataclass(frozen=True, kw_only=True)
class OperatorSettings:
    namespace: str  # The operator's own.
    version: str | None = None
    lease: str = "kubetrain"
    watch_namespaces: list[str] = field(default_factory=list)  # Empty: all.
    trainer_image: str
    runtime_image: str = "kubetrain-runtime"  # Pulled with the trainer image's policy and secrets.
    trainer_pull_policy: str | None = None
    trainer_pull_secrets: list[dict[str, Any]] = field(default_factory=list)
    network_policy_peers: list[dict[str, Any]] | None = None  # Who may read an agent's port. None: make no policies.
    profiles: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # Each in layers, of which the last wins.
    cost_labels: list[str] = field(default_factory=list)  # Those of a job by which its GPU time is counted.
    gang_schedulers: dict[str, GangScheduler] = field(default_factory=dict)  # By a pod's `schedulerName`.
    pod_monitor: dict[str, Any] | None = None  # The labels and spec of a PodMonitor for each job. None: make none.

    def allows_jobs_in(self, namespace: str) -> bool:
        """A pod beside the operator could take its service account, and with it the rights in other namespaces."""
        return namespace != self.namespace or self.watch_namespaces == [namespace]
