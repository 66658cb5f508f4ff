"""Finds the TrainingJob in a file, and checks it as the API server would."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError, MisconfigurationException, did_you_mean
from kubetrain.api.names import API_VERSION, KIND
from kubetrain.api.spec import Spec
from kubetrain.cli.yaml_file import Document, read_documents

_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")


@dataclass(frozen=True)
class JobFile:
    name: str
    namespace: str
    spec: Spec
    source_files: dict[str, str]
    """The ConfigMap that `source` names, if the file holds that too."""
    document: Document


def read_job(file: Path) -> JobFile:
    documents = [each for each in read_documents(file) if isinstance(each.value, dict)]
    jobs = [each for each in documents if each.value.get("kind") == KIND]
    if len(jobs) != 1:
        raise MisconfigurationException(f"{file}: expected one document with `kind: {KIND}`, but found {len(jobs)}.")
    job = jobs[0].value
    try:
        for key in job:
            if key not in _TOP_FIELDS:
                hint = did_you_mean(str(key), _TOP_FIELDS) or " If it is a field of spec, indent it."
                raise FieldError((str(key),), f"no such field.{hint}")
        if job.get("apiVersion") != API_VERSION:
            raise FieldError(("apiVersion",), f"write {API_VERSION}.")
        metadata = decode(dict[str, Any], job.get("metadata") or {}, ("metadata",))
        spec = decode(Spec, job.get("spec"), ("spec",))
        files = _source_files(spec, documents)
    except FieldError as error:
        raise MisconfigurationException(f"{jobs[0].where(error.path)}: {error}") from None
    return JobFile(
        str(metadata.get("name") or file.stem), str(metadata.get("namespace") or "default"), spec, files, jobs[0]
    )


def _source_files(spec: Spec, documents: list[Document]) -> dict[str, str]:
    for each in (document.value for document in documents if document.value.get("kind") == "ConfigMap"):
        metadata = each.get("metadata")
        if spec.source and isinstance(metadata, dict) and metadata.get("name") == spec.source.config_map:
            files = decode(dict[str, str], each.get("data") or {}, ("data",))
            if bad := [name for name in files if "/" in name or name.strip(".") == ""]:
                raise FieldError(("spec", "source"), f"the ConfigMap's key {bad[0]!r} is not a file name.")
            return files
    return {}
