"""`kubetrain validate`: checks a job file with no cluster, also for what only a cluster would refuse."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from kubetrain.api.construct import check_arguments, load
from kubetrain.api.errors import FieldError
from kubetrain.api.spec import Spec
from kubetrain.job_files.cluster_checks import check_for_a_cluster
from kubetrain.job_files.job import JobFile


def validate(job: JobFile, *, imports: bool) -> int:
    file = job.document.file
    check_for_a_cluster(job)
    for node in _flags_to_kubectl(job.document.node):
        print(
            f"{file}:{node.start_mark.line + 1}: warning: kubectl reads a bare {node.value} as "
            f"{str(node.value in 'yY').lower()}. Put it in quotes.",
            file=sys.stderr,
        )
    if imports and (obstacle := check_task(job)):
        print(f"{file}: params and strategy were not checked: {obstacle}", file=sys.stderr)
    print(f"{file}: {job.name} is a valid TrainingJob.")
    return 0


def check_task(job: JobFile) -> str | None:
    """Returns what stood in the way, if the task may be in the job's image, or need a package that only it has."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return _check_task(job.spec) if job.spec.task else None
    except FieldError as error:
        raise job.located(FieldError(("spec", *error.path), error.problem)) from None


def _flags_to_kubectl(node: yaml.Node) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and node.value in ("y", "Y", "n", "N"):
            yield node
    else:
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                yield from _flags_to_kubectl(child)


def _check_task(spec: Spec) -> str | None:
    if sys.path[:1] != [str(Path.cwd())]:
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
