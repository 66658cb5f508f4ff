"""The policy that agent, command line and operator share, as tables."""

import itertools
import traceback
from dataclasses import replace

import pytest
from torch.distributed import DistNetworkError

from kubetrain.agent.tracebacks import fault_of
from kubetrain.api.faults import fault_from, fault_of_exit, latest_ledger, restarts_left, with_fault
from kubetrain.api.heartbeat import Fault, Ledger, Resumption
from kubetrain.api.spec.lifecycle import FailurePolicy

OPEN = Fault(reason="WorkerError")
RESUMED = replace(OPEN, resumed=Resumption(source="Rescue"))
NO_MEMORY = ": CUDA error: out of memory"


@pytest.mark.parametrize(
    ("code", "ending", "is_from_shell", "expected"),
    [
        (3, ".", False, ("WorkerError", "it exited with code 3.", 3)),
        (0, " too soon.", False, ("WorkerError", "it exited with code 0 too soon.", 0)),
        (-9, NO_MEMORY, False, ("WorkerKilled", "it was killed by SIGKILL.", 137)),
        (137, ".", False, ("WorkerError", "it exited with code 137.", 137)),
        (137, ": bye", True, ("WorkerKilled", "it exited with code 137: bye", 137)),
        (128, "", True, ("WorkerError", "it exited with code 128", 128)),
        (1, NO_MEMORY, False, ("GPUOutOfMemory", f"it exited with code 1{NO_MEMORY}", 1)),
        (134, NO_MEMORY, True, ("GPUOutOfMemory", f"it exited with code 134{NO_MEMORY}", 134)),
    ],
)
def test_an_exit_code_becomes_a_fault(code, ending, is_from_shell, expected):
    fault = fault_of_exit("it", code, ending, rank=2, is_from_shell=is_from_shell)
    assert (fault.reason, fault.message, fault.exit_code, fault.rank) == (*expected, 2)


@pytest.mark.parametrize(("allowed", "counted", "left"), [(3, 0, 3), (3, 2, 1), (3, 3, 0), (1, 3, 0), (0, 0, 0)])
def test_the_budget_is_never_negative_even_if_it_is_lowered(allowed, counted, left):
    assert restarts_left(FailurePolicy(max_restarts=allowed), counted) == left


@pytest.mark.parametrize(
    ("before", "counts", "after"),
    [
        (Ledger(), True, Ledger(restarts=1, counted=1, faults=[OPEN])),
        (Ledger(restarts=4, counted=2), False, Ledger(restarts=5, counted=2, faults=[OPEN])),
        (
            Ledger(restarts=10, faults=[RESUMED] * 10),
            True,
            Ledger(restarts=11, counted=1, faults=[*[RESUMED] * 9, OPEN]),
        ),
    ],
)
def test_a_ledger_counts_every_restart_and_lists_the_last_ten(before, counts, after):
    assert with_fault(before, OPEN, counts=counts) == after


@pytest.mark.parametrize(
    ("latest", "other"),
    [
        (Ledger(restarts=3), Ledger(restarts=2, faults=[RESUMED] * 2)),
        (Ledger(restarts=4, faults=[OPEN] * 4), Ledger(restarts=4, faults=[RESUMED] * 3)),
        (Ledger(restarts=2, faults=[RESUMED] * 2), Ledger(restarts=2, faults=[RESUMED, OPEN])),
        (Ledger(restarts=1), None),
    ],
    ids=["more restarts", "not shortened", "has resumed", "the only one"],
)
def test_the_latest_ledger_is_found_in_any_order(latest, other):
    assert [latest_ledger(copies) for copies in itertools.permutations([latest, other])] == [latest, latest]


def test_with_no_copy_the_ledger_is_empty():
    assert latest_ledger([None]) == Ledger()


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("Connection reset by peer"), "WorkerError"),
        (ConnectionResetError(104, "Connection reset by peer"), "WorkerError"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Read error: Connection reset by peer"), "PeerLost"),
        (DistNetworkError("Connection reset by peer"), "PeerLost"),
    ],
)
def test_a_connection_reset_by_peer_is_the_same_fault_in_a_task_and_in_a_script(error, reason):
    with pytest.raises(type(error)):
        raise error
    printed = "".join(traceback.format_exception(error))
    assert (fault_from(error, 0).reason, fault_of("the script", 0, 1, printed).reason) == (reason, reason)
