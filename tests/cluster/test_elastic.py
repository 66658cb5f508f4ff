"""Jobs that go on without a pod or a node."""

import itertools
import json
import time

import pytest

from benchmarks.chaos_faults import workers_in
from benchmarks.cluster_runs import RUNS, diary, new_session
from tests.cluster.kube import (
    HACK,
    ONE_THREAD,
    evenly_over_nodes,
    eventually,
    line,
    names,
    needs_own_cluster,
    no_operator,
    plug_pulled,
    prometheus,
    run,
    uids,
)

SAME_BITS = {"deterministic": True, "microBatchSize": 4, "gradientClip": {"value": 0.5}}


def trains_on(job, ranks):
    """Until so many ranks, and no more, have written to their diaries. That needs no operator."""

    def writers():
        since = time.time()
        eventually(lambda: sum(each.time > since for each in diary(job.name, 0)) >= 3)
        return sum(any(each.time > since for each in diary(job.name, rank)) for rank in range(4))

    eventually(writers, lambda count: count == ranks)


@needs_own_cluster
@pytest.mark.serial
def test_a_deterministic_job_shrinks_and_grows_and_ends_with_the_file_of_one_process():
    witness = [{"type": "ours:Witness", "options": {"isUntimed": True}}]
    with new_session("elastic") as session:
        spread = {"spec": evenly_over_nodes("kubetrain.dev/job", f"{session.name}-job")}
        fields = {"strategy": "fsdp", "checkpoint": {"trigger": "1000 hours"}, "extensions": witness, **SAME_BITS}
        job = session.start("job", 0.1, replicas=4, minReplicas=2, podTemplate=spread, **fields)
        status = job.until(state="RUNNING", replicas=4)
        pods, output = job.live_pods(), RUNS / job.name / "output"
        of_leader = pods[status["gang"]["leaders"][0]]["spec"]["nodeName"]

        # Two pods against two, and both sides reach the output.
        with no_operator():
            run(HACK, "cut", of_leader)
            try:
                trains_on(job, 2)
                since = time.time()
                eventually(lambda: diary(job.name, 0)[-1].time > since + 5)  # The loser tries every three seconds.
                assert len({each.pod for each in diary(job.name, 0) if each.time > since}) == 1
            finally:
                run(HACK, "mend", of_leader)
            trains_on(job, 4)
        assert [len(json.loads(each.read_text())) for each in sorted((output / ".sides").iterdir())][-3:] == [4, 2, 4]
        job.until_iteration(diary(job.name, 0)[-1].iteration)
        assert uids(job.live_pods()) == uids(pods)

        with plug_pulled(of_leader):
            trains_on(job, 2)
            status = job.until(lambda now: now["restarts"], replicas=2)
            assert (status["restartsByReason"], status["failures"][-1]["node"]) == ({"NodeLost": 1}, of_leader)
        trains_on(job, 4)
        job.until(replicas=4)

        pods = [pod for pod in job.live_pods() if workers_in(pod)]
        job.kubectl("scale", "tj", job.name, "--replicas=3")
        trains_on(job, 3)
        assert uids([pod for pod in job.live_pods() if workers_in(pod)])[:3] == uids(pods)[:3]
        (RUNS / job.name / "enough").touch()
        status = job.until(phase="Succeeded")
        assert status.get("countedRestarts") is None

        redone = [one.iteration + 1 - other.iteration for one, other in itertools.pairwise(diary(job.name, 0))]
        assert max(redone) <= 1
        alone = session.start("alone", 0, iterations=status["progress"]["iteration"], **SAME_BITS)
        alone.until(phase="Succeeded")
        assert (output / "model.safetensors").read_bytes() == (
            RUNS / alone.name / "output/model.safetensors"
        ).read_bytes()


@needs_own_cluster
def test_a_spare_takes_a_deleted_pods_place_and_a_new_spare_is_made():
    with new_session("spare") as session:
        job = session.start("job", 0.1, replicas=2, spares=1, strategy="fsdp")
        job.until(state="RUNNING", spares=1)
        # Not the leader: while the others choose a new one, its replacement may come back and take the place itself.
        stays, lost = [pod for pod in job.live_pods() if workers_in(pod)]
        (spare,) = [pod for pod in job.live_pods() if not workers_in(pod)]
        job.kubectl("delete", "pod", *names([lost]))
        eventually(lambda: workers_in(spare))
        status = job.until(
            lambda now: "resumed" in now.get("failures", [{}])[-1], state="RUNNING", spares=1, restarts=1
        )
        assert (status["columns"]["pods"], status["failures"][0]["reason"]) == ("2/2+1", "PodDeleted")
        assert {*uids([pod for pod in job.live_pods() if workers_in(pod)])} == {*uids([stays, spare])}


@needs_own_cluster
@pytest.mark.parametrize(
    ("error", "reason", "counted"),
    [("CUDA error: uncorrectable ECC error encountered", "DeviceFailed", None), ("a strange error", "WorkerError", 3)],
)
def test_a_task_that_fails_only_on_one_node_finishes_on_the_other(start, name, tasks, error, reason, counted):
    spec = {**line(tasks), "task": "tasks:OnABadNode", "params": {"node": "node2", "error": error}, "replicas": 2}
    job = start({**spec, "iterations": 30, "podTemplate": {"spec": evenly_over_nodes("kubetrain.dev/job", name)}})
    status = job.until(phase="Succeeded")
    assert [(each["name"], each["reason"]) for each in status["avoidedNodes"]] == [("node2", reason)]
    assert (status.get("countedRestarts"), status["failures"][-1]["resumed"]["source"]) == (counted, "Rescue")
    assert sorted(pod["spec"]["nodeName"] for pod in job.pods()) == ["node1", "node1", "node2"]
    eventually(lambda: prometheus(f'kubetrain_job_avoided_node{{trainingjob="{name}", node="node2"}}'))


def test_an_elastic_command_goes_on_in_its_other_pods(start, tasks):
    command = ["python3", "-m", "torch.distributed.run", "--rdzv-conf=last_call_timeout=2"]
    spec = {"command": [*command, "tasks.py", "for ever"], "source": tasks, "env": ONE_THREAD}
    job = start({**spec, "replicas": 2, "minReplicas": 1, "terminationGracePeriodSeconds": 5})
    job.until(phase="Running", replicas=2)
    first, second = job.live_pods()
    eventually(lambda: job.log(first), lambda log: log.rstrip().endswith("sum 3"))
    job.kubectl("delete", "pod", *names([second]))
    before = job.log(first).count("sum 3")
    eventually(lambda: job.log(first).count("sum 3") > before)
    assert (uids(job.live_pods())[0], job.status.get("countedRestarts")) == (*uids([first]), None)
