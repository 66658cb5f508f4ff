"""One worker: builds the job's trainer and fits it."""

import atexit
import os
import signal
import socket
import sys
import threading
import traceback
from dataclasses import fields
from pathlib import Path
from typing import Any

from kubetrain.agent.workers import HEARTBEAT, METRICS
from kubetrain.api.assignment import Assignment
from kubetrain.api.construct import load
from kubetrain.api.enums import TrainerState
from kubetrain.api.faults import fault_from
from kubetrain.api.heartbeat import GPU_OUT_OF_MEMORY, WORKER_ERROR, Heartbeat
from kubetrain.api.seat import Seat
from kubetrain.extensions import outlet
from kubetrain.strategies import meeting
from kubetrain.strategies.registry import StrategyRegistry
from kubetrain.strategies.selection import registered_name
from kubetrain.training.settings import Settings
from kubetrain.training.trainer import Trainer


def main(assignment: Assignment, seat: Seat, generation: int, line: Any, listener: socket.socket | None) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The agent turns Ctrl-C into a clean stop.
    threading.Thread(target=_end_with_agent, args=(line,), name="lifeline", daemon=True).start()
    agent = outlet.current = outlet.Outlet(
        assignment.job,
        assignment.name,
        assignment.namespace,
        generation,
        send_heartbeat=lambda data: line.send_bytes(HEARTBEAT + data),
        send_metrics=lambda data: line.send_bytes(METRICS + data),
    )
    try:
        agent.send_heartbeat(Heartbeat(state=_train(assignment, seat, listener)).to_bytes())
    except BaseException as error:
        fault = fault_from(error, int(os.environ.get("RANK", seat.rank)))
        if fault.reason in (WORKER_ERROR, GPU_OUT_OF_MEMORY):
            traceback.print_exc()
        agent.send_heartbeat(Heartbeat(state=TrainerState.INTERRUPTED, fault=fault).to_bytes())
        sys.exit(fault.exit_code)
    finally:
        atexit._run_exitfuncs()  # A forked process skips them, and users' loggers flush there.


def _train(assignment: Assignment, seat: Seat, listener: socket.socket | None) -> TrainerState:
    spec = assignment.spec
    os.environ.update(seat.variables())
    sys.path.insert(0, str(Path.cwd()))
    task = load(str(spec.task), ("task",))
    # Only now is the strategy known, for the task's module may have registered it.
    if getattr(StrategyRegistry[registered_name(spec.strategy)]["strategy"], "drives_all_devices", False):
        if seat.local_rank:
            return TrainerState.FINISHED
        os.environ.update(seat._replace(local_size=1).variables())
    settings = {field.name: getattr(spec, field.name) for field in fields(Settings)}
    with meeting.hosting(listener.detach() if listener else None):
        trainer = Trainer(task, params=spec.params, accelerator=spec.accelerator, devices=spec.devices, **settings)
        trainer.fit()
    return trainer.state


def _end_with_agent(line: Any) -> None:
    """The agent never writes, so the line becomes readable only when the agent is gone."""
    line.poll(None)
    os._exit(1)
