"""Real training, on real pods."""

import json
import subprocess
from pydoc_data.topics import topics

import pytest
import torch
import yaml
from safetensors.torch import load

from tests.cluster.conftest import starting_jobs
from tests.cluster.kube import (
    BUSYBOX,
    ONE_THREAD,
    OWN_CLUSTER,
    REPO,
    eventually,
    kubectl,
    line,
    needs_own_cluster,
    on_separate_nodes,
    prometheus,
    read_from_claim,
    set_gpus,
)


def example(name, **changes):
    return {**yaml.safe_load((REPO / f"manifests/examples/{name}.yaml").read_text())["spec"], **changes}


def test_digits_learns_on_two_pods_on_two_nodes_and_status_follows_it(start, name):
    # More epochs than the example has, so that even a fast machine is seen at work.
    spec = example("digits", epochs=60, output=f"pvc://runs/{name}", env=ONE_THREAD)
    job = start({**spec, "podTemplate": on_separate_nodes(name)})
    command = ["kubectl", "get", "tj", name, "--namespace", "default", "--watch", "-o", 'jsonpath={.status}{"\\n"}']
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            job.until(phase="Succeeded")
            job.kubectl("wait", "--for=condition=Complete", f"tj/{name}")
            history = []
            while not history or history[-1]["phase"] != "Succeeded":
                history += [json.loads(line) for line in [watch.stdout.readline()] if line.strip()]
        finally:
            watch.terminate()

    assert list(dict.fromkeys(status["state"] for status in history)) == ["INITIALIZING", "RUNNING", "FINISHED"]
    running = [status for status in history if status["state"] == "RUNNING" and "metrics" in status]
    iterations = [status["progress"]["iteration"] for status in running]
    assert iterations == sorted(iterations)
    assert len(set(iterations)) >= 2
    assert len({status["metrics"]["loss"] for status in running}) >= 2
    final = history[-1]
    assert float(final["metrics"]["val_accuracy"]) >= 0.95
    assert final["columns"]["iteration"] == "1380/1380"
    assert (final["restarts"], final.get("warnings")) == (0, None)
    assert final["goodput"]["trainingSeconds"] > 0
    assert sum(final["goodput"].values()) == pytest.approx(final["activeSeconds"], abs=0.5)
    assert len({pod["spec"]["nodeName"] for pod in job.pods()}) == 2
    if OWN_CLUSTER:
        labels = f'namespace="default",trainingjob="{name}"'
        assert prometheus(f'last_over_time(kubetrain_metric{{name="loss",{labels},pod=~"{name}.*"}}[10m])')
        from_operator = f'kubetrain_metric{{name="loss",{labels},pod=~"kubetrain-.*"}}'
        assert eventually(lambda: prometheus(from_operator)) == [float(final["metrics"]["loss"])]
        assert prometheus(f'kubetrain_iterations_total{{{labels},pod=~"kubetrain-.*"}}') == [1380]
        assert prometheus(f'kubetrain_job_state{{state="FINISHED",{labels}}}') == [1]


def test_the_gpt_example_trains_fully_sharded_on_two_pods(start, name, tmp_path):
    (tmp_path / "text").write_text("".join(topics.values())[:60_000], encoding="utf-8")  # Python's own manual.
    kubectl("create", "configmap", name, "--namespace", "default", f"--from-file={tmp_path}")
    try:
        spec = example("gpt", iterations=40, output=f"pvc://runs/{name}", source={"configMap": name}, env=ONE_THREAD)
        assert (spec["strategy"], spec["replicas"]) == ("ddp_fully_sharded", 2)
        status = start({**spec, "params": {"layers": 2, "width": 32, "text": "text"}}).until(phase="Succeeded")
    finally:
        kubectl("delete", "configmap", name, "--namespace", "default")
    (log,) = read_from_claim(start, f"{name}/log.jsonl")
    assert float(status["metrics"]["val_loss"]) < json.loads(log.splitlines()[0])["loss"] - 0.5
    assert status["restarts"] == 0


def test_suspended_resumed_and_scaled_from_2_to_3_pods_ends_as_the_unbroken_run(start, name, tasks):
    run = {**line(tasks), "batchSize": 24, "microBatchSize": 4, "iterations": 250}
    unbroken = start({**run, "output": f"pvc://runs/{name}/unbroken"})
    job = start({**run, "params": {"pause": 0.1}, "replicas": 2, "output": f"pvc://runs/{name}/broken"})

    job.until_iteration(5)
    job.patch(suspend=True)
    suspended = job.until(phase="Suspended", state="INTERRUPTED")
    stopped_at = suspended["progress"]["iteration"]
    assert str(stopped_at) in suspended["checkpoint"].rpartition("/")[2]
    assert job.live_pods() == []

    job.patch(suspend=False)
    job.until_iteration(stopped_at + 5)
    job.kubectl("scale", "tj", job.name, "--replicas=3")
    assert job.until(phase="Running", replicas=3)["progress"]["iteration"] < 250
    for pod in job.live_pods():
        job.exec(pod, "touch /tmp/hurry")
    assert job.until(phase="Succeeded")["restarts"] == 0
    unbroken.until(phase="Succeeded")

    files = ("unbroken/model.safetensors", "broken/model.safetensors", "broken/log.jsonl")
    expected, actual, log = read_from_claim(start, *(f"{name}/{file}" for file in files))
    torch.testing.assert_close(load(actual), load(expected), atol=1e-5, rtol=0)
    assert [json.loads(line)["iteration"] for line in log.splitlines()] == list(range(1, 251))


