"""From a submission to a job on the cluster. All that can be checked is checked before anything is made or deleted."""

import contextlib
import shlex
from dataclasses import dataclass

from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.names import JOB_LABEL
from kubetrain.api.status import Phase
from kubetrain.client.applying import apply_job, patch_for
from kubetrain.client.archive import Archive
from kubetrain.client.connection import CONFIG_MAPS, JOBS, Connection, Object
from kubetrain.client.errors import ClusterError, ConflictError, InvalidObject
from kubetrain.client.jobs import JobState, delete_job
from kubetrain.client.placement import is_kept_to_a_node, keep_to_one_node, place_output
from kubetrain.client.shared_code import offer_config_map, settle_config_map
from kubetrain.client.stored_code import location_for, store_archive, with_its_profile
from kubetrain.client.submission import Submission
from kubetrain.client.watching import watch_jobs
from kubetrain.job_files.job import JobFile

_SECONDS_PAST_GRACE = 90


@dataclass(frozen=True)
class SubmitPlan:
    body: Object
    code: Archive | None
    config_map: Object | None
    companions: list[Object]
    """The file's other objects, and a claim that has to be made."""
    notes: list[str]
    kept: JobState | None
    """The job of this name that is there already, if it stays."""
    replaced: JobState | None

    @property
    def objects(self) -> list[Object]:
        return [*self.companions, *([self.config_map] if self.config_map else []), self.body]


def submit(connection: Connection, submission: Submission, *, replace: bool = False) -> JobState:
    """A job of that name is updated if it can be, and replaced if it has failed. Otherwise that is a ConflictError."""
    plan = plan_submit(connection, submission, replace=replace)
    for note in plan.notes:
        connection.say(note)
    return carry_out(connection, plan)


def plan_submit(connection: Connection, submission: Submission, *, replace: bool) -> SubmitPlan:
    """It changes nothing."""
    file, code = submission.file, submission.code
    old = JobState.of(found) if (found := connection.get(JOBS, submission.name)) else None
    # A failed job can never run again, so there is only one thing that submitting it can mean.
    replaces = old and (replace or old.status.phase is Phase.FAILED or "deletionTimestamp" in old.body["metadata"])
    kept = None if replaces else old
    try:
        placement = place_output(connection, file.spec, file.others)
        _check_source(connection, file)
        body, config_map = submission.job(placement.output), None
        if code and (source := _source_for(code, placement.output, kept)):
            body["spec"]["source"] = source
            config_map = code.config_map(source["configMap"]) if "configMap" in source else None
    except FieldError as error:
        raise file.located(error) from None
    # The pod fields of a job that is there already cannot change.
    if placement.unshared_claim and (kept is None or is_kept_to_a_node(kept.body)):
        body = keep_to_one_node(body, placement.unshared_claim)
    _try_out(connection, file, body, kept)
    if config_map and not connection.get(CONFIG_MAPS, config_map["metadata"]["name"], only_metadata=True):
        connection.create(CONFIG_MAPS, _under_a_free_name(config_map), dry_run=True)
    companions, notes = [*file.others, *placement.new_claims], [*submission.notes, *placement.notes]
    return SubmitPlan(body, code, config_map, companions, notes, kept, old if replaces else None)


def carry_out(connection: Connection, plan: SubmitPlan) -> JobState:
    body, kept, config_map = plan.body, plan.kept, plan.config_map
    for each in plan.companions:
        connection.apply(each)
    # A job that runs or has finished has its code. One that waits may be waiting for it.
    if plan.code and not config_map and (kept is None or kept.status.phase not in (Phase.RUNNING, Phase.SUCCEEDED)):
        body = _with_stored_code(connection, body, plan.code, kept)
    if plan.replaced:
        connection.say(f"Deleting the earlier {plan.replaced.name}, once its pods have stopped. Its output stays.")
        _delete(connection, plan.replaced)
    if config_map is None:
        return apply_job(connection, body, kept)
    try:
        if offer_config_map(connection, config_map) and kept:
            connection.say(f"Restoring the ConfigMap {config_map['metadata']['name']}, which holds the job's code.")
        job = apply_job(connection, body, kept)
        settle_config_map(connection, config_map, job.body)
    except BaseException:
        with contextlib.suppress(ClusterError):  # The job may have been made, though we did not hear so.
            settle_config_map(connection, config_map, None)
        raise
    return job


