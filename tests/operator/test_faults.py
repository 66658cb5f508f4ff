"""The planner, when pods fail."""

import json

import pytest

from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import Fault, Progress
from kubetrain.api.status import Phase
from tests.operator.world import COMMAND, TASK, World, request_deletion, set_condition

PEER_LOST = Fault(reason="PeerLost", rank=0, time=1.0)  # By its pod's clock, before the cause.


def raises(world):
    world.exit(1, 1, fault=Fault(reason="WorkerError", rank=1, exit_code=1, message="ValueError: x", time=2.0))


def is_misconfigured(world):
    world.exit(1, 2, fault=Fault(reason="Misconfigured", message="no such strategy", time=2.0))


def runs_out_of_memory(world):
    world.exit(1, 1, reason="OOMKilled", fault=Fault(reason="WorkerKilled", rank=1, exit_code=137, time=2.0))


def loses_its_agent(world):
    world.exit(1, 137)


def is_deleted(world):
    request_deletion(world.pods[1], world.now)


def vanishes(world):
    del world.all_pods[world.pods[1]["metadata"]["name"]]


def is_drained(world):
    set_condition(world.pods[1], "DisruptionTarget", True, reason="EvictionByEvictionAPI")


def is_preempted_by_kueue(world):
    set_condition(world.pods[1], "TerminationTarget", True, reason="WorkloadEvictedDueToPreempted")


def is_evicted_by_its_node(world):
    world.exit(1, 137)
    world.pods[1]["status"].update(reason="Evicted", message="The node was low on resource: memory.")


def outgrows_its_disk_limit(world):
    world.exit(1, 137)
    world.pods[1]["status"].update(reason="Evicted", message='Usage of EmptyDir volume "x" exceeds the limit "1Gi".')


def loses_its_node(world):
    set_condition(world.pods[1], "Ready", False)


@pytest.mark.parametrize("delay", [0, 60])
@pytest.mark.parametrize(
    ("event", "reason", "restarts", "counted"),
    [
        (raises, "WorkerError", 1, 1),
        (runs_out_of_memory, "OOMKilled", 1, 1),
        (loses_its_agent, "WorkerKilled", 1, 1),
        (outgrows_its_disk_limit, "Evicted", 1, 1),
        (is_deleted, "PodDeleted", 1, None),
        (vanishes, "PodDeleted", 1, None),
        (is_drained, "Evicted", 1, None),
        (is_preempted_by_kueue, "Preempted", 1, None),
        (is_evicted_by_its_node, "Evicted", 1, None),
        (loses_its_node, "NodeLost", 1, None),
        (is_misconfigured, "Misconfigured", 0, None),
    ],
)
def test_the_cause_is_blamed_once_even_if_its_effect_shows_first(event, reason, restarts, counted, delay):
    world = World(TASK).start()
    culprit = world.pods[1]["metadata"]["name"]
    world.exit(0, 1, fault=PEER_LOST)
    world.step()
    world.step(delay)
    event(world)
    world.step()
    world.step(1)
    status = world.status
    assert [(failure.reason, failure.pod) for failure in status.failures] == [(reason, culprit)]
    assert (status.restarts, status.counted_restarts, status.state) == (restarts, counted, "INTERRUPTED")
    assert status.phase == (Phase.RESTARTING if restarts else Phase.FAILED)


def test_an_effect_whose_cause_never_shows_is_counted_in_the_end():
    world = World(TASK).start()
    world.exit(0, 1, fault=PEER_LOST)
    world.step()
    while not world.status.failures:
        world.wake()
    assert (world.status.reason, world.status.counted_restarts) == ("PeerLost", 1)


def test_of_two_commands_that_fail_in_the_same_second_the_one_seen_first_is_blamed():
    world = World(COMMAND).start()
    world.exit(1, 3, log="Traceback\nKeyError: 'x'\n")
    world.step()
    world.exit(0, 1, log="connection reset")
    world.step()
    (failure,) = world.status.failures
    assert (failure.rank, failure.exit_code, failure.node) == (1, 3, "node")
    assert failure.message == "the container exited with code 3: KeyError: 'x'\nTraceback\nKeyError: 'x'"


