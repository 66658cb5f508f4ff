"""A job under Kueue, a gang scheduler, an autoscaler and a mesh, and with an API server that stumbles."""

import asyncio
import copy
import json
import re
from dataclasses import replace

import pytest

from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.client import ApiError
from kubetrain_operator.runtime.reconcile import Reconciler
from kubetrain_operator.runtime.watch import list_all
from tests.operator.simulation import Server
from tests.operator.world import (
    COMMAND,
    SETTINGS,
    TASK,
    UID,
    World,
    job_body,
    membership,
    place,
    request_deletion,
    set_condition,
)

SCHEDULERS = {"volcano": "volcano", "kai-scheduler": "kai", "scheduler-plugins-scheduler": "coscheduling"}
WITH_GANGS = replace(SETTINGS, gang_schedulers=SCHEDULERS)


def under(scheduler, spec=COMMAND, **metadata):
    template = {"metadata": metadata, "spec": {"schedulerName": scheduler, "priorityClassName": "high"}}
    return World({**spec, "podTemplate": template}, WITH_GANGS)


def groups_of(world):
    return [each for each in world.created if each["kind"] == "PodGroup"]


@pytest.mark.parametrize("cause", ["", "DueToMaximumExecutionTimeExceeded", "DueToRequeuingLimitExceeded"])
def test_a_deactivated_workload_stays_stopped_and_says_why_and_how_to_go_on(cause):
    world = World(TASK).start()
    reason = f"WorkloadEvictedDueToDeactivated{cause}"
    set_condition(world.pods[1], "TerminationTarget", True, reason=reason, message="The workload is deactivated")
    request_deletion(world.pods[1], world.now)
    world.step()
    assert all(pod["metadata"]["deletionGracePeriodSeconds"] == 120 for pod in world.pods), "all get the time to save"
    world.reap()
    world.step(3600)
    status = world.status
    assert (status.phase, status.reason, status.restarts, world.names) == ("Suspended", "Deactivated", 0, [])
    assert status.message.endswith("The workload is deactivated. To queue it anew, set spec.suspend to false")
    world.edit(suspend=False)
    assert (world.names, world.status.phase, world.status.reason) == (["2-0", "2-1"], "Pending", "Starting")


def test_kueue_is_told_each_pods_rank():
    for replica, pod in enumerate(World(TASK).pods):
        metadata = pod["metadata"]
        assert metadata["labels"][metadata["annotations"]["kueue.x-k8s.io/pod-group-pod-index-label"]] == str(replica)


@pytest.mark.parametrize(
    ("scheduler", "metadata", "api", "spec", "marks"),
    [
        (
            "volcano",
            {"annotations": {"scheduling.volcano.sh/queue-name": "q", "volcano.sh/network-topology-highest-tier": "2"}},
            "scheduling.volcano.sh/v1beta1",
            {"queue": "q", "priorityClassName": "high", "networkTopology": {"highestTierAllowed": 2}},
            ("annotations", "scheduling.k8s.io/group-name"),
        ),
        (
            "kai-scheduler",
            {"labels": {"kai.scheduler/queue": "q"}, "annotations": {"kai.scheduler/topology": "racks"}},
            "scheduling.run.ai/v2alpha2",
            {"queue": "q", "priorityClassName": "high", "topologyConstraint": {"topology": "racks"}},
            ("annotations", "pod-group-name"),
        ),
        (
            "scheduler-plugins-scheduler",
            {},
            "scheduling.x-k8s.io/v1alpha1",
            {},
            ("labels", "scheduling.x-k8s.io/pod-group"),
        ),
    ],
    ids=SCHEDULERS.values(),
)
def test_a_gang_scheduler_gets_a_gang_of_all_before_any_pod(scheduler, metadata, api, spec, marks):
    world = under(scheduler, **metadata)
    (group,) = groups_of(world)
    assert (group["apiVersion"], group["spec"]) == (api, {"minMember": 2, **spec})
    assert [each["kind"] for each in world.created] == ["Service", "PodGroup", "Pod", "Pod"]
    assert {pod["metadata"][marks[0]][marks[1]] for pod in world.pods} == {group["metadata"]["name"]}
    skips = world.pods[0]["metadata"]["annotations"].get("kai.scheduler/skip-podgrouper")
    assert skips == ("true" if scheduler == "kai-scheduler" else None)


def test_kais_group_is_in_the_pods_node_pool_and_in_the_queue_of_their_project():
    (group,) = groups_of(under("kai-scheduler", labels={"project": "vision", "kai.scheduler/node-pool": "h100"}))
    assert (group["spec"]["queue"], group["metadata"]["labels"]["kai.scheduler/node-pool"]) == ("vision-h100", "h100")


def test_the_pod_group_follows_the_jobs_size_and_goes_when_its_pods_have():
    world = under("volcano").start()
    world.edit(replicas=3)
    assert not world.deleted_pod_groups, "the old pods still run"
    world.reap()
    first, second = groups_of(world)
    assert (second["spec"]["minMember"], world.deleted_pod_groups) == (3, [first["metadata"]["name"]])
    world.start()
    for replica in range(3):
        world.exit(replica, 0)
    world.step()
    assert (world.status.phase, world.deleted_pod_groups[1:]) == ("Succeeded", [second["metadata"]["name"]])


def test_a_replacement_joins_the_same_pod_group():
    world = under("volcano", TASK).start()
    del world.all_pods[world.pods[1]["metadata"]["name"]]
    world.step()
    assert world.names == ["1-0", "2-1"]
    assert len({pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] for pod in world.pods}) == 1


