"""What completes a job's spec: the admin's profiles, and the GPUs of its resource claims."""

import asyncio
import json
import re
from dataclasses import replace

import pytest

from hack.generate import CHART
from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError
from kubetrain.client.reader_job import reader_for
from kubetrain_operator.builders.profile_check import check_profiles
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.settings import OperatorSettings
from kubetrain_operator.plan.scene import ClaimedGpus, Refusal
from kubetrain_operator.runtime.client import ApiError
from kubetrain_operator.runtime.device_claims import claimed_gpus
from tests.operator.test_generated import render
from tests.operator.world import SETTINGS, TASK, World, job_body

BARE = {"task": "a:B", "epochs": 1, "replicas": 2}
QUEUE = "kueue.x-k8s.io/queue-name"


def having(**profiles):
    return replace(SETTINGS, profiles={name: [fields] for name, fields in profiles.items()})


def variable(name, value):
    return {"name": name, "value": value}


def trainer_of(world):
    return world.pods[0]["spec"]["containers"][0]


def variables_of(world):
    return {each["name"]: each.get("value") for each in trainer_of(world)["env"]}


def assigned(world):
    return json.loads(world.pods[0]["metadata"]["annotations"]["kubetrain.dev/assignment"])["spec"]


def settings_from(helm, *options, **values):
    (deployment,) = [item for item in render(helm, *options, **values) if item["kind"] == "Deployment"]
    text = deployment["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"]
    return decode(OperatorSettings, json.loads(text.replace("$$", "$")))


def test_a_job_that_names_no_image_or_output_gets_the_admins():
    world = World(BARE, having(default={"image": "ours:1", "output": "s3://bucket/runs/"}))
    assert (trainer_of(world)["image"], assigned(world)["output"]) == ("ours:1", "s3://bucket/runs/default/job")
    profile = world.status.profile
    assert (profile.name, profile.output, world.status.warnings) == ("default", "s3://bucket/runs/default/job", [])


def test_a_named_profile_lies_over_the_default_and_the_job_over_both():
    def layer(name, *variables):
        return {"env": [variable(each, name) for each in variables], "tolerations": [{"key": name}]}

    settings = having(default=layer("default", "A", "B", "C") | {"output": "pvc://all"}, big=layer("big", "B", "C"))
    world = World({**TASK, **layer("job", "C"), "profile": "big"}, settings)
    assert [variables_of(world)[name] for name in "ABC"] == ["default", "big", "job"]
    assert [each["key"] for each in world.pods[0]["spec"]["tolerations"]][:3] == ["default", "big", "job"]
    assert (world.status.profile.name, world.status.profile.output) == ("big", None)
    assert assigned(world)["output"] == TASK["output"]


def test_the_jobs_fields_and_labels_win_over_the_profiles_pod_template():
    trainer = {"name": "trainer", "image": "ours", "env": [variable("A", "ours")], "workingDir": "/ours"}
    pod = {"containers": [trainer], "nodeSelector": {"pool": "ours", "zone": "a"}, "serviceAccountName": "ours"}
    settings = having(default={"podTemplate": {"metadata": {"labels": {QUEUE: "ours", "x": "y"}}, "spec": pod}})
    own = {
        "image": "mine",
        "env": [variable("A", "mine")],
        "nodeSelector": {"pool": "mine"},
        "serviceAccountName": "mine",
    }
    world = World({**TASK, **own}, settings, labels={QUEUE: "mine"})
    labels, pod = world.pods[0]["metadata"]["labels"], world.pods[0]["spec"]
    chosen = trainer_of(world)["image"], variables_of(world)["A"], pod["serviceAccountName"], labels[QUEUE]
    assert set(chosen) == {"mine"}
    assert (pod["nodeSelector"], labels["x"]) == ({"pool": "mine", "zone": "a"}, "y")
    assert trainer_of(world)["workingDir"] == "/ours"


def test_a_jobs_limit_is_not_paired_with_the_profiles_request():
    settings = having(default={"resources": {"requests": {"memory": "64Gi", "cpu": "8"}}})
    world = World({**TASK, "resources": {"limits": {"memory": "1Gi"}}}, settings)
    assert trainer_of(world)["resources"] == {"requests": {"cpu": "8"}, "limits": {"memory": "1Gi"}}


def limits(**amounts):
    return {"resources": {"limits": {f"{vendor}.com/gpu": amount for vendor, amount in amounts.items()}}}


