"""The operator's part in `kubetrain run`, with one process for each replica in place of its pod.

It replaces an agent that was lost, and ends the others when one leaves.
"""

import contextlib
import http.client
import json
import os
import shutil
import signal
import sys
import time
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

from kubetrain.api import assignment as api
from kubetrain.api.codec import encode
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError
from kubetrain.api.faults import fault_of_exit, in_a_line, latest_ledger, lost_in_a_stop, restarts_left, with_fault
from kubetrain.api.heartbeat import MAX_BYTES, PEER_LOST, STALLED, Fault, Heartbeat, Ledger
from kubetrain.api.location import is_in_object_store, resolve
from kubetrain.api.processes import SECONDS_TO_EXPLAIN, Children, Executed, is_stopped
from kubetrain.api.rendezvous import RankInfo, listen, local_environment
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import seconds_in
from kubetrain.job_files.job import JobFile
from kubetrain.reporting import Pace

_HOST = "127.0.0.1"
_MOST_LEADERS = 3
_POLL_SECONDS = 0.02
_CHECK_SECONDS = 0.25
_SECONDS_FOR_A_COMMAND = 12.0


class Replicas:
    """Starts the processes, and reads what they say."""

    def __init__(self, job: JobFile, folder: Path) -> None:
        self._job, self._folder = job, folder
        self.processes = Children[Executed]()
        self.ledger = Ledger()
        self._uid, self._generation, self._environment = str(uuid.uuid4()), 0, dict[str, str]()
        self._roster: dict[int, int] = {}
        """By replica, the generation in which its agent was started. The oldest come first."""
        # A pod finds its ConfigMap's files in the working folder. A task's relative output must stay where it is.
        self._working_folder = folder / "source" if job.source_files and not job.spec.task else None

    def start(self) -> None:
        spec = self._job.spec
        self._prepare()
        if spec.has_agent:
            # A spare would need GPUs of its own, and one machine has no other node to fall back on.
            for replica in range(spec.replicas + spec.spares * (spec.device_type == "cpu")):
                self.processes.append(self._start_agent(replica))
            self._announce()
        else:
            self._start_commands()

    def start_for_debugging(self) -> None:
        """The job's one worker, with no agent."""
        self._prepare()
        spec, variables = self._job.spec, self._variables({})
        if spec.script:
            with listen(_HOST) as free:
                variables |= RankInfo(0, 1, 0, 1, _HOST, free.getsockname()[1]).variables()
            # By the run's id, Lightning knows to refuse more devices than one, and not to wait for their ranks.
            variables |= {"TORCHELASTIC_USE_AGENT_STORE": "False", "TORCHELASTIC_RUN_ID": self._uid}
            arguments = [_expanded(word, self._environment | variables) for word in spec.args]
            self._job = replace(self._job, spec=replace(spec, args=arguments))
        words = [sys.executable, "-m", "kubetrain.agent.debugging", str(self._assign(0, None))]
        self.processes.append(self._execute(0, words, variables))

    def _prepare(self) -> None:
        spec = self._job.spec
        environment = local_environment(spec.replicas * spec.device_count)
        if self._job.source_files:
            (source := self._folder / "source").mkdir()
            for name, text in self._job.source_files.items():
                (source / name).write_text(text, encoding="utf-8")
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source), environment.get("PYTHONPATH")]))
        self._environment = environment

    def replace(self, replica: int, ledger: Ledger, checkpoint: str | None) -> None:
        self.processes[replica], self.ledger = self._start_agent(replica, checkpoint), ledger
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
        # A closed terminal sends SIGHUP to the whole process group. Its other members get SIGTERM from us instead.
        ignore_hangup = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
        return Executed(words, variables, cwd=self._working_folder, preexec_fn=ignore_hangup)

    def _start_agent(self, replica: int, checkpoint: str | None = None) -> Executed:
        words = [sys.executable, "-m", "kubetrain.agent", str(self._assign(replica, checkpoint))]
        return self._execute(replica, words, self._variables({}))

    def _assign(self, replica: int, checkpoint: str | None) -> Path:
        """Returns the replica's folder."""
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
            checkpoint=checkpoint,
            generation=self._generation + 1 if job.spec.is_flexible else None,
        )
        self._roster.pop(replica, None)
        self._roster[replica] = self._generation + 1
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        (folder / api.ASSIGNMENT_FILE).write_text(json.dumps(encode(assignment)))
        return folder

    def _announce(self) -> None:
        """Tell all agents of a new generation."""
        spec, leaders = self._job.spec, []
        for replica in list(self._roster)[:_MOST_LEADERS] if spec.is_flexible else [0]:
            if port := self._port_of(replica):
                leaders.append(api.Candidate(replica=replica, address=_HOST, port=port))
        if not leaders:
            return
        self._generation += 1
        membership = api.Membership(
            generation=self._generation, replicas=spec.replicas, failure_policy=spec.failure_policy, ledger=self.ledger
        )
        if spec.is_flexible:
            membership = replace(membership, roster=[each for _, each in sorted(self._roster.items())], leaders=leaders)
        else:
            membership = replace(membership, leader=_HOST, leader_port=leaders[0].port)
        for replica in self._roster:
            (self._folder / str(replica) / api.MEMBERSHIP_FILE).write_text(json.dumps(encode(membership)))

    def _port_of(self, replica: int) -> int | None:
        """Waits until its agent has one."""
        while not (file := self._folder / str(replica) / api.PORT_FILE).exists():
            if self.processes[replica].exit_code is not None or is_stopped(self.processes[replica].pid):
                return None
            time.sleep(0.01)
        return int(file.read_text())

    @property
    def leader(self) -> int:
        return next(iter(self._roster)) if self._job.spec.is_flexible else 0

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


