"""What an agent makes of a worker that ends without a word."""

import multiprocessing
import os
import signal
import sys

import pytest

from kubetrain.agent.crew import Round
from kubetrain.agent.watchdog import Watchdog
from kubetrain.agent.workers import Workers
from kubetrain.api.heartbeat import Ledger
from kubetrain.api.rendezvous import RankInfo
from kubetrain.api.spec.lifecycle import FailurePolicy
from tests.support.processes import until


@pytest.mark.skipif(sys.platform != "linux", reason="needs real-time signals")
@pytest.mark.parametrize(
    ("end", "number", "expected"),
    [
        (os._exit, 3, ("WorkerError", "rank 1 exited with code 3 before it had finished.", 3)),
        (signal.raise_signal, 9, ("WorkerKilled", "rank 1 was killed by SIGKILL.", 137)),
        (signal.raise_signal, 40, ("WorkerKilled", "rank 1 was killed by signal 40.", 168)),
    ],
)
def test_its_end_is_a_fault_of_its_rank(tmp_path, end, number, expected):
    def fork(*_):
        process = multiprocessing.get_context("spawn").Process(target=end, args=(number,))
        process.start()
        return process

    seats = [RankInfo(1, 2, 0, 1, "127.0.0.1", 0)]
    round = Round(assignment=None, membership=None, ledger=Ledger(), seats=seats, folder=tmp_path)
    crew = Workers(round, None, fork, Watchdog())
    try:
        until(lambda: crew.poll(FailurePolicy()) or not crew.is_running)
    finally:
        crew.kill()
    assert [(fault.reason, fault.message, fault.exit_code) for fault in crew.faults] == [expected]
