"""Pods go to the nodes that advertise their accelerator. There is no device behind what is advertised."""

import contextlib
import json
from functools import partial

import pytest

from tests.cluster.kube import WAITS, eventually, kubectl, line, needs_own_cluster, shell

TYPE, TOPOLOGY = "cloud.google.com/gke-tpu-accelerator", "cloud.google.com/gke-tpu-topology"
POOL = "cloud.google.com/gke-nodepool"
IPU, TPU = "c600.graphcore.ai/ipu", "google.com/tpu"

pytestmark = needs_own_cluster


@contextlib.contextmanager
def advertising(node, amounts, labels=None):
    """The node is also tainted, as a cloud's accelerator nodes are."""

    def offer(amounts):
        status = {"capacity": amounts, "allocatable": amounts}
        kubectl("patch", "node", node, "--subresource=status", "-p", json.dumps({"status": status}))

    def label(labels):
        kubectl("patch", "node", node, "-p", json.dumps({"metadata": {"labels": labels}}))

    taint = f"{next(iter(amounts))}=present:NoSchedule"
    offer(amounts)
    label(labels or {})
    kubectl("taint", "node", node, taint, "--overwrite")
    try:
        yield
    finally:
        kubectl("taint", "node", node, f"{taint}-")
        label(dict.fromkeys(labels or {}))
        offer(dict.fromkeys(amounts))


@pytest.mark.parametrize(
    ("node", "resource", "fields"),
    [
        ("node1", TPU, {"accelerator": "tpu", "devices": 2}),
        ("node2", IPU, {"accelerator": "ipu", "devices": 2}),
        ("node1", "amd.com/gpu", {"resources": {"limits": {"amd.com/gpu": 2}}}),
        ("node2", "nvidia.com/mig-1g.10gb", {"resources": {"limits": {"nvidia.com/mig-1g.10gb": 2}}}),
    ],
)
def test_a_pod_waits_for_a_node_with_its_accelerator_and_runs_there(start, node, resource, fields):
    job = start(shell("echo $PET_NPROC_PER_NODE workers", **fields))
    assert resource in job.until(reason="Unschedulable")["message"]
    with advertising(node, {resource: "2"}):
        job.until(phase="Succeeded")
    (pod,) = job.pods()
    assert (pod["spec"]["nodeName"], job.log(pod)) == (node, "2 workers\n")


def test_the_hosts_of_a_tpu_slice_share_a_node_pool_and_find_each_other_by_name(start):
    labels = {TYPE: "tpu-v5p-slice", TOPOLOGY: "2x2x2"}
    with advertising("node1", {TPU: "4"}, labels | {POOL: "a"}), advertising("node2", {TPU: "4"}, labels | {POOL: "b"}):
        job = start(shell(WAITS, accelerator="tpu", replicas=2, devices=4, nodeSelector={TYPE: "tpu-v5p-slice"}))
        assert "affinity" in job.until(reason="Unschedulable")["message"]
        kubectl("label", "node", "node2", f"{POOL}=a", "--overwrite")
        job.until(phase="Running")
        pods = job.pods()
        hosts = job.exec(pods[0], "echo $TPU_WORKER_HOSTNAMES").strip().split(",")
        for host, pod in zip(hosts, pods, strict=True):
            # Even where it may not send, ping names the address first.
            address = f"({pod['status']['podIP']})"
            eventually(partial(job.exec, pods[0], f"ping -c 1 -W 1 {host} 2>&1 | grep -F '{address}' || true"))
    assert sorted(pod["spec"]["nodeName"] for pod in pods) == ["node1", "node2"]
    assert [job.exec(pod, "echo $TPU_WORKER_ID") for pod in pods] == ["0\n", "1\n"]


def test_a_task_on_an_ipu_with_no_strategy_of_the_users_fails_saying_so(start, tasks):
    with advertising("node2", {IPU: "1"}):
        job = start({**line(tasks), "accelerator": "ipu", "batchSize": 8, "epochs": 1})
        status = job.until(phase="Failed")
    assert (status["restarts"], "needs a strategy registered by your image" in status["message"]) == (0, True)
