"""The volumes of a training pod."""

from pathlib import PurePosixPath
from typing import Any

from kubetrain.api.assignment import ASSIGNMENT_FILE, CPUS_FILE, MEMBERSHIP_FILE
from kubetrain.api.folders import AGENT_FOLDER, CLAIMS_FOLDER, HOME_FOLDER, WORK_FOLDER
from kubetrain.api.location import claim_of
from kubetrain.api.names import ASSIGNMENT_ANNOTATION, MEMBERSHIP_ANNOTATION, TRAINER_CONTAINER
from kubetrain.api.spec import Spec

# The mount path, the name and the source of each volume that every pod gets.
_SCRATCH: list[tuple[str, str, dict[str, Any]]] = [
    ("/dev/shm", "kubetrain-shm", {"emptyDir": {"medium": "Memory"}}),  # The default 64 MB kills loader workers.
    ("/tmp", "kubetrain-tmp", {"emptyDir": {}}),
    (HOME_FOLDER, "kubetrain-home", {"emptyDir": {}}),
    (WORK_FOLDER, "kubetrain-work", {"emptyDir": {}}),
]
_PROJECTED = [
    {"path": file, "fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}
    for file, annotation in ((ASSIGNMENT_FILE, ASSIGNMENT_ANNOTATION), (MEMBERSHIP_FILE, MEMBERSHIP_ANNOTATION))
]
_CPUS = {"path": CPUS_FILE, "resourceFieldRef": {"containerName": TRAINER_CONTAINER, "resource": "requests.cpu"}}
_LOST_WITH_THE_POD = {"emptyDir", "ephemeral"}


def add_storage(spec: Spec, pod: dict[str, Any], trainer: dict[str, Any]) -> None:
    """Add our volumes to a merged pod, at each path where the user has mounted nothing."""
    volumes, mounts = list(pod.get("volumes", [])), list(trainer.get("volumeMounts", []))
    taken = {str(mount["mountPath"]).rstrip("/") for mount in mounts}
    wanted = [*_SCRATCH, (AGENT_FOLDER, "kubetrain-agent", {"downwardAPI": {"items": [*_PROJECTED, _CPUS]}})]
    claims = dict.fromkeys(filter(None, map(claim_of, spec.locations)))
    for index, claim in enumerate(claims):
        source = {"persistentVolumeClaim": {"claimName": claim}}
        # With one claim behind two volumes of a pod, the kubelet can wait for ever.
        name = next((volume["name"] for volume in volumes if _claim_behind(volume) == claim), None)
        wanted.append((f"{CLAIMS_FOLDER}/{claim}", name or f"kubetrain-claim-{index}", source))
    for path, name, source in wanted:
        if path not in taken:
            mounts.append({"name": name, "mountPath": path})
            if all(volume["name"] != name for volume in volumes):
                volumes.append({"name": name, **source})
    pod["volumes"], trainer["volumeMounts"] = volumes, mounts


def _claim_behind(volume: dict[str, Any]) -> object:
    source = volume.get("persistentVolumeClaim")
    return source.get("claimName") if isinstance(source, dict) else None


def outlives_the_pod(location: str, pod: dict[str, Any], trainer: dict[str, Any]) -> bool:
    if "://" in location:
        return True
    path = PurePosixPath(str(trainer.get("workingDir", WORK_FOLDER)), location)
    above = [mount for mount in trainer["volumeMounts"] if path.is_relative_to(str(mount["mountPath"]))]
    nearest: dict[str, Any] = max(above, key=lambda mount: len(str(mount["mountPath"])), default={})
    return any(
        volume["name"] == nearest.get("name") and len(volume) > 1 and not _LOST_WITH_THE_POD & volume.keys()
        for volume in pod["volumes"]
    )
