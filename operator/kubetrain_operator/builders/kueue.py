"""Marks each gang of pods as one group, which Kueue admits and preempts together. Inert without Kueue."""

from kubetrain.api.status import Gang

GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"


def group_annotations(gang: Gang) -> dict[str, str]:
    return {
        "kueue.x-k8s.io/pod-group-total-count": str(gang.replicas),
        # The next gang is a new group. Without this, a failed one would keep its quota and its finalizers.
        # It takes effect only once no pod runs, so a lost pod can still be replaced.
        "kueue.x-k8s.io/retriable-in-group": "false",
    }
