"""Jobs with `minReplicas` or `spares`, and the nodes that a job keeps off."""

import pytest

from kubetrain.api.heartbeat import Fault, Ledger, Lineup, Progress
from tests.operator.world import COMMAND, TASK, World, end, membership, request_deletion, run, set_condition

ELASTIC = TASK | {"replicas": 4, "minReplicas": 2}
ECC = Fault(reason="DeviceFailed", rank=1, iteration=7, message="uncorrectable ECC error")


def start(world, *replicas, node=None):
    """On a node of its own, unless one is named."""
    for replica in replicas or range(len(world.pods)):
        run(pod := world.pods[replica], world.now)
        pod["spec"]["nodeName"] = node or f"node-{'-'.join(pod['metadata']['name'].split('-')[-2:])}"
    world.step()
    return world


def trains(world, training, leader=0, standing_by=(), **fields):
    lineup = Lineup(leader=leader, training=training, standing_by=list(standing_by))
    world.heartbeat = world.beat(state="RUNNING", progress=Progress(iteration=5), lineup=lineup, **fields)
    world.step()


def finds_no_node(pod):
    set_condition(pod, "PodScheduled", False, reason="Unschedulable", message="no room")


def leaders(pod):
    return [each["replica"] for each in membership(pod).get("leaders", [])]


def kept_off(pod):
    terms = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return [[each["values"] for each in term["matchFields"]] for term in terms["nodeSelectorTerms"]]


def avoided(world):
    return {each.name: each.reason for each in world.status.avoided_nodes}


def test_an_elastic_job_starts_with_its_fewest_pods_and_says_what_holds_up_the_others():
    world = start(World(ELASTIC), 1)
    assert world.status.start_time is None
    for pod in world.pods[::2]:
        finds_no_node(pod)
    trains(start(world, 3), training=2, leader=1)
    world.step(3600)
    status = world.status
    assert (status.phase, status.reason, status.columns.pods, status.replicas) == ("Running", "Unschedulable", "2/4", 2)
    assert world.names == ["1-0", "1-1", "1-2", "1-3"]
    assert (leaders(world.pods[3]), membership(world.pods[1])["roster"]) == ([1, 3], [0, 1, 0, 1])


def test_with_too_few_nodes_an_elastic_job_lets_go_of_those_that_it_has():
    world = start(World(ELASTIC), 1)
    world.step(181)
    assert world.status.gang.closed


def test_a_quota_for_some_of_its_pods_is_enough():
    world = World(ELASTIC | {"suspend": True})
    world.quota = 3
    world.edit(suspend=False)
    trains(start(world), training=3)
    assert (world.status.phase, world.status.reason, len(world.pods)) == ("Running", "FailedCreate", 3)
    world.quota = 4
    world.step(10)
    assert world.names == ["1-0", "1-1", "1-2", "1-3"]


def test_candidates_are_on_different_nodes_and_a_new_pod_comes_last():
    world = start(start(World(ELASTIC | {"replicas": 5}), 0, 1, node="a"), 2, 3, 4, node="b")
    assert leaders(world.pods[4]) == [0, 1, 2]
    assert "roster" not in membership(world.pods[4])
    request_deletion(world.pods[0], world.now)
    world.step()
    start(world, 0, node="c")
    assert (leaders(world.pods[4]), membership(world.pods[1])["roster"]) == ([1, 2, 0], [2, 1, 1, 1, 1])


def test_it_goes_on_without_a_lost_pod_for_as_long_as_it_has_enough():
    world = start(World(ELASTIC))
    trains(world, training=4)
    del world.all_pods[world.pods[0]["metadata"]["name"]]
    world.step()
    trains(world, training=3, leader=1)
    world.step(3600)
    assert (world.status.phase, world.status.restarts, world.status.counted_restarts) == ("Running", 1, None)
    for pod in world.pods[2:]:
        request_deletion(pod, world.now)
    world.step()
    assert (world.status.phase, world.status.gang.state.name) == ("Restarting", "REPLACING")


