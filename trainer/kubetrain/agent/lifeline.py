"""A thread in each worker that listens to the agent, whatever the training thread is stuck in."""

import contextlib
import ctypes
import os
import signal
import socket
import stat
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch

from kubetrain.agent.stacks import is_waiting_in
from kubetrain.api.spec.lifecycle import FailurePolicy, seconds_in
from kubetrain.distributed import torch_internals
from kubetrain.extensions.pulse import GPUActivity, Stage, pulse
from kubetrain.strategies.world import abort_device_collectives

_LOOK_SECONDS = 0.05
_LOOKS_KEPT = 600
_GPU_LOOK_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


class Lifeline:
    def __init__(self, line: Any, has_peers: bool) -> None:
        self._line, self._has_peers = line, has_peers
        self._earlier: set[tuple[int, int]] = set()
        self._to_peers: set[tuple[int, int]] = set()
        self._looks: deque[bool] = deque(maxlen=_LOOKS_KEPT)
        self.is_broken_off = False
        threading.Thread(target=self._listen, name="lifeline", daemon=True).start()

    def before_meeting(self) -> None:
        self._earlier = _sockets()

    def after_meeting(self) -> None:
        """Connections from before and after are the user's, such as a logger's, and are left alone."""
        self._to_peers = _sockets() - self._earlier

    def watch(self, device: torch.device, policy: FailurePolicy) -> None:
        """Keep the agent told what a GPU is doing, once the worker is halfway to a stall.

        It must not ask sooner, because a query from another thread spoils the capture of a CUDA graph.
        """

        def watch() -> None:
            ticks, moved_at = pulse.ticks, time.monotonic()
            while not self.is_broken_off:
                time.sleep(_GPU_LOOK_SECONDS)
                limit = policy.stall_timeout if pulse.stage is Stage.TRAINING else policy.startup_timeout
                if pulse.ticks != ticks:
                    ticks, moved_at, pulse.gpu = pulse.ticks, time.monotonic(), GPUActivity.UNKNOWN
                elif time.monotonic() - moved_at > seconds_in(limit) / 2:
                    with contextlib.suppress(RuntimeError):  # The training thread reports a CUDA error better.
                        pulse.gpu = gpu_activity(device)

        if self._has_peers and device.type == "cuda":
            # It has a thread of its own, because a call into a hung driver may never return.
            threading.Thread(target=watch, name="gpu watch", daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._line.poll(_LOOK_SECONDS if self._has_peers else None):
                    self._line.recv_bytes()
                    threading.Thread(target=self._break_out, name="break out", daemon=True).start()
                elif pulse.stage is Stage.TRAINING:
                    self._look()
        os.killpg(0, signal.SIGKILL)  # The agent is gone.

    def _look(self) -> None:
        if frame := sys._current_frames().get(threading.main_thread().ident or 0):
            self._looks.append(not is_waiting_in(frame.f_code.co_filename))
            pulse.looks = sum(self._looks), len(self._looks)

    def _break_out(self) -> None:
        """Make every collective fail, now and from now on.

        The order matters. An aborted NCCL collective ends without an error and leaves rubbish, and what keeps that out
        of the weights is the gloo collective before each step.
        """
        self.is_broken_off = True
        for descriptor, _ in self._to_peers & _sockets():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
                    connection.shutdown(socket.SHUT_RDWR)
        try:
            abort_device_collectives()
        except Exception as error:
            # The GPU may now spin until the agent kills this worker.
            said = f"NCCL could not be aborted on rank {os.environ.get('RANK')}: {type(error).__name__}: {error}"
            print(f"kubetrain: {said}", file=sys.stderr)


def gpu_activity(device: torch.device) -> GPUActivity:
    """From the host, a hung GPU looks like those that wait for it. But only they have started the next collective."""
    unfinished = torch_internals.unfinished_nccl_collectives()
    if unfinished is None:
        return GPUActivity.UNKNOWN
    if "started" in unfinished:
        return GPUActivity.WAITING
    with torch.cuda.device(device):
        return GPUActivity.UNKNOWN if torch.cuda.default_stream().query() else GPUActivity.COMPUTING


def end_forks_with_this_process() -> None:
    """Loader workers leave the process group, and one that hangs would never notice that its parent has gone."""
    prctl, forks_from_main = ctypes.CDLL(None).prctl, threading.local()

    def before() -> None:
        # The signal comes when the forking thread ends, which another thread may do long before the process.
        forks_from_main.now = threading.current_thread() is threading.main_thread()

    def in_child() -> None:
        if forks_from_main.now and os.getppid() == worker:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    worker = os.getpid()
    os.register_at_fork(before=before, after_in_child=in_child)


def _sockets() -> set[tuple[int, int]]:
    """Each descriptor with its inode, as a number alone can come to mean another."""
    found = set()
    for descriptor in [int(each.name) for each in Path("/dev/fd").iterdir()]:
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((about := os.fstat(descriptor)).st_mode):
                found.add((descriptor, about.st_ino))
    return found
