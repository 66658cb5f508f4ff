"""What only a cluster would refuse in a job file."""

import json
from typing import Any

from kubetrain.api.codec import decode
from kubetrain.api.devices import request_of
from kubetrain.api.errors import FieldError, FieldPath, MisconfigurationException, did_you_mean
from kubetrain.job_files.job import MAX_NAME, NAME, JobFile

_METADATA = (
    *("name", "generateName", "namespace", "labels", "annotations", "ownerReferences", "finalizers"),
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),  # From `kubectl get`.
)


def check_for_a_cluster(job: JobFile) -> None:
    try:
        _check_metadata(job.metadata)
        for index, variable in enumerate(job.spec.env):
            if variable.get("value") is not None:
                decode(str, variable["value"], ("spec", "env", index, "value"))
        _check_json(job.written_spec(), ("spec",))
        request_of(job.spec)
    except FieldError as error:
        raise job.located(error) from None
    for other in job.others:
        if not (other.get("apiVersion") and other.get("kind") and isinstance(other.get("metadata"), dict)):
            raise MisconfigurationException(
                f"{job.document.file}: beside the job is a document with no apiVersion, kind or metadata. "
                "kubectl would refuse it: complete it, or remove it."
            )


def _check_metadata(metadata: dict[str, Any]) -> None:
    for key in metadata.keys() - _METADATA:
        raise FieldError(("metadata", key), f"no such field.{did_you_mean(key, _METADATA)}")
    key = "generateName" if metadata.get("generateName") and not metadata.get("name") else "name"
    if metadata.get(key) is None:
        raise FieldError(("metadata",), "the field name is missing.")
    name = decode(str, metadata[key], ("metadata", key))
    if key == "generateName":
        name = name[: MAX_NAME - 5] + "x"
    if len(name) > MAX_NAME or not NAME.matches(name):
        raise FieldError(("metadata", key), f"cannot use {metadata[key]!r}: {NAME.advice}.")
    for key in ("labels", "annotations"):
        decode(dict[str, str], metadata.get(key) or {}, ("metadata", key))


def _check_json(value: Any, path: FieldPath) -> None:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_json(item, (*path, key))
        return
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise FieldError(path, f"Kubernetes cannot store {value!r}. Write it as text, in quotes.") from None
