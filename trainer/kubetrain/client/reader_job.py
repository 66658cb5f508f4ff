"""A short-lived job that mounts another's volume: read-only for its output, and writable to store its code.

It is a TrainingJob and not a bare pod, so the operator gives it an image and a security context that the namespace
accepts, says why it waits, and removes it if this process is killed.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import PurePosixPath

from kubetrain.api.devices import request_of
from kubetrain.api.errors import FieldError
from kubetrain.api.location import claim_of, resolve
from kubetrain.api.names import API_VERSION, KIND, READER_LABEL, TRAINER_CONTAINER
from kubetrain.api.profiles import template_trainer
from kubetrain.api.status import Phase
from kubetrain.client.connection import CLAIMS, JOBS, Connection, Object
from kubetrain.client.errors import ClusterError, NotFoundError
from kubetrain.client.explain import explain, headline, printable
from kubetrain.client.jobs import JobState, pods_of, replica_of
from kubetrain.client.placement import is_shared, keep_to_one_node
from kubetrain.client.watching import watch_job

_MOUNTS = "/download"
_LIFETIME_SECONDS = 6 * 3600
_START_SECONDS = 900  # It may have to pull the image.
_STUCK_SECONDS = 60
_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}


def mount_for(output: str, job: JobState | None) -> tuple[Object, Object, str] | None:
    """The volume that holds an output, its mount, and the output's path under it. None if it died with its pod."""
    if claim := claim_of(output):
        volume = {"name": "output", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
        return volume, {"name": "output", "mountPath": f"{_MOUNTS}/{claim}"}, resolve(output, _MOUNTS)
    if job is None:
        return None
    pod, trainer = _template(job)
    mounts = [*job.spec.volume_mounts, *trainer.get("volumeMounts", ())]
    above = [mount for mount in mounts if PurePosixPath(output).is_relative_to(mount["mountPath"])]
    nearest: Object = max(above, key=lambda mount: len(mount["mountPath"]), default={})
    for volume in (*pod.get("volumes", ()), *job.spec.volumes):
        if volume["name"] == nearest.get("name") and len(volume) > 1 and not volume.keys() & {"emptyDir", "ephemeral"}:
            return volume, nearest, output
    return None


def _template(job: JobState) -> tuple[Object, Object]:
    return job.spec.pod_template.get("spec", {}), template_trainer(job.spec.pod_template)


def reader_for(volume: Object, mount: Object, job: JobState | None, *, writes: bool = False) -> Object:
    if writes:
        volume = volume | {"persistentVolumeClaim": volume["persistentVolumeClaim"] | {"readOnly": False}}
    spec: Object = {
        "command": ["sleep", str(_LIFETIME_SECONDS)],
        "volumes": [volume],
        "volumeMounts": [mount | {"readOnly": not writes}],
        "resources": _RESOURCES,
        "terminationGracePeriodSeconds": 1,
        "failurePolicy": {"maxRestarts": 0},
        "activeDeadlineSeconds": _LIFETIME_SECONDS + _START_SECONDS,
        "ttlSecondsAfterFinished": 60,
    }
    if job:
        # The same user can read the files, and the same image can be pulled. The volume may be on a tainted node.
        inherited = ("image", "imagePullSecrets", "serviceAccountName", "tolerations")
        spec |= {key: job.fields[key] for key in inherited if job.fields.get(key) is not None}
        with contextlib.suppress(FieldError):  # A job that was refused may still name an earlier one's output.
            if request := request_of(job.spec):
                spec["tolerations"] = [*spec.get("tolerations", ()), *request.tolerations]
        pod, trainer = _template(job)
        user = {key: value for key, value in trainer.get("securityContext", {}).items() if key.startswith("runAs")}
        spec["podTemplate"] = {
            "spec": {
                "securityContext": pod.get("securityContext", {}),
                "containers": [{"name": TRAINER_CONTAINER, "securityContext": user}],
            }
        }
    metadata = {
        "name": f"{'upload' if writes else 'download'}-{secrets.token_hex(3)}",
        "labels": {READER_LABEL: "true"},
    }
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


def running_pod(connection: Connection, job: JobState) -> str | None:
    """One of the job's own that has its output. A second pod may not be able to mount that volume."""
    if job.status.phase is Phase.RUNNING and not job.deleted:
        for pod in pods_of(connection, job):
            if (replica_of(pod) == 0 or job.spec.is_flexible) and pod["status"]["phase"] == "Running":
                return str(pod["metadata"]["name"])
    return None


def lost_output(output: str) -> NotFoundError:
    return NotFoundError(f"{output} was inside a pod, and ended with it. Write pvc://CLAIM/FOLDER to keep an output.")


@contextlib.contextmanager
def pod_with_volume(
    connection: Connection, location: str, job: JobState | None, *, writes: bool = False
) -> Iterator[tuple[str, str]]:
    """Gives the name of a new pod, and the location's path in it."""
    if (found := mount_for(location, job)) is None:
        raise lost_output(location)
    volume, mount, path = found
    body = reader_for(volume, mount, job, writes=writes)
    if name := claim_of(location):
        if not (claim := connection.get(CLAIMS, name)):
            raise NotFoundError(f'this namespace has no claim "{name}".', 404, "NotFound")
        body = body if is_shared(claim) else keep_to_one_node(body, name)
    purpose = "write to the volume" if writes else "read the volume"
    try:
        reader = JobState.of(connection.create(JOBS, body))
        connection.say(f"Starting the job {reader.name} to {purpose}.")
        _wait_until_it_runs(connection, reader, purpose)
        yield pods_of(connection, reader)[-1]["metadata"]["name"], path
    finally:
        with contextlib.suppress(ClusterError):
            connection.delete(JOBS, body["metadata"]["name"])


def _wait_until_it_runs(connection: Connection, job: JobState, purpose: str) -> None:
    began, said = time.monotonic(), {None, "Starting"}
    with contextlib.closing(watch_job(connection, job)) as changes:
        for seen in changes:
            if seen.status.phase is Phase.RUNNING:
                return
            is_on_its_way = seen.status.reason in ("Starting", "Queued")
            if seen.ended or time.monotonic() - began > (_START_SECONDS if is_on_its_way else _STUCK_SECONDS):
                raise ClusterError(f"the job that was to {purpose} did not start.\n{explain(seen)}")
            if seen.status.reason not in said:
                said.add(seen.status.reason)
                connection.say(printable(f"{headline(seen)} {seen.status.message or ''}"))
