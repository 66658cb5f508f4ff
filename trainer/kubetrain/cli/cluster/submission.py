"""What `submit` sends, worked out with no cluster: the job's name, its fields and its code."""

import secrets
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.folders import WORK_FOLDER
from kubetrain.api.location import claim_of, is_in_object_store, resolve
from kubetrain.api.names import API_VERSION, KIND, TRAINER_CONTAINER
from kubetrain.cli.cluster.archive import pack, size_text
from kubetrain.cli.cluster.explain import printable
from kubetrain.cli.cluster.folder import IGNORE_FILE, Folder
from kubetrain.cli.cluster.kubectl import Object
from kubetrain.job_files.cluster_checks import check_for_a_cluster
from kubetrain.job_files.job import MAX_NAME, JobFile
from kubetrain.job_files.suffixes import suffixed_name, suffixed_output, time_suffix

_KEPT_METADATA = ("labels", "annotations", "ownerReferences", "finalizers")
_OF_A_RUN = ("status.json", "log.jsonl", "model.safetensors", ".claim.json", "checkpoints/iteration-*")


@dataclass(frozen=True)
class Submission:
    file: JobFile
    name: str
    suffix: str
    """Of the name and the output, for a run beside earlier ones."""
    config_map: Object | None
    notes: list[str]

    def job(self, output: str | None) -> Object:
        spec = self.file.written_spec()
        if output:
            spec["output"] = suffixed_output(output, self.suffix, self.file.spec) if self.suffix else output
        if self.config_map:
            spec["source"] = {"configMap": self.config_map["metadata"]["name"]}
        metadata = {key: value for key, value in self.file.metadata.items() if key in _KEPT_METADATA}
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": self.name, **metadata}, "spec": spec}


def prepare(file: JobFile, *, new: bool, ships: bool, lists_files: bool) -> Submission:
    check_for_a_cluster(file)
    suffix = time_suffix() if new else ""
    name = file.metadata.get("name") or file.metadata["generateName"][: MAX_NAME - 5] + secrets.token_hex(3)[:5]
    if suffix:
        name = suffixed_name(name, suffix)
    if file.spec.source or not ships:
        notes = ["This folder is not shipped, as the job names a source of its own."] * bool(file.spec.source and ships)
        if file.spec.source and (problem := _starts_elsewhere(file)):
            notes.append(printable(f"Warning: {problem}"))
        return Submission(file, name, suffix, None, notes)
    folder = _folder(file)
    archive = pack(folder)
    if archive.names and (problem := _starts_elsewhere(file)):
        advice = "Remove workingDir, or pass --no-source if the code is there already."
        raise file.located(FieldError(("spec", "podTemplate"), f"{problem} {advice}"))
    _check_entry(file, archive.names)
    notes = [f"Left out {path}: {why}." for path, why in folder.withheld.items()]
    notes += [f"To ship such a file all the same, write !NAME in {IGNORE_FILE}."] * bool(notes)
    if archive.names:
        count = f"{len(archive.names)} file{'s' * (len(archive.names) != 1)}"
        notes.append(f"Shipping {count} from this folder ({size_text(len(archive.data))}).")
        notes += [f"  {each}" for each in archive.names if lists_files]
    config_map = archive.config_map(name) if archive.names else None
    return Submission(file, name, suffix, config_map, [printable(note) for note in notes])


def _folder(file: JobFile) -> Folder:
    here = Path.cwd()
    if here in (Path.home(), Path(here.anchor)):
        raise MisconfigurationException(
            f"submit ships the current folder, and {here} is no project. Change to the job's own, or pass --no-source."
        )
    # Without the job file, a change to `replicas` is not a change to the code.
    return Folder(here, [file.document.file], _local_results(file.spec.output))


def _local_results(output: str | None) -> list[Path]:
    """What `kubetrain run` has left here. The output's name alone says nothing: a folder of code may have it too."""
    if not output or is_in_object_store(output):
        return []
    folder = Path(resolve(output, ".") if claim_of(output) else output).resolve()
    found = [folder / pattern.partition("/")[0] for pattern in _OF_A_RUN if any(folder.glob(pattern))]
    if not found or not folder.is_relative_to(Path.cwd()):
        return []
    return found if folder == Path.cwd() or any(folder.rglob("*.py")) else [folder]


def _starts_elsewhere(file: JobFile) -> str | None:
    """The problem, if the trainer would start in a folder that the code is not in, and not name that of the code."""
    spec, pod = file.spec, file.spec.pod_template.get("spec")
    containers = pod.get("containers") if isinstance(pod, dict) else None
    for each in containers if isinstance(containers, list) else []:
        if isinstance(each, dict) and each.get("name") == TRAINER_CONTAINER and (folder := each.get("workingDir")):
            is_named = any(WORK_FOLDER in word for word in [*spec.command, spec.script or ""])
            if not is_named and not PurePosixPath(str(folder)).is_relative_to(WORK_FOLDER):
                return f"the code goes to {WORK_FOLDER}, but with workingDir {folder}, what is there would run instead."
    return None


def _check_entry(file: JobFile, shipped: list[str]) -> None:
    """A pod would take minutes to say that the one file which matters was left out."""
    spec = file.spec
    entry = spec.script or str(spec.task).partition(":")[0].replace(".", "/") + ".py"
    path = Path(entry)
    if spec.command or path.is_absolute() or path.as_posix() in shipped:
        return
    if ".." in path.parts:
        problem = f"{entry} is outside this folder, and would not be shipped. Submit from a folder that holds it."
    elif path.is_file():
        problem = f"{entry} is here, but is ignored and would not be shipped. Write !{path.parts[0]} in {IGNORE_FILE}."
    elif (beside := file.document.file.parent / path).is_file():
        problem = f"submit ships the current folder, but {entry} is in {beside.parent}. Submit from there."
    elif spec.script:
        problem = f"there is no {entry} in this folder. If it is in the image, pass --no-source."
    else:
        return
    raise file.located(FieldError(("spec", "script" if spec.script else "task"), problem))