@pytest.mark.parametrize(
    ("ending", "hint"),
    [
        ({"fault": Fault(reason="GPUOutOfMemory")}, "Lower microBatchSize"),
        ({"log": "torch.OutOfMemoryError: CUDA out of memory."}, "Lower microBatchSize"),
        ({"reason": "OOMKilled"}, "Raise resources.limits.memory"),
        ({"log": "mkdir: Permission denied"}, "set runAsUser or fsGroup"),
    ],
)
def test_a_known_cause_comes_with_a_hint_in_the_first_line(ending, hint):
    world = World({**COMMAND, "replicas": 1}).start()
    world.exit(0, 1, **ending)
    world.step()
    assert hint in world.status.message.splitlines()[0]


def crash(world, **last_word):
    """Both pods fail. Returns the back-off."""
    world.start()
    world.exit(0, 1, fault=PEER_LOST, **last_word)
    raises(world)
    world.step()
    return world.wake() if world.status.gang.retry_at else 0


def test_three_restarts_are_the_default_and_the_last_pod_to_fail_is_kept():
    world = World(TASK)
    for _ in range(4):
        assert world.status.phase is not Phase.FAILED
        crash(world)
    assert (world.status.phase, world.status.restarts, len(world.status.failures)) == (Phase.FAILED, 3, 4)
    assert [name[-4:] for name in world.all_pods] == ["-4-0", "-4-1"]
    assert len({body["metadata"]["name"] for body in world.created if body["kind"] == "Pod"}) == 8


def test_a_restart_backs_off_only_if_no_iteration_has_completed_since_the_last():
    world = World({**TASK, "failurePolicy": {"maxRestarts": 99}})
    pauses = [crash(world, progress=Progress(iteration=iteration)) for iteration in (0, 0, 5, 9, 9, 4, 4, 5)]
    assert pauses == [pytest.approx(0.9 * full, rel=0.12) for full in (2, 4, 0, 0, 2, 4, 8, 0)]


def test_a_silent_node_alone_is_reported_and_its_pod_given_up_once_kubernetes_evicts_it():
    world = World(TASK).start()
    loses_its_node(world)
    world.step()
    assert (world.status.phase, world.status.reason, world.status.failures) == (Phase.RUNNING, "NodeNotReady", [])
    set_condition(world.pods[1], "DisruptionTarget", True, reason="DeletionByTaintManager")
    request_deletion(world.pods[1], world.now)
    world.step()
    assert world.names == ["1-0", "2-1"]
    assert world.status.reason == "NodeLost"


def test_a_pod_that_stays_terminating_is_waited_for_until_just_after_its_grace_period():
    world = World(COMMAND).start()
    is_deleted(world)
    world.step()
    world.step(139)
    assert (world.status.gang.generation, len(world.all_pods)) == (1, 2)
    assert world.wake() == 1
    assert [name[-4:] for name in world.all_pods] == ["-2-0", "-2-1"]


def test_status_stays_small_whatever_a_job_reports():
    world = World({**TASK, "failurePolicy": {"maxRestarts": 99}})
    wide = "\U0001f4a5\ud800"
    for _ in range(15):
        world.start()
        metrics = {f"{index:02}{wide * 31}": "1" * 64 for index in range(64)}
        world.heartbeat = world.beat(state=TrainerState.RUNNING, metrics=metrics, warnings=[wide * 200] * 8)
        world.step()
        for replica in (0, 1):
            world.exit(replica, 1, fault=Fault(reason="not one word", message=wide * 800))
        world.step()
        size = len(json.dumps(world.body["status"], ensure_ascii=False).encode())
        world.wake()
    assert (len(world.status.failures), world.status.failures[-1].reason) == (10, "WorkerError")
    assert size < 32 * 1024
