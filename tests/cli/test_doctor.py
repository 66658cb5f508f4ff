"""What `kubetrain doctor` makes of nodes and profiles that the test cluster does not have."""

import json

import pytest

from kubetrain.cli.doctor.checks import check_gpus, pod_of
from kubetrain.cli.doctor.trial import trial_spec
from kubetrain.client.jobs import JobState
from tests.operator.world import job_body

NVIDIA, AMD = "nvidia.com/gpu", "amd.com/gpu"


def node(resource=None, driver=""):
    labels = {"nvidia.com/cuda.driver-version.major": driver}
    return {"metadata": {"labels": labels}, "status": {"allocatable": {resource: "8"} if resource else {}}}


def trial_pod(profile, gpus, nodes):
    def job(spec):
        return JobState.of(job_body(spec) | {"status": {"profile": {"name": "default", "fields": json.dumps(profile)}}})

    return pod_of(job(trial_spec(job({"command": ["true"]}), None, gpus, nodes)))["spec"]


@pytest.mark.parametrize(
    ("profile", "gpus", "nodes", "limits"),
    [
        ({}, None, [node(), node(NVIDIA)], {}),
        ({}, None, [node(AMD)] * 2, {AMD: 1}),
        ({}, 8, None, {NVIDIA: 8}),
        ({"resources": {"limits": {NVIDIA: 8}}}, None, [node(NVIDIA)] * 2, {NVIDIA: 8}),
        ({"resources": {"limits": {NVIDIA: 8}}}, 2, None, {NVIDIA: 2}),
        ({"accelerator": "gpu", "devices": 8}, 0, [node(NVIDIA)] * 2, {}),
    ],
)
def test_the_trial_takes_the_gpus_that_were_asked_for_or_the_profiles_or_one(profile, gpus, nodes, limits):
    assert trial_pod(profile, gpus, nodes)["containers"][0]["resources"].get("limits", {}) == limits


def test_the_trials_pods_may_share_a_clusters_only_node():
    assert ["affinity" in trial_pod({}, None, [node()] * count) for count in (1, 2)] == [False, True]


@pytest.mark.parametrize(
    ("nodes", "level", "words"),
    [
        ([node()], "warning", "No node offers any"),
        ([node(NVIDIA, "580"), node(NVIDIA, "590")], "ok", "16 on 2 nodes, with driver 580"),
        ([node(NVIDIA, "580"), node(NVIDIA, "535")], "warning", "some have driver 535"),
        ([node(AMD)], "unknown", "8 on 1 node, as amd.com/gpu"),
    ],
)
def test_gpus_are_counted_and_their_driver_is_judged(nodes, level, words):
    finding = check_gpus(nodes)
    assert (finding.level.value, words in finding.text) == (level, True)