def test_scaling_keeps_the_pods_that_stay():
    world = start(World(ELASTIC))
    world.edit(replicas=2)
    world.reap()
    assert (world.names, membership(world.pods[0])["replicas"]) == (["1-0", "1-1"], 2)
    world.edit(replicas=3)
    assert (world.names, world.status.restarts) == (["1-0", "1-1", "3-2"], 0)
    assert membership(start(world, 2).pods[0])["roster"] == [1, 1, 3]


def test_a_spare_is_made_anew_and_its_loss_is_no_restart():
    world = start(World(TASK | {"spares": 1}))
    trains(world, training=2, standing_by=[2])
    assert (world.status.columns.pods, world.status.spares, membership(world.pods[0])["replicas"]) == ("2/2+1", 1, 2)
    request_deletion(world.pods[2], world.now)
    world.step()
    assert (world.status.phase, world.status.restarts, world.status.spares) == ("Running", 0, 0)
    assert "2-2" in world.names


def test_a_spare_that_cannot_meet_the_others_costs_no_restart():
    world = start(World(TASK | {"spares": 1, "failurePolicy": {"maxRestarts": 0}}))
    trains(world, training=2, absent=[2])
    world.exit(2, 1, fault=Fault(reason="PeerLost"))
    world.step()
    world.step(5)
    assert (world.status.phase, world.status.restarts, "2-2" in world.names) == ("Running", 0, True)


def test_a_pod_that_comes_late_costs_no_write_to_those_that_only_follow():
    world = start(World(ELASTIC | {"replicas": 8}), *range(7))
    trains(world, training=7, absent=[7])
    world.step(60)
    before = [dict(pod["metadata"]["annotations"]) for pod in world.pods]
    start(world, 7).step(2)
    assert [at for at, pod in enumerate(world.pods) if pod["metadata"]["annotations"] != before[at]] == [0, 1, 2, 3, 7]


def test_a_pod_that_took_no_part_does_not_hold_up_the_end():
    world = start(World(ELASTIC))
    for replica in range(3):
        world.exit(replica, 0, state="FINISHED", progress=Progress(iteration=9), absent=[3])
    world.step()
    assert world.status.phase == "Succeeded"


def test_under_kueue_min_replicas_is_refused_with_the_reason_and_spares_are_of_the_group():
    queued = {"labels": {"kueue.x-k8s.io/queue-name": "q"}}
    by_default = World(ELASTIC)
    by_default.pods[0]["metadata"]["labels"]["kueue.x-k8s.io/managed"] = "true"
    by_default.step()
    for world in (World(ELASTIC, **queued), by_default):
        assert (world.status.reason, "Kueue admits a fixed number" in world.status.message) == ("Misconfigured", True)
    annotations = World(TASK | {"spares": 1}, **queued).pods[0]["metadata"]["annotations"]
    assert annotations["kueue.x-k8s.io/pod-group-total-count"] == "3"


@pytest.mark.parametrize(("lost", "names"), [(2, ["1-0", "1-1", "2-2"]), (0, ["2-0", "2-1", "2-2"])])
def test_an_elastic_command_keeps_its_other_pods_unless_it_loses_the_one_that_they_meet_at(lost, names):
    world = start(World(COMMAND | {"replicas": 3, "minReplicas": 2}))
    variables = {each["name"]: each.get("value") for each in world.pods[0]["spec"]["containers"][0]["env"]}
    assert (variables["PET_NNODES"], variables["PET_RDZV_BACKEND"]) == ("2:3", "c10d")
    request_deletion(world.pods[lost], world.now)
    world.step()
    world.step(2)
    world.reap()
    assert world.names == names


def test_a_node_that_nobody_reaches_is_given_up_at_once_and_avoided_until_kubernetes_knows():
    world = start(World(TASK))
    world.unreachable = frozenset([world.pods[1]["metadata"]["uid"]])
    world.step()
    assert (world.status.failures[-1].reason, world.names) == ("NodeLost", ["1-0", "2-1"])
    assert kept_off(world.pods[1]) == [[["node-1-1"]]]
    finds_no_node(world.pods[1])
    world.step(45)
    assert (world.names, avoided(world), "affinity" in world.pods[1]["spec"]) == (["1-0", "3-1"], {}, False)


