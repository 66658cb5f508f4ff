"""What other clusters have and this one lacks, played on the real API server."""

import json
import re

import pytest

from tests.cluster.kube import (
    WAITS,
    Refused,
    apply,
    eventually,
    get,
    kubectl,
    line,
    names,
    needs_own_cluster,
    on_separate_nodes,
    shell,
    uids,
)

FIRST_ID = 1000660000


def allow_everything(namespace):
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=privileged", "--overwrite")


def test_a_deactivated_workload_suspends_the_job_until_its_user_says_otherwise(start):
    job = start(shell(WAITS, replicas=2))
    job.until(phase="Running")
    first = job.pods()
    reason = "WorkloadEvictedDueToDeactivatedDueToMaximumExecutionTimeExceeded"
    condition = {"type": "TerminationTarget", "status": "True", "reason": reason, "message": "exceeding the time"}
    patch = json.dumps({"status": {"conditions": [condition]}})
    job.kubectl("patch", "pod", names(first)[0], "--subresource", "status", "-p", patch)
    status = job.until(phase="Suspended", reason="Deactivated", restarts=0)
    assert "exceeding the time" in status["message"]
    assert get("tj", job.name)["spec"]["suspend"]
    job.patch(suspend=False)
    job.until(phase="Running")
    assert not set(uids(first)) & set(uids(job.live_pods()))


def test_a_deleted_service_is_restored(start):
    job = start(shell(WAITS))
    job.until(phase="Running")
    (first,), pods = job.children("services"), job.pods()
    job.kubectl("delete", "service", first["metadata"]["name"])
    (second,) = eventually(lambda: job.children("services"))
    assert (second["spec"]["selector"], uids(job.pods())) == (first["spec"]["selector"], uids(pods))


def test_a_quota_that_the_jobs_own_secret_and_service_fill_holds_up_no_later_pod(start, namespace):
    kubectl("create", "quota", "q", "--hard=secrets=1,services=1", "-n", namespace)
    eventually(lambda: get("resourcequota", "q", "-n", namespace).get("status", {}).get("used"))
    job = start({"task": "a:B", "epochs": 1, "nodeSelector": {"no": "node"}}, namespace=namespace)
    job.until(reason="Unschedulable")
    job.patch(replicas=2)
    eventually(job.live_pods, lambda pods: len(pods) == 2)


def test_a_pod_group_is_made_for_each_size_and_removed_with_its_pods(start, name):
    """The scheduler is played by a pod template that names a node."""
    spec = {"type": "object", "properties": {"minMember": {"type": "integer", "minimum": 1}}}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    group, plural = "scheduling.x-k8s.io", "podgroups.scheduling.x-k8s.io"
    if kubectl("get", "crd", plural, "--ignore-not-found"):
        pytest.skip("this cluster has the coscheduling plugin")
    kind = {"group": group, "scope": "Namespaced", "names": {"kind": "PodGroup", "plural": "podgroups"}}
    kind["versions"] = [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}]
    metadata = {"name": plural, "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}}
    apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": metadata,
            "spec": kind,
        }
    )
    try:
        kubectl("wait", f"crd/{plural}", "--for=condition=Established")
        pod = {"schedulerName": "scheduler-plugins-scheduler", "nodeName": names(get("nodes")["items"])[-1]}
        job = start(shell(WAITS, replicas=2, podTemplate={"spec": pod}))
        for replicas in (2, 1):
            job.patch(replicas=replicas)
            job.until(phase="Running", replicas=replicas, reason=None)
            (found,) = eventually(lambda: job.children(plural), lambda all, n=replicas: [n] == sizes(all))
            labels = eventually(job.live_pods)[0]["metadata"]["labels"]
            assert labels["scheduling.x-k8s.io/pod-group"] == found["metadata"]["name"]
        job.patch(suspend=True)
        eventually(lambda: job.children(plural), lambda left: not left)
    finally:
        kubectl("delete", "crd", plural, "--wait=false")


def sizes(groups):
    return [each["spec"]["minMember"] for each in groups]


def test_a_job_takes_its_gpus_from_a_resource_claim(start, name):
    if "resource.k8s.io/v1" not in kubectl("api-versions").split():
        pytest.skip("needs Kubernetes 1.34")
    pod = {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": name}]}
    job = start(shell(WAITS, resources={"claims": [{"name": "gpus"}]}, podTemplate={"spec": pod}))
    assert f'no ResourceClaimTemplate "{name}"' in job.until(reason="FailedCreate")["message"]
    requests = [{"name": "gpus", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 2}}]
    template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name}}
    apply(template | {"spec": {"spec": {"devices": {"requests": requests}}}})
    try:
        trainer = eventually(job.pods)[0]["spec"]["containers"][0]
        assert (job.status["claimedGpus"], trainer["resources"]) == (2, {"claims": [{"name": "gpus"}]})
        assert {"name": "PET_NPROC_PER_NODE", "value": "2"} in trainer["env"]
    finally:
        kubectl("delete", "resourceclaimtemplate", name)


