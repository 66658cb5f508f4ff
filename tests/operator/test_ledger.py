"""How the restarts that agents make by themselves reach status."""

from dataclasses import replace

import pytest

from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import Fault, Ledger, Resumption
from kubetrain.api.status import Phase
from tests.operator.world import TASK, World, membership

STALL = Fault(reason="Stalled", rank=3, iteration=8, message="the others wait for it\n  File x.py")
RESCUED = Resumption(source="Rescue", iteration=7)


def report(world, state, restarts, counted, *faults):
    world.heartbeat = world.beat(state=state, ledger=Ledger(restarts=restarts, counted=counted, faults=list(faults)))
    world.step(1)
    return world.status


def test_a_restart_in_place_shows_while_it_lasts_and_touches_no_pod():
    world = World({**TASK, "devices": 2}).start()
    told = [membership(pod) for pod in world.pods]
    status = report(world, TrainerState.INTERRUPTED, 1, 1, STALL)
    pod = world.pods[1]["metadata"]["name"]
    assert (status.phase, status.state, status.reason) == (Phase.RESTARTING, "INTERRUPTED", "Stalled")
    assert status.message == f"rank 3 in pod {pod} on node, at iteration 8: {STALL.message}"

    status = report(world, TrainerState.RUNNING, 1, 1, replace(STALL, resumed=RESCUED))
    assert (status.phase, status.reason, status.restarts, status.counted_restarts) == (Phase.RUNNING, None, 1, 1)
    assert [(failure.pod, failure.iteration, failure.resumed) for failure in status.failures] == [(pod, 8, RESCUED)]
    assert (world.names, [membership(pod) for pod in world.pods]) == (["1-0", "1-1"], told)


@pytest.mark.parametrize(("named", "replica"), [(0, 0), (None, 1), (2, None)])
def test_a_fault_is_in_the_replica_that_it_names_or_else_in_that_of_its_rank(named, replica):
    world = World({**TASK, "devices": 2}).start()
    (failure,) = report(world, TrainerState.RUNNING, 1, 1, replace(STALL, replica=named)).failures
    assert failure.pod == (None if replica is None else world.pods[replica]["metadata"]["name"])


def test_more_restarts_than_the_ledger_lists_are_all_counted():
    world = World(TASK).start()
    report(world, TrainerState.RUNNING, 1, 1, STALL)
    status = report(world, TrainerState.RUNNING, 25, 22, *[Fault(reason="PeerLost")] * 3, Fault(reason="made up"))
    assert (status.restarts, status.counted_restarts) == (25, 22)
    assert status.restarts_by_reason == {"Stalled": 1, "Unknown": 20, "PeerLost": 3, "WorkerError": 1}
    assert [failure.in_place for failure in status.failures] == [1, 22, 23, 24, 25]


def test_new_pods_are_told_what_has_been_spent_and_their_copy_adds_nothing():
    world = World({**TASK, "failurePolicy": {"maxRestarts": 9}}).start()
    report(world, TrainerState.RUNNING, 3, 2, STALL)
    world.exit(1, 137)
    world.step()
    world.edit(suspend=True)
    world.reap()
    assert world.names == ["1-1"]  # Only a pod that has failed stays for its log.
    world.edit(suspend=False)
    told = membership(world.start().pods[0])
    assert (told["countedRestarts"], told["ledger"]["restarts"], told["ledger"]["counted"]) == (1, 3, 2)
    status = report(world, TrainerState.RUNNING, 3, 2)
    assert (status.restarts, status.counted_restarts) == (4, 3)


def test_a_poisoned_iteration_that_spent_the_restarts_unseen_fails_the_job_and_is_named():
    world = World({**TASK, "failurePolicy": {"maxRestarts": 2}}).start()
    poison = Fault(reason="WorkerError", rank=1, iteration=41, message="ValueError: x")
    ledger = Ledger(restarts=2, counted=2, faults=[poison] * 2)
    world.exit(0, 1, fault=Fault(reason="PeerLost"), ledger=ledger)
    world.exit(1, 1, fault=poison, ledger=ledger)
    world.step()
    status = world.status
    assert (status.phase, status.restarts, [f.iteration for f in status.failures]) == (Phase.FAILED, 2, [41] * 3)
    assert "at iteration 41: ValueError: x" in status.message.splitlines()[0]
