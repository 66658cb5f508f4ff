"""The operator's part in `kubetrain run`: replaces an agent that was lost, and ends the others when one leaves."""

import signal
import sys
import time
from dataclasses import replace

from kubetrain.api.enums import TrainerState
from kubetrain.api.faults import in_a_line, latest_ledger, restarts_left, with_fault
from kubetrain.api.heartbeat import PEER_LOST, STALLED, Fault, Heartbeat, Ledger
from kubetrain.api.processes import SECONDS_TO_EXPLAIN, is_stopped
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import seconds_in
from kubetrain.cli.replicas import Replicas
from kubetrain.reporting import Pace

_POLL_SECONDS = 0.02
_CHECK_SECONDS = 0.25
_SECONDS_FOR_A_COMMAND = 12.0


class Supervision:
    def __init__(self, replicas: Replicas, spec: Spec, signals: list[int]) -> None:
        self._replicas, self._spec, self._signals = replicas, spec, signals
        self._last_words: dict[int, Heartbeat] = {}
        self._latest, self._pace = Heartbeat(), Pace(_CHECK_SECONDS)
        self._frozen_for = [0.0] * spec.replicas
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
        if not self._frozen_for[0] and (beat := self._replicas.heartbeat(0)) and beat.progress:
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
        heard = [self._replicas.heartbeat(each) for each in range(self._spec.replicas) if not self._frozen_for[each]]
        ledger = self._latest_ledger([self._latest, *filter(None, heard)])
        if not restarts_left(self._spec.failure_policy, ledger.counted):
            return False
        print(f"kubetrain: replacing replica {replica} after a fault{in_a_line(fault)}", file=sys.stderr)
        self._frozen_for[replica] = 0.0
        self._replicas.replace(replica, with_fault(ledger, fault))
        return True

    def _summed_up(self, beats: list[Heartbeat]) -> Heartbeat:
        finished = [beat.state is TrainerState.FINISHED for beat in beats]
        has_finished = any(finished) if self._spec.has_agent else all(finished)  # An agent finishes only if all have.
        faults = [beat.fault for beat in beats if beat.fault and not (self._signals and beat.fault.reason == PEER_LOST)]
        return replace(
            beats[0],
            state=TrainerState.FINISHED if has_finished else TrainerState.INTERRUPTED,
            fault=None if has_finished else min(faults, key=lambda fault: fault.blame_order, default=None),
            ledger=self._latest_ledger(beats),
        )

    def _latest_ledger(self, beats: list[Heartbeat]) -> Ledger:
        return latest_ledger([*(beat.ledger for beat in beats), self._replicas.ledger])