@pytest.mark.parametrize(
    ("profile", "own", "devices", "asked"),
    [
        ({"accelerator": "gpu", "devices": 8}, limits(nvidia=1), ("gpu", 1), limits(nvidia=1)),
        ({"accelerator": "gpu", "devices": 8}, {"accelerator": "cpu"}, ("cpu", 1), limits()),
        (limits(amd=8), {"devices": 2}, ("gpu", 2), limits(amd=2)),
        (limits(amd=8), {"accelerator": "gpu"}, ("gpu", 8), limits(amd=8)),
        (limits(nvidia=8), {"accelerator": "cpu"}, ("cpu", 1), limits()),
        (limits(nvidia=8), limits(amd=1), ("gpu", 1), limits(amd=1)),
    ],
)
def test_the_jobs_devices_win_however_either_writes_them(profile, own, devices, asked):
    world = World({**TASK, **own}, having(default=profile))
    assert (assigned(world)["accelerator"], assigned(world)["devices"]) == devices
    assert trainer_of(world)["resources"].get("limits", {}) == asked["resources"]["limits"]


def test_a_limit_in_the_jobs_template_is_not_paired_with_the_profiles_request_either():
    template = {"spec": {"containers": [{"name": "trainer", "resources": {"limits": {"memory": "2Gi"}}}]}}
    world = World({**TASK, "podTemplate": template}, having(default={"resources": {"requests": {"memory": "16Gi"}}}))
    assert trainer_of(world)["resources"] == {"requests": {}, "limits": {"memory": "2Gi"}}


def test_checkpoints_go_to_the_profiles_output_and_need_one():
    spec = {**BARE, "checkpoint": {"keep": 5}}
    assert assigned(World(spec, having(default={"output": "pvc://runs"})))["checkpoint"]["keep"] == 5
    assert World(spec).status.message == "checkpoint: there is nowhere to save. Write output too."


def test_a_job_can_remove_the_profiles_labels_and_selectors_and_be_labelled_later():
    given = {"nodeSelector": {"pool": "a"}, "podTemplate": {"metadata": {"labels": {QUEUE: "ours", "x": "y"}}}}
    template = {"metadata": {"labels": {"x": None}}, "spec": {"nodeSelector": {"pool": None}}}
    world = World({**TASK, "podTemplate": template}, having(default=given)).start()
    assert ("x" in world.pods[0]["metadata"]["labels"], world.pods[0]["spec"]["nodeSelector"]) == (False, {})
    world.body["metadata"]["labels"] = {QUEUE: "mine"}
    world.edit(replicas=1)
    world.reap()
    assert world.pods[0]["metadata"]["labels"][QUEUE] == "mine"


def test_the_job_that_download_reads_with_takes_a_profiles_user_and_none_of_its_hardware():
    pod = {"securityContext": {"runAsUser": 7}, "resourceClaims": [{"name": "g", "resourceClaimName": "g"}]}
    given = {"resources": {"limits": {"nvidia.com/gpu": 8, "efa": 32}}, "nodeSelector": {"pool": "gpu"}}
    reader = reader_for({"name": "v", "emptyDir": {}}, {"name": "v", "mountPath": "/v"}, None)
    settings = having(default=given | {"output": "pvc://other", "podTemplate": {"spec": pod}})
    (made,) = World(reader["spec"], settings, labels=reader["metadata"]["labels"]).pods
    assert made["spec"]["securityContext"]["runAsUser"] == 7
    assert not re.search(r"gpu|\befa|other|resourceClaims", json.dumps(made["spec"]))


def test_an_edit_that_leaves_the_pods_alone_keeps_a_waiting_job_in_its_queue():
    world = World(TASK)
    world.settings = having(default={"ttlSecondsAfterFinished": 100})
    world.step()
    assert (world.names, world.status.profile.name) == (["1-0", "1-1"], "default")


def test_a_misspelt_pod_field_in_a_profile_only_holds_up_the_jobs_that_wait():
    world = World(TASK)
    world.settings = having(default={"podTemplate": {"spec": {"shedulerName": "x"}}})
    world.step()
    world.refusal = Refusal('unknown field "spec.shedulerName"', final=True)
    world.step()
    assert (world.status.phase, world.status.reason) == ("Pending", "FailedCreate")