def test_where_a_policy_allows_one_range_of_ids_a_null_user_is_admitted(start, name, namespace):
    """OpenShift's `restricted-v2` refuses ids outside the namespace's range, and fills in those that are left out."""
    contexts = "([object.spec] + object.spec.containers + object.spec.?initContainers.orValue([]))"
    rule = " && ".join(
        f"(!has(c.securityContext.{key}) || c.securityContext.{key} >= {FIRST_ID})" for key in ("runAsUser", "fsGroup")
    )
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    check = {"expression": f"{contexts}.all(c, {rule})", "message": "runAsUser: must be in the namespace's range"}
    here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    policy = {"matchConstraints": {"resourceRules": [pods]}, "validations": [check]}
    binding = {"policyName": name, "validationActions": ["Deny"], "matchResources": here}
    allow_everything(namespace)
    apply(
        head | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )

    def is_in_force():
        usual = json.dumps({"spec": {"securityContext": {"runAsUser": 1}}})
        try:
            kubectl("run", "x", "--image=x", "-n", namespace, "--dry-run=server", f"--overrides={usual}")
        except Refused as refusal:
            return "namespace's range" in str(refusal)

    try:
        eventually(is_in_force)
        refused = start(shell("true"), namespace=namespace)
        assert "namespace's range" in refused.until(reason="FailedCreate")["message"]
        spec = {"task": "a:B", "epochs": 1, "image": "mine", "pip": ["x"]}
        spec["podTemplate"] = {"spec": {"securityContext": {"runAsUser": None}, "nodeSelector": {"no": "node"}}}
        admitted = start(spec, namespace=namespace, verb="create")
        assert len(eventually(admitted.pods)[0]["spec"]["initContainers"]) == 2
    finally:
        kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", name)


@needs_own_cluster
def test_it_trains_on_the_nodes_own_network_where_their_names_stand_for_loopback(start, name, namespace):
    allow_everything(namespace)
    pod = on_separate_nodes(name)["spec"] | {"hostNetwork": True}
    pod["hostAliases"] = [{"ip": "127.0.0.1", "hostnames": names(get("nodes")["items"])}]
    pod["securityContext"] = {"runAsUser": FIRST_ID, "runAsGroup": 0, "fsGroup": FIRST_ID}  # As OpenShift would.
    spec = {"task": "kubetrain.examples.digits:Digits", "iterations": 5, "replicas": 2, "podTemplate": {"spec": pod}}
    job = start(spec, namespace=namespace)
    status = job.until(phase="Succeeded", restarts=0)
    eventually(job.live_pods, lambda pods: not pods)
    for each in job.pods():  # Any of them may be the only one left when an operator looks.
        last_word = json.loads(each["status"]["containerStatuses"][0]["state"]["terminated"]["message"])
        assert (last_word["progress"]["iteration"], last_word["metrics"]) == (5, job.status["metrics"])
    assert any("The pods ask for no CPUs" in each for each in status["warnings"])
    assert status["goodput"]["redoneSeconds"] == 0


def test_a_worker_that_the_memory_limit_kills_is_named_so_with_its_hint(start, tasks):
    job = start(
        {**line(tasks), "epochs": 10**6, "params": {"pause": 0.1}, "resources": {"limits": {"memory": "800Mi"}}}
    )
    job.until_iteration(1)
    job.exec(job.pods()[0], "touch /tmp/hog")
    (failure,) = job.until(restarts=1)["failures"]
    assert failure["reason"] == "OOMKilled"
    assert "Raise resources.limits.memory" in failure["message"]


STRANGER = """
import json, os, socket, sys, urllib.request
address, store = sys.argv[1], int(sys.argv[2])
beat = json.load(urllib.request.urlopen(f"http://{address}:8476/heartbeat"))
with socket.create_connection((address, 8476), 30) as agent:
    body = json.dumps({"job": beat["job"], "generation": beat["generation"], "replica": 1, "challenge": "x"})
    agent.sendall(f"POST /join HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n{body}".encode())
    answer = agent.recv(4096).decode()
    agent.sendall(answer.partition("Kubetrain-Proof: ")[2][:64].encode() + b"\\n")
    print("agent:", answer.split()[1], agent.recv(1))
with socket.create_connection((address, store), 30) as connection:
    print("store:", connection.recv(1))
"""


def test_a_pod_outside_the_job_that_holds_all_that_its_ports_serve_is_refused(start, tasks):
    job = start({**line(tasks), "epochs": 10**6, "replicas": 2})
    job.until_iteration(1)
    leader = job.pods()[0]
    sockets = job.exec(leader, "cat /proc/net/tcp")
    own = "".join(f"{int(part):02X}" for part in reversed(leader["status"]["podIP"].split(".")))
    on_loopback = set(re.findall(r" 0100007F:(\w{4}) 0+:0+ 0A", sockets))
    (store,) = on_loopback & set(re.findall(rf" {own}:(\w{{4}}) 0+:0+ 0A", sockets))
    stranger = start({"command": ["python", "-c", STRANGER, leader["status"]["podIP"], str(int(store, 16))]})
    stranger.until(phase="Succeeded")
    assert stranger.log(stranger.pods()[0]).splitlines() == ["agent: 401 b''", "store: b''"]
    assert job.until_iteration(job.status["progress"]["iteration"] + 10)["restarts"] == 0
