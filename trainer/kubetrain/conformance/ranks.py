"""Runs a function on several real ranks, forked from a warm parent."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle

from kubetrain.agent.forks import warm_up
from kubetrain.api.seat import ON_LOOPBACK, Seat, listen

T = TypeVar("T")


class RankFailed(RuntimeError):
    pass


def on_ranks(function: Callable[[], T], replicas: int, devices: int = 1, *, timeout: float = 300) -> list[T]:
    """Each rank's result. Ranks that wait for a failed one, or past the timeout, are killed."""
    forks = warm_up(replicas * devices)
    processes, lines = [], []
    with listen("127.0.0.1") as store:
        for rank in range(replicas * devices):
            seat = Seat(rank // devices, replicas, rank % devices, devices, "127.0.0.1", store.getsockname()[1])
            ours, theirs = forks.Pipe(duplex=False)
            arguments = (
                cloudpickle.dumps(function),
                ON_LOOPBACK | os.environ | seat.variables(),
                theirs,
                None if rank else store,
            )
            processes.append(forks.Process(target=_be_rank, args=arguments))
            processes[-1].start()
            theirs.close()
            lines.append(ours)
    try:
        return _collect(lines, time.monotonic() + timeout)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _collect(lines: list[Any], deadline: float) -> list[Any]:
    results: dict[int, Any] = {}
    while waiting := [line for rank, line in enumerate(lines) if rank not in results]:
        ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
        if not ready:
            raise RankFailed(f"ranks {[lines.index(line) for line in waiting]} hang")
        for rank in map(lines.index, ready):
            try:
                failure, results[rank] = cloudpickle.loads(lines[rank].recv_bytes())
            except EOFError:
                failure = "it died"
            if failure:
                raise RankFailed(f"rank {rank} failed: {failure}")
    return [results[rank] for rank in sorted(results)]


def _be_rank(function: bytes, variables: dict[str, str], line: Any, store: socket.socket | None) -> None:
    from kubetrain.distributed.world import hosting_rendezvous

    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.environ.update(variables)
    parent: Any = multiprocessing.parent_process()
    with hosting_rendezvous(store.detach() if store else None):
        try:
            line.send_bytes(cloudpickle.dumps((None, cloudpickle.loads(function)())))
        except BaseException:
            line.send_bytes(cloudpickle.dumps((traceback.format_exc(), None)))
        parent.join()  # Stay until killed, so that no peer mistakes this rank's exit for the fault.