def test_a_null_in_the_jobs_template_still_removes_our_default():
    settings = having(default={"podTemplate": {"spec": {"priorityClassName": "low", "schedulerName": "x"}}})
    world = World({**TASK, "podTemplate": {"spec": {"enableServiceLinks": None, "schedulerName": None}}}, settings)
    assert world.pods[0]["spec"].keys() & {"enableServiceLinks", "schedulerName", "priorityClassName"} == {
        "priorityClassName"
    }


def test_a_job_follows_the_chart_until_it_starts_and_then_keeps_what_it_had():
    world = World(BARE, having(default={"env": [variable("A", "wrong")]}))
    world.settings = having(default={"env": [variable("A", "mended")], "output": "pvc://first"})
    world.step()
    assert (world.names, variables_of(world)["A"]) == (["2-0", "2-1"], "mended")
    world.start()
    world.settings = having(default={"env": [variable("A", "later")], "output": "pvc://second"})
    world.step()
    assert world.names == ["2-0", "2-1"]
    world.edit(replicas=3)
    world.reap()
    assert (variables_of(world)["A"], assigned(world)["output"]) == ("mended", "pvc://first/default/job")


def test_a_job_that_started_with_no_profile_gets_none():
    world = World(BARE).start()
    world.settings = having(default={"output": "pvc://runs"})
    world.edit(replicas=1)
    world.reap()
    assert (world.status.profile, "output" in assigned(world)) == (None, False)


def test_an_unknown_profile_is_named_and_makes_no_pod():
    world = World({**BARE, "profile": "rmda"}, having(rdma={}))
    assert (world.status.reason, world.created) == ("Misconfigured", [])
    assert world.status.message == 'spec.profile: this cluster has no profile "rmda". Did you mean "rdma"?'


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"toleration": []}, 'profiles.a.toleration: a profile cannot set this. Did you mean "tolerations"'),
        ({"replicas": 2}, "profiles.a.replicas: a profile cannot set this"),
        ({"output": "pvc://Runs"}, "profiles.a.output: cannot use"),
        ({"env": [{"value": "x"}]}, "the field name is missing"),
        ({"podTemplate": {"spec": []}}, "profiles.a.podTemplate.spec: expected a map"),
        ({"podTemplate": "x"}, "profiles.a.podTemplate: expected a map"),
        ({"resources": {"limits": 1}}, "profiles.a.resources.limits: expected a map"),
        ({"podTemplate": {"schedulerName": "volcano"}}, "profiles.a.podTemplate.schedulerName"),
        ({"podTemplate": {"spec": {"restartPolicy": "OnFailure"}}}, "profiles.a.podTemplate.spec.restartPolicy"),
        ({"devices": 4, "resources": {"limits": {"nvidia.com/gpu": 8}}}, "make them agree"),
        ({"resources": {"limit": {}}}, 'Did you mean "limits"'),
        ({"env": [variable("A", 1)]}, "the value of A must be text"),
        ({"podTemplate": {"metadata": {"labels": {"a": True}}}}, "the value of a must be text"),
        ({"env": [variable("A", "x" * 20_000)]}, "may have 16384"),
    ],
)
def test_a_wrong_profile_keeps_the_operator_from_starting(fields, words):
    with pytest.raises(FieldError) as refusal:
        check_profiles({"a": [fields]})
    assert words in str(refusal.value)


@pytest.mark.parametrize("file", sorted((CHART / "platforms").iterdir()), ids=lambda file: file.stem)
def test_each_shipped_profile_makes_pods_and_says_that_it_has_not_run(helm, file):
    settings = settings_from(helm, platform=file.stem)
    check_profiles(settings.profiles)
    assert settings.profiles
    for name in settings.profiles:
        world = World({**TASK, "accelerator": "gpu", "profile": name}, settings)
        assert (world.status.profile.name, len(world.pods)) == (name, 2)
    assert "It has not run on" in file.read_text()


