"""Reads a few small files from the outputs of many jobs, with one pod for each volume."""

import base64
import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from kubetrain.api.folders import CLAIMS_FOLDER
from kubetrain.api.location import is_in_object_store, resolve
from kubetrain.client.buckets import bucket_of
from kubetrain.client.connection import Connection
from kubetrain.client.errors import ClusterError, ForbiddenError
from kubetrain.client.explain import printable
from kubetrain.client.jobs import JobState
from kubetrain.client.reader_job import mount_for, pod_with_volume, reader_for, running_pod

Files = dict[str, dict[str, bytes]]
"""By the job's name, then by the file's."""

_PATHS_IN_A_REQUEST = 32  # They are in its URL, which a proxy may limit to 8 KiB.
_READ = 'for path; do if [ -f "$path" ]; then echo +; base64 < "$path" || exit; fi; echo ,; done'


def read_files(connection: Connection, jobs: Iterable[JobState], names: Sequence[str]) -> Files:
    """Every job has an entry. A file that is missing is left out, as are all of a job with no lasting output."""
    found: Files = {}
    volumes: dict[str, list[JobState]] = defaultdict(list)
    for job in jobs:
        found[job.name] = {}
        if job.spec.output and is_in_object_store(job.spec.output):
            found[job.name] = _from_bucket(job.spec.output, names)
        elif job.spec.output:
            volumes[_way_to(job.spec.output, job)].append(job)
    for sharing in volumes.values():
        found |= _from_volume(connection, sharing, names)
    return found


def _from_bucket(output: str, names: Sequence[str]) -> dict[str, bytes]:
    found = {}
    with bucket_of(output) as (store, root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found[name] = store.cat_file(f"{root}/{name}")
    return found


def _way_to(output: str, job: JobState) -> str:
    """The same for jobs whose outputs one pod can read: on one volume, as one user."""
    if (found := mount_for(output, job)) is None:
        return job.uid
    return json.dumps([*found[:2], reader_for(*found[:2], job)["spec"]["podTemplate"]], sort_keys=True)


def _from_volume(connection: Connection, jobs: list[JobState], names: Sequence[str]) -> Files:
    outputs = {job.name: str(job.spec.output) for job in jobs}
    if pod := next(filter(None, (running_pod(connection, job) for job in jobs)), None):
        try:
            return _from_pod(connection, pod, {job: resolve(at, CLAIMS_FOLDER) for job, at in outputs.items()}, names)
        except ForbiddenError:
            raise
        except ClusterError:
            pass  # The pod has ended meanwhile. If the cause is another, the reader meets it too.
    places = {job.name: found[2] for job in jobs if (found := mount_for(outputs[job.name], job))}
    if not places:
        return {}
    with pod_with_volume(connection, outputs[jobs[0].name], jobs[0]) as (reader, _):
        return _from_pod(connection, reader, places, names)


def _from_pod(connection: Connection, pod: str, folders: dict[str, str], names: Sequence[str]) -> Files:
    found: Files = {job: {} for job in folders}
    wanted = [(job, name) for job in folders for name in names]
    for start in range(0, len(wanted), _PATHS_IN_A_REQUEST):
        batch = wanted[start : start + _PATHS_IN_A_REQUEST]
        with connection.execute(pod, _READ, *(f"{folders[job]}/{name}" for job, name in batch)) as reading:
            *parts, _ = reading.readall().split(b",\n")
            code, said = reading.finish()
        if code or len(parts) != len(batch):
            raise ClusterError(f"cannot read the output in pod {pod}: {printable(said.decode(errors='replace'))}")
        for (job, name), part in zip(batch, parts, strict=True):
            if part:
                found[job][name] = base64.b64decode(part.removeprefix(b"+"))
    return found
