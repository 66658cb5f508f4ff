"""One worker: builds the job's trainer and fits it."""

import atexit
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from dataclasses import fields
from pathlib import Path
from typing import Any

from kubetrain.agent.group import COPIES_FOLDER, RESCUE_FOLDER, Round
from kubetrain.agent.links import holder_in, terms_of
from kubetrain.api.assignment import Assignment
from kubetrain.api.construct import load
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.heartbeat import DEVICE_FAILED, GPU_OUT_OF_MEMORY, WORKER_ERROR, Heartbeat
from kubetrain.api.link import offer_stack, pulse
from kubetrain.api.processes import end_with_parent_thread
from kubetrain.api.rendezvous import RankInfo
from kubetrain.api.spec import Spec
from kubetrain.api.spec.training import CheckpointPolicy
from kubetrain.distributed.world import World, hosting_rendezvous
from kubetrain.session.link import COLLECTIVE_TIMEOUT, AgentLink
from kubetrain.session.rescue import save_as_checkpoint
from kubetrain.session.snapshots.writing import save_snapshots
from kubetrain.session.waiting import wait_out
from kubetrain.state.lock import LockBusy, LockLost, OutputLock
from kubetrain.state.manifest import Damaged
from kubetrain.state.sides import has_trained_last, pod_name
from kubetrain.state.storage import Storage, open_storage
from kubetrain.strategies.registry import StrategyRegistry
from kubetrain.strategies.selection import registered_name
from kubetrain.training.settings import Settings
from kubetrain.training.trainer import Trainer


def main(
    round: Round,
    info: RankInfo,
    pulse_file: Path,
    stack_file: Path,
    pipe: Any,
    store: socket.socket | None,
    slots: list[Path],
) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the agent's.
    if sys.platform == "linux":
        # Or loader workers would come from a fork server too, and each import torch anew.
        multiprocessing.set_start_method("fork", force=True)
        _end_forks_with_this_process()
    pulse.share(pulse_file)
    offer_stack(stack_file)
    Storage.copies_folder = round.folder / COPIES_FOLDER
    World.timeout = COLLECTIVE_TIMEOUT
    os.environ.update(info.variables())
    Assignment.current = round.assignment
    link = AgentLink.current = AgentLink(pipe=pipe, **terms_of(round, info, slots))
    try:
        link.send_heartbeat(Heartbeat(state=_train(round.assignment.spec, info, store)))
    except BaseException as error:
        fault = link.send_fault(error)
        if fault.reason in (WORKER_ERROR, GPU_OUT_OF_MEMORY, DEVICE_FAILED):
            traceback.print_exc()
        sys.exit(fault.exit_code)
    finally:
        atexit._run_exitfuncs()  # A forked process skips them, and users' loggers flush there.


def save(round: Round, slots: list[list[Path]]) -> None:
    """Make a checkpoint of what the workers of that round have left with the agent. SIGTERM stays blocked."""
    assignment, spec, folder = round.assignment, round.assignment.spec, round.folder / RESCUE_FOLDER
    output, holder, keep = str(spec.output), holder_in(round), (spec.checkpoint or CheckpointPolicy()).keep

    def attempt() -> str | None:
        if spec.is_flexible:
            storage, own = open_storage(output), pod_name(assignment.replica, assignment.generation or 0)
            if not (has_trained_last(storage, assignment.job, own) and OutputLock(storage, holder).may_be_taken()):
                return None
        of_survivors = save_as_checkpoint(folder, output, holder, keep)
        return save_snapshots(slots, output, holder) or of_survivors

    try:
        if location := wait_out(
            f"save the last whole iteration in {spec.output}",
            attempt,
            is_lasting=lambda error: isinstance(error, LockBusy),
            seconds=max(spec.termination_grace_period_seconds, 1),
        ):
            print(f"Saved the last whole iteration as {location}.", file=sys.stderr)
    except (OSError, Damaged, LockLost, MisconfigurationException) as error:
        print(f"The last whole iteration could not be saved: {error}", file=sys.stderr)


def load_task(spec: Spec) -> Any:
    sys.path.insert(0, str(Path.cwd()))
    return load(str(spec.task), ("task",))


def trainer_for(task: Any, spec: Spec) -> Trainer:
    settings = {field.name: getattr(spec, field.name) for field in fields(Settings)}
    return Trainer(task, params=spec.params, accelerator=spec.accelerator, devices=spec.devices, **settings)


def _train(spec: Spec, info: RankInfo, store: socket.socket | None) -> TrainerState:
    task = load_task(spec)
    # Only now is the strategy known, for the task's module may have registered it.
    if getattr(StrategyRegistry[registered_name(spec.strategy)]["strategy"], "drives_all_devices", False):
        if info.local_rank:
            return TrainerState.FINISHED
        os.environ.update(info._replace(local_size=1).variables())
    with hosting_rendezvous(store.detach() if store else None):
        (trainer := trainer_for(task, spec)).fit()
    return trainer.state


def _end_forks_with_this_process() -> None:
    """Loader workers leave the process group, and one that hangs would never notice that its parent has gone."""
    worker, forks_from_main = os.getpid(), threading.local()

    def before() -> None:
        # The signal comes when the forking thread ends, which another thread may do long before the process.
        forks_from_main.now = threading.current_thread() is threading.main_thread()

    def in_child() -> None:
        if forks_from_main.now and os.getppid() == worker:
            end_with_parent_thread()

    os.register_at_fork(before=before, after_in_child=in_child)
