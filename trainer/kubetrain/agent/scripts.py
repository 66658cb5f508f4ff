"""Starts a `script` once for each device, as torchrun would.

One that names a `framework` or opens a session is forked from a warm parent. Any other is executed anew each time.
"""

import contextlib
import json
import math
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kubetrain.agent.forks import KeepingLauncher
from kubetrain.agent.group import Round, WorkerGroup
from kubetrain.agent.links import NCCL_DEFAULTS
from kubetrain.agent.programs import PROGRAM_DEFAULTS, execute
from kubetrain.agent.script_log import ScriptLog
from kubetrain.agent.script_parent import MESSAGE_BYTES
from kubetrain.agent.script_source import ScriptSource
from kubetrain.agent.script_workers import ScriptWorkers
from kubetrain.api.assignment import Assignment, rewrite_word
from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.link import SessionNote
from kubetrain.api.processes import Child, Executed, end_with_parent_thread, is_stopped, send_signal, threads_for
from kubetrain.api.rendezvous import RankInfo
from kubetrain.api.spec import Spec
from kubetrain.api.spec.training import CheckpointPolicy

_PLACE = ("RANK", "WORLD_SIZE", "GROUP_RANK")
"""Some libraries read these when they are imported, so a parent serves only while they stay."""


class ScriptLauncher(KeepingLauncher):
    def __init__(self, assignment: Assignment, folder: Path) -> None:
        super().__init__(assignment, folder)
        self._folder, self._parents, self.log = folder, dict[int, _WarmParent](), ScriptLog(folder)
        spec, source = assignment.spec, ScriptSource(Path(str(assignment.spec.script)))
        self._is_warm = bool(spec.framework) or source.opens_a_session
        self._hints: list[str] = []
        if not self._is_warm and (library := source.framework):
            self._hints = [
                f"{spec.script} trains with {library}. Write framework: {library} in the job's spec, and it goes on "
                "exactly where it was after a fault, with no change to the script."
            ]
            if not assignment.replica:
                print("kubetrain:", *self._hints, file=sys.stderr)

    def start(self, round: Round, store: socket.socket | None) -> WorkerGroup:
        spec = round.assignment.spec
        script = Path(str(spec.script))
        if not script.exists():
            hint = did_you_mean(str(script), [str(each) for each in script.parent.glob("*.py")])
            advice = hint or ("" if spec.source else " Put it into the image, or bring it with spec.source.")
            raise FieldError(("script",), f"there is no {script} in {Path.cwd()}.{advice}")
        self._prepare(round)
        self._is_warm |= script.suffix == ".py" and SessionNote.read(self._folder) is not None
        group = ScriptWorkers(round, self._watchdog, self._memory, _hand_over(store) if store else None, self._hints)
        try:
            for info in round.ranks:
                variables = _variables(round, info, NCCL_DEFAULTS if self._is_warm else {})
                variables |= {} if info.rank else self.log.begin()
                known = {**os.environ, **variables}
                arguments = [rewrite_word(word, known, known.__getitem__, str) for word in spec.args]
                if self._is_warm:
                    start = partial(_ForkedScript, self._parent_for(info, variables), arguments)
                    group.add_rank(info, start, variables)
                else:
                    group.add_rank(info, partial(execute, [sys.executable, "-u", str(script), *arguments]), variables)
        except BaseException:
            group.kill()
            raise
        return group

    def _as_saved(self) -> Spec:
        spec, note = self._assignment.spec, SessionNote.read(self._folder)
        return replace(spec, output=note.output, checkpoint=CheckpointPolicy(keep=note.keep)) if note else spec

    def _parent_for(self, info: RankInfo, variables: dict[str, str]) -> "_WarmParent":
        parent, place = self._parents.get(info.local_rank), [variables[name] for name in _PLACE]
        if parent and parent.exit_code is None and parent.is_idle and parent.place == place:
            return parent
        if parent:
            parent.kill()
            parent.join()
            parent.socket.close()
        file = self._folder / f"request-{info.local_rank}"
        parent = self._parents[info.local_rank] = _WarmParent(self._assignment.spec, file, place, variables)
        return parent


class _WarmParent(Executed):
    def __init__(self, spec: Spec, request_file: Path, place: list[str], variables: dict[str, str]) -> None:
        self.request_file, self.place, self.is_idle = request_file, place, True
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        words = [str(theirs.fileno()), str(spec.script), *filter(None, [spec.framework and spec.framework.lower()])]
        with theirs:
            super().__init__(
                [sys.executable, "-u", "-m", "kubetrain.agent.script_parent", *words],
                # The other way to ask whether there is a GPU makes CUDA unusable after a fork.
                {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **PROGRAM_DEFAULTS, **os.environ, **variables},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                preexec_fn=end_with_parent_thread,
            )


class _ForkedScript(Child):
    """Until the fork, the parent stands for it. It does not outlive the parent."""

    def __init__(self, parent: _WarmParent, arguments: list[str], variables: dict[str, str], output: list[int]) -> None:
        self._parent, self.pid, self._heard = parent, parent.pid, list[int]()
        parent.is_idle = False
        parent.request_file.write_text(json.dumps([arguments, variables]))
        socket.send_fds(parent.socket, [os.fsencode(parent.request_file)], output)

    @property
    def exit_code(self) -> int | None:
        parent = self._parent
        with contextlib.suppress(OSError, ValueError):
            while len(self._heard) < 2:
                self._heard.append(int(parent.socket.recv(MESSAGE_BYTES)))
                self.pid, parent.is_idle = self._heard[0], len(self._heard) == 2
        if len(self._heard) == 1 and is_stopped(parent.pid):  # The exit code comes through it.
            send_signal(parent.pid, signal.SIGCONT)
        return self._heard[1] if len(self._heard) == 2 else parent.exit_code

    def waitables(self) -> list[Any]:
        return [self._parent.socket] if len(self._heard) == 1 else []

    def join(self, seconds: float | None = None) -> None:
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while self.exit_code is None and time.monotonic() < deadline:
            multiprocessing.connection.wait(self.waitables(), 0.02)


def _variables(round: Round, info: RankInfo, for_nccl: dict[str, str]) -> dict[str, str]:
    basic = info.variables()
    defaults = {"OMP_NUM_THREADS": threads_for(info.local_size), "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **for_nccl}
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **basic,
        "GROUP_WORLD_SIZE": str(info.groups),
        "ROLE_NAME": "default",
        "ROLE_RANK": basic["RANK"],
        "ROLE_WORLD_SIZE": basic["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": round.assignment.job,  # By this, Lightning and others know to start no processes.
        "TORCHELASTIC_RESTART_COUNT": str(round.ledger.restarts + round.membership.counted_restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(round.membership.failure_policy.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 hosts the store, as the agent does not import torch.
    }


def _hand_over(store: socket.socket) -> socket.socket:
    """Free the port for rank 0, but for no one else: Linux lets it listen beside a socket that is only bound."""
    address, placeholder = store.getsockname(), socket.socket(store.family)
    store.close()
    if sys.platform == "linux":
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with contextlib.suppress(OSError):
            placeholder.bind(address)
    return placeholder
