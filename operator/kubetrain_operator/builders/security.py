"""Makes a pod pass the `restricted` Pod Security level, in every setting that the user has left open."""

from typing import Any

from kubetrain.api.names import PIP_CONTAINER, RUNTIME_CONTAINER

USER_ID = 65532


def restrict(pod: dict[str, Any], trainer: dict[str, Any]) -> None:
    """A null leaves that setting to the cluster. With no user id, the group ids are left to it too."""
    chosen = pod.get("securityContext", {})
    owner = None if chosen.get("runAsUser", USER_ID) is None else USER_ID
    pod["securityContext"] = {
        **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), owner),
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
    for holder in (pod, *pod["containers"], *pod.get("initContainers", [])):
        if context := holder.get("securityContext"):
            holder["securityContext"] = {key: value for key, value in context.items() if value is not None}
