"""Suspending, resizing, deadlines, and why a job died."""

import json
from datetime import datetime

import pytest

from tests.cluster.kube import WAITS, apply, eventually, kubectl, names, set_gpus, shell


def seconds(text):
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def test_suspend_frees_the_pods_and_resume_says_running_again(start):
    job = start(shell(WAITS, replicas=2))
    job.until(phase="Running")
    job.patch(suspend=True)
    job.kubectl("wait", "--for=condition=Suspended", f"tj/{job.name}", "--timeout=100s")
    assert job.live_pods() == []
    assert job.status["state"] == "INTERRUPTED"
    job.patch(suspend=False)
    status = job.until(phase="Running", state="RUNNING")
    assert [condition["type"] for condition in status["conditions"] if condition["status"] == "True"] == ["Running"]
    assert status["restarts"] == 0
    expected = ["Starting", "Running", "Suspending", "Suspended", "Starting", "Running"]
    eventually(job.event_reasons, lambda reasons: reasons == expected)


def test_scaling_lets_the_old_pods_finish_stopping_before_it_starts_the_new_ones(start):
    job = start(shell(f"trap 'touch /tmp/told' TERM; touch /tmp/listening; {WAITS}", replicas=2))
    job.until(phase="Running")
    for pod in (old := job.pods()):  # A pod runs a moment before its command does, and would then stop at once.
        job.exec(pod, "until [ -e /tmp/listening ]; do sleep 0.2; done")
    job.kubectl("scale", "tj", job.name, "--replicas=3")
    job.until(phase="Restarting", reason="Resizing")
    for pod in old:
        job.exec(pod, "until [ -e /tmp/told ]; do sleep 0.2; done")
        assert set(names(job.pods())) <= set(names(old))
        job.finish(pod)  # Exit code 0 after SIGTERM is not success.
    assert job.until(phase="Running", replicas=3)["restarts"] == 0
    assert job.exec(job.live_pods()[2], "echo $PET_NODE_RANK of $PET_NNODES") == "2 of 3\n"


@pytest.mark.serial
def test_a_deadline_of_30_s_and_a_ttl_of_5_s_fire_on_time_with_no_other_event(start):
    job = start(shell("sleep inf", activeDeadlineSeconds=30, ttlSecondsAfterFinished=5))
    began = seconds(job.until(phase="Running")["activeSince"])
    ended = seconds(job.until(phase="Failed", reason="DeadlineExceeded")["completionTime"])
    job.kubectl("wait", "--for=delete", f"tj/{job.name}", "--timeout=100s")
    assert 30 - 0.01 <= ended - began < 33
    assert 5 <= datetime.now().timestamp() - ended < 15
    eventually(job.pods, lambda pods: not pods)


def test_a_job_that_fails_for_good_while_one_pod_sleeps_frees_its_gpus_and_keeps_the_log(start, gpu_node):
    set_gpus(gpu_node, 2)
    job = start(shell(WAITS, replicas=2, accelerator="gpu", failurePolicy={"maxRestarts": 0}))
    job.until(phase="Running")
    failing = job.pods()[1]
    job.finish(failing, code=7)

    status = job.until(phase="Failed", state="INTERRUPTED", reason="WorkerError")
    (failure,) = status["failures"]
    assert (failure["rank"], failure["pod"], failure["node"], failure["exitCode"]) == (
        1,
        *names([failing]),
        gpu_node,
        7,
    )
    assert "exited with code 7: told to exit" in job.kubectl("describe", "tj", job.name)
    start(shell("true", accelerator="gpu", devices=2)).until(phase="Succeeded")  # It needs both GPUs.
    assert job.live_pods() == []
    assert job.log(failing) == "told to exit\n"

    job.patch(replicas=3, failurePolicy={"maxRestarts": 5})
    # `job.until` would give up at once, as the job has ended.
    status = eventually(lambda: job.status, lambda status: status["observedGeneration"] == 2)
    assert status["phase"] == "Failed"
    assert job.live_pods() == []


def test_deletion_eviction_and_preemption_restart_a_job_without_spending_max_restarts(start, name, gpu_node):
    set_gpus(gpu_node, 2)
    job = start(shell(f"trap 'exit 0' TERM; {WAITS}", replicas=2, accelerator="gpu", failurePolicy={"maxRestarts": 0}))
    job.until(phase="Running")

    job.kubectl("delete", "pod", names(job.live_pods())[0], "--wait=false")
    job.until(phase="Running", restarts=1)

    victim = job.live_pods()[1]
    job.evict(victim)
    job.until(phase="Running", restarts=2)

    apply({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": 1000})
    try:
        urgent = shell("true", accelerator="gpu", podTemplate={"spec": {"priorityClassName": name}})
        start(urgent).until(phase="Succeeded")
    finally:
        kubectl("delete", "priorityclass", name)
    status = job.until(phase="Running", restarts=3)
    assert [failure["reason"] for failure in status["failures"]] == ["PodDeleted", "Evicted", "Preempted"]
    assert status["failures"][1]["pod"] == victim["metadata"]["name"]


def test_running_out_of_memory_says_what_to_raise(start):
    hog = "sleep 1; dd if=/dev/zero of=/dev/null bs=200M count=1; code=$?; sleep 1; exit $code"
    job = start(shell(hog, resources={"limits": {"memory": "32Mi"}}, failurePolicy={"maxRestarts": 0}))
    status = job.until(phase="Failed", reason="OOMKilled")
    assert "Raise resources.limits.memory" in status["message"]
    assert status["failures"][0]["exitCode"] == 137


@pytest.mark.parametrize(
    "writer", ["head -c 100000 /dev/urandom", "yes '[' | head -c 100000", """echo '{"job": "x", "metrics": 5}'"""]
)
def test_a_hostile_termination_message_is_only_text(start, writer):
    job = start(shell(f"{writer} > /dev/termination-log; exit 1", failurePolicy={"maxRestarts": 0}))
    status = job.until(phase="Failed", reason="WorkerError")
    assert len(json.dumps(status, ensure_ascii=False).encode()) < 20_000
