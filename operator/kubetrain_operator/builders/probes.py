"""Has the kubelet end a pod whose agent is frozen."""

import math
from typing import Any

from kubetrain.api.assignment import AGENT_PORT
from kubetrain.api.fields import MAX_INT32
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import seconds_in

_SHORTEST_SILENCE = 10  # A busy node can keep a healthy agent from answering for a few seconds.
_PROBES = 5
# A frozen process does not act on SIGTERM. The kubelet goes by this only if another container keeps the pod alive.
_FROZEN_GRACE_SECONDS = 1
_STARTUP_PERIOD = 2


def add_probes(spec: Spec, trainer: dict[str, Any]) -> None:
    """Probes that the pod template sets are left as they are."""
    if not spec.has_agent or "livenessProbe" in trainer:
        return
    policy = spec.failure_policy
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
        "failureThreshold": min(max(60, seconds_in(policy.startup_timeout)) // _STARTUP_PERIOD, MAX_INT32),
        "terminationGracePeriodSeconds": _FROZEN_GRACE_SECONDS,
    }
    trainer.setdefault("startupProbe", startup)
