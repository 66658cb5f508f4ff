"""`python -m kubetrain.boot STEP`: the program of each container that the operator makes.

`runtime` and `pip` are init containers. `agent` and `command WORD...` are the trainer container.
"""

import os
import signal
import sys
from pathlib import Path

# `-m` has put the working folder first, where a user's queue.py or token.py would stand in for Python's own.
if sys.path[0] == str(Path.cwd()):
    del sys.path[0]

from kubetrain.api import folders
from kubetrain.api.assignment import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_MISCONFIGURED, Assignment, read_assignment
from kubetrain.api.errors import MisconfigurationException
from kubetrain.boot.refusal import Setback, last_word

AGENT, RUNTIME, SOURCE = Path(folders.AGENT_FOLDER), Path(folders.RUNTIME_FOLDER), Path(folders.SOURCE_FOLDER)


def take_step(assignment: Assignment, step: str, words: list[str]) -> int:
    """Each step imports only what it needs, as a pod's start waits for it."""
    spec = assignment.spec
    if step == "runtime":
        from kubetrain.boot.runtime import bring_runtime

        bring_runtime(assignment, AGENT, RUNTIME)
    # Only in the first container to run is the ConfigMap mounted.
    if spec.source and spec.source.config_map and SOURCE.is_dir():
        from kubetrain.boot.source import copy_config_map

        copy_config_map(SOURCE, Path(folders.WORK_FOLDER))
    if step == "runtime":
        if spec.source and spec.source.git:
            from kubetrain.boot.runtime import knowing_our_user
            from kubetrain.boot.source import check_out

            os.environ.update(knowing_our_user(RUNTIME))
            commit = check_out(spec.source.git, assignment.commit, SOURCE, Path(folders.WORK_FOLDER))
            Path(assignment.last_word).write_text(commit)
        if spec.source and spec.source.archive:
            from kubetrain.boot.source import fetch_archive

            fetch_archive(spec.source.archive, Path(folders.WORK_FOLDER))
        return 0
    if step == "pip":
        from kubetrain.boot.requirements import install

        install(spec.pip, RUNTIME)
        return 0
    if spec.task and RUNTIME.is_dir():
        from kubetrain.boot.image import fit_for_a_task

        fit_for_a_task(RUNTIME)
    from kubetrain.agent.agent import Agent

    return Agent(AGENT, assignment, words if step == "command" else ()).run()


def main() -> int:
    # As process 1, it would ignore the signal, and a pod that is deleted would first see its download through.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(EXIT_INTERRUPTED))
    assignment = read_assignment(AGENT)
    try:
        return take_step(assignment, sys.argv[1], sys.argv[2:])
    except (MisconfigurationException, Setback) as error:
        print(f"kubetrain: {error}", file=sys.stderr)
        is_final = isinstance(error, MisconfigurationException)
        word = last_word(assignment, AGENT, str(error)) if is_final else str(error).encode(errors="replace")
        Path(assignment.last_word).write_bytes(word)
        return EXIT_MISCONFIGURED if is_final else EXIT_FAILED


sys.exit(main())
