"""The objects that a job becomes."""

import copy
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubetrain.api.assignment import Assignment
from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError
from kubetrain.api.status import Gang
from kubetrain_operator.builders.network import build_service
from kubetrain_operator.builders.pod import build_pod
from kubetrain_operator.model.job import TrainingJob
from tests.operator.world import COMMAND, SETTINGS, TASK, World, job_body

GANG = Gang(generation=1, replicas=2, fingerprint="", revision=1)


def pod_for(spec, settings=SETTINGS, **metadata):
    return build_pod(TrainingJob.parse(job_body(spec, **metadata)), GANG, 1, "image", settings)


def trainer_for(spec):
    return pod_for(spec)["spec"]["containers"][0]


def template(**pod):
    return {**TASK, "podTemplate": {"spec": pod}}


def mounted_at(pod, path):
    (name,) = [mount["name"] for mount in pod["spec"]["containers"][0]["volumeMounts"] if mount["mountPath"] == path]
    (volume,) = [volume for volume in pod["spec"]["volumes"] if volume["name"] == name]
    return volume


@pytest.mark.parametrize("name", ["a", "7", "a.b.c", "x" * 63, "1" * 63, "x" * 43 + "-" + "y" * 19])
def test_any_job_name_gives_dns_labels(name):
    job = TrainingJob.parse(job_body({**TASK, "replicas": 1024}, name=name))
    pod = build_pod(job, Gang(generation=9_999_999, replicas=1024, fingerprint="", revision=1), 1023, "image", SETTINGS)
    assert pod["spec"]["subdomain"] == build_service(job)["metadata"]["name"]
    for label in (pod["metadata"]["name"], pod["spec"]["hostname"], pod["spec"]["subdomain"]):
        assert re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", label)


