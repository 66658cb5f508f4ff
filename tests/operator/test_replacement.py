"""The planner, when one pod of a job with agents is lost and the others wait."""

import pytest

from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import Fault, Progress, Resumption
from kubetrain.api.status import Phase
from tests.operator.world import COMMAND, TASK, World, end, membership, request_deletion, set_condition

RESCUED = Resumption(source="Rescue", iteration=7)


def training(**spec):
    world = World({**TASK, "replicas": 3, **spec}).start()
    world.heartbeat = world.beat(state=TrainerState.RUNNING, progress=Progress(iteration=7))
    world.step()
    return world


def told(pods):
    return [(membership(pod)["generation"], membership(pod).get("leader")) for pod in pods]


def vanish(world, replica):
    del world.all_pods[world.pods[replica]["metadata"]["name"]]


@pytest.mark.parametrize(("replica", "leader"), [(0, "10.0.0.20"), (2, "10.0.0.10")])
def test_the_replacement_starts_at_once_and_is_announced_when_the_old_pod_has_ended(replica, leader):
    world = training()
    before = world.pods
    old = before[replica]
    request_deletion(old, world.now)
    world.step()
    new = world.start().pods[replica]
    assert world.names == sorted(["1-0", "1-1", "1-2", f"2-{replica}"])
    assert (new["spec"]["hostname"], new["metadata"]["labels"]) == (old["spec"]["hostname"], old["metadata"]["labels"])
    assert (told(before), told([new])) == ([(1, "10.0.0.10")] * 3, [(2, None)])

    end(old, world.now, 143)
    world.step()
    assert (told(world.pods), told([old])) == ([(2, leader)] * 3, [(1, "10.0.0.10")])
    status = world.status  # The last heartbeat says RUNNING, but of the generation before.
    assert (status.phase, status.state, status.reason) == (Phase.RESTARTING, "INTERRUPTED", "PodDeleted")

    world.heartbeat = world.beat(state=TrainerState.RUNNING, resumed=RESCUED)
    world.step()
    status = world.status
    assert (status.phase, status.reason, status.restarts, status.counted_restarts) == (Phase.RUNNING, None, 1, None)
    assert [(failure.pod, failure.resumed) for failure in status.failures] == [(old["metadata"]["name"], RESCUED)]


def test_the_pods_are_touched_again_until_they_train_in_case_a_kubelet_missed_the_news():
    world, seen = training(), []
    vanish(world, 1)
    world.step()
    world.start()
    for _ in range(3):
        seen.append((world.wake(), {pod["metadata"]["annotations"]["kubetrain.dev/reminder"] for pod in world.pods}))
    assert seen == [(1, {"2.1"}), (2, {"2.2"}), (6, {"2.3"})]
    world.heartbeat = world.beat(state=TrainerState.RUNNING)
    world.step()
    assert world.wake_at is None


def test_the_others_are_broken_off_before_a_new_replica_0_has_an_address():
    world = training()
    vanish(world, 0)
    world.step()
    assert told(world.pods) == [(2, None)] * 3


def test_a_pod_that_stays_terminating_holds_the_announcement_up_until_just_after_its_grace_period():
    world = training()
    request_deletion(world.pods[1], world.now)
    world.step()
    assert (world.start().wake(), world.names) == (140, ["1-0", "1-2", "2-1"])
    assert told(world.pods) == [(2, "10.0.0.10")] * 3


@pytest.mark.parametrize(
    ("code", "frozen", "reason"), [(137, False, "WorkerKilled"), (143, False, "WorkerKilled"), (137, True, "Stalled")]
)
def test_an_agent_that_is_killed_or_frozen_is_replaced_at_once_and_spends_a_restart(code, frozen, reason):
    world = training(failurePolicy={"maxRestarts": 1})
    world.frozen = frozenset([world.pods[1]["metadata"]["uid"]] * frozen)
    world.exit(1, code)
    world.step()
    assert (world.names, world.status.reason) == (["1-0", "1-1", "1-2", "2-1"], reason)
    assert [membership(pod)["countedRestarts"] for pod in world.start().pods] == [1, 1, 1]
    world.exit(2, code)
    world.step()
    assert world.status.phase is Phase.FAILED


def test_pods_that_are_lost_together_or_one_after_the_other_make_one_restart():
    world = training(replicas=4)
    vanish(world, 1)
    request_deletion(world.pods[1], world.now)
    world.step()
    vanish(world, 3)
    world.step()
    world.reap()
    assert (world.names, world.status.restarts) == (["1-0", "2-1", "2-2", "3-3"], 1)


def test_with_no_survivor_the_job_starts_anew():
    world = training()
    world.all_pods.clear()
    world.step()
    assert (world.names, world.status.restarts, world.status.gang.replaced) == (["2-0", "2-1", "2-2"], 1, {})


def test_a_silent_node_is_given_up_as_soon_as_the_others_are_known_to_wait():
    world = training()
    set_condition(world.pods[1], "Ready", False)
    world.step()
    assert world.status.failures == []
    world.heartbeat = world.beat(state=TrainerState.INTERRUPTED)
    world.step()
    assert (world.names, world.status.reason) == (["1-0", "1-2", "2-1"], "NodeLost")


