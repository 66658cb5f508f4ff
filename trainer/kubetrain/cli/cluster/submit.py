"""`kubetrain submit`: from a folder to a running job."""

import contextlib
import json
import shlex
import sys

from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.names import API_VERSION, JOB_LABEL, KIND
from kubetrain.api.status import Phase
from kubetrain.cli.cluster.follow import exit_code, follow, next_command
from kubetrain.cli.cluster.job import Job
from kubetrain.cli.cluster.kubectl import JOBS, ClusterError, Kubectl, Object
from kubetrain.cli.cluster.placement import is_kept_to_a_node, keep_to_one_node, place_output
from kubetrain.cli.cluster.status import print_job, print_objects
from kubetrain.cli.cluster.submission import Submission
from kubetrain.job_files.job import JobFile

_SECONDS_PAST_GRACE = 90


def submit(
    kubectl: Kubectl, submission: Submission, form: str | None, *, replace: bool, detach: bool, dry_run: bool
) -> int:
    file = submission.file
    try:
        placement = place_output(kubectl, file.spec, file.others)
        _check_source(kubectl, file)
    except FieldError as error:
        raise file.located(error) from None
    body, source = submission.job(placement.output), submission.config_map
    old = Job.of(found) if (found := kubectl.get(JOBS, submission.name)) else None
    # A failed job can never run again, so there is only one thing that submitting it can mean.
    replaces = old is not None and (
        replace or old.status.phase is Phase.FAILED or "deletionTimestamp" in old.body["metadata"]
    )
    # The pod fields of a job that is there already cannot change.
    if placement.unshared_claim and (old is None or replaces or is_kept_to_a_node(old.body)):
        body = keep_to_one_node(body, placement.unshared_claim)
    _try_out(kubectl, file, body, None if replaces else old)
    if source:
        kubectl.send("create", _under_a_free_name(source), "--dry-run=server")
    companions = [*file.others, *placement.new_claims]
    _say(*submission.notes, *placement.notes)
    if dry_run:
        print_objects([*companions, *([source] if source else []), body], form or "name")
        _say("This was a dry run: nothing has changed." + f" It would replace {submission.name}." * replaces)
        return 0
    for each in companions:
        kubectl.send("apply" if each["metadata"].get("name") else "create", each)
    if old and replaces:
        _say(f"Deleting the earlier {submission.name}, once its pods have stopped. Its output stays.")
        _delete(kubectl, old)
    job = _apply(kubectl, body, source if replaces or old is None else None)
    if old and not replaces:
        if source and not kubectl.get("configmaps", name := source["metadata"]["name"]):
            _say(f"Restoring the ConfigMap {name}, which holds the job's code.")
            kubectl.send("create", source)
            _hand_over(kubectl, name, job)
        is_same = job.body["metadata"]["generation"] == old.body["metadata"]["generation"]
        _say(f"{job.name} is there already, unchanged." if is_same else f"Updated {job.name}.")
    else:
        _say(f"Created {job.name} in {job.body['metadata']['namespace']}.")
    if submission.suffix:
        example = next_command(kubectl, "download", job.name)
        _say(f"Give this name to status, logs and download, as in {example}. With none, they mean {file.name}.")
    if detach or job.spec.suspend:
        print_objects([job.body], form or "name")
        return 0
    if not job.ended:
        _say(f"Ctrl-C leaves it running. {next_command(kubectl, 'logs', job.name, '-f')} shows what it prints.")
    job = follow(kubectl, job)
    print_job(kubectl, job, form)
    return exit_code(job)


def _say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def _delete(kubectl: Kubectl, job: Job) -> None:
    """A pod on a node that is down stays until the node is back, and the job with it."""
    pod = job.spec.pod_template.get("spec")
    grace = pod.get("terminationGracePeriodSeconds") if isinstance(pod, dict) else None
    seconds = (grace if isinstance(grace, int) else job.spec.termination_grace_period_seconds) + _SECONDS_PAST_GRACE
    try:
        kubectl.delete(JOBS, job.name, "--cascade=foreground", f"--timeout={seconds}s")
    except ClusterError as error:
        if "timed out waiting" not in str(error) and "deadline exceeded" not in str(error):
            raise
        pods = shlex.join(["kubectl", "get", "pods", "-owide", f"-l{JOB_LABEL}={job.name}", *kubectl.flags])
        raise ClusterError(
            f"the earlier {job.name} is still being deleted after {seconds} s, so the new one was not made. A node "
            f"may be down, or a finalizer may hold it: `{pods}` shows what is left. Submit again once it has gone, "
            "or use --new."
        ) from None


def _check_source(kubectl: Kubectl, file: JobFile) -> None:
    name = file.spec.source and file.spec.source.config_map
    in_the_file = [each["metadata"].get("name") for each in file.others if each["kind"] == "ConfigMap"]
    if name and name not in in_the_file and not kubectl.get("configmaps", name):
        problem = f'this namespace has no ConfigMap "{name}". Create it, or remove source to ship this folder instead.'
        raise FieldError(("spec", "source", "configMap"), problem)


def _under_a_free_name(body: Object) -> Object:
    metadata = {key: value for key, value in body["metadata"].items() if key != "name"}
    return body | {"metadata": metadata | {"generateName": body["metadata"]["name"].replace(".", "-")[:50]}}


def _try_out(kubectl: Kubectl, file: JobFile, body: Object, old: Job | None) -> None:
    """Before anything is made or deleted. The API server decides what may change, so the rules are in one place."""
    try:
        kubectl.send("apply" if old else "create", body if old else _under_a_free_name(body), "--dry-run=server")
    except ClusterError as error:
        if old and "cannot change" in str(error):
            raise ClusterError(_choices(old, body)) from None
        if " is invalid" in str(error) or "unknown field" in str(error):
            raise MisconfigurationException(f"{file.document.file}: {error}") from None
        raise


def _choices(old: Job, body: Object) -> str:
    before, after = {"replicas": 1, **old.body["spec"]}, {"replicas": 1, **body["spec"]}
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    what = ", ".join("the code" if key == "source" else key for key in changed)
    state = "has finished" if old.ended else "is there already"
    resumes = old.spec.is_recovered and old.spec.output
    then = "goes on from its checkpoint; a finished run trains no more unless it was made longer"
    return (
        f"{old.name} {state}, and this differs from it in: {what}. Submit it with one of these:\n"
        "  --new       starts afresh beside it, under a new name and with a new output\n"
        f"  --replace   deletes it, and {then if resumes else 'runs this in its place'}"
    )


def _apply(kubectl: Kubectl, body: Object, source: Object | None) -> Job:
    """The ConfigMap comes first, so that no pod waits for it. Then the job owns it, so that it goes with the job."""
    if source is None:
        return Job.of(kubectl.send("apply", body))
    name = source["metadata"]["name"]
    kubectl.delete("configmaps", name)  # That of a deleted job, which the garbage collector is about to take.
    try:
        kubectl.send("create", source)
        job = Job.of(kubectl.send("apply", body))
    except BaseException:
        with contextlib.suppress(ClusterError):
            if found := kubectl.get(JOBS, body["metadata"]["name"]):  # It was made, though we did not hear so.
                _hand_over(kubectl, name, Job.of(found))
            else:
                kubectl.delete("configmaps", name)
        raise
    _hand_over(kubectl, name, job)
    return job


def _hand_over(kubectl: Kubectl, config_map: str, job: Job) -> None:
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.uid}
    patch = {"metadata": {"ownerReferences": [owner]}}
    kubectl.run("patch", f"configmaps/{config_map}", "--type=merge", f"--patch={json.dumps(patch)}")
