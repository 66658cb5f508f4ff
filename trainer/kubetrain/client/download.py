"""Fetches a job's output, from a claim, a volume or an object store."""

import contextlib
import io
import os
import re
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kubetrain.api.assignment import OUTPUT_VARIABLE
from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.location import is_in_object_store
from kubetrain.client.buckets import bucket_of
from kubetrain.client.connection import Connection, Say
from kubetrain.client.destination import Destination
from kubetrain.client.errors import ClusterError, NotFoundError, UnreachableError
from kubetrain.client.explain import printable
from kubetrain.client.jobs import JobState
from kubetrain.client.reader_job import pod_with_volume, running_pod

_REMARK = re.compile(
    rb"tar: (?P<name>\..*): (?:(?P<changed>file changed as we read it)|(?P<shrank>File shrank by .*)"
    rb"|File removed before we read it|(?:Warning: )?Cannot \w+: No such file or directory|socket ignored)"
)
_SUMMARY = b"tar: Exiting with failure status due to previous errors"
_LOG = re.compile(r"\.(jsonl|log|out|err)$|\.tfevents\.|(^|/)(metrics\.csv|log[^/]*\.txt)$")
_TAR_ENDED = "tar ended with code"
# Paths are arguments, and never part of the scripts.
_PACK = f"""
folder=${{1:-${OUTPUT_VARIABLE}}}; shift
cd "$folder" 2> /dev/null || {{ echo "The output's folder is not there, or cannot be read." >&2; exit 3; }}
for path; do [ -e "$path" ] || {{ echo "The output has no ${{path#./}}. It has:" $(ls) >&2; exit 3; }}; done
[ $# != 0 ] || for path in ./* ./.[!.]* ./..?*; do
  [ ! -e "$path" ] || [ "$path" = ./lost+found ] || set -- "$@" "$path"
done
[ $# != 0 ] || set -- .
LC_ALL=C tar -cf - "$@" && exit
echo "{_TAR_ENDED} $?." >&2
exit 4
"""
_IS_GONE = f'cd "${{1:-${OUTPUT_VARIABLE}}}" && [ ! -e "$2" ] && echo gone; true'
_BLOCK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class TarReport:
    changed: set[str]
    """Files whose copy may be part old and part new, and folders. A log that has not shrunk is taken to have grown."""
    is_harmless: bool
    """Whether changes and removals are all that tar has complained of."""

    @classmethod
    def of(cls, said: bytes) -> "TarReport":
        lines = [line for line in said.split(b"\n") if line.startswith(b"tar: ") and line != _SUMMARY]
        remarks = [(found, _unescaped(found["name"])) for line in lines if (found := _REMARK.fullmatch(line))]
        changed = {name for found, name in remarks if found["shrank"] or (found["changed"] and not _LOG.search(name))}
        return cls(changed, is_harmless=0 < len(remarks) == len(lines))


def _unescaped(name: bytes) -> str:
    """In the C locale, tar writes a name as C would, and a colon as `\\:`."""
    plain = re.sub(rb"\\([0-3][0-7]{2}|.)", lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], name)
    return str(PurePosixPath(os.fsdecode(plain)))


def check_paths(paths: Sequence[str]) -> None:
    for path in map(PurePosixPath, paths):
        if path.is_absolute() or ".." in path.parts:
            raise MisconfigurationException(f"{path}: write a path inside the output, such as model.safetensors.")


def output_of(job: JobState) -> str:
    if not job.spec.output:
        raise NotFoundError(f"{job.name} has no `output`, so there is nothing to download.")
    return job.spec.output


def download_output(
    connect: Callable[[], Connection],
    output: str,
    job: JobState | None,
    paths: Sequence[str],
    to: Path | None,
    say: Say,
    advance: Callable[[int], object] | None = None,
) -> Destination:
    """The output's job may be gone. A bucket needs no cluster, so `connect` is only called for a volume."""
    if job and not job.ended:
        say(f"{job.name} has not ended, so its output may still change.")
    # Not the folder that `kubetrain run` uses for the same output, which may hold another run.
    to = to or Path("runs", f"{job.name if job else PurePosixPath(output).name}-download")
    with contextlib.closing(Destination(to, say, advance)) as destination:
        if is_in_object_store(output):
            _from_object_store(output, paths, destination)
        else:
            _from_volume(connect(), output, job, paths, destination)
    if not destination.count:
        raise NotFoundError(f"there are no files in {output}.")
    return destination


def _from_volume(
    connection: Connection, output: str, job: JobState | None, paths: Sequence[str], destination: Destination
) -> None:
    if job and (pod := running_pod(connection, job)):
        return _from_pod(connection, pod, "", paths, destination)
    with pod_with_volume(connection, output, job) as (reader, folder):
        return _from_pod(connection, reader, folder, paths, destination)


def _from_pod(connection: Connection, pod: str, folder: str, paths: Sequence[str], destination: Destination) -> None:
    problem, changed = None, set[str]()
    packing = connection.execute(pod, _PACK, folder, *(f"./{PurePosixPath(path)}" for path in paths))
    with io.BufferedReader(packing) as stream:
        try:
            try:
                destination.unpack(stream)
            except tarfile.TarError as error:
                problem = f"the download is not complete: {error}. Try again."
            code, said = packing.finish()
        except UnreachableError as error:
            raise UnreachableError(f"the download is not complete. {error}") from None
    if code:
        failure = f"the download is not complete. {printable(said[:8192].decode(errors='replace')).strip()}"
        if _TAR_ENDED.encode() not in said:  # So nothing vouches for the files that have come.
            raise ClusterError(failure)
        report = TarReport.of(said)
        changed, problem = report.changed, problem if report.is_harmless else failure
    held = destination.keep(but=changed)
    if problem:
        raise ClusterError(problem)
    # To tar, a file that is removed while it is read, as an old checkpoint is, has changed too.
    if spoilt := [name for name in held if not _is_gone(connection, pod, folder, name)]:
        raise ClusterError(
            f"the download is not complete: the job wrote to {', '.join(map(repr, spoilt))} while it was read. Any "
            "earlier copy here is untouched, and the other files have come. Try again."
        )


def _is_gone(connection: Connection, pod: str, folder: str, name: str) -> bool:
    with connection.execute(pod, _IS_GONE, folder, f"./{name}") as asking:
        return bool(asking.readall())


def _from_object_store(output: str, paths: Sequence[str], destination: Destination) -> None:
    with bucket_of(output) as (store, root):
        for path in map(PurePosixPath, paths or ["."]):
            keys = store.find(f"{root}/{path}" if path.parts else root)
            if not keys and path.parts:
                raise FileNotFoundError(f"there is no {path}")
            for key in (key for key in keys if not key.endswith("/") and key != root):
                with store.open(key, "rb", block_size=_BLOCK_BYTES) as file:
                    destination.write(key.removeprefix(f"{root}/"), iter(lambda: file.read(_BLOCK_BYTES), b""))
