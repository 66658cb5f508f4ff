"""A short-lived job that mounts another's output, read-only.

It is a TrainingJob and not a bare pod, so the operator gives it an image and a security context that the namespace
accepts, says why it waits, and removes it if this process is killed.
"""

import contextlib
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import PurePosixPath

from kubetrain.api.devices import request_of
from kubetrain.api.errors import FieldError
from kubetrain.api.location import claim_of, resolve
from kubetrain.api.names import API_VERSION, KIND, READER_LABEL, TRAINER_CONTAINER
from kubetrain.api.profiles import template_trainer
from kubetrain.api.status import Phase
from kubetrain.cli.cluster.explain import explain, headline, printable
from kubetrain.cli.cluster.job import Job, pods_of, watch
from kubetrain.cli.cluster.kubectl import JOBS, ClusterError, Kubectl, Object

_MOUNTS = "/download"
_LIFETIME_SECONDS = 6 * 3600
_START_SECONDS = 900  # It may have to pull the image.
_STUCK_SECONDS = 60
_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}


def mount_for(output: str, job: Job | None) -> tuple[Object, Object, str] | None:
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


def _template(job: Job) -> tuple[Object, Object]:
    return job.spec.pod_template.get("spec", {}), template_trainer(job.spec.pod_template)


def reader_for(volume: Object, mount: Object, job: Job | None) -> Object:
    spec: Object = {
        "command": ["sleep", str(_LIFETIME_SECONDS)],
        "volumes": [volume],
        "volumeMounts": [mount | {"readOnly": True}],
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
    metadata = {"name": f"download-{secrets.token_hex(3)}", "labels": {READER_LABEL: "true"}}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


@contextlib.contextmanager
def running_reader(kubectl: Kubectl, body: Object) -> Iterator[str]:
    """Gives the name of its pod."""
    try:
        job = Job.of(kubectl.send("create", body))
        print(f"Starting the job {job.name} to read the volume.", file=sys.stderr)
        _wait_until_it_runs(kubectl, job)
        yield pods_of(kubectl, job)[-1]["metadata"]["name"]
    finally:
        with contextlib.suppress(ClusterError):
            kubectl.delete(JOBS, body["metadata"]["name"], "--wait=false")


def _wait_until_it_runs(kubectl: Kubectl, job: Job) -> None:
    began, said = time.monotonic(), {None, "Starting"}
    with contextlib.closing(watch(kubectl, job)) as changes:
        for seen in changes:
            if seen.status.phase is Phase.RUNNING:
                return
            is_on_its_way = seen.status.reason in ("Starting", "Queued")
            if seen.ended or time.monotonic() - began > (_START_SECONDS if is_on_its_way else _STUCK_SECONDS):
                raise ClusterError(f"the job that was to read the volume did not start.\n{explain(seen)}")
            if seen.status.reason not in said:
                said.add(seen.status.reason)
                print(printable(f"{headline(seen)} {seen.status.message or ''}"), file=sys.stderr)