def test_the_others_wait_for_a_replica_0_that_starts_30_s_late(start, tasks):
    late = {"name": "late", "image": BUSYBOX, "command": ["sh", "-c", "case $HOSTNAME in *-0) sleep 30;; esac"]}
    spec = {**line(tasks), "iterations": 3, "replicas": 2}
    job = start({**spec, "podTemplate": {"spec": {"initContainers": [late]}}})
    assert job.until(replicas=1)["phase"] == "Pending"
    status = job.until(phase="Succeeded")
    assert (status["restarts"], status.get("failures")) == (0, None)
    assert "it has no spec.output" in status["warnings"][0]


def test_a_poisoned_iteration_spends_the_restarts_once_each_and_is_named_with_its_rank(start, tasks):
    spec = {**line(tasks), "task": "tasks:Poisoned", "shuffle": False, "batchSize": 24, "iterations": 50, "replicas": 2}
    job = start({**spec, "failurePolicy": {"maxRestarts": 2}})
    status = job.until(phase="Failed", state="INTERRUPTED", reason="WorkerError")
    assert status["restarts"] == 2
    assert [(f["rank"], f["exitCode"], f["iteration"]) for f in status["failures"]] == [(1, 1, 10)] * 3
    assert "at iteration 10: " in status["message"].splitlines()[0]
    assert "ValueError: the last sample is cursed" in status["message"].splitlines()[0]
    assert "in compute_loss" in status["message"]
    assert "the last sample is cursed" in job.log(status["failures"][-1]["pod"])


def test_200_mb_pass_through_dev_shm_and_threads_follow_the_cpu_limit(start, tasks):
    spec = {"task": "tasks:LargeBatches", "source": tasks, "batchSize": 4, "iterations": 1, "loaderWorkers": 1}
    job = start({**spec, "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "1"}}})
    metrics = job.until(phase="Succeeded")["metrics"]
    assert (float(metrics["shared_megabytes"]), float(metrics["threads"])) == (200, 1)


def test_a_bare_torchrun_joins_the_other_pod(start, tasks):
    job = start({"command": ["torchrun", "tasks.py"], "source": tasks, "replicas": 2})
    assert job.until(phase="Succeeded", state="FINISHED")["restarts"] == 0
    assert ["sum 3" in job.log(pod) for pod in job.pods()] == [True, True]


def test_a_gpu_job_waits_for_a_node_with_gpus_and_then_fails_as_there_is_no_device(start, gpu_node):
    job = start({"task": "kubetrain.examples.digits:Digits", "accelerator": "gpu", "devices": 2, "epochs": 1})
    assert "Insufficient nvidia.com/gpu" in job.until(phase="Pending", reason="Unschedulable")["message"]
    set_gpus(gpu_node, 2)
    status = job.until(phase="Failed", state="INTERRUPTED", reason="Misconfigured")
    assert "finds no CUDA device" in status["message"]
    assert status["failures"][0]["node"] == gpu_node


@needs_own_cluster
def test_a_claim_that_only_root_can_write_says_what_to_set(start, name, make_claim):
    make_claim(name, mode=0o755)
    job = start({"task": "kubetrain.examples.digits:Digits", "epochs": 1, "output": f"pvc://{name}/run"})
    message = job.until(phase="Failed", reason="Misconfigured")["message"]
    assert "Permission denied" in message
    assert "fsGroup or runAsUser" in message


BAD_INPUT = {
    "strategy": ({"strategy": "dpp"}, ["dpp", "ddp", "single_device"]),
    "import": ({"task": "nowhere:Task"}, ["nowhere"]),
    "parameter": ({"params": {"paws": 1}}, ["paws", "pause"]),
}


@pytest.fixture(scope="module")
def bad_jobs(tasks):
    with starting_jobs() as start:
        good = {**line(tasks), "epochs": 1}
        yield {case: start({**good, **change}) for case, (change, _) in BAD_INPUT.items()}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_what_only_the_pod_can_check_fails_at_once_with_the_cause(bad_jobs, case):
    status = bad_jobs[case].until(phase="Failed", state="INTERRUPTED", reason="Misconfigured", restarts=0)
    for word in BAD_INPUT[case][1]:
        assert word in status["message"]
