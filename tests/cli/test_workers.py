"""What an agent makes of a worker that ends without a word."""

import multiprocessing
import os
import signal
import sys
from types import SimpleNamespace

import pytest

from kubetrain.agent.forks import ForkedWorkers
from kubetrain.agent.group import Round
from kubetrain.agent.memory import PodMemory
from kubetrain.agent.watchdog import Watchdog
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
    process = multiprocessing.get_context("spawn").Process(target=end, args=(number,))
    context = SimpleNamespace(Pipe=multiprocessing.Pipe, Process=lambda **_: process)
    ranks = [RankInfo(1, 2, 0, 1, "127.0.0.1", 0)]
    assignment = SimpleNamespace(spec=SimpleNamespace(termination_grace_period_seconds=30))
    round = Round(assignment=assignment, membership=None, ledger=Ledger(), ranks=ranks, folder=tmp_path)
    group = ForkedWorkers(round, None, context, Watchdog(), PodMemory(len(round.ranks)))
    try:
        until(lambda: group.poll(FailurePolicy()) or not group.is_running)
    finally:
        group.kill()
    assert [(fault.reason, fault.message, fault.exit_code) for fault in group.faults] == [expected]
