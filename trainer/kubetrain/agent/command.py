"""The agent of a `command`. It meets no other, as the command's own launcher does that, and it runs only one round."""

import contextlib
import multiprocessing.connection
import signal
import sys
from dataclasses import replace
from pathlib import Path

from prometheus_client import generate_latest

from kubetrain.agent.membership import MembershipFile
from kubetrain.agent.programs import Programs
from kubetrain.agent.server import Server
from kubetrain.api import assignment as api
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.metrics import registry_of
from kubetrain.api.processes import as_in_a_shell
from kubetrain.api.rendezvous import listen

_POLL_SECONDS = 0.1


class CommandAgent:
    def __init__(self, folder: Path, assignment: api.Assignment, words: list[str]) -> None:
        self._assignment, self._words = assignment, words
        self._membership, self._membership_file = api.Membership(generation=0, replicas=0), MembershipFile(folder)
        self._crew = Programs(leads=assignment.replica == 0, has_judge=False)

    def run(self) -> int:
        """Returns the command's own exit code."""
        crew = self._crew
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: crew.stop())
        self._read_membership()
        try:
            try:
                program = crew.add("the command", None, self._words, {})
            except OSError as error:
                raise FieldError(("command",), f"cannot run {self._words[0]!r}: {error.strerror}.") from None
            self._serve()
            while crew.is_running:
                multiprocessing.connection.wait(crew.waitables(), _POLL_SECONDS)
                self._read_membership()
                crew.poll(self._membership.failure_policy)
        finally:
            crew.kill()
        self._leave_last_word()
        return as_in_a_shell(program.exit_code or 0) or (api.EXIT_FAILED if crew.faults else api.EXIT_FINISHED)

    def heartbeat(self) -> Heartbeat:
        return replace(self._crew.heartbeat(), job=self._assignment.job, generation=self._membership.generation)

    def _serve(self) -> None:
        assignment = self._assignment
        try:
            listener = listen(assignment.host, assignment.port)
        except OSError as error:  # On the node's own network, another pod may have the port.
            print(f"kubetrain: this pod shows no progress: port {assignment.port}: {error.strerror}", file=sys.stderr)
            return
        registry = registry_of(assignment.namespace, assignment.name, self._crew.samples)
        Server(listener, self.heartbeat, lambda: generate_latest(registry), lambda: None).start()

    def _read_membership(self) -> None:
        self._membership = self._membership_file.read_if_changed() or self._membership

    def _leave_last_word(self) -> None:
        beat = self.heartbeat()
        if not self._crew.has_finished:
            beat = replace(beat, state=TrainerState.INTERRUPTED, fault=next(iter(self._crew.faults), None))
        with contextlib.suppress(OSError):
            Path(self._assignment.last_word).write_bytes(beat.to_bytes(self._assignment.last_word_bytes))
