"""`kubetrain run`: a job file on this machine."""

import contextlib
import re
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from kubetrain.api import assignment as api
from kubetrain.api.codec import decode
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.faults import KILLED_WHILE_STOPPING, in_a_line
from kubetrain.api.heartbeat import MISCONFIGURED, Heartbeat
from kubetrain.api.printing import drop_what_cannot_be_printed
from kubetrain.api.processes import stopping_signals
from kubetrain.api.spec.training import SavingFields
from kubetrain.api.spec.workload import Source
from kubetrain.cli.replicas import Replicas, Supervision
from kubetrain.cli.trying import for_a_smoke_test, in_one_process
from kubetrain.job_files.job import JobFile
from kubetrain.job_files.suffixes import suffixed_name, suffixed_output, time_suffix
from kubetrain.state.lock import has_live_holder
from kubetrain.state.status_file import STATUS_FILE, status_after, status_bytes
from kubetrain.state.storage import open_storage

_POLL_SECONDS = 0.1
_SECONDS_TO_DIE = 10.0


def run(job: JobFile, output: str | None, *, new: bool = False, smoke: bool = False, debug: bool = False) -> int:
    if output is not None:
        job = replace(job, spec=replace(job.spec, output=decode(SavingFields, {"output": output}).output))
    if new and job.spec.output:
        suffix = time_suffix()
        spec = replace(job.spec, output=suffixed_output(job.spec.output, suffix, job.spec))
        job = replace(job, name=suffixed_name(job.name, suffix), spec=spec)
        print(f"kubetrain: this run's output is {spec.output}. To resume it, give that to --output.", file=sys.stderr)
    _say_what_needs_a_cluster(job)
    signals: list[int] = []
    drop_what_cannot_be_printed()
    for number in (signal.SIGINT, *stopping_signals()):
        signal.signal(number, lambda received, _: signals.append(received))
    try:
        job = replace(job, spec=in_one_process(job.spec)) if debug else job
        if smoke:
            return _smoke_test(job, signals, debug=debug)
    except FieldError as error:
        raise job.located(error) from None
    beat = _outcome(job, signals, debug=debug)
    if job.spec.output:
        _record(job.spec.output, beat, is_command=not job.spec.task)
    return _announce(job, beat, signals)


def _say_what_needs_a_cluster(job: JobFile) -> None:
    if job.spec.env_from or any("valueFrom" in each for each in job.spec.env):
        print(
            "kubetrain: envFrom and valueFrom need a cluster. This shell's variables are used instead.", file=sys.stderr
        )
    spec, source = job.spec, job.spec.source or Source()
    elsewhere = {"image": spec.image, "pip": spec.pip, "source.git": source.git, "source.archive": source.archive}
    if unused := [name for name, value in elsewhere.items() if value]:
        print(f"kubetrain: {', '.join(unused)}: only for pods. This Python and folder are used.", file=sys.stderr)


def _outcome(job: JobFile, signals: list[int], *, debug: bool) -> Heartbeat:
    with tempfile.TemporaryDirectory(prefix="kubetrain-") as folder:
        replicas = Replicas(job, Path(folder))
        try:
            if debug:
                return _debugged(replicas, signals)
            replicas.start()
            return Supervision(replicas, job.spec, signals).outcome()
        except FieldError as error:
            raise MisconfigurationException(_located(job, str(error))) from None
        finally:
            replicas.processes.kill()


def _debugged(replicas: Replicas, signals: list[int]) -> Heartbeat:
    """No timeout applies, and nothing is restarted. Ctrl-C reaches the worker from the terminal."""
    replicas.start_for_debugging()
    worker, passed_on = replicas.processes[0], 0
    while worker.exit_code is None:
        if (count := len(signals) - signals.count(signal.SIGINT)) > passed_on:
            passed_on = count
            worker.stop()
        worker.join(_POLL_SECONDS)
    return replicas.last_word(0)


def _smoke_test(job: JobFile, signals: list[int], *, debug: bool) -> int:
    with tempfile.TemporaryDirectory(prefix="kubetrain-smoke-") as output:
        job = replace(job, spec=for_a_smoke_test(job.spec, output))
        beat = _outcome(job, signals, debug=debug)
        if not (beat.fault or signals) and open_storage(output).names_in("checkpoints"):
            beat = _outcome(job, signals, debug=debug)
        if beat.state is not TrainerState.FINISHED:
            return _announce(job, beat, signals)
        written = ", ".join(name for name in open_storage(output).names_in("") if not name.startswith("."))
    print(f"{job.name} passed its smoke test. It was saved and resumed, and wrote: {written}. All that is deleted.")
    return api.EXIT_FINISHED


def _record(output: str, beat: Heartbeat, *, is_command: bool) -> None:
    """Rank 0 writes status.json as it trains, but it knows little of failures, its own death least of all."""
    with contextlib.suppress(OSError, MisconfigurationException):
        storage = open_storage(output)
        holds_a_run = storage.names_in("checkpoints") or storage.exists("model.safetensors")
        has_news = beat.fault or beat.warnings or (beat.ledger and beat.ledger.restarts)
        # A worker that was killed with its agent may take a moment to go.
        deadline = time.monotonic() + _SECONDS_TO_DIE
        while (
            has_news and beat.progress and not is_command and has_live_holder(storage) and time.monotonic() < deadline
        ):
            time.sleep(_POLL_SECONDS)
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
