"""What a platform team does to the operator, and what the operator may do."""

import signal

import pytest

from tests.cluster.kube import (
    CHART,
    HACK,
    OPERATOR_NAMESPACE,
    REPO,
    WAITS,
    Refused,
    eventually,
    helm,
    holder,
    kubectl,
    leader,
    line,
    names,
    needs_own_cluster,
    run,
    shell,
    uids,
)
from tests.cluster.processes import first_process

OPERATOR = f"system:serviceaccount:{OPERATOR_NAMESPACE}:kubetrain"


def may(user, *request):
    try:
        return kubectl("auth", "can-i", "--as", user, *request).strip() == "yes"
    except Refused as answer:
        if "error" in str(answer).lower():
            raise
        return False


@pytest.mark.parametrize(
    "request_",
    [
        "get secrets",
        "list secrets",
        "get configmaps",
        "create pods --subresource=exec",
        "get pods --subresource=exec",
        "create serviceaccounts --subresource=token",
        "update trainingjobs",
    ],
)
def test_the_operator_may_not(request_):
    assert may(OPERATOR, "create", "pods", "--namespace", "default")
    assert not may(OPERATOR, *request_.split(), "--namespace", "default")


def test_a_namespaces_editors_write_jobs_but_not_their_status_and_its_viewers_only_read(namespace):
    where = ("--namespace", namespace)
    for role in ("edit", "view"):
        kubectl("create", "rolebinding", role, "--clusterrole", role, "--user", f"{role}-user", *where)
    eventually(lambda: may("edit-user", "create", "trainingjobs", *where) and may("view-user", "list", "tj", *where))
    assert may("edit-user", "patch", "trainingjobs", "--subresource=scale", *where)
    assert not may("edit-user", "update", "trainingjobs", "--subresource=status", *where)
    assert not may("view-user", "create", "trainingjobs", *where)


def test_a_job_in_the_operators_own_namespace_gets_no_pod(start):
    job = start(shell("true", serviceAccountName="kubetrain"), namespace=OPERATOR_NAMESPACE)
    assert "the operator's own namespace" in job.until(phase="Failed", reason="Misconfigured")["message"]
    assert job.pods() == []


@needs_own_cluster
@pytest.mark.serial
def test_a_job_trains_on_while_the_leader_is_killed_the_api_server_restarts_and_the_chart_is_upgraded(
    start, name, tasks
):
    spec = {**line(tasks), "params": {"pause": 0.5}, "iterations": 1000, "replicas": 2}
    job = start({**spec, "output": f"pvc://runs/{name}"})
    job.until_iteration(1)
    pods = job.pods()

    def status_moves_again():
        job.until_iteration(job.status["progress"]["iteration"] + 2)

    assert first_process(leader()).send(signal.SIGKILL)
    status_moves_again()
    run(HACK, "restart-apiserver")
    status_moves_again()
    before = names([leader()])
    helm("upgrade", "kubetrain", CHART, "--reuse-values", "--set", "networkPolicy.enabled=true", "--wait")
    try:
        eventually(lambda: holder() not in (None, *before))
        status_moves_again()
        newer = start(shell("true"))
        newer.until(phase="Succeeded")
        (policy,) = newer.children("networkpolicies")
        operator_pods = policy["spec"]["ingress"][1]["from"][0]["podSelector"]["matchLabels"]
        assert leader()["metadata"]["labels"].items() >= operator_pods.items()
    finally:
        helm("rollback", "kubetrain", "--wait")

    for pod in pods:
        job.exec(pod, "touch /tmp/hurry")
    status = job.until(phase="Succeeded")
    assert (status["restarts"], status["progress"]["iteration"]) == (0, 1000)
    assert uids(job.pods()) == uids(pods)


@pytest.mark.serial
def test_uninstalling_leaves_jobs_running_and_a_namespaced_install_goes_away_with_its_namespace(start, namespace):
    outside = start(shell(WAITS, replicas=2))
    outside.until(phase="Running")
    pods, values = outside.pods(), helm("get", "values", "kubetrain", "-o", "json")

    helm("uninstall", "kubetrain", "--wait")
    try:
        confined = ("--set", f"watchNamespaces={{{namespace}}},crd.install=false,replicas=1")
        helm("install", "team", CHART, "--values", "-", *confined, "--wait", namespace=namespace, stdin=values)
        start(shell(WAITS), namespace=namespace).until(phase="Running")
        account = f"system:serviceaccount:{namespace}:team-kubetrain"
        assert may(account, "list", "pods", "--namespace", namespace)
        assert not may(account, "list", "pods", "--namespace", "default")
        kubectl("delete", "namespace", namespace, "--wait=false")
    finally:
        helm("install", "kubetrain", CHART, "--values", "-", "--wait", stdin=values)
    kubectl("wait", "--for=delete", f"namespace/{namespace}", "--timeout=180s")

    for pod in pods:
        outside.finish(pod)
    assert outside.until(phase="Succeeded")["restarts"] == 0
    assert uids(outside.pods()) == uids(pods)


def test_the_api_server_accepts_install_yaml():
    kubectl("apply", "--dry-run=server", "--server-side", "--force-conflicts", "-f", REPO / "manifests/install.yaml")
