"""The doctor's two jobs: one that only hears from the operator, and one that trains on two nodes."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator

from kubetrain.api.names import API_VERSION, JOB_LABEL, KIND
from kubetrain.api.status import Phase
from kubetrain.cli.cluster.explain import explain
from kubetrain.cli.cluster.follow import Display
from kubetrain.cli.cluster.job import Job, pods_of, watch
from kubetrain.cli.cluster.kubectl import JOBS, ClusterError, Kubectl, Object
from kubetrain.cli.doctor.checks import WAYS_TO_SCRAPE
from kubetrain.cli.doctor.finding import Finding, Level

_OPERATOR_SECONDS = 25  # A standby takes over from a crashed leader in about 20.
_TRIAL_SECONDS = 900  # Nodes may have to be made, and the image pulled.
_TASK = {
    "task": "kubetrain.conformance.probe:Probe",
    "iterations": 4,
    "batchSize": 1024,
    "activeDeadlineSeconds": _TRIAL_SECONDS,
    "ttlSecondsAfterFinished": 600,
    "failurePolicy": {"maxRestarts": 0},
}


def suspended_job(kubectl: Kubectl, profile: str | None) -> Job:
    """Its status shows the operator and the profile, which a user has no right to read anywhere else."""
    spec = {**_TASK, "suspend": True, **({"profile": profile} if profile else {})}
    with _applied(kubectl, f"doctor-{secrets.token_hex(3)}", spec) as job:
        return _until(kubectl, job, lambda seen: seen.ended or seen.status.phase is Phase.SUSPENDED, _OPERATOR_SECONDS)


def run_trial(kubectl: Kubectl, first: Job, output: str | None, gpus: int) -> Iterator[Finding]:
    name = f"{first.name}-run"
    apart = {"labelSelector": {"matchLabels": {JOB_LABEL: name}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    spec = {**_TASK, "replicas": 2, "strategy": "ddp", "podTemplate": {"spec": {"affinity": affinity}}}
    spec |= {"profile": first.spec.profile, "output": output}
    if gpus:
        spec |= {"accelerator": "gpu", "devices": gpus}
    if not first.spec.resources:
        spec["resources"] = {"requests": {"cpu": "100m", "memory": "512Mi"}}
    with _applied(kubectl, name, {key: value for key, value in spec.items() if value}) as job:
        with contextlib.closing(Display()) as display:
            job = _until(kubectl, job, lambda seen: _shown(display, seen).ended, _TRIAL_SECONDS)
        nodes = sorted({pod["spec"].get("nodeName", "") for pod in pods_of(kubectl, job)})
    if job.status.phase is not Phase.SUCCEEDED:
        yield Finding(Level.FAILED, "Training", explain(job), "docs/troubleshooting.md goes by this reason.")
        return
    saved = f" A few kB are left in {output}." if output else " It saved nothing."
    devices = f"{job.spec.device_count} GPU(s)" if job.spec.device_type.lower() == "gpu" else "the CPU"
    yield Finding(Level.OK, "Training", f"Two pods have trained, each on {devices} of {' and '.join(nodes)}.{saved}")
    metrics = job.status.metrics
    text = f"All-reduce has a bus bandwidth of {float(metrics['bus_bandwidth']):.3g} GB/s."
    yield Finding(Level.OK, "Network", text, "If RDMA should give more, try --profile and --gpus." * bool(gpus))
    if float(metrics["scraped"]):
        yield Finding(Level.OK, "Prometheus", "The job was scraped.")
    else:
        yield Finding(Level.WARNING, "Prometheus", "Nothing has scraped the job.", WAYS_TO_SCRAPE)


def _shown(display: Display, job: Job) -> Job:
    display.show(job)
    return job


@contextlib.contextmanager
def _applied(kubectl: Kubectl, name: str, spec: Object) -> Iterator[Job]:
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
    try:
        yield Job.of(kubectl.send("create", body))
    finally:
        with contextlib.suppress(ClusterError):
            kubectl.delete(JOBS, name, "--wait=false")


def _until(kubectl: Kubectl, job: Job, holds: Callable[[Job], bool], seconds: float) -> Job:
    """The job once that holds, or as it is when the time is up."""
    deadline = time.monotonic() + seconds
    with contextlib.closing(watch(kubectl, job)) as changes:
        return next(seen for seen in changes if holds(seen) or time.monotonic() > deadline)