def test_the_agent_is_told_its_replica_and_the_spec_but_no_variable():
    pod = pod_for({**TASK, "params": {"a": "$(HOME)"}, "env": [{"name": "TOKEN", "value": "hunter2"}]})
    text = pod["metadata"]["annotations"]["kubetrain.dev/assignment"]
    assignment = decode(Assignment, json.loads(text))
    assert (assignment.job, assignment.replica, assignment.spec.params) == ("job-uid", 1, {"a": "$(HOME)"})
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("fields", "gpus"),
    [
        ({"devices": 4}, None),
        ({"accelerator": "GPU"}, 1),
        ({"accelerator": "gpu", "devices": 8, "resources": {"limits": {"memory": "1Gi"}}}, 8),
        ({"resources": {"requests": {"nvidia.com/gpu": "2"}}}, 2),
    ],
)
def test_a_gpu_job_asks_for_gpus_and_tolerates_their_nodes(fields, gpus):
    pod = pod_for({**TASK, **fields})["spec"]
    assert pod["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus
    assert any(toleration["key"] == "nvidia.com/gpu" for toleration in pod["tolerations"]) == bool(gpus)


def test_dev_shm_is_memory_unless_the_user_brought_one():
    assert mounted_at(pod_for(TASK), "/dev/shm")["emptyDir"] == {"medium": "Memory"}
    own = {"name": "own", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}
    mounts = [{"name": "own", "mountPath": "/dev/shm"}]
    assert mounted_at(pod_for({**TASK, "volumes": [own], "volumeMounts": mounts}), "/dev/shm") == own
    in_template = template(volumes=[own], containers=[{"name": "trainer", "volumeMounts": mounts}])
    assert mounted_at(pod_for(in_template), "/dev/shm") == own


def test_each_claim_is_one_volume_however_often_it_is_named():
    own = {"name": "own", "persistentVolumeClaim": {"claimName": "runs"}}
    pod = pod_for({**TASK, "initFrom": "pvc://runs/earlier", "volumes": [own]})
    assert [volume for volume in pod["spec"]["volumes"] if "persistentVolumeClaim" in volume] == [own]
    assert mounted_at(pod, "/kubetrain/claims/runs") == own


@pytest.mark.parametrize(
    ("limit", "devices", "threads"), [(2, 1, "2"), ("2", 2, "1"), ("6500m", 2, "3"), (0.5, 1, "1"), (None, 1, None)]
)
def test_a_commands_threads_follow_its_cpu_limit(limit, devices, threads):
    trainer = trainer_for({**COMMAND, "devices": devices, "resources": {"limits": {"cpu": limit}}})
    assert {variable["name"]: variable["value"] for variable in trainer["env"]}.get("OMP_NUM_THREADS") == threads


def test_a_command_can_name_a_variable_of_env_from():
    trainer = trainer_for({**COMMAND, "command": ["echo", "$(TOKEN)$x"], "envFrom": [{"secretRef": {"name": "a"}}]})
    assert trainer["command"][-1] == "$(TOKEN)$$x"


@pytest.mark.parametrize("context", [{"privileged": True}, {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"]}}])
def test_no_default_contradicts_the_rights_that_a_template_asks_for(context):
    trainer = trainer_for(template(containers=[{"name": "trainer", "securityContext": context}]))
    assert trainer["securityContext"] == context


def test_scheduler_settings_and_labels_pass_through_but_ours_cannot_be_overwritten():
    theirs = {"name": "other", "namespace": "kube-system", "finalizers": ["x"], "ownerReferences": []}
    spec = template(schedulerName="volcano", priorityClassName="high")
    spec["podTemplate"]["metadata"] = {**theirs, "labels": {"env": "prod", "kubetrain.dev/job": "other"}}
    pod = pod_for(spec, labels={"kai.scheduler/queue": "a", "app.kubernetes.io/instance": "argo"})
    assert (pod["spec"]["schedulerName"], pod["spec"]["priorityClassName"]) == ("volcano", "high")
    labels = pod["metadata"]["labels"]
    assert (labels["env"], labels["kai.scheduler/queue"], labels["kubetrain.dev/job"]) == ("prod", "a", "job")
    assert "app.kubernetes.io/instance" not in labels
    assert all(pod["metadata"].get(key) != value for key, value in theirs.items())


def test_the_charts_pull_secrets_come_with_either_of_the_charts_images():
    chart = replace(SETTINGS, trainer_pull_secrets=[{"name": "chart"}])
    assert pod_for(TASK, chart)["spec"]["imagePullSecrets"] == [{"name": "chart"}]
    own = {**TASK, "image": "mine", "imagePullSecrets": [{"name": "mine"}]}  # The runtime's image is the chart's.
    assert pod_for(own, chart)["spec"]["imagePullSecrets"] == [{"name": "chart"}, {"name": "mine"}]


GIT = {"git": {"url": "https://example.com/code", "secretName": "token"}}


def stored(location):
    return {"archive": {"location": location, "sha256": "0" * 64}}


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ({**TASK, "source": {"configMap": "code"}}, []),
        ({**TASK, "image": "mine", "source": {"configMap": "code"}}, ["kubetrain-runtime"]),
        (template(containers=[{"name": "trainer", "image": "mine"}]), ["kubetrain-runtime"]),
        (template(containers=[{"name": "trainer", "command": ["mine"]}]), ["kubetrain-runtime"]),
        ({**TASK, "source": GIT}, ["kubetrain-runtime"]),
        ({**TASK, "source": stored("pvc://code/a.tar.gz")}, ["kubetrain-runtime"]),
        ({**template(initContainers=[{"name": "own"}]), "pip": ["x"]}, ["kubetrain-runtime", "own", "kubetrain-pip"]),
    ],
)
def test_a_pod_has_only_the_init_containers_that_it_needs(spec, names):
    assert [container["name"] for container in pod_for(spec)["spec"].get("initContainers", [])] == names


@pytest.mark.parametrize(
    ("location", "variables", "paths", "has_env_from"),
    [
        ("pvc://code/a.tar.gz", {"AWS_PROFILE": None, "PYTHONPATH": None}, {"/kubetrain/claims/code"}, False),
        ("s3://code/a.tar.gz", {"AWS_PROFILE": "a", "PYTHONPATH": "/opt/kubetrain/python"}, {"/aws"}, True),
    ],
)
def test_the_container_that_fetches_an_archive_gets_credentials_only_for_a_bucket(
    location, variables, paths, has_env_from
):
    fields = {
        "env": [{"name": "AWS_PROFILE", "value": "a"}, {"name": "PYTHONPATH", "value": "/app"}],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "volumes": [{"name": "aws", "secret": {"secretName": "aws"}}],
        "volumeMounts": [{"name": "aws", "mountPath": "/aws"}],
    }
    (fetching,) = pod_for({**TASK, **fields, "source": stored(location)})["spec"]["initContainers"]
    given = {each["name"]: each["value"] for each in fetching["env"]}
    assert {name: given.get(name) for name in variables} == variables
    assert {each["mountPath"] for each in fetching["volumeMounts"]} & {"/aws", "/kubetrain/claims/code"} == paths
    assert ("envFrom" in fetching) == has_env_from


def test_a_users_own_port_can_be_named_metrics():
    ports = [{"name": "metrics", "containerPort": 9000}]
    assert trainer_for(template(containers=[{"name": "trainer", "ports": ports}]))["ports"] == ports


def test_a_repositorys_secret_reaches_no_container_that_runs_the_users_code():
    pod = pod_for({**TASK, "source": GIT, "pip": ["."]})["spec"]
    of_git, of_the_job = [volume["name"] for volume in pod["volumes"] if "secret" in volume]
    containers = pod["initContainers"] + pod["containers"]
    for secret, reader in ((of_git, "kubetrain-runtime"), (of_the_job, "trainer")):
        mounting = [each for each in containers if any(mount["name"] == secret for mount in each["volumeMounts"])]
        assert [each["name"] for each in mounting] == [reader]
    assert all(each["securityContext"]["readOnlyRootFilesystem"] for each in containers)


def test_a_network_policy_admits_the_jobs_own_pods_and_its_readers_to_the_agents_port_only():
    readers = [{"namespaceSelector": {"matchLabels": {"a": "b"}}}]
    _, policy, _, *pods = World(TASK, replace(SETTINGS, network_policy_peers=readers)).created
    own = {"podSelector": {"matchLabels": {"kubetrain.dev/job": "job"}}}
    ingress = [{"from": [own]}, {"from": readers, "ports": [{"protocol": "TCP", "port": 8476}]}]
    assert policy["spec"] == {**own, "policyTypes": ["Ingress"], "ingress": ingress}
    assert [pod["metadata"]["labels"]["kubetrain.dev/job"] for pod in pods] == ["job", "job"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({**TASK, "podTemplate": {"containers": []}}, "spec.podTemplate.containers: no such field"),
        (template(restartPolicy="Always"), "spec.podTemplate.spec.restartPolicy: .*failurePolicy"),
        (template(containers=[{"image": "x"}]), r"spec.podTemplate.spec.containers\[0\]: the field name is missing"),
        ({**TASK, "env": [{"A": "b"}]}, r"spec.env\[0\]: the field name is missing"),
        ({**TASK, "accelerator": "cpu", "resources": {"limits": {"nvidia.com/gpu": 1}}}, "make them agree"),
        ({**TASK, "devices": 2, "resources": {"limits": {"nvidia.com/gpu": 8}}}, "asks for 8 .* ask for 2"),
    ],
)
def test_pod_fields_that_cannot_work_are_refused_by_name(spec, words):
    with pytest.raises(FieldError, match=words):
        pod_for(spec)


KEYS = st.sampled_from(
    """metadata spec labels annotations containers initContainers env volumes volumeMounts mountPath name resources
    limits cpu securityContext tolerations persistentVolumeClaim workingDir command nodeSelector""".split()  # noqa: SIM905
)
JUNK = st.recursive(
    st.sampled_from([None, 0, True, "trainer", "/kubetrain/work"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=1000, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([TASK, COMMAND, {**TASK, "image": "mine", "pip": ["x"]}]),
    JUNK,
    st.dictionaries(KEYS, JUNK, max_size=2),
    st.dictionaries(KEYS, JUNK, max_size=2),
)
def test_any_template_gives_a_pod_or_a_refusal_and_is_left_unchanged(base, metadata, pod, trainer):
    written = {"metadata": metadata or {}, "spec": {"containers": [{**trainer, "name": "trainer"}], **pod}}
    before = copy.deepcopy(written)
    world = World({**base, "source": {"configMap": "code"}, "podTemplate": written})
    assert len(world.all_pods) == 2 or world.status.reason == "Misconfigured"
    assert written == before
