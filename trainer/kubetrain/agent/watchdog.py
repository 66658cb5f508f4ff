"""Notices that a pod's workers have stopped making progress, and says where they are."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kubetrain.agent.messages import Stall
from kubetrain.agent.stacks import is_compiling, stacks_of
from kubetrain.api.heartbeat import MAX_MESSAGE, STALLED, Fault
from kubetrain.api.link import GPUActivity, Pulse, Stage, is_waiting_in
from kubetrain.api.processes import is_stopped
from kubetrain.api.spec.lifecycle import FailurePolicy, seconds_in


class Watched(NamedTuple):
    rank: int
    pid: int
    pulse: Pulse
    stack_file: Path


class Watchdog:
    """One for all of a pod's rounds, since it learns how long a first iteration takes."""

    def __init__(self) -> None:
        self._first_iteration_seconds: float | None = None
        self.reset()

    def reset(self) -> None:
        self._ticks, self._quiet, self._in_first_iteration, self._looked_at = -1, 0.0, 0.0, time.monotonic()
        self._is_compiling = False
        self._stall: Stall | None = None
        self.frozen: Fault | None = None
        """A worker that a signal has stopped. No other pod need be asked to know that it is the cause."""

    def check(self, workers: Sequence[Watched], policy: FailurePolicy) -> Stall | None:
        now = time.monotonic()
        passed, self._looked_at = min(now - self._looked_at, 1.0), now  # A pause of the agent's own is no stall.
        stages = {worker.pulse.stage for worker in workers}
        if Stage.FIRST_ITERATION in stages:
            self._in_first_iteration += passed
        elif stages == {Stage.TRAINING}:
            self._first_iteration_seconds = max(self._first_iteration_seconds or 0.0, self._in_first_iteration)
        if (ticks := sum(worker.pulse.ticks for worker in workers)) != self._ticks:
            self._ticks, self._quiet, self._stall, self._is_compiling = ticks, 0.0, None, False
        self._quiet += passed
        if workers and self._quiet >= seconds_in(policy.stall_timeout):
            self._examine(workers, stages, policy)
        return self._stall

    def _examine(self, workers: Sequence[Watched], stages: set[Stage], policy: FailurePolicy) -> None:
        short = seconds_in(policy.stall_timeout)
        allowed = long = float(max(short, seconds_in(policy.startup_timeout)))
        if stages <= {Stage.TRAINING} and not self._is_compiling:
            allowed = short
        elif stages <= {Stage.TRAINING, Stage.FIRST_ITERATION} and self._first_iteration_seconds is not None:
            allowed = long if self._is_compiling else min(short + 2 * self._first_iteration_seconds, long)
        stopped = [worker for worker in workers if is_stopped(worker.pid)]
        if not stopped and (self._stall or self._quiet < allowed):
            return
        asked = stopped or workers
        stacks = stacks_of({worker.pid: worker.stack_file for worker in asked})
        if not stopped and self._quiet < long and any(map(is_compiling, stacks.values())):
            self._is_compiling = True
            return
        waits = {each.pid: not stopped and _is_waiting(each.pulse.gpu, stacks[each.pid]) for each in asked}
        suspect = min(asked, key=lambda worker: (waits[worker.pid], worker.pulse.iteration or 0))
        limit = "stallTimeout" if stopped or allowed < long or long == short else "startupTimeout"
        where = " on its GPU" if suspect.pulse.gpu is GPUActivity.COMPUTING else ""
        who = f"rank {suspect.rank} " + ("was stopped by a signal" if stopped else f"is stuck{where}")
        who = f"all ranks wait for each other. This is rank {suspect.rank}" if waits[suspect.pid] else who
        headline = f"no progress for {self._quiet:.0f} s (failurePolicy.{limit}): {who}."
        fault = Fault(
            reason=STALLED,
            message="\n".join([headline, *_as_in_a_traceback(stacks[suspect.pid], MAX_MESSAGE - len(headline))]),
            rank=suspect.rank,
            iteration=suspect.pulse.iteration,
            time=time.time(),
        )
        self._stall, self.frozen = Stall(fault=fault, is_waiting=waits[suspect.pid]), fault if stopped else None


def _is_waiting(gpu: GPUActivity, stack: list[str]) -> bool:
    """For other ranks. The host runs ahead of a GPU, so its stack counts only where the GPU has nothing to say."""
    if gpu is GPUActivity.UNKNOWN:
        return bool(stack) and is_waiting_in(stack[0])
    return gpu is GPUActivity.WAITING


def _as_in_a_traceback(stack: list[str], room: int) -> list[str]:
    kept = []
    for frame in stack:
        if (room := room - len(frame) - 1) < 0 or "/kubetrain/agent/" in frame:
            break
        kept.append(frame)
    return kept[::-1]
