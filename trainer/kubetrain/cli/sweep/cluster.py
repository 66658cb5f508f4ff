"""Runs trials as jobs on a cluster, and keeps their notes in their annotations."""

import contextlib
import hashlib
import json
from collections.abc import Iterator

from kubetrain.api.codec import decode, encode
from kubetrain.api.errors import FieldError
from kubetrain.api.names import SETTINGS_ANNOTATION, SWEEP_LABEL, TRIAL_ANNOTATION
from kubetrain.api.spec.workload import Source
from kubetrain.cli.sweep.trial import Trial, TrialNotes, TrialRunner, settings_text
from kubetrain.client.connection import Connection
from kubetrain.client.errors import NotFoundError
from kubetrain.client.jobs import JobState, find_jobs, patch_job
from kubetrain.client.submission import pack_code, prepare, shipping_notes
from kubetrain.client.submit import carry_out, plan_submit
from kubetrain.client.watching import watch_labelled
from kubetrain.job_files.job import JobFile, overridden
from kubetrain.job_files.overrides import field_path


def notes_of(job: JobState) -> TrialNotes | None:
    """None for a job that only has the label, or is a copy of a trial under another name."""
    with contextlib.suppress(KeyError, ValueError, FieldError):
        notes = decode(TrialNotes, json.loads(job.annotations[TRIAL_ANNOTATION]), lenient=True)
        return notes if job.name == f"{job.labels[SWEEP_LABEL]}-{notes.number}" else None
    return None


class ClusterRunner(TrialRunner):
    def __init__(self, connection: Connection, sweep: str, job: JobFile, *, ships: bool) -> None:
        self._connection, self._sweep = connection, sweep
        self._code = pack_code(job) if ships else None
        self._remarks = shipping_notes(self._code) if ships else []
        self._jobs: dict[int, JobState] = {}
        self.trials = {}
        for each in find_jobs(connection, {SWEEP_LABEL: sweep}):
            self._take(each)

    def has_other_code(self) -> bool:
        if not (code := self._code) or not (source := self._first_source()):
            return False
        return source.config_map != code.config_map_name and (source.archive and source.archive.sha256) != code.digest

    def start(self, notes: TrialNotes, job: JobFile) -> None:
        # A deleted trial is made again, and in a search with other settings, which need another output.
        digest = hashlib.sha256(json.dumps([notes.token, notes.settings]).encode()).hexdigest()[:6]
        job = overridden(job, {"ttlSecondsAfterFinished": None})  # The jobs are the sweep's only record.
        varies_code = any(field_path(path)[1] == "source" for path in notes.settings)
        submission = prepare(
            job if varies_code else self._with_the_first_code(job),
            self._code,
            suffix=f"{notes.number}-{digest}",
            name=f"{self._sweep}-{notes.number}",
            labels={SWEEP_LABEL: self._sweep},
            annotations={
                TRIAL_ANNOTATION: json.dumps(encode(notes)),
                SETTINGS_ANNOTATION: settings_text(notes.settings),
            },
        )
        plan = plan_submit(self._connection, submission, replace=False)
        for line in () if self.trials else [*self._remarks, *plan.notes]:
            self._connection.say(line)
        self._take(carry_out(self._connection, plan))

    def note(self, notes: TrialNotes, *, stops: bool = False) -> None:
        patch = {"metadata": {"annotations": {TRIAL_ANNOTATION: json.dumps(encode(notes))}}}
        with contextlib.suppress(NotFoundError):  # The watch tells of that.
            job = self._jobs[notes.number]
            self._take(patch_job(self._connection, job, {**patch, **({"spec": {"suspend": True}} if stops else {})}))

    def changes(self) -> Iterator[None]:
        yield
        with contextlib.closing(watch_labelled(self._connection, {SWEEP_LABEL: self._sweep})) as changes:
            for job in changes:
                if job:
                    self._take(job)
                    yield

    def _take(self, job: JobState) -> None:
        if (notes := notes_of(job)) is None:
            return
        known = self._jobs.get(notes.number)
        # The watch can be behind the answer to a write of our own.
        if known is None or job.deleted or _version_of(job) >= _version_of(known):
            self._jobs[notes.number] = job
            self.trials[notes.number] = Trial(job.name, notes, job.status, job.spec.output, job.deleted)

    def _with_the_first_code(self, job: JobFile) -> JobFile:
        """Trials can be compared only if the folder or the branch has not moved between them."""
        commits = [each.status.commit for _, each in sorted(self._jobs.items()) if each.status.commit]
        if job.spec.source and job.spec.source.git and commits:
            return overridden(job, {"source.git.ref": commits[0]})
        return overridden(job, {"source": encode(self._first_source())}) if self.has_other_code() else job

    def _first_source(self) -> Source | None:
        return next((each.spec.source for _, each in sorted(self._jobs.items()) if not each.deleted), None)


def _version_of(job: JobState) -> int:
    return int(job.body["metadata"]["resourceVersion"])
