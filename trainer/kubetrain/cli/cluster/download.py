"""`kubetrain download`: a job's output, from a claim, a volume or an object store."""

import contextlib
import os
import re
import sys
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import fsspec

from kubetrain.api.assignment import OUTPUT_VARIABLE
from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.location import LOCATION, claim_of, is_in_object_store
from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.api.status import Phase
from kubetrain.cli.cluster.archive import size_text
from kubetrain.cli.cluster.destination import Destination
from kubetrain.cli.cluster.explain import printable
from kubetrain.cli.cluster.job import Job, fetch_job, pods_of, replica_of
from kubetrain.cli.cluster.kubectl import ClusterError, Kubectl
from kubetrain.cli.cluster.placement import is_shared, keep_to_one_node
from kubetrain.cli.cluster.reader_job import mount_for, reader_for, running_reader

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


def download(connect: Callable[[], Kubectl], given: str, paths: Sequence[str], to: Path | None) -> int:
    """`given` is a job, or an output whose job may be gone."""
    for path in map(PurePosixPath, paths):
        if path.is_absolute() or ".." in path.parts:
            raise MisconfigurationException(f"{path}: write a path inside the output, such as model.safetensors.")
    job = None
    if "://" in given:
        if not LOCATION.matches(given):
            raise MisconfigurationException(f"{given}: {LOCATION.advice}.")
        output, name = given, PurePosixPath(given).name
    else:
        name, job = given, fetch_job(connect(), given)
        if not (output := job.spec.output or ""):
            raise ClusterError(f"{name} has no `output`, so there is nothing to download.")
        if not job.ended:
            print(f"{name} has not ended, so its output may still change.", file=sys.stderr)
    # Not the folder that `kubetrain run` uses for the same output, which may hold another run.
    to = to or Path("runs", f"{name}-download")
    with contextlib.closing(Destination(to)) as destination:
        if is_in_object_store(output):
            _from_object_store(output, paths, destination)
        else:
            _from_volume(connect(), output, job, paths, destination)
    if not destination.count:
        raise ClusterError(f"there are no files in {output}.")
    count = f"{destination.count} file{'s' * (destination.count != 1)}"
    print(f"Downloaded {count} ({size_text(destination.size)}) to {to}.")
    return 0


def _from_volume(
    kubectl: Kubectl, output: str, job: Job | None, paths: Sequence[str], destination: Destination
) -> None:
    if job and job.status.phase is Phase.RUNNING:
        # Its own pod has the volume, which a second pod may not be able to mount.
        for pod in pods_of(kubectl, job):
            if (replica_of(pod) == 0 or job.spec.is_flexible) and pod["status"]["phase"] == "Running":
                return _from_pod(kubectl, pod["metadata"]["name"], "", paths, destination)
    if (found := mount_for(output, job)) is None:
        raise ClusterError(f"{output} was inside a pod, and ended with it. Write pvc://CLAIM/FOLDER to keep an output.")
    volume, mount, folder = found
    body = reader_for(volume, mount, job)
    if name := claim_of(output):
        if not (claim := kubectl.get("persistentvolumeclaims", name)):
            raise ClusterError(f'this namespace has no claim "{name}".')
        body = body if is_shared(claim) else keep_to_one_node(body, name)
    with running_reader(kubectl, body) as reader:
        return _from_pod(kubectl, reader, folder, paths, destination)


def _from_pod(kubectl: Kubectl, pod: str, folder: str, paths: Sequence[str], destination: Destination) -> None:
    shell = ["exec", pod, f"--container={TRAINER_CONTAINER}", "--", "sh", "-c"]
    stream = kubectl.open(*shell, _PACK, "sh", folder, *(f"./{PurePosixPath(path)}" for path in paths))
    problem, changed = None, set[str]()
    with stream.reading() as data:
        try:
            destination.unpack(data)
        except tarfile.TarError as error:
            problem = f"the download is not complete: {error}. Try again."
        while data.read(_BLOCK_BYTES):  # What follows the archive's end, so that kubectl can exit.
            pass
        try:
            stream.check()
        except ClusterError as error:
            said = re.sub(r"\ncommand terminated with exit code \d+", "", printable(str(error)))
            if _TAR_ENDED.encode() not in stream.said():  # So nothing vouches for the files that have come.
                raise ClusterError(f"the download is not complete. {said}") from None
            report = TarReport.of(stream.said())
            changed = report.changed
            if not report.is_harmless:
                problem = f"the download is not complete. {said}"
    held = destination.keep(but=changed)
    if problem:
        raise ClusterError(problem)
    # To tar, a file that is removed while it is read, as an old checkpoint is, has changed too.
    if spoilt := [name for name in held if not kubectl.run(*shell, _IS_GONE, "sh", folder, f"./{name}")]:
        raise ClusterError(
            f"the download is not complete: the job wrote to {', '.join(map(repr, spoilt))} while it was read. Any "
            "earlier copy here is untouched, and the other files have come. Try again."
        )


def _from_object_store(output: str, paths: Sequence[str], destination: Destination) -> None:
    """With this machine's credentials and endpoint. Those of the job stay in the cluster."""
    scheme, _, root = output.rstrip("/").partition("://")
    try:
        store = fsspec.filesystem(scheme, skip_instance_cache=True)
        for path in map(PurePosixPath, paths or ["."]):
            keys = store.find(f"{root}/{path}" if path.parts else root)
            if not keys and path.parts:
                raise FileNotFoundError(f"there is no {path}")
            for key in (key for key in keys if not key.endswith("/") and key != root):
                with store.open(key, "rb", block_size=_BLOCK_BYTES) as file:
                    destination.write(key.removeprefix(f"{root}/"), iter(lambda: file.read(_BLOCK_BYTES), b""))
    except ImportError as error:
        advice = " Install kubetrain's extra `s3`." if scheme == "s3" else ""
        raise MisconfigurationException(f"{output} needs a package that is not installed: {error}.{advice}") from None
    except Exception as error:  # Each store's client has errors of its own.
        usual = " (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL)" if scheme == "s3" else ""
        raise ClusterError(
            f"{output}: {type(error).__name__}: {error}\nThis uses the credentials of this shell{usual}, not the job's."
        ) from None
