"""What ties a pod's agent to its job."""

import json
from typing import Any

from kubetrain.api.assignment import Membership
from kubetrain.api.codec import encode
from kubetrain.api.status import Gang
from kubetrain_operator.model.job import Job


def membership_text(job: Job, gang: Gang, leader: str | None) -> str:
    policy = job.spec.failure_policy
    return json.dumps(
        encode(Membership(generation=gang.generation, replicas=gang.replicas, leader=leader, failure_policy=policy))
    )


def watch_agent(job: Job, trainer: dict[str, Any]) -> None:
    """Have the kubelet end a pod whose agent is frozen."""
