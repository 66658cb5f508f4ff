"""A job's status in plain words."""

import re
import textwrap
import time
from collections.abc import Iterator

from kubetrain.api.enums import TrainerState
from kubetrain.api.goodput import seconds_by_activity
from kubetrain.api.heartbeat import CHECKPOINT, RESCUE
from kubetrain.api.status import Failure, Phase, Status
from kubetrain.client.jobs import JobState

NO_OPERATOR = "No operator has seen it yet. If that lasts, check that the operator runs and watches this namespace."

_ADVICE = {
    "Queued": "It starts when its queue admits it.",
    "Unschedulable": "Add nodes, or change `replicas` or the pod fields. It then starts by itself.",
    "FailedCreate": "Mend what the API server names. It then starts by itself.",
    "ErrImagePull|ImagePullBackOff|InvalidImageName": "Push the image, or name its secret in `imagePullSecrets`.",
    "FailedMount|CreateContainerConfigError": "Create the ConfigMap, Secret or volume that is missing.",
    "Misconfigured": "Correct the job file, and submit it again.",
    "OOMKilled": "Raise `resources.limits.memory`, or lower `loaderWorkers`.",
    "GPUOutOfMemory": "Lower `microBatchSize`, or use a sharded strategy.",
    "DeviceFailed": "Have the node's GPUs checked. If it happens on every node, look at the program and its image.",
    "Corruption": "Have the node's GPUs checked. With no rank named, see that the loss does not depend on the rank.",
    "NonFinite": "Lower the learning rate, or set `gradientClip`.",
    "PeerLost": "Check the network between the pods, and any NetworkPolicy.",
    "Stalled": "If one step can really take so long, raise `failurePolicy.stallTimeout`.",
    "StartupTimeout": "Mend what it waited for, or raise `failurePolicy.startupTimeout`.",
    "DeadlineExceeded": "Submit it again to go on from its last checkpoint.",
}


def printable(text: str) -> str:
    """Pods write parts of a status, and the names of files. They do not get to drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", re.sub(r"\x1b\[[0-9;]*m", "", text))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def metrics_text(status: Status, most: int | None = None) -> str:
    names = sorted(status.metrics, key=lambda name: (name != "loss", not name.startswith(("val_", "test_")), name))
    return printable(", ".join(f"{name}={float(status.metrics[name]):.4g}" for name in names[:most]))


def headline(job: JobState) -> str:
    """One sentence, which changes only when something has happened."""
    status, because = job.status, f" ({job.status.reason})" if job.status.reason else ""
    pods = f"{job.spec.replicas} pod{'s' * (job.spec.replicas != 1)}"
    if job.spec.min_replicas and status.phase is Phase.RUNNING and (status.replicas or 0) < job.spec.replicas:
        pods = f"{status.replicas or 0} of {pods}"
    doing = "training" if status.progress and status.state is TrainerState.RUNNING else "running"
    if status.state is TrainerState.INITIALIZING and job.spec.task:
        doing = "setting up"
    words = {
        Phase.PENDING: f"is starting {pods}" if status.reason == "Starting" else f"is waiting{because}",
        Phase.RUNNING: f"is {doing} on {pods}{because}",
        Phase.RESTARTING: f"is restarting{because}",
        Phase.SUSPENDED: "is suspended",
        Phase.SUCCEEDED: "has finished",
        Phase.FAILED: f"has failed{because}",
    }[status.phase]
    return printable(f"{job.name} {words}.")


def describe_failure(failure: Failure) -> str:
    places = {"on rank": failure.rank, "in iteration": failure.iteration, "in pod": failure.pod, "on": failure.node}
    where = "".join(f" {words} {value}" for words, value in places.items() if value is not None)
    code = "" if failure.exit_code is None else f", exit code {failure.exit_code}"
    cause = failure.message.partition("\n")[0].strip()
    text = f"{failure.reason}{where}{code}" + (f": {cause}" if cause else "")
    if resumed := failure.resumed:
        origins = {RESCUE: "a survivor's state or a snapshot", CHECKPOINT: "the checkpoint"}
        origin = origins.get(resumed.source)
        text += f"\nIt went on from {origin} at iteration {resumed.iteration}." if origin else "\nIt began afresh."
    return printable(text)


def explain(job: JobState) -> str:
    status = job.status
    advice = [text for reasons, text in _ADVICE.items() if status.reason in reasons.split("|")]
    if "status" not in job.body:
        advice = [NO_OPERATOR]
    elif status.phase is Phase.SUSPENDED:
        advice = ["It goes on when `suspend` is false again."]
    head = [headline(job), *([textwrap.indent(status.message, "  ")] if status.message else []), *advice]
    rows = [f"{label + ':':<13}" + text.replace("\n", "\n" + " " * 13) for label, text in _facts(job) if text]
    return printable("\n".join([*head, *([""] if rows else []), *rows]))


def _facts(job: JobState) -> Iterator[tuple[str, str | None]]:
    status = job.status
    if progress := status.progress:
        total = f" of {progress.iterations}" if progress.iterations else ""
        is_due = progress.eta_seconds is not None and status.phase is Phase.RUNNING
        left = f", about {duration(progress.eta_seconds or 0)} left" if is_due else ""
        yield "Progress", f"iteration {progress.iteration}{total}{left}"
    elif status.phase is Phase.RUNNING and not job.spec.task:
        yield "Progress", "unknown until the program calls kubetrain.report(loss=..., iteration=...)"
    yield "Metrics", metrics_text(status)
    yield "Commit", status.commit
    yield "Profile", status.profile.name if status.profile else None
    yield "Output", job.spec.output
    yield "Checkpoint", status.checkpoint
    if (unprotected := status.unprotected_iterations or 0) > 1 and status.phase is Phase.RUNNING:
        yield "At risk", f"{unprotected} iterations would be redone after a fault"
    yield "Time", _time_spent(job)
    if status.restarts:
        allowed = job.spec.failure_policy.max_restarts
        yield "Restarts", f"{status.restarts}; {status.counted_restarts or 0} counted against the limit of {allowed}"
    yield "Spares", f"{status.spares or 0} of {job.spec.spares} ready" if job.spec.spares else None
    for node in status.avoided_nodes:
        yield "Keeps off", f"{node.name}, since {node.since} ({node.reason})"
    for failure in status.failures:
        yield "Failure", describe_failure(failure)
    for warning in status.warnings:
        yield "Warning", warning


def _time_spent(job: JobState) -> str | None:
    spent = seconds_by_activity(job.spec, job.status, time.time())
    if (total := sum(spent.values())) < 1:
        return None
    parts = ", ".join(f"{duration(seconds)} {name}" for name, seconds in spent.items() if round(seconds))
    return f"{duration(total)}, {spent['training'] / total:.0%} of it training ({parts})"
