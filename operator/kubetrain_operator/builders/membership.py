"""What ties a pod's agent to its job."""

import json
import math
from typing import Any

from kubetrain.api.assignment import AGENT_PORT, Membership
from kubetrain.api.codec import encode
from kubetrain.api.heartbeat import Ledger
from kubetrain.api.spec.lifecycle import seconds_in
from kubetrain.api.status import Gang, Tally
from kubetrain_operator.model.job import Job

_SHORTEST_SILENCE = 10  # A busy node can keep a healthy agent from answering for a few seconds.
_PROBES = 5
# A frozen process does not act on SIGTERM. The kubelet goes by this only if another container keeps the pod alive.
_FROZEN_GRACE_SECONDS = 1
_STARTUP_PERIOD = 2


def membership_text(job: Job, gang: Gang, leader: str | None) -> str:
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


def watch_agent(job: Job, trainer: dict[str, Any]) -> None:
    """Have the kubelet end a pod whose agent is frozen. Probes that the pod template sets are left as they are."""
    if not job.spec.has_agent or "livenessProbe" in trainer:
        return
    policy = job.spec.failure_policy
    period = math.ceil(max(_SHORTEST_SILENCE, seconds_in(policy.stall_timeout)) / _PROBES)
    trainer["livenessProbe"] = {
        "httpGet": {"path": "/heartbeat", "port": AGENT_PORT},
        "periodSeconds": period,
        "timeoutSeconds": period,
        "failureThreshold": _PROBES,
        "terminationGracePeriodSeconds": _FROZEN_GRACE_SECONDS,
    }
    # It holds the other probe back until the port is open, which the kernel confirms for a frozen agent too.
    startup = {
        "tcpSocket": {"port": AGENT_PORT},
        "initialDelaySeconds": _STARTUP_PERIOD,
        "periodSeconds": _STARTUP_PERIOD,
        "failureThreshold": min(max(60, seconds_in(policy.startup_timeout)) // _STARTUP_PERIOD, 2**31 - 1),
        "terminationGracePeriodSeconds": _FROZEN_GRACE_SECONDS,
    }
    trainer.setdefault("startupProbe", startup)
