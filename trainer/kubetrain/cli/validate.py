"""`kubetrain validate`: checks a job file with no cluster, also for what only a cluster would refuse."""

import contextlib
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from kubetrain.api.codec import decode
from kubetrain.api.construct import check_arguments, load
from kubetrain.api.devices import request_of
from kubetrain.api.errors import FieldError, FieldPath, MisconfigurationException, did_you_mean
from kubetrain.api.spec import Spec
from kubetrain.cli.job_file import MAX_NAME, NAME, JobFile, read_job

_METADATA = (
    *("name", "generateName", "namespace", "labels", "annotations", "ownerReferences", "finalizers"),
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),  # From `kubectl get`.
)


def validate(file: Path, *, imports: bool) -> int:
    job = read_job(file)
    check_for_a_cluster(job)
    for node in _flags_to_kubectl(job.document.node):
        print(
            f"{file}:{node.start_mark.line + 1}: warning: kubectl reads a bare {node.value} as "
            f"{str(node.value in 'yY').lower()}. Put it in quotes.",
            file=sys.stderr,
        )
    if job.spec.task and imports:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                obstacle = _check_task(job.spec)
        except FieldError as error:
            raise job.located(FieldError(("spec", *error.path), error.problem)) from None
        if obstacle:
            print(f"{file}: params and strategy were not checked: {obstacle}", file=sys.stderr)
    print(f"{file}: {job.name} is a valid TrainingJob.")
    return 0


def _flags_to_kubectl(node: yaml.Node) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and node.value in ("y", "Y", "n", "N"):
            yield node
    else:
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                yield from _flags_to_kubectl(child)


def _check_task(spec: Spec) -> str | None:
    """Returns what stood in the way, if the task may be in the job's image, or need a package that only it has."""
    sys.path.insert(0, str(Path.cwd()))
    module = str(spec.task).partition(":")[0]
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return f'there is no module "{module}" on this machine.'
    try:
        task = load(str(spec.task), ("task",))
    except FieldError as error:
        cause = error.__cause__
        is_a_typo = isinstance(cause, ModuleNotFoundError) and f"{module}.".startswith(f"{cause.name}.")
        if cause is None or is_a_typo or isinstance(cause, SyntaxError):
            raise
        return error.problem
    _check_against(task, spec)
    return None


def _check_against(task: object, spec: Spec) -> None:
    # These import torch, which the task's module has done by now.
    from kubetrain.strategies.selection import registered_name
    from kubetrain.training.adapter import recipe_for
    from kubetrain.training.settings import BUILT_IN, extension_from

    if not callable(task):
        raise FieldError(("task",), f"{spec.task} is not a Task class.")
    if not recipe_for(task, spec.params):
        check_arguments(task, spec.params, ("params",))
    registered_name(spec.strategy)
    for index, entry in enumerate(spec.extensions):
        if entry.type in BUILT_IN:  # Not built, as that may need a package which only the image has.
            check_arguments(load(f"kubetrain:{entry.type}", ()), entry.options, ("extensions", index, "options"))
        elif ":" not in entry.type:
            extension_from(entry, ("extensions", index))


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
