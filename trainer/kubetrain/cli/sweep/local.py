"""Runs trials on this machine, each by `kubetrain run`, and keeps them in `runs/SWEEP`."""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kubetrain.api.assignment import EXIT_FAILED, EXIT_FINISHED, EXIT_MISCONFIGURED
from kubetrain.api.codec import decode, encode
from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.processes import Executed, end_with_parent_thread, threads_for
from kubetrain.api.status import Phase, Status
from kubetrain.cli.sweep.trial import Trial, TrialNotes, TrialRunner
from kubetrain.job_files.job import JobFile, read_job
from kubetrain.job_files.yaml_file import write_documents
from kubetrain.state.run_file import RUN_FILE, changed_files, parse_record
from kubetrain.state.status_file import read_status
from kubetrain.state.storage import open_storage

SWEEPS_FOLDER = Path("runs")
TRIALS_FILE = "trials.json"
_POLL_SECONDS = 0.2
_MOST_STARTS = 4
"""Of a trial whose `kubetrain run` keeps being killed."""


@dataclass(frozen=True, kw_only=True)
class _Entry:
    notes: TrialNotes
    end: Phase | None = None


def read_trials(folder: Path) -> dict[int, Trial]:
    return {number: _trial_of(folder, entry) for number, entry in _read_entries(folder).items()}


def _read_entries(folder: Path) -> dict[int, _Entry]:
    data = open_storage(str(folder)).read_if_there(TRIALS_FILE)
    try:
        return {each.notes.number: each for each in decode(list[_Entry], json.loads(data or b"[]"), lenient=True)}
    except (ValueError, FieldError) as error:
        raise MisconfigurationException(f"{folder / TRIALS_FILE} is not a sweep's list of trials: {error}") from None


def _trial_of(folder: Path, entry: _Entry) -> Trial:
    output = str(folder / str(entry.notes.number))
    status = read_status(open_storage(output)) or Status()
    # Until its process has ended, it may be restarting or exporting, and still holds its devices.
    phase = entry.end or (Phase.RUNNING if status.progress else Phase.PENDING)
    if phase is Phase.SUSPENDED and status.phase is Phase.SUCCEEDED:  # Someone has run it to its end.
        phase = Phase.SUCCEEDED
    return Trial(f"{folder.name}-{entry.notes.number}", entry.notes, replace(status, phase=phase), output)


class LocalRunner(TrialRunner):
    def __init__(self, folder: Path, parallel: int) -> None:
        self._folder, self._parallel = folder, parallel
        self._entries = _read_entries(folder)
        self.trials = {number: _trial_of(folder, entry) for number, entry in self._entries.items()}
        self._processes: dict[int, Executed] = {}
        self._gpus: dict[int, list[int]] = {}
        self._starts = Counter[int]()

    @classmethod
    @contextlib.contextmanager
    def opened(cls, sweep: str, parallel: int) -> Iterator["LocalRunner"]:
        """When the block ends, the trials that still run save and stop."""
        (folder := SWEEPS_FOLDER / sweep).mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MisconfigurationException(f"Another command is running the sweep in {folder}.") from None
            runner = cls(folder, parallel)
            try:
                yield runner
            finally:
                for process in runner._processes.values():
                    process.stop()
                for process in runner._processes.values():
                    process.join()

    def has_other_code(self) -> bool:
        stored = (open_storage(str(each.output)).read_if_there(RUN_FILE) for _, each in sorted(self.trials.items()))
        first = next(filter(None, map(parse_record, stored)), None)
        return bool(first and changed_files(first, [Path(name).absolute() for name in first.code.files]))

    def start(self, notes: TrialNotes, job: JobFile) -> None:
        output = self._folder / str(notes.number)
        if output.exists():
            raise MisconfigurationException(f"{output} is there already, and not in {TRIALS_FILE}. Move it away.")
        value = job.document.value | {"spec": job.written_spec() | {"output": str(output)}}
        with output.with_suffix(".yaml").open("w", encoding="utf-8") as file:
            write_documents([value, *job.others], file)
        self._keep(_Entry(notes=notes))

    def note(self, notes: TrialNotes, *, stops: bool = False) -> None:
        self._keep(replace(self._entries[notes.number], notes=notes))
        if stops and notes.number in self._processes:
            self._processes[notes.number].stop()

    def changes(self) -> Iterator[None]:
        while True:
            for number in [number for number, entry in self._entries.items() if entry.end is None]:
                if end := self._tend(number):
                    self._keep(replace(self._entries[number], end=end))
                self.trials[number] = _trial_of(self._folder, self._entries[number])
            yield
            time.sleep(_POLL_SECONDS)

    def _tend(self, number: int) -> Phase | None:
        """Returns how the trial has ended, if it has."""
        if process := self._processes.get(number):
            if (code := process.exit_code) is None:
                return None
            del self._processes[number], self._gpus[number]
            if code in (EXIT_FINISHED, EXIT_FAILED, EXIT_MISCONFIGURED):
                return Phase.FAILED if code else Phase.SUCCEEDED
        if self._entries[number].notes.stopped_early:
            return Phase.SUSPENDED
        if self._starts[number] == _MOST_STARTS:
            return Phase.FAILED
        if len(self._processes) < self._parallel:
            self._execute(number)
        return None

    def _execute(self, number: int) -> None:
        spec = read_job(file := self._folder / f"{number}.yaml").spec
        workers, self._gpus[number] = spec.replicas * spec.device_count, []
        variables = {"OMP_NUM_THREADS": threads_for(workers * self._parallel), **os.environ}
        if spec.device_type == "gpu":
            taken = {index for each in self._gpus.values() for index in each}
            own = self._gpus[number] = [each for each in range(len(taken) + workers) if each not in taken][:workers]
            visible = variables.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(own[-1] + 1)))).split(",")
            if own[-1] >= len(visible):
                problem = (
                    f"CUDA_VISIBLE_DEVICES has {len(visible)} GPUs, too few for {self._parallel} trial(s) at once."
                )
                raise MisconfigurationException(f"{problem} Lower --parallel, replicas or devices.")
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index] for index in own)
        with file.with_suffix(".log").open("ab") as log:
            self._processes[number] = Executed(
                [sys.executable, "-m", "kubetrain", "run", str(file)],
                variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=end_with_parent_thread,
            )
        self._starts[number] += 1

    def _keep(self, entry: _Entry) -> None:
        self._entries[entry.notes.number] = entry
        self.trials[entry.notes.number] = _trial_of(self._folder, entry)
        data = json.dumps(encode(list(self._entries.values()))).encode()
        open_storage(str(self._folder)).write(TRIALS_FILE, [data])