class Supervision:
    """Watches the processes until the job has ended."""

    def __init__(self, replicas: Replicas, spec: Spec, signals: list[int]) -> None:
        self._replicas, self._spec, self._signals = replicas, spec, signals
        self._last_words: dict[int, Heartbeat] = {}
        self._latest, self._pace = Heartbeat(), Pace(_CHECK_SECONDS)
        self._frozen_for = [0.0] * len(replicas.processes)
        self._stop_at = self._kill_at = self._dismiss_at = float("inf")

    def outcome(self) -> Heartbeat:
        """Waits for the job's end."""
        processes = self._replicas.processes
        while len(self._last_words) < len(processes):
            now = time.monotonic()
            if self._spec.has_agent and self._pace.is_due():
                self._check_agents()
            for replica, process in enumerate(processes):
                if replica not in self._last_words and process.exit_code is not None:
                    self._note_end(replica, now)
                elif now > self._kill_at or self._signals.count(signal.SIGINT) > 1:
                    process.kill()
            if not self._has_asked and (self._signals or now > self._stop_at):
                grace: float = self._spec.termination_grace_period_seconds
                self._kill_at = now + (grace if self._signals or self._spec.has_agent else _SECONDS_FOR_A_COMMAND)
                processes.stop()
            if now > self._dismiss_at:
                self._dismiss_at = float("inf")
                processes.stop()
            time.sleep(_POLL_SECONDS)
        return self._summed_up([self._last_words[replica] for replica in range(len(processes))])

    @property
    def _has_asked(self) -> bool:
        return self._kill_at != float("inf")

    def _check_agents(self) -> None:
        for replica, process in enumerate(self._replicas.processes):
            if process.exit_code is None and is_stopped(process.pid):
                self._frozen_for[replica] += _CHECK_SECONDS
                if self._is_frozen(replica):
                    process.kill()
            elif process.exit_code is None:
                self._frozen_for[replica] = 0.0
        leader = self._replicas.leader
        if not self._frozen_for[leader] and (beat := self._replicas.heartbeat(leader)) and beat.progress:
            self._latest = beat

    def _is_frozen(self, replica: int) -> bool:
        return self._frozen_for[replica] >= seconds_in(self._spec.failure_policy.stall_timeout)

    def _note_end(self, replica: int, now: float) -> None:
        beat = self._replicas.last_word(replica)
        is_ending = self._signals or self._last_words
        if beat.fault and not beat.job:  # It was killed before it could say anything.
            if self._is_frozen(replica):
                frozen = Fault(reason=STALLED, message=f"the agent of replica {replica} was stopped.", time=time.time())
                beat = replace(beat, fault=frozen)
            if self._spec.has_agent and not is_ending and beat.fault and self._replace(replica, beat.fault):
                return
            beat = replace(
                self._latest, state=beat.state, fault=None if self._has_asked or self._signals else beat.fault
            )
        self._last_words[replica] = beat
        if beat.state is TrainerState.FINISHED and self._spec.has_agent:
            self._dismiss_at = now + SECONDS_TO_EXPLAIN  # Only one that has missed the end takes notice of SIGTERM.
        elif beat.state is not TrainerState.FINISHED:
            self._stop_at = min(
                self._stop_at, now + (0 if self._spec.has_agent and not beat.fault else SECONDS_TO_EXPLAIN)
            )

    def _replace(self, replica: int, fault: Fault) -> bool:
        heard = [self._replicas.heartbeat(each) for each, frozen in enumerate(self._frozen_for) if not frozen]
        ledger = self._latest_ledger([self._latest, *filter(None, heard)])
        if not restarts_left(self._spec.failure_policy, ledger.counted):
            return False
        print(f"kubetrain: replacing replica {replica} after a fault{in_a_line(fault)}", file=sys.stderr)
        self._frozen_for[replica] = 0.0
        self._replicas.replace(replica, with_fault(ledger, fault), self._latest.checkpoint)
        return True

    def _summed_up(self, beats: list[Heartbeat]) -> Heartbeat:
        finished = [beat.state is TrainerState.FINISHED for beat in beats]
        has_finished = any(finished) if self._spec.has_agent else all(finished)  # An agent finishes only if all have.
        faults = [beat.fault for beat in beats if beat.fault and not (self._signals and beat.fault.reason == PEER_LOST)]
        first, has_outlasted_grace = beats[self._replicas.leader], self._signals and time.monotonic() > self._kill_at
        lost = has_outlasted_grace and not has_finished and lost_in_a_stop(self._spec, first.progress, first.checkpoint)
        return replace(
            first,
            warnings=[*first.warnings, lost] if lost else first.warnings,
            state=TrainerState.FINISHED if has_finished else TrainerState.INTERRUPTED,
            fault=None if has_finished else min(faults, key=lambda fault: fault.blame_order, default=None),
            ledger=self._latest_ledger(beats),
        )

    def _latest_ledger(self, beats: list[Heartbeat]) -> Ledger:
        return latest_ledger([*(beat.ledger for beat in beats), self._replicas.ledger])
