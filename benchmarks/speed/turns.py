"""Runs loops in processes of their own that take short turns, so that a machine's drift hits them all alike."""

import contextlib
import multiprocessing
import os
import socket
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kubetrain.api.rendezvous import ON_LOOPBACK, RankInfo, listen
from kubetrain.distributed.world import hosting_rendezvous
from kubetrain.reporting import resident_bytes

Weights = dict[str, torch.Tensor]


class Turn:
    """A loop calls this once per iteration. At the end of its turn, the call waits for the next."""

    def __init__(self, line: Any, iterations: int, clock: Callable[[], float]) -> None:
        self._line, self._iterations, self._clock = line, iterations, clock
        self._left, self._started = 1, 0.0

    def __call__(self) -> None:
        self._left -= 1
        if not self._left:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self._line.send(((self._clock() - self._started) / self._iterations, resident_bytes()))
            self._line.recv()
            self._left, self._started = self._iterations, self._clock()


Loop = Callable[[Turn], Weights]


@dataclass
class Record:
    seconds: list[float]
    """Per iteration, in each block of turns but the first, which warms up."""
    memory: list[int]
    weights: Weights

    def over(self, other: "Record") -> float:
        return statistics.median(own - others for own, others in zip(self.seconds, other.seconds, strict=False))

    def ratio_to(self, other: "Record") -> float:
        return statistics.median(own / others for own, others in zip(self.seconds, other.seconds, strict=False))


def take_turns(
    loops: Mapping[str, Loop],
    iterations: int,
    *,
    block: int,
    ranks: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Record]:
    """`iterations` make a turn, and `block` turns a block. The figures are rank 0's.

    Medians are over blocks, for one over turns would leave out what is done only once a second, such as the log.
    """
    records = {name: Record([], [], {}) for name in loops}
    with contextlib.ExitStack() as stack:
        running = {name: _start(stack, loop, iterations, ranks, clock) for name, loop in loops.items()}
        for name, lines in running.items():
            _hear(name, lines)
        while running:
            for name, lines in list(running.items()):
                for line in lines:
                    line.send(None)
                if isinstance(said := _hear(name, lines), dict):
                    records[name].weights = {key: torch.from_numpy(value) for key, value in said.items()}
                    del running[name]
                else:
                    records[name].seconds.append(said[0])
                    records[name].memory.append(said[1])
            running = dict(reversed(running.items()))  # So that none always follows the same one.
    for record in records.values():
        starts = range(block, len(record.seconds) - block + 1, block)
        record.seconds = [statistics.fmean(record.seconds[start : start + block]) for start in starts]
    return records


def _hear(name: str, lines: list[Any]) -> Any:
    said = []
    for line in lines:
        said.append(line.recv())
        if isinstance(said[-1], str):
            raise RuntimeError(f"{name} failed:\n{said[-1]}")
    return said[0]


def _start(stack: contextlib.ExitStack, loop: Loop, iterations: int, ranks: int, clock: Any) -> list[Any]:
    forks, lines = multiprocessing.get_context("fork"), []
    with listen("127.0.0.1") as store:
        for rank in range(ranks):
            ours, theirs = forks.Pipe()
            info = RankInfo(0, 1, rank, ranks, "127.0.0.1", store.getsockname()[1]) if ranks > 1 else None
            process = forks.Process(target=_run, args=(loop, Turn(theirs, iterations, clock), theirs, info, store))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            lines.append(ours)
    return lines


def _run(loop: Loop, turn: Turn, line: Any, info: RankInfo | None, store: socket.socket) -> None:
    if info:
        os.environ.update(ON_LOOPBACK | info.variables())
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    with hosting_rendezvous(store.detach() if info and not info.rank else None):
        try:
            line.send({key: value.detach().cpu().numpy() for key, value in loop(turn).items()})
        except BaseException:
            line.send(traceback.format_exc())
        line.recv()  # A rank that left would look like a fault to the others.


def require_same(found: Weights, expected: Weights, who: str, tolerance: float = 0.0) -> None:
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance, check_device=False, msg=lambda text: f"{who} differs: {text}"
    )
