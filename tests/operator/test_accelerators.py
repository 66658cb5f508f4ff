"""The pods of jobs on other accelerators than whole NVIDIA GPUs."""

import json

import pytest

from kubetrain.api.errors import FieldError
from kubetrain.api.names import ASSIGNMENT_ANNOTATION
from kubetrain.api.status import Gang
from kubetrain_operator.builders.pod import build_pod
from kubetrain_operator.model.job import TrainingJob
from tests.operator.world import COMMAND, SETTINGS, TASK, job_body

TYPE, TOPOLOGY = "cloud.google.com/gke-tpu-accelerator", "cloud.google.com/gke-tpu-topology"


def pods_for(spec):
    job = TrainingJob.parse(job_body(spec))
    gang = Gang(generation=1, replicas=job.spec.replicas, fingerprint="")
    return [build_pod(job, gang, replica, "image", SETTINGS) for replica in range(gang.replicas)]


def variables_of(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def limits(**amounts):
    return {"resources": {"limits": amounts}}


@pytest.mark.parametrize(
    ("fields", "resource", "amount", "kind", "workers"),
    [
        ({"accelerator": "tpu", "devices": 4}, "google.com/tpu", 4, "tpu", 4),
        (limits(**{"google.com/tpu": 8}), "google.com/tpu", 8, "tpu", 8),
        ({"accelerator": "IPU", "devices": 2}, "c600.graphcore.ai/ipu", 2, "ipu", 2),
        (limits(**{"amd.com/gpu": "2"}), "amd.com/gpu", 2, "gpu", 2),
        ({"accelerator": "gpu", "resources": {"requests": {"amd.com/cpx_nps4": 3}}}, "amd.com/cpx_nps4", 3, "gpu", 3),
        (limits(**{"nvidia.com/mig-1g.10gb": 2, "nvidia.com/gpu": 0}), "nvidia.com/mig-1g.10gb", 2, "gpu", 2),
        (limits(**{"nvidia.com/gpu.shared": 2}), "nvidia.com/gpu.shared", 2, "gpu", 1),
    ],
)
def test_a_pod_asks_for_its_devices_alone_and_has_a_worker_for_each(fields, resource, amount, kind, workers):
    pod = pods_for({**TASK, **fields})[0]
    asked = {name: int(each) for name, each in pod["spec"]["containers"][0]["resources"]["limits"].items() if each}
    told = json.loads(pod["metadata"]["annotations"][ASSIGNMENT_ANNOTATION])["spec"]
    assert (asked, told["accelerator"], told["devices"]) == ({resource: amount}, kind, workers)
    assert resource in [each["key"] for each in pod["spec"]["tolerations"]]
    assert variables_of(pods_for({**COMMAND, **fields})[0])["PET_NPROC_PER_NODE"] == str(workers)


def test_a_network_card_is_no_gpu():
    pod = pods_for({**TASK, **limits(**{"nvidia.com/hostdev": 2})})[0]
    assert json.loads(pod["metadata"]["annotations"][ASSIGNMENT_ANNOTATION])["spec"]["accelerator"] == "cpu"


def tpu(replicas, devices, selector):
    return {**TASK, "accelerator": "tpu", "replicas": replicas, "devices": devices, "nodeSelector": selector}


def test_the_hosts_of_a_tpu_slice_know_their_number_and_each_others_names():
    pods = pods_for(tpu(4, 4, {TYPE: "tpu-v6e-slice"}))
    names = ",".join("{hostname}.{subdomain}".format(**pod["spec"]) for pod in pods)
    found = [[variables_of(pod)[name] for name in ("TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES")] for pod in pods]
    assert found == [[str(number), names] for number in range(4)]


@pytest.mark.parametrize(
    ("replicas", "devices", "selector", "topology"),
    [
        (1, 1, {TYPE: "tpu-v5-lite-podslice"}, "1x1"),
        (1, 8, {TYPE: "tpu-v6e-slice"}, "2x4"),
        (4, 4, {TYPE: "tpu-v6e-slice"}, "4x4"),
        (4, 4, {TYPE: "tpu-v5p-slice"}, "2x2x4"),
        (32, 4, {TYPE: "tpu-v4-podslice", TOPOLOGY: "4x4x8"}, "4x4x8"),
        (2, 4, {}, None),
    ],
)
def test_the_topology_follows_from_the_chips_and_several_hosts_share_a_pool(replicas, devices, selector, topology):
    pod = pods_for(tpu(replicas, devices, selector))[0]["spec"]
    assert pod["nodeSelector"] == selector | ({TOPOLOGY: topology} if topology else {})
    assert ("affinity" in pod) == bool(topology and replicas > 1)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (tpu(2, 4, {TOPOLOGY: "4x4"}), "4x4 has 16 chip.*make 8"),
        (tpu(1, 4, {TOPOLOGY: "square"}), "Write a shape such as 2x4"),
        (tpu(3, 4, {TYPE: "tpu-v6e-slice"}), "12 chip.*no slice of tpu-v6e-slice"),
        ({**TASK, **limits(**{"amd.com/gpu": 1, "nvidia.com/gpu": 1})}, "both amd.com/gpu and nvidia.com/gpu"),
        ({**TASK, "accelerator": "tpu", **limits(**{"amd.com/gpu": 1})}, "1 of amd.com/gpu, but .* 1 tpu"),
        ({**TASK, "devices": 1, **limits(**{"amd.com/gpu": 4})}, "make them agree"),
    ],
)
def test_devices_that_cannot_be_had_are_refused(spec, words):
    with pytest.raises(FieldError, match=words):
        pods_for(spec)
