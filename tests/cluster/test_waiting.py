"""Why is it waiting?"""

import json

import pytest

from tests.cluster.kube import (
    BUSYBOX,
    WAITS,
    apply,
    eventually,
    kubectl,
    manifest,
    names,
    needs_own_cluster,
    set_gpus,
    shell,
)


def test_a_quota_that_fits_one_of_two_pods_holds_none_until_it_is_raised(start, namespace):
    def quota(pods):
        metadata = {"name": "few", "namespace": namespace}
        return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": {"pods": pods}}}

    apply(quota(1))
    job = start(shell(WAITS, replicas=2), namespace=namespace)
    job.until(lambda status: "exceeded quota: few" in status["message"], phase="Pending", reason="FailedCreate")
    eventually(job.live_pods, lambda pods: not pods)
    apply(quota(2))
    assert job.until(phase="Running")["restarts"] == 0


def test_pod_security_refuses_the_pod_until_the_namespace_allows_it(start, namespace):
    job = start(shell(WAITS, podTemplate={"spec": {"securityContext": {"runAsUser": 0}}}), namespace=namespace)
    job.until(lambda status: 'violates PodSecurity "restricted' in status["message"], reason="FailedCreate")
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=baseline", "--overwrite")
    job.until(phase="Running")
    assert job.exec(job.pods()[0], "id -u") == "0\n"


@needs_own_cluster
def test_a_missing_claim_holds_no_node_until_it_is_made(start, name, make_claim):
    job = start(shell('mkdir "$KUBETRAIN_OUTPUT"', output=f"pvc://{name}/run"))
    status = job.until(phase="Pending", reason="Unschedulable")
    assert f'persistentvolumeclaim "{name}" not found' in status["message"]
    assert "nodeName" not in job.pods()[0]["spec"]
    folder = make_claim(name, mode=0o777)
    job.until(phase="Succeeded")
    assert (folder / "run").is_dir()


def test_a_missing_config_map_is_named_in_the_kubelets_words(start, namespace):
    job = start(shell("true", source={"configMap": "code"}), namespace=namespace)
    assert 'configmap "code" not found' in job.until(phase="Pending", reason="FailedMount")["message"]
    job.kubectl("create", "configmap", "code")
    job.until(phase="Succeeded")


def test_no_such_image_shows_in_status_until_the_startup_timeout(start):
    job = start({"image": "localhost/no-such-image:1", "command": ["true"]})
    job.until(lambda status: status.get("reason") in ("ErrImagePull", "ImagePullBackOff"), phase="Pending")
    job.patch(failurePolicy={"startupTimeout": "5s"})
    status = job.until(phase="Failed", state="INTERRUPTED", reason="StartupTimeout")
    assert "localhost/no-such-image:1" in status["message"]
    eventually(job.pods, lambda pods: not pods)


def test_an_init_container_that_exits_42_is_retried_with_back_off_until_the_startup_timeout(start):
    init = {"name": "fetch", "image": BUSYBOX, "command": ["sh", "-c", "echo no data; exit 42"]}
    job = start(shell("true", podTemplate={"spec": {"initContainers": [init]}}, failurePolicy={"maxRestarts": 0}))
    status = job.until(lambda status: len(status.get("failures", [])) >= 2, reason="InitContainerFailed")
    assert "init container fetch exited with code 42: no data" in status["message"]
    assert (status["phase"], status["restarts"], status["failures"][0]["exitCode"]) == ("Pending", 0, 42)
    job.patch(failurePolicy={"startupTimeout": "2s"})
    assert "code 42" in job.until(phase="Failed", reason="StartupTimeout")["message"]


def test_half_a_gang_gives_its_gpu_back_and_starts_when_all_fit(start, gpu_node):
    set_gpus(gpu_node, 1)
    job = start(shell(WAITS, replicas=2, accelerator="gpu", failurePolicy={"startupTimeout": "5s"}))
    status = job.until(lambda status: "all were released" in status["message"], phase="Pending", reason="Unschedulable")
    assert "Insufficient nvidia.com/gpu" in status["message"]
    job.patch(failurePolicy={"startupTimeout": "5m"})
    eventually(job.live_pods, lambda pods: not pods)
    set_gpus(gpu_node, 2)
    assert job.until(phase="Running")["restarts"] == 0


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (shell("true", podTemplate={"spec": {"nodeSelectr": {}}}), 'unknown field "spec.nodeSelectr"'),
        (shell("true", volumeMounts=[{"name": "none", "mountPath": "/x"}]), 'Not found: "none"'),
        ({"image": BUSYBOX, "command": ["no-such-program"]}, '"no-such-program": executable file not found'),
        ({"task": "a:B", "epochs": 1, "params": {"blob": "x" * 200_000}}, "at most 131072 fit in a pod"),
    ],
    ids=["misspelt template", "invalid pod", "no such program", "huge spec"],
)
def test_a_bad_configuration_is_final_at_once(start, spec, words):
    status = start(spec).until(phase="Failed", state="INTERRUPTED", reason="Misconfigured")
    assert words in status["message"]
    assert status["restarts"] == 0


def test_a_spec_nested_thousands_of_levels_deep_harms_no_other_job(start, name):
    spec = {"task": "a:B", "epochs": 1, "params": {"a": "DEEP"}}
    text = json.dumps(manifest(name, spec)).replace('"DEEP"', "[" * 9000 + "]" * 9000)
    kubectl("create", "--raw", "/apis/kubetrain.dev/v1alpha1/namespaces/default/trainingjobs", "-f", "-", stdin=text)
    try:
        kubectl("wait", f"tj/{name}", "--namespace", "default", "--for=jsonpath={.status.reason}=Misconfigured")
        start(shell("true"), f"{name}-other").until(phase="Succeeded")
    finally:
        kubectl("delete", "tj", name, "--namespace", "default")


def test_kueues_gate_stops_the_clocks_and_its_preemption_costs_no_restart(start):
    """The test plays Kueue: its webhook adds the gate and the finalizer, and its controller does the rest."""

    def admit(pods):
        for name in names(pods):
            patch = {"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}, "spec": {"schedulingGates": None}}
            job.kubectl("patch", "pod", name, "--type", "merge", "-p", json.dumps(patch))

    gated = {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}
    spec = shell(WAITS, replicas=2, podTemplate=gated, failurePolicy={"maxRestarts": 0})
    job = start(spec, labels={"kueue.x-k8s.io/queue-name": "team"})
    assert "activeSince" not in job.until(phase="Pending", reason="Queued")
    first = job.pods()
    (group,) = {pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in first}
    for pod in first:
        assert pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
        assert pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"
    admit(first)
    try:
        job.until(phase="Running")
        condition = {"type": "TerminationTarget", "status": "True", "reason": "WorkloadEvictedDueToPreempted"}
        patch = json.dumps({"status": {"conditions": [{**condition, "message": "to accommodate a workload"}]}})
        job.kubectl("patch", "pod", names(first)[0], "--subresource", "status", "-p", patch)
        job.kubectl("delete", "pod", *names(first), "--wait=false")
        status = job.until(phase="Restarting", reason="Queued")
    finally:
        for name in names(first):
            job.kubectl("patch", "pod", name, "--type", "merge", "-p", '{"metadata": {"finalizers": null}}')

    (failure,) = status["failures"]
    assert failure["reason"] == "Preempted"
    assert "to accommodate a workload" in failure["message"]
    assert group not in {pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in job.live_pods()}
