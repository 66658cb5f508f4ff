"""Notices that a task's workers have stalled, or that one is steadily slow, and says which and where."""

import contextlib
import os
import re
import signal
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from kubetrain.agent.rounds import Stall
from kubetrain.api.heartbeat import MAX_MESSAGE, STALLED, Fault
from kubetrain.api.link import STACK_SIGNAL, GPUActivity, Pulse, Stage, is_waiting_in
from kubetrain.api.processes import is_stopped
from kubetrain.api.rendezvous import RoundPlan
from kubetrain.api.spec.lifecycle import FailurePolicy, seconds_in

_ANSWER_SECONDS = 1.0
_COMPILING = re.compile(
    r"/torch/_(dynamo|inductor)/(?!eval_frame|output_code|utils|external_utils|cudagraph)"
    r"|/torch/utils/cpp_extension|/triton/compiler/"
)
_LEAST_LEAD = 0.2
"""By this share of the time, a straggler is at work for longer than its peers."""
_FEWEST_SAMPLES = 200
"""Ten seconds of them, at which that lead is four standard errors."""


class Watched(Protocol):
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
        self._ticks, self._quiet, self._in_first_iteration, self._polled_at = -1, 0.0, 0.0, time.monotonic()
        self._is_compiling = False
        self._stall: Stall | None = None
        self.frozen: Fault | None = None
        """A worker that a signal has stopped. No other pod need be asked to know that it is the cause."""

    def check(self, workers: Sequence[Watched], policy: FailurePolicy) -> Stall | None:
        now = time.monotonic()
        passed, self._polled_at = min(now - self._polled_at, 1.0), now  # A pause of the agent's own is no stall.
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
        stacks = stacks_of(asked)
        if (
            not stopped
            and self._quiet < long
            and any(_COMPILING.search(frame) for stack in stacks.values() for frame in stack)
        ):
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


def stacks_of(workers: Sequence[Watched]) -> dict[int, list[str]]:
    """By process id, the main thread's frames, innermost first. A stopped process is woken, to answer."""
    files = {worker.pid: worker.stack_file for worker in workers}
    for pid, path in files.items():
        with contextlib.suppress(OSError):
            os.truncate(path, 0)
            os.kill(pid, STACK_SIGNAL)
            os.kill(pid, signal.SIGCONT)
    deadline, texts = time.monotonic() + _ANSWER_SECONDS, dict[int, str]()
    while True:
        time.sleep(0.02)
        earlier = texts
        texts = {pid: path.read_text(errors="replace") if path.exists() else "" for pid, path in files.items()}
        if (texts == earlier and all(texts.values())) or time.monotonic() > deadline:
            # The main thread is listed last.
            return {pid: text.strip().rpartition("\n\n")[2].splitlines()[1:] for pid, text in texts.items()}


def straggler_warning(plan: RoundPlan, by_replica: Sequence[Sequence[tuple[int, int]]]) -> str | None:
    """Ranks keep in step, so the slow one is the one that is still at work when the others are found waiting."""
    by_rank = [(replica, *each) for replica in plan.replicas for each in by_replica[replica]]
    are_all_here = all(by_replica[each] for each in plan.replicas)
    if len(by_rank) < 2 or not are_all_here or min(total for _, _, total in by_rank) < _FEWEST_SAMPLES:
        return None
    shares = [at_work / total for _, at_work, total in by_rank]
    rank = shares.index(max(shares))
    lead = shares[rank] - statistics.median(shares[:rank] + shares[rank + 1 :])
    if lead < _LEAST_LEAD:
        return None
    return (
        f"Rank {rank} (replica {by_rank[rank][0]}) is steadily slower than its peers, which wait for it. "
        "Check its node, its CPU limit and its data."
    )