def test_an_elastic_jobs_new_pod_keeps_off_a_node_that_kubernetes_has_only_just_missed():
    world = start(World(ELASTIC))
    set_condition(world.pods[3], "Ready", False)
    trains(world, 3, absent=[3])
    assert (avoided(world), kept_off(world.pods[-1])) == ({"node-1-3": "NodeLost"}, [[["node-1-3"]]])


def test_a_failed_device_does_not_count_and_its_pod_is_replaced_off_its_node_for_a_day():
    pools = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [each]}]} for each in "ab"]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": pools}}}
    world = start(World(TASK | {"podTemplate": {"spec": {"affinity": affinity}}}))
    world.exit(1, 1, fault=ECC)
    world.step()
    status = world.status
    assert (status.restarts, status.counted_restarts, avoided(world)) == (1, None, {"node-1-1": "DeviceFailed"})
    assert (kept_off(world.pods[1]), world.names) == ([[["node-1-1"]]] * 2, ["1-0", "1-1", "2-1"])
    start(world, 1).step(24 * 3600)
    assert avoided(world) == {}


def test_a_commands_log_can_name_a_failed_device_too():
    world = start(World(COMMAND))
    world.exit(1, 1, log="RuntimeError: CUDA error: uncorrectable ECC error encountered")
    world.step()
    assert (world.status.counted_restarts, avoided(world)) == (None, {"node-1-1": "DeviceFailed"})


@pytest.mark.parametrize(
    "iterations", [[7] * 9, range(9), [None] * 9], ids=["in one place", "anywhere", "at the start"]
)
def test_a_program_that_fails_like_a_device_everywhere_does_not_tour_the_cluster(iterations):
    world = start(World(TASK))
    for iteration in iterations:
        if world.status.phase != "Failed":
            world.exit(1, 1, fault=Fault(reason="DeviceFailed", rank=1, iteration=iteration))
            world.step()
            world.step(60)
            start(world, 1) if world.status.phase != "Failed" else None
    assert (world.status.phase, world.status.counted_restarts) == ("Failed", 3)
    assert len(avoided(world)) == (0 if iterations[0] == 7 else 2)


def suspecting():
    world = start(World(TASK))
    world.exit(1, 1, fault=Fault(reason="WorkerError", rank=1, suspects_node=True))
    world.step()
    world.step(3)
    assert (world.status.counted_restarts, avoided(world)) == (1, {"node-1-1": "WorkerError"})
    assert (kept_off(world.pods[1]), world.pods[0]["metadata"]["name"][-3:]) == ([[["node-1-1"]]], "1-0")
    return world


def test_a_suspected_node_is_cleared_if_the_fault_follows_the_pod():
    world = start(suspecting(), 1)
    again = Fault(reason="WorkerError", rank=1, replica=1, time=world.now + 1)
    world.heartbeat = world.beat(ledger=Ledger(restarts=1, counted=1, faults=[again]))
    world.step(1)
    assert (avoided(world), membership(world.pods[1])["keepsNodes"]) == ({}, True)


def test_a_suspected_node_is_taken_again_if_there_is_no_other():
    world = suspecting()
    finds_no_node(world.pods[1])
    world.step()
    assert "It keeps off node-1-1" in world.status.message
    world.step(20)
    assert (avoided(world), "affinity" in world.pods[1]["spec"]) == ({}, False)


def test_under_kueue_all_pods_start_anew_to_keep_off_a_node():
    world = World(TASK)
    for pod in world.pods:
        pod["metadata"]["labels"]["kueue.x-k8s.io/managed"] = "true"
    start(world).exit(1, 1, fault=ECC)
    world.step()
    end(world.pods[0], world.now, 143)
    world.step(2)
    assert [kept_off(pod) for pod in world.pods] == [[[["node-1-1"]]]] * 2


def test_a_suspend_forgets_the_nodes():
    world = start(World(TASK))
    world.exit(1, 1, fault=ECC)
    world.step()
    world.edit(suspend=True)
    assert avoided(world) == {}


def test_a_fault_that_would_recur_is_final_with_restarts_left():
    world = start(World(TASK))
    world.exit(1, 1, fault=Fault(reason="GPUOutOfMemory", message="Lower microBatchSize from 4", recurs=True))
    world.step()
    world.step(3)
    assert (world.status.phase, world.status.message) == ("Failed", "Lower microBatchSize from 4")
