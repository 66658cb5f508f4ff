"""What ties a pod to its gang: for its agent, and for Kueue."""

import json

from kubetrain.api.assignment import Membership
from kubetrain.api.codec import encode
from kubetrain.api.heartbeat import Ledger
from kubetrain.api.status import Gang, Tally
from kubetrain_operator.model.job import TrainingJob

KUEUE_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"


def membership_text(job: TrainingJob, gang: Gang, leader: str | None) -> str:
    """A restart in place changes nothing in it, and so costs no write to any pod."""
    heard, seed = gang.heard or Tally(), gang.seed or Tally()
    membership = Membership(
        generation=gang.generation,
        replicas=gang.replicas,
        leader=leader,
        failure_policy=job.spec.failure_policy,
        counted_restarts=(job.status.counted_restarts or 0) - heard.counted,
        ledger=Ledger(restarts=seed.restarts, counted=seed.counted),
    )
    return json.dumps(encode(membership))


def kueue_annotations(gang: Gang) -> dict[str, str]:
    """They mark the gang as one group, which Kueue admits and preempts together. Inert without Kueue."""
    return {
        "kueue.x-k8s.io/pod-group-total-count": str(gang.replicas),
        # The next gang is a new group. Without this, a failed one would keep its quota and its finalizers.
        # It takes effect only once no pod runs, so a lost pod can still be replaced.
        "kueue.x-k8s.io/retriable-in-group": "false",
    }
