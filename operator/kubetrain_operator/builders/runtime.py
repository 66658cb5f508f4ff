"""How code gets into a pod: kubetrain itself, `source` and `pip`.

Each init container delays every start by about a second, so a pod has only those that it cannot do without.
"""

from typing import Any

from kubetrain.api.folders import AGENT_FOLDER, CLAIMS_FOLDER, RUNTIME_FOLDER, SOURCE_FOLDER, WORK_FOLDER
from kubetrain.api.location import claim_of
from kubetrain.api.merge import merge
from kubetrain.api.names import PIP_CONTAINER, RUNTIME_CONTAINER
from kubetrain.api.spec.workload import Source
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.settings import OperatorSettings

_INSTALLED = ["python3", "-m", "kubetrain.boot"]
_BROUGHT = [f"{RUNTIME_FOLDER}/busybox", "sh", f"{RUNTIME_FOLDER}/start.sh"]
_RUNTIME_MOUNT = {"name": "kubetrain-runtime", "mountPath": RUNTIME_FOLDER}
_SOURCE_MOUNT = {"name": "kubetrain-source", "mountPath": SOURCE_FOLDER}
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_OF_AN_IMAGE = ("PYTHON", "PATH", "LD_", "TMPDIR")
_OUR_PYTHON_PATH = {"name": "PYTHONPATH", "value": "/opt/kubetrain/python"}


def add_code(job: TrainingJob, pod: dict[str, Any], trainer: dict[str, Any], settings: OperatorSettings) -> list[str]:
    """Complete a merged pod that has its volumes. Returns the words that run `kubetrain.boot` in it."""
    spec, source_mounts = job.spec, []
    if spec.source:
        trainer.setdefault("workingDir", WORK_FOLDER)
        if volume := _source_volume(spec.source):
            pod["volumes"].append({"name": _SOURCE_MOUNT["name"], **volume})
            source_mounts = [_SOURCE_MOUNT]
    starts_in_our_image = not (spec.image or job.template_image) and "command" not in trainer
    if starts_in_our_image and not spec.pip and not (spec.source and spec.source.is_fetched):
        trainer["volumeMounts"] += source_mounts
        return _INSTALLED

    # Only this container sees the repository's Secret.
    first = _runtime_container(job, trainer, source_mounts, settings)
    pod["volumes"].append({"name": _RUNTIME_MOUNT["name"], "emptyDir": {}})
    trainer["volumeMounts"] += [_RUNTIME_MOUNT, *_user_names(pod, trainer)]
    last = [_pip_container(trainer)] if spec.pip else []
    pod["initContainers"] = [first, *pod.get("initContainers", []), *last]
    secrets = {"imagePullSecrets": pod.get("imagePullSecrets", [])}
    pod.update(merge({"imagePullSecrets": settings.trainer_pull_secrets}, secrets, ("spec",)))
    return _BROUGHT


def _source_volume(source: Source) -> dict[str, Any] | None:
    if source.config_map:
        return {"configMap": {"name": source.config_map, "defaultMode": 0o755}}
    return {"secret": {"secretName": source.git.secret_name}} if source.git and source.git.secret_name else None


def _runtime_container(
    job: TrainingJob, trainer: dict[str, Any], source_mounts: list[dict[str, str]], settings: OperatorSettings
) -> dict[str, Any]:
    access = _access_to_the_source(job.spec.source, trainer)
    return {
        "name": RUNTIME_CONTAINER,
        "image": job.status.runtime_image or settings.runtime_image,
        **({"imagePullPolicy": settings.trainer_pull_policy} if settings.trainer_pull_policy else {}),
        "command": [*_INSTALLED, "runtime"],
        **access,
        "env": [{"name": "TMPDIR", "value": "/dev/shm"}, *access["env"]],  # Credentials then touch no disk.
        "volumeMounts": [*access["volumeMounts"], _RUNTIME_MOUNT, *source_mounts],
        # The same resources cost nothing, as the two never run together, and satisfy a quota that asks for some.
        **_copied(trainer, "resources", "securityContext"),
    }


def _access_to_the_source(source: Source | None, trainer: dict[str, Any]) -> dict[str, Any]:
    """Those of the trainer's variables and mounts that the runtime's container needs."""
    variables, mounts = trainer.get("env", []), trainer["volumeMounts"]
    location = source.archive.location if source and source.archive else None
    if location and not claim_of(location):
        # A bucket's credentials may be in any variable or file. Our own PYTHONPATH wins over one from `envFrom`.
        kept = [variable for variable in variables if not str(variable["name"]).startswith(_OF_AN_IMAGE)]
        return {"env": [*kept, _OUR_PYTHON_PATH], "volumeMounts": list(mounts), **_copied(trainer, "envFrom")}
    wanted = [AGENT_FOLDER, WORK_FOLDER, *([f"{CLAIMS_FOLDER}/{claim_of(location)}"] if location else [])]
    return {
        # The user's other variables, such as PYTHONPATH, are meant for another image.
        "env": [variable for variable in variables if str(variable["name"]).lower() in _PROXIES],
        "volumeMounts": [mount for mount in mounts if str(mount["mountPath"]).rstrip("/") in wanted],
    }


def _pip_container(trainer: dict[str, Any]) -> dict[str, Any]:
    keys = ("image", "imagePullPolicy", "env", "envFrom", "workingDir", "volumeMounts", "resources", "securityContext")
    return {"name": PIP_CONTAINER, "command": [*_BROUGHT, "pip"], **_copied(trainer, *keys)}


def _copied(container: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: container[key] for key in keys if key in container}


def _user_names(pod: dict[str, Any], trainer: dict[str, Any]) -> list[dict[str, Any]]:
    """Mounts that give our user id a name, which ssh, `whoami` and `pwd.getpwuid` insist on. Root has one."""
    if {**pod.get("securityContext", {}), **trainer.get("securityContext", {})}.get("runAsUser") == 0:
        return []
    taken = [mount["mountPath"] for mount in trainer["volumeMounts"]]
    return [
        {"name": _RUNTIME_MOUNT["name"], "mountPath": f"/etc/{file}", "subPath": file, "readOnly": True}
        for file in ("passwd", "group")
        if f"/etc/{file}" not in taken
    ]
