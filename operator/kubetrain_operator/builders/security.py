"""Makes a pod pass the `restricted` Pod Security level, in every setting that the user has left open."""

from typing import Any

from kubetrain.api.names import PIP_CONTAINER, RUNTIME_CONTAINER

USER_ID = 65532


def restrict(pod: dict[str, Any], trainer: dict[str, Any]) -> None:
    chosen = pod.get("securityContext", {})
    pod["securityContext"] = {
        "runAsUser": USER_ID,
        "runAsGroup": USER_ID,
        "fsGroup": USER_ID,
        "fsGroupChangePolicy": "OnRootMismatch",  # Otherwise each start walks the whole claim.
        "seccompProfile": {"type": "RuntimeDefault"},
        **chosen,
    }
    for container in pod["containers"] + pod.get("initContainers", []):
        own = container.get("securityContext", {})
        if own.get("privileged") or own.get("runAsUser", chosen.get("runAsUser")) == 0:
            continue  # The user has asked for more, and our defaults would contradict it.
        is_ours = container is trainer or container["name"] in (RUNTIME_CONTAINER, PIP_CONTAINER)
        container["securityContext"] = {
            **({} if "runAsNonRoot" in chosen else {"runAsNonRoot": True}),
            **({"readOnlyRootFilesystem": True} if is_ours else {}),
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            **own,
        }