def test_a_quota_that_has_no_room_until_the_old_pod_is_gone_does_not_cost_the_others():
    world = training()
    world.quota = 3
    request_deletion(world.pods[1], world.now)
    world.step()
    assert world.wake() <= 1
    assert (world.names, world.status.reason) == (["1-0", "1-1", "1-2"], "FailedCreate")
    assert sum("deletionTimestamp" in pod["metadata"] for pod in world.all_pods.values()) == 1
    world.reap()
    world.wake()
    assert (world.names, world.status.reason) == (["1-0", "1-2", "2-1"], "Starting")


def test_refusals_do_not_lengthen_the_pause_after_a_release():
    world = training(failurePolicy={"startupTimeout": "2m"})
    world.quota = 2
    vanish(world, 1)
    world.step()
    while not world.status.gang.closed:
        assert world.wake() <= 10
    world.reap()
    assert world.wake_at - world.now <= 10


def test_agents_that_give_up_waiting_for_a_replacement_spend_no_restart():
    world = training(failurePolicy={"maxRestarts": 0})
    vanish(world, 1)
    world.step()
    world.exit(0, 1, fault=Fault(reason="PeerLost"))
    world.step()
    status = world.status
    assert (status.gang.closed, status.phase, status.counted_restarts) == (True, Phase.RESTARTING, None)


def test_the_deadline_runs_on_while_only_a_replacement_is_queued():
    world = training(activeDeadlineSeconds=100)
    vanish(world, 1)
    world.step()
    world.pods[1]["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]
    world.step()
    assert (world.status.reason, world.wake(), world.status.reason) == ("Queued", 100, "DeadlineExceeded")


def test_the_others_are_released_after_the_startup_timeout_and_all_start_again():
    world = training(failurePolicy={"startupTimeout": "10m"})
    world.step(3600)
    vanish(world, 1)
    world.step()
    set_condition(world.pods[1], "PodScheduled", False, reason="Unschedulable", message="no GPU")
    world.step()
    assert (world.status.reason, world.wake()) == ("Unschedulable", 600)
    assert world.status.message.endswith(
        "so all were released. pod " + world.created[-1]["metadata"]["name"] + ": no GPU"
    )
    world.reap()
    assert world.names == []
    world.wake()
    assert (world.start().names, world.status.phase, world.status.restarts) == (["3-0", "3-1", "3-2"], Phase.RUNNING, 1)


def test_a_replacement_that_its_node_turns_away_is_tried_again_with_back_off():
    world, pauses = training(), []
    vanish(world, 1)
    world.step()
    for _ in range(3):
        world.pods[1]["status"].update(phase="Failed", reason="UnexpectedAdmissionError")
        world.step()
        pauses.append(world.wake())
    assert pauses == [pytest.approx(0.9 * full, rel=0.12) for full in (2, 4, 8)]
    assert ([pod["metadata"]["name"][-3:] for pod in world.pods], world.status.restarts) == (["1-0", "5-1", "1-2"], 1)


def under_kueue():
    world = training()
    for pod in world.pods:
        pod["metadata"]["labels"]["kueue.x-k8s.io/managed"] = "true"
    return world


def test_under_kueue_the_replacement_waits_for_the_old_pod_to_fail():
    world = under_kueue()
    old = world.pods[1]
    request_deletion(old, world.now)
    world.step()
    assert world.names == ["1-0", "1-1", "1-2"]
    end(old, world.now, 143)
    world.step()
    assert world.names == ["1-0", "1-1", "1-2", "2-1"]


def lose_a_node_under_kueue(*finalizers):
    world = under_kueue()
    world.pods[1]["metadata"]["finalizers"] = ["kueue.x-k8s.io/managed", *finalizers]
    request_deletion(world.pods[1], world.now)
    set_condition(world.pods[1], "Ready", False)
    world.step()
    return world


def test_under_kueue_the_pod_of_a_dead_node_is_replaced_within_its_group():
    world = lose_a_node_under_kueue()
    assert world.names == ["1-0", "1-2", "2-1"]
    assert len({pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in world.pods}) == 1


def test_under_kueue_a_dead_pod_that_another_finalizer_holds_makes_a_new_group():
    world = lose_a_node_under_kueue("example.com/audit")
    assert world.status.gang.closed
    assert world.pods[0]["metadata"]["deletionTimestamp"]
    assert [pod["metadata"].get("finalizers") for pod in world.all_pods.values()] == [None, ["example.com/audit"], None]


def test_kueues_preemption_of_one_pod_is_that_of_all():
    world = under_kueue()
    set_condition(world.pods[1], "TerminationTarget", True, reason="WorkloadEvictedDueToPreempted")
    world.step()
    assert (world.status.gang.closed, world.status.reason) == (True, "Preempted")


@pytest.mark.parametrize("spec", [TASK, {**TASK, "replicas": 1}, COMMAND])
def test_a_new_failure_policy_reaches_running_pods(spec):
    world = World(spec).start()
    world.edit(failurePolicy={"stallTimeout": "7s"})
    assert {membership(pod)["failurePolicy"]["stallTimeout"] for pod in world.pods} == {"7s"}


@pytest.mark.parametrize(("stall_timeout", "bound"), [("1s", 10), ("10m", 600)])
def test_the_kubelet_probes_an_agent_once_its_port_is_open(stall_timeout, bound):
    trainer = World({**TASK, "failurePolicy": {"stallTimeout": stall_timeout}}).pods[0]["spec"]["containers"][0]
    patience = [
        trainer[key]["periodSeconds"] * trainer[key]["failureThreshold"] for key in ("livenessProbe", "startupProbe")
    ]
    assert patience == [bound, 900]
    assert "livenessProbe" not in World(COMMAND).pods[0]["spec"]["containers"][0]