def test_a_pod_group_of_the_users_own_is_kept():
    world = under("volcano", annotations={"scheduling.k8s.io/group-name": "mine"})
    assert (groups_of(world), world.pods[0]["metadata"]["annotations"]["scheduling.k8s.io/group-name"]) == ([], "mine")


@pytest.mark.parametrize(
    ("timeout", "queue", "seconds"),
    [(None, None, 180), ("10m", None, 600), (None, "kueue", None), (None, "volcano", None), ("10m", "kueue", 600)],
)
def test_half_a_gang_waits_for_nodes_that_arrive_late(timeout, queue, seconds):
    spec = {**COMMAND, "failurePolicy": {"schedulingTimeout": timeout}}
    world = under("volcano", spec) if queue == "volcano" else World(spec)
    for pod in world.pods if queue == "kueue" else ():
        pod["metadata"]["labels"]["kueue.x-k8s.io/managed"] = "true"
    place(world.pods[0], world.now)
    world.step((seconds or 86400) - 1)
    assert not world.status.gang.closed
    world.step(1)
    assert world.status.gang.closed == bool(seconds)


def test_pods_ask_not_to_be_consolidated_unless_the_job_says_otherwise():
    template = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "false"}}}
    usual, own = (
        World({**TASK, **more}).pods[0]["metadata"]["annotations"] for more in ({}, {"podTemplate": template})
    )
    assert (usual["karpenter.sh/do-not-disrupt"], own["karpenter.sh/do-not-disrupt"]) == ("true", "false")
    assert usual["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


@pytest.mark.parametrize(
    ("metadata", "label"),
    [
        ({}, "false"),
        ({"labels": {"sidecar.istio.io/inject": "true"}}, "true"),
        ({"annotations": {"sidecar.istio.io/inject": "true"}}, None),  # Istio would go by a label, if there were one.
    ],
)
def test_pods_stay_out_of_istios_mesh_unless_the_job_asks_for_it(metadata, label):
    labels = World({**TASK, "podTemplate": {"metadata": metadata}}).pods[0]["metadata"]["labels"]
    assert (labels.get("sidecar.istio.io/inject"), "istio.io/dataplane-mode" in labels) == (label, not metadata)


def test_a_tpu_scripts_agent_leaves_torch_xlas_ports_free():
    settings = replace(SETTINGS, network_policy_peers=[{"podSelector": {}}])
    world = World({"script": "train.py", "replicas": 2, "accelerator": "tpu", "devices": 4}, settings).start()
    assert "8476" not in str(world.created)
    trainer = world.pods[1]["spec"]["containers"][0]
    port = trainer["ports"][0]["containerPort"]
    assert trainer["livenessProbe"]["httpGet"]["port"] == membership(world.pods[1])["leaderPort"] == port
    assert f'"port": {port}' in world.pods[0]["metadata"]["annotations"]["kubetrain.dev/assignment"]


def test_the_replacement_of_an_older_releases_pod_has_no_secret_and_stays_in_the_mesh():
    world = World(TASK).start()
    del world.body["status"]["gang"]["revision"], world.all_pods[world.pods[1]["metadata"]["name"]]
    world.created.clear()
    world.step()
    (pod,) = world.created
    assert not re.search("secret|istio", json.dumps(pod))


async def play(server, client, seconds):
    cache = Cache(lambda uid: None)
    await list_all(client, cache, SETTINGS)
    reconciler = Reconciler(client, cache, SETTINGS, lambda *_: None, lambda: server.now)
    for _ in range(seconds):
        await reconciler.reconcile(UID)
        server.now += 1


class Stumbling:
    """Fails the create of the 60th pod, so many times."""

    def __init__(self, server, error, times, is_made):
        self.server, self.error, self.times, self.is_made, self.writes = server, error, times, is_made, []

    async def request(self, method, path, body=None, /, **query):
        self.writes += [method] * (method in ("POST", "DELETE") and "/pods" in path)
        fails = method == "POST" and body["metadata"]["name"].endswith("-59") and self.times
        if fails and not self.is_made:
            self.times -= 1
            raise self.error
        answer = copy.deepcopy(self.server.answer(method, path, copy.deepcopy(body)))
        if fails:
            raise self.error
        return answer


@pytest.mark.parametrize(
    ("error", "times", "is_made"),
    [
        (ApiError(409, 'Operation cannot be fulfilled on resourcequotas "gpus": the object has been modified'), 1, 0),
        (ApiError(500, "etcdserver: leader changed"), 1, False),
        (ApiError(500, "etcdserver: request timed out"), 1, True),
        (ApiError(500, 'Internal error occurred: failed calling webhook "x"'), 3, False),
        (ApiError(429, "too many requests"), 2, False),
    ],
)
def test_a_409_or_a_500_on_pod_60_of_64_retries_that_pod(error, times, is_made):
    server = Server(job_body({**COMMAND, "replicas": 64}), lambda: None)
    client = Stumbling(server, error, times, is_made)
    asyncio.run(play(server, client, 12))
    assert (len(server.pods), client.writes) == (64, ["POST"] * (64 + (0 if is_made else times)))
    assert (server.job["status"]["gang"]["generation"], server.job["status"]["reason"]) == (1, "Starting")


def test_a_create_that_keeps_failing_is_tried_less_and_less_often():
    server = Server(job_body({**COMMAND, "replicas": 64}), lambda: None)
    client = Stumbling(server, ApiError(500, 'failed calling webhook "x"'), 10**6, False)
    asyncio.run(play(server, client, 120))
    assert 59 + 5 <= len(client.writes) <= 59 + 10
