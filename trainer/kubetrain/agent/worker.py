"""One worker: builds the job's trainer and fits it."""

import atexit
import contextlib
import datetime
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from kubetrain.agent.coordinator import restarts_left
from kubetrain.agent.crew import COPIES_FOLDER, RESCUE_FOLDER, Round
from kubetrain.agent.lifeline import Lifeline, end_forks_with_this_process
from kubetrain.agent.line import HEARTBEAT, METRICS, SIGNALLED
from kubetrain.agent.stacks import offer_stack
from kubetrain.api.assignment import Assignment
from kubetrain.api.construct import load
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.faults import fault_from
from kubetrain.api.heartbeat import GPU_OUT_OF_MEMORY, PEER_LOST, WORKER_ERROR, Fault, Heartbeat
from kubetrain.api.processes import kill_when_closed
from kubetrain.api.seat import Seat
from kubetrain.api.spec.training import CheckpointPolicy
from kubetrain.checkpoints.claim import ClaimLost, holder_for
from kubetrain.checkpoints.parcel import save_as_checkpoint
from kubetrain.checkpoints.storage import Storage
from kubetrain.extensions import outlet
from kubetrain.extensions.pulse import pulse
from kubetrain.strategies import meeting
from kubetrain.strategies.registry import StrategyRegistry
from kubetrain.strategies.selection import registered_name
from kubetrain.strategies.world import World
from kubetrain.training.settings import Settings
from kubetrain.training.trainer import Trainer

_COLLECTIVE_TIMEOUT = datetime.timedelta(days=21)
"""The agent's watchdog bounds each wait by the job's failurePolicy, which can change while a worker runs. So torch must
never give up first. This is close to the most milliseconds that fit in its 32 bits."""


def main(
    round: Round, seat: Seat, pulse_file: Path, stack_file: Path, line: Any, tether: Any, store: socket.socket | None
) -> None:
    os.setpgid(0, 0)
    kill_when_closed(tether.fileno(), -os.getpid())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    for number in (signal.SIGINT, signal.SIGTTOU):  # Ctrl-C is the agent's, and the progress bar needs the terminal.
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # Or loader workers would come from a fork server too, and each import torch anew.
        multiprocessing.set_start_method("fork", force=True)
        end_forks_with_this_process()
    pulse.share(pulse_file)
    offer_stack(stack_file)
    Storage.copies_folder = round.folder / COPIES_FOLDER
    World.timeout = _COLLECTIVE_TIMEOUT
    worker = _Worker(round, seat, line)
    try:
        worker.send(Heartbeat(state=worker.train(store)))
    except BaseException as error:
        fault = worker.report(error)
        if fault.reason in (WORKER_ERROR, GPU_OUT_OF_MEMORY):
            traceback.print_exc()
        sys.exit(fault.exit_code)
    finally:
        atexit._run_exitfuncs()  # A forked process skips them, and users' loggers flush there.


def save(assignment: Assignment, generation: int, folder: Path) -> None:
    """Make a checkpoint of what a survivor left with the agent. SIGTERM stays blocked."""
    spec = assignment.spec
    holder = holder_for(assignment.namespace, assignment.name, assignment.job, generation)
    try:
        if location := save_as_checkpoint(
            folder, str(spec.output), holder, (spec.checkpoint or CheckpointPolicy()).keep
        ):
            print(f"Saved the last whole iteration as {location}.", file=sys.stderr)
    except (OSError, ClaimLost, MisconfigurationException) as error:
        print(f"The last whole iteration could not be saved: {error}", file=sys.stderr)


class _Worker:
    def __init__(self, round: Round, seat: Seat, line: Any) -> None:
        self._spec, self._seat, self._line = round.assignment.spec, seat, line
        self._lifeline = Lifeline(line, has_peers=seat.replicas * seat.local_size > 1)
        self._fault: Fault | None = None
        assignment, membership = round.assignment, round.membership
        self._policy = membership.failure_policy
        outlet.current = outlet.Outlet(
            job=assignment.job,
            name=assignment.name,
            namespace=assignment.namespace,
            generation=membership.generation,
            send_heartbeat=lambda data: line.send_bytes(HEARTBEAT + data),
            send_metrics=lambda data: line.send_bytes(METRICS + data),
            on_meeting=self._lifeline.after_meeting,
            on_error=self.report,
            is_broken_off=lambda: self._lifeline.is_broken_off,
            ledger=round.ledger,
            may_restart=restarts_left(membership, round.ledger) > 0,
            rescue_folder=round.folder / RESCUE_FOLDER if membership.failure_policy.rescue else None,
        )

    def send(self, beat: Heartbeat) -> None:
        with contextlib.suppress(OSError):
            self._line.send_bytes(HEARTBEAT + beat.to_bytes())

    def report(self, error: BaseException) -> Fault:
        if self._fault is None:
            fault = fault_from(error, int(os.environ.get("RANK", self._seat.rank)))
            is_effect = self._lifeline.is_broken_off and fault.reason == WORKER_ERROR
            self._fault = replace(fault, reason=PEER_LOST) if is_effect else fault
            self.send(Heartbeat(state=TrainerState.INTERRUPTED, fault=self._fault))
        return self._fault

    def train(self, store: socket.socket | None) -> TrainerState:
        spec, seat = self._spec, self._seat
        os.environ.update(seat.variables())
        sys.path.insert(0, str(Path.cwd()))
        task = load(str(spec.task), ("task",))
        # Only now is the strategy known, for the task's module may have registered it.
        if getattr(StrategyRegistry[registered_name(spec.strategy)]["strategy"], "drives_all_devices", False):
            if seat.local_rank:
                return TrainerState.FINISHED
            os.environ.update(seat._replace(local_size=1).variables())
        settings = {field.name: getattr(spec, field.name) for field in fields(Settings)}
        with meeting.hosting(store.detach() if store else None):
            trainer = Trainer(task, params=spec.params, accelerator=spec.accelerator, devices=spec.devices, **settings)
            self._lifeline.watch(trainer.device, self._policy)
            self._lifeline.before_meeting()
            trainer.fit()
        if trainer._stop.was_signalled:
            self._line.send_bytes(SIGNALLED)
        return trainer.state
