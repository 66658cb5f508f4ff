"""The secret by which a job's agents know each other. The operator makes it, and never reads it."""

import secrets
from typing import Any

from kubetrain.api.folders import SECRET_FOLDER
from kubetrain.api.status import Gang
from kubetrain_operator.builders.names import child_metadata, service_name
from kubetrain_operator.model.job import TrainingJob

_KEY = "key"
_VOLUME = "kubetrain-secret"


def secret_file(job: TrainingJob, gang: Gang) -> str | None:
    """The agents of a command never meet."""
    return f"{SECRET_FOLDER}/{_KEY}" if job.spec.has_agent and gang.revision else None


def build_secret(job: TrainingJob) -> dict[str, Any]:
    """Only the first that is made counts, as the API server refuses the next for its name."""
    metadata = child_metadata(job, service_name(job))
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {_KEY: secrets.token_hex(32)}}


def mount_secret(job: TrainingJob, gang: Gang, pod: dict[str, Any], trainer: dict[str, Any]) -> None:
    if secret_file(job, gang):
        pod["volumes"].append({"name": _VOLUME, "secret": {"secretName": service_name(job)}})
        trainer["volumeMounts"] = [*trainer["volumeMounts"], {"name": _VOLUME, "mountPath": SECRET_FOLDER}]
