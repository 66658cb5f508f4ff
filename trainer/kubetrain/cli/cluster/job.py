"""A TrainingJob as the cluster has it."""

import json
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.names import API_VERSION, JOB_LABEL, PLURAL, REPLICA_LABEL
from kubetrain.api.profiles import with_profile
from kubetrain.api.spec import Spec
from kubetrain.api.status import Phase, Status
from kubetrain.cli.cluster.kubectl import JOBS, ClusterError, Kubectl, Object

_PATIENCE_SECONDS = 300  # With an API server that does not answer.


@dataclass(frozen=True)
class Job:
    body: Object
    fields: Object
    """Its spec as it is written, over its profile."""
    spec: Spec
    status: Status

    @staticmethod
    def of(body: Object) -> "Job":
        status = decode(Status, body.get("status", {}), ("status",), lenient=True)
        try:
            fields = with_profile(body["spec"], status.profile)
        except FieldError:  # The operator has said the same, in status.
            fields = body["spec"]
        return Job(body, fields, decode(Spec, fields, ("spec",), lenient=True), status)

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def ended(self) -> bool:
        return self.status.phase in (Phase.SUCCEEDED, Phase.FAILED)


def fetch_job(kubectl: Kubectl, name: str) -> Job:
    if body := kubectl.get(JOBS, name):
        return Job.of(body)
    names = kubectl.run("get", JOBS, "-ojsonpath={.items[*].metadata.name}").decode().split()
    hint = did_you_mean(name, names) or " `kubectl get tj --all-namespaces` lists them all."
    raise ClusterError(f'there is no job "{name}" in this namespace.{hint}')


def pods_of(kubectl: Kubectl, job: Job) -> list[Object]:
    """Without those of an earlier job of this name, which may still be stopping."""
    pods = kubectl.find("pods", f"--selector={JOB_LABEL}={job.name}")
    own = [pod for pod in pods if job.uid in (owner["uid"] for owner in pod["metadata"].get("ownerReferences", ()))]
    return sorted(own, key=lambda pod: (replica_of(pod), pod["metadata"]["creationTimestamp"]))


def replica_of(pod: Object) -> int:
    return int(pod["metadata"]["labels"][REPLICA_LABEL])


def watch(kubectl: Kubectl, job: Job) -> Generator[Job, None, None]:
    """The job now, at each change, and every few seconds. Outlasts a broken connection, and raises on deletion."""
    listing = f"/apis/{API_VERSION}/namespaces/{job.body['metadata']['namespace']}/{PLURAL}"
    # From its version on, so that the last status is seen even if a TTL of 0 deletes the job at once.
    version, heard_at, is_away = job.body["metadata"]["resourceVersion"], time.monotonic(), False
    while True:
        yield job
        query = f"watch=1&fieldSelector=metadata.name%3D{job.name}&timeoutSeconds=10&resourceVersion={version}"
        try:
            if not version:
                found = json.loads(kubectl.run("get", f"--raw={listing}?fieldSelector=metadata.name%3D{job.name}"))
                job, version = _same_job(job, next(iter(found["items"]), None)), found["metadata"]["resourceVersion"]
                continue
            with (stream := kubectl.open("get", f"--raw={listing}?{query}")).reading() as lines:
                for event in (json.loads(line) for line in lines if line.endswith(b"\n")):
                    if event["type"] == "ERROR":  # The version is too old.
                        version = ""
                        break
                    job = _same_job(job, None if event["type"] == "DELETED" else event["object"])
                    version = job.body["metadata"]["resourceVersion"]
                    yield job
                else:
                    stream.check()
            heard_at, is_away = time.monotonic(), False
        except ClusterError as error:
            # A server that is starting refuses all until it has read its roles.
            if isinstance(error, Deleted) or (error.will_not_pass and not is_away):
                raise
            if time.monotonic() - heard_at > _PATIENCE_SECONDS:
                raise ClusterError(f"{error}\nThe job does not depend on this command, and goes on.") from None
            if not is_away:
                print("Lost the connection to the cluster. Trying again.", file=sys.stderr)
            is_away = True
            time.sleep(2)


class Deleted(ClusterError):
    pass


def _same_job(job: Job, body: Object | None) -> Job:
    if body is None or body["metadata"]["uid"] != job.uid:
        raise Deleted(f"{job.name} was deleted.")
    return Job.of(body)
