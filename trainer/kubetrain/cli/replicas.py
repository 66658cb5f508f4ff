"""Starts one process for each replica of a job, in place of its pods."""

import contextlib
import http.client
import json
import os
import shutil
import sys
import time
import uuid
from pathlib import Path

from kubetrain.api import assignment as api
from kubetrain.api.codec import encode
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError
from kubetrain.api.faults import fault_of_exit
from kubetrain.api.heartbeat import MAX_BYTES, Heartbeat, Ledger
from kubetrain.api.location import is_in_object_store, resolve
from kubetrain.api.processes import Children, Executed, is_stopped
from kubetrain.api.rendezvous import listen, local_environment
from kubetrain.cli.job_file import JobFile

_HOST = "127.0.0.1"


class Replicas:
    def __init__(self, job: JobFile, folder: Path) -> None:
        self._job, self._folder = job, folder
        self.processes = Children[Executed]()
        self.ledger = Ledger()
        self._uid, self._generation, self._environment = str(uuid.uuid4()), 0, dict[str, str]()
        # A pod finds its ConfigMap's files in the working folder. A task's relative output must stay where it is.
        self._working_folder = folder / "source" if job.source_files and not job.spec.task else None

    def start(self) -> None:
        spec = self._job.spec
        environment = local_environment(spec.replicas * spec.device_count)
        if self._job.source_files:
            (source := self._folder / "source").mkdir()
            for name, text in self._job.source_files.items():
                (source / name).write_text(text, encoding="utf-8")
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source), environment.get("PYTHONPATH")]))
        self._environment = environment
        if spec.has_agent:
            for replica in range(spec.replicas):
                self.processes.append(self._start_agent(replica))
            self._announce()
        else:
            self._start_commands()

    def replace(self, replica: int, ledger: Ledger) -> None:
        self.processes[replica], self.ledger = self._start_agent(replica), ledger
        self._announce()

    def heartbeat(self, replica: int) -> Heartbeat | None:
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            port = int((self._folder / str(replica) / api.PORT_FILE).read_text())
            with contextlib.closing(http.client.HTTPConnection(_HOST, port, timeout=1)) as connection:
                connection.request("GET", "/heartbeat")
                return Heartbeat.parse(connection.getresponse().read(MAX_BYTES))
        return None

    def last_word(self, replica: int) -> Heartbeat:
        """The agent's own, or one made from the exit code."""
        file, code = self._folder / str(replica) / "last-word", self.processes[replica].exit_code
        if file.exists() and (beat := Heartbeat.parse(file.read_bytes())):
            return beat
        if not code:
            return Heartbeat(state=TrainerState.FINISHED)
        return Heartbeat(state=TrainerState.INTERRUPTED, fault=fault_of_exit(f"replica {replica}", code))

    def _variables(self, ours: dict[str, str]) -> dict[str, str]:
        """As in a pod, a value can refer to the variables before it."""
        spec, variables = self._job.spec, dict(ours)
        if spec.output:
            location = resolve(spec.output)
            is_path = not is_in_object_store(location)
            variables[api.OUTPUT_VARIABLE] = str(Path(location).expanduser().absolute()) if is_path else location
        for each in (each for each in spec.env if "valueFrom" not in each):
            variables[str(each.get("name"))] = _expanded(str(each.get("value", "")), variables)
        return variables

    def _execute(self, replica: int, words: list[str], variables: dict[str, str]) -> Executed:
        spec, variables = self._job.spec, self._environment | variables
        if spec.device_type == "gpu":  # As in a pod, each replica sees only its own.
            every = ",".join(map(str, range(spec.replicas * spec.device_count)))
            visible = variables.get("CUDA_VISIBLE_DEVICES", every).split(",")
            own = visible[replica * spec.device_count : (replica + 1) * spec.device_count]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        return Executed(words, variables, cwd=self._working_folder)

    def _start_agent(self, replica: int) -> Executed:
        job, folder = self._job, self._folder / str(replica)
        assignment = api.Assignment(
            job=self._uid,
            name=job.name,
            namespace=job.namespace,
            replica=replica,
            spec=api.for_agent(job.spec),
            host=_HOST,
            port=0,
            last_word=str(folder / "last-word"),
            last_word_bytes=MAX_BYTES,
            scratch=str(folder),
        )
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        (folder / api.ASSIGNMENT_FILE).write_text(json.dumps(encode(assignment)))
        return self._execute(replica, [sys.executable, "-m", "kubetrain.agent", str(folder)], self._variables({}))

    def _announce(self) -> None:
        """Tell all agents of a new generation."""
        while not (port_file := self._folder / "0" / api.PORT_FILE).exists():
            if self.processes[0].exit_code is not None or is_stopped(self.processes[0].pid):
                return
            time.sleep(0.01)
        spec, self._generation = self._job.spec, self._generation + 1
        membership = api.Membership(
            generation=self._generation,
            replicas=spec.replicas,
            leader=_HOST,
            leader_port=int(port_file.read_text()),
            failure_policy=spec.failure_policy,
            ledger=self.ledger,
        )
        for replica in range(spec.replicas):
            (self._folder / str(replica) / api.MEMBERSHIP_FILE).write_text(json.dumps(encode(membership)))

    def _start_commands(self) -> None:
        spec = self._job.spec
        with listen(_HOST) as free:
            port = free.getsockname()[1]
        for replica in range(spec.replicas):
            known = self._variables(api.torchrun_variables(spec, replica, _HOST, port))
            command = [_expanded(word, known) for word in spec.command]
            try:
                self.processes.append(self._execute(replica, command, known))
            except OSError as error:
                raise FieldError(("command",), f"cannot run {command[0]!r}: {error.strerror}.") from None


def _expanded(text: str, variables: dict[str, str]) -> str:
    return api.rewrite_word(text, variables, variables.__getitem__, str)
