"""`kubetrain run`: a job file on this machine."""

import contextlib
import re
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from kubetrain.api import assignment as api
from kubetrain.api.codec import decode
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.faults import KILLED_WHILE_STOPPING, in_a_line
from kubetrain.api.heartbeat import MISCONFIGURED, Heartbeat
from kubetrain.api.printing import drop_what_cannot_be_printed
from kubetrain.api.spec.training import SavingFields
from kubetrain.cli.replicas import Replicas, Supervision
from kubetrain.job_files.job import JobFile
from kubetrain.state.lock import has_live_holder
from kubetrain.state.status_file import STATUS_FILE, status_after, status_bytes
from kubetrain.state.storage import open_storage


def run(job: JobFile, output: str | None) -> int:
    if output is not None:
        job = replace(job, spec=replace(job.spec, output=decode(SavingFields, {"output": output}).output))
    if job.spec.env_from or any("valueFrom" in each for each in job.spec.env):
        print(
            "kubetrain: envFrom and valueFrom need a cluster. This shell's variables are used instead.", file=sys.stderr
        )
    elsewhere = {"image": job.spec.image, "pip": job.spec.pip, "source.git": job.spec.source and job.spec.source.git}
    if unused := [name for name, value in elsewhere.items() if value]:
        print(f"kubetrain: {', '.join(unused)}: only for pods. This Python and folder are used.", file=sys.stderr)
    signals: list[int] = []
    drop_what_cannot_be_printed()
    hangups = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # As under nohup.
    for number in (signal.SIGTERM, signal.SIGINT, *hangups):
        signal.signal(number, lambda received, _: signals.append(received))
    with tempfile.TemporaryDirectory(prefix="kubetrain-") as folder:
        replicas = Replicas(job, Path(folder))
        try:
            replicas.start()
            beat = Supervision(replicas, job.spec, signals).outcome()
        except FieldError as error:
            raise MisconfigurationException(_located(job, str(error))) from None
        finally:
            replicas.processes.kill()
    if job.spec.output:
        _record(job.spec.output, beat, is_command=not job.spec.task)
    return _announce(job, beat, signals)


def _record(output: str, beat: Heartbeat, *, is_command: bool) -> None:
    """Rank 0 writes status.json as it trains, but it knows little of failures, its own death least of all."""
    with contextlib.suppress(OSError, MisconfigurationException):
        storage = open_storage(output)
        holds_a_run = storage.names_in("checkpoints") or storage.exists("model.safetensors")
        has_news = beat.fault or beat.warnings or (beat.ledger and beat.ledger.restarts)
        if is_command or (has_news and (beat.progress or not holds_a_run) and not has_live_holder(storage)):
            storage.write(STATUS_FILE, [status_bytes(status_after(beat))])


def _located(job: JobFile, message: str) -> str:
    """A worker's message starts with the field at fault, if it knows it."""
    if match := re.match(r"([a-zA-Z]+(\.[^\s.\[:]+|\[\d+\])*): ", message):
        steps = [int(step) if step.isdecimal() else step for step in re.findall(r"[^.\[\]]+", match[1])]
        if steps[0] in job.document.value["spec"]:
            return f"{job.document.where(('spec', *steps))}: spec.{message}"
    return f"{job.document.file}: {message}"


def _announce(job: JobFile, beat: Heartbeat, signals: list[int]) -> int:
    if beat.fault:
        if beat.fault.reason == MISCONFIGURED:
            raise MisconfigurationException(_located(job, beat.fault.message))
        print(f"{job.name} failed{in_a_line(beat.fault)}", file=sys.stderr)
        return api.EXIT_FAILED
    if beat.state is TrainerState.FINISHED:
        print(f"{job.name} finished." + (f" Its output is in {job.spec.output}." if job.spec.output else ""))
        return api.EXIT_FINISHED
    losses = [warning for warning in beat.warnings if warning.startswith(KILLED_WHILE_STOPPING)]
    print(f"{job.name} was interrupted.", *losses, file=sys.stderr)
    return 128 + signals[0] if signals else api.EXIT_INTERRUPTED
