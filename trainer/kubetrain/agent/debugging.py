"""`python -m kubetrain.agent.debugging FOLDER`: a job's one worker with no agent, so that the terminal is its own."""

import bdb
import importlib
import pdb
import runpy
import signal
import sys
import traceback
from pathlib import Path

from kubetrain.api.assignment import Assignment, read_assignment
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.faults import fault_from
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.state.run_file import record_program


def main(folder: Path) -> None:
    assignment = read_assignment(folder)
    # With Python's own handler, a run would take Ctrl-C at pdb's prompt for a wish to save and stop.
    signal.signal(signal.SIGINT, lambda *arguments: signal.default_int_handler(*arguments))
    try:
        beat = Heartbeat(state=_run(assignment))
    except (bdb.BdbQuit, KeyboardInterrupt):
        beat = Heartbeat(state=TrainerState.INTERRUPTED)
    except Exception as error:
        beat = Heartbeat(job=assignment.job, state=TrainerState.INTERRUPTED, fault=fault_from(error, 0))
        # Of a misconfiguration, only a failure in the user's own code has anything to look at.
        if raised := error.__cause__ if isinstance(error, MisconfigurationException) else error:
            traceback.print_exception(raised)
            pdb.post_mortem(raised.__traceback__)
    Path(assignment.last_word).write_bytes(beat.to_bytes())


def _run(assignment: Assignment) -> TrainerState:
    if not (spec := assignment.spec).script:
        from kubetrain.agent.worker import load_task, trainer_for  # A script may not want torch imported before it.

        Assignment.current = assignment
        (trainer := trainer_for(load_task(spec), spec)).fit()
        return trainer.state
    sys.argv, sys.path[0] = [spec.script, *spec.args], str(Path(spec.script).resolve().parent)
    if spec.framework:
        importlib.import_module("kubetrain.scripts.frameworks").recover_in(spec.framework.lower())
    try:
        runpy.run_path(spec.script, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    record_program(assignment)
    return TrainerState.FINISHED


if __name__ == "__main__":
    main(Path(sys.argv[1]))