def test_on_openshift_pods_name_no_ids_and_each_job_has_its_own_monitor(helm):
    values = {"platform": "openshift", "profiles": {"default": {"image": "mine"}}}
    world = World(TASK, settings_from(helm, **values))
    assert "65532" not in json.dumps(world.pods[0]["spec"])
    assert "null" not in json.dumps(world.pods[0]["spec"])
    assert (trainer_of(world)["image"], trainer_of(world)["securityContext"]["runAsNonRoot"]) == ("mine", True)
    (monitor,) = [each for each in world.created if each["kind"] == "PodMonitor"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= world.pods[0]["metadata"]["labels"].items()
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == trainer_of(world)["ports"][0]["name"]
    kinds = {each["kind"] for each in render(helm, "--api-versions", "monitoring.coreos.com/v1", **values)}
    assert kinds & {"PodMonitor", "ServiceMonitor"} == {"ServiceMonitor"}


def test_a_profiles_text_stays_text(helm):
    text = """it's $(HOME) $$ "{{ .Release }}" \\ é\n: #"""
    settings = settings_from(helm, profiles={"default": {"env": [variable("A", text)]}})
    assert variables_of(World(TASK, settings))["A"] == text


def claiming(**spec):
    claims = [{"name": "g", "resourceClaimTemplateName": "gpus"}, {"name": "unused", "resourceClaimName": "other"}]
    return {
        **TASK,
        "resources": {"claims": [{"name": "g"}]},
        "podTemplate": {"spec": {"resourceClaims": claims}},
        **spec,
    }


@pytest.mark.parametrize(
    ("spec", "count", "devices", "limit"),
    [
        ({}, 4, ("gpu", 4), None),
        ({"accelerator": "gpu"}, 4, ("gpu", 4), None),
        ({"accelerator": "gpu", "devices": 2}, None, ("gpu", 2), None),
        ({"accelerator": "cpu"}, 4, ("cpu", 1), None),
        ({"accelerator": "gpu", "devices": 2}, 0, ("gpu", 2), {"nvidia.com/gpu": 2}),  # The claim is for network cards.
    ],
)
def test_a_job_trains_on_the_gpus_of_its_claim_and_asks_for_no_others(spec, count, devices, limit):
    world = World(claiming(**spec), claimed=ClaimedGpus(count))
    assert (assigned(world)["accelerator"], assigned(world)["devices"]) == devices
    assert trainer_of(world)["resources"].get("limits") == limit


def test_a_job_waits_for_a_claim_template_that_is_missing():
    world = World(claiming(), claimed=ClaimedGpus(None, missing='ResourceClaimTemplate "gpus"'))
    assert (world.created, world.status.message) == ([], 'there is no ResourceClaimTemplate "gpus"')
    world.claimed = ClaimedGpus(2)
    world.wake()
    assert assigned(world)["devices"] == 2


def test_a_claim_for_all_gpus_needs_their_number():
    assert "spec.devices" in World(claiming(), claimed=ClaimedGpus(None)).status.message
    command = {key: value for key, value in claiming(command=["x"]).items() if key not in ("task", "epochs")}
    assert len(World(command, claimed=ClaimedGpus(None)).pods) == 2, "a command starts its own workers"


def test_more_devices_than_the_claim_has_are_refused():
    assert "the claims have 2 GPU(s)" in World(claiming(devices=4), claimed=ClaimedGpus(2)).status.message


def test_a_job_that_is_given_a_claim_later_asks_for_no_other_gpus():
    world = World({**TASK, "accelerator": "gpu"}, claimed=ClaimedGpus(2)).start()
    world.edit(**claiming())
    world.reap()
    assert (assigned(world)["devices"], trainer_of(world)["resources"].get("limits")) == (2, None)


GPU = {"deviceClassName": "gpu.nvidia.com"}


@pytest.mark.parametrize(
    ("version", "requests", "count"),
    [
        ("v1", [{"exactly": GPU}, {"exactly": {**GPU, "count": 2}}, {"exactly": {"deviceClassName": "dranet"}}], 3),
        ("v1", [{"firstAvailable": [{**GPU, "count": 4}, {**GPU, "count": 2}]}], 2),
        ("v1beta2", [{"exactly": {**GPU, "allocationMode": "All"}}], None),
        ("v1beta1", [{**GPU, "count": 8}], 8),
        ("v1", [{"exactly": {"deviceClassName": "compute-domain-default-channel.nvidia.com"}}], 0),
    ],
)
def test_the_gpus_of_a_claim_are_counted_in_each_version_of_the_api(version, requests, count):
    class Client:
        async def request(self, method, path):
            if path != f"/apis/resource.k8s.io/{version}/namespaces/default/resourceclaimtemplates/gpus":
                raise ApiError(404, "not found")
            return {"spec": {"spec": {"devices": {"requests": requests}}}}

    assert asyncio.run(claimed_gpus(Client(), TrainingJob.parse(job_body(claiming())))) == ClaimedGpus(count)
