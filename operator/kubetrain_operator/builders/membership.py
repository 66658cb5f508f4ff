"""What ties a pod to its gang, for its agent."""

import json

from kubetrain.api.assignment import Membership
from kubetrain.api.codec import encode
from kubetrain.api.heartbeat import Ledger
from kubetrain.api.status import Gang, Tally
from kubetrain_operator.builders.network import agent_port
from kubetrain_operator.model.job import TrainingJob


def membership_text(job: TrainingJob, gang: Gang, leader: str | None) -> str:
    """A restart in place changes nothing in it, and so costs no write to any pod."""
    heard, seed = gang.heard or Tally(), gang.seed or Tally()
    membership = Membership(
        generation=gang.generation,
        replicas=gang.replicas,
        leader=leader,
        leader_port=agent_port(gang),
        failure_policy=job.spec.failure_policy,
        counted_restarts=(job.status.counted_restarts or 0) - heard.counted,
        ledger=Ledger(restarts=seed.restarts, counted=seed.counted),
    )
    return json.dumps(encode(membership))