def _source_for(code: Archive, output: str | None, kept: JobState | None) -> Object | None:
    """None if the code goes beside an output that only the job's profile knows."""
    if kept and (source := kept.body["spec"].get("source")):
        names = code.config_map_name, code.own_config_map_name(kept.name)
        if source.get("configMap") in names or source.get("archive", {}).get("sha256") == code.digest:
            return dict(source)
    if code.fits_a_config_map:
        return {"configMap": code.config_map_name}
    output = output or (kept.spec.output if kept else None)
    return _archive_source(code, output) if output or kept else None


def _archive_source(code: Archive, output: str | None) -> Object:
    return {"archive": {"location": location_for(code, output), "sha256": code.digest}}


def _with_stored_code(connection: Connection, body: Object, code: Archive, kept: JobState | None) -> Object:
    source = body["spec"].get("source")
    if source and (connection.namespace, source["archive"]["location"]) in code.stored_at:
        return body
    job = kept or with_its_profile(connection, body)
    source = source or _archive_source(code, job.spec.output)
    store_archive(connection, code, source["archive"]["location"], job)
    return body | {"spec": body["spec"] | {"source": source}}


def _delete(connection: Connection, job: JobState) -> None:
    """A pod on a node that is down stays until the node is back, and the job with it."""
    pod = job.spec.pod_template.get("spec")
    grace = pod.get("terminationGracePeriodSeconds") if isinstance(pod, dict) else None
    seconds = (grace if isinstance(grace, int) else job.spec.termination_grace_period_seconds) + _SECONDS_PAST_GRACE
    delete_job(connection, job, pods_first=True)
    with contextlib.closing(watch_jobs(connection, [job], seconds)) as changes:
        if any(seen and seen.deleted for seen in changes):
            return
    pods = shlex.join(["kubectl", "get", "pods", "-owide", f"-l{JOB_LABEL}={job.name}", *connection.flags])
    raise ConflictError(
        f"the earlier {job.name} is still being deleted after {seconds} s, so the new one was not made. A node "
        f"may be down, or a finalizer may hold it: `{pods}` shows what is left. Submit again once it has gone, "
        "or use --new."
    )


def _check_source(connection: Connection, file: JobFile) -> None:
    name = file.spec.source and file.spec.source.config_map
    in_the_file = [each["metadata"].get("name") for each in file.others if each["kind"] == "ConfigMap"]
    if name and name not in in_the_file and not connection.get(CONFIG_MAPS, name, only_metadata=True):
        problem = f'this namespace has no ConfigMap "{name}". Create it, or remove source to ship this folder instead.'
        raise FieldError(("spec", "source", "configMap"), problem)


def _under_a_free_name(body: Object) -> Object:
    metadata = {key: value for key, value in body["metadata"].items() if key != "name"}
    return body | {"metadata": metadata | {"generateName": body["metadata"]["name"].replace(".", "-")[:50]}}


def _try_out(connection: Connection, file: JobFile, body: Object, kept: JobState | None) -> None:
    """The API server decides what may change, so the rules are in one place."""
    try:
        apply_job(connection, body if kept else _under_a_free_name(body), kept, dry_run=True)
    except InvalidObject as error:
        if kept and error.is_about_a_fixed_field:
            raise ConflictError(_choices(kept, body), error.code, error.reason, error.causes) from None
        raise MisconfigurationException(f"{file.document.file}: {error}") from None


def _choices(old: JobState, body: Object) -> str:
    what = ", ".join("the code" if key == "source" else key for key in sorted(patch_for(old, body).get("spec", ())))
    state = "has finished" if old.ended else "is there already"
    resumes = old.spec.is_recovered and old.spec.output
    then = "goes on from its checkpoint; a finished run trains no more unless it was made longer"
    return (
        f"{old.name} {state}, and this differs from it in: {what}. Submit it with one of these:\n"
        "  --new       starts afresh beside it, under a new name and with a new output\n"
        f"  --replace   deletes it, and {then if resumes else 'runs this in its place'}"
    )
