"""The planner, from a new job to a running one."""

import json
from dataclasses import replace

import pytest

from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import Progress
from kubetrain.api.names import RUNTIME_CONTAINER
from kubetrain.api.status import Columns, Phase
from kubetrain_operator.plan.scene import Refusal
from tests.operator.world import COMMAND, SETTINGS, TASK, World, membership, place, run, set_condition


def test_a_new_job_gets_a_service_a_secret_and_its_pods():
    world = World(TASK)
    assert [body["kind"] for body in world.created] == ["Service", "Secret", "Pod", "Pod"]
    assert world.created[1]["stringData"]["key"] not in str([world.pods, world.status, World(TASK).created])
    assert (world.status.phase, world.status.state, world.wake_at) == (Phase.PENDING, "INITIALIZING", None)


def test_the_runtime_image_is_pinned_for_an_image_that_only_the_template_names():
    world = World(TASK | {"podTemplate": naming("mine")})
    assert world.status.runtime_image == world.pods[0]["spec"]["initContainers"][0]["image"] == SETTINGS.runtime_image


def test_the_pods_learn_where_replica_0_is_once_it_has_an_address():
    world = World(TASK)
    run(world.pods[1], world.now)
    world.step()
    assert [membership(pod).get("leader") for pod in world.pods] == [None, None]
    world.start()
    assert [membership(pod)["leader"] for pod in world.pods] == ["10.0.0.10", "10.0.0.10"]


def test_a_task_is_running_when_its_heartbeat_says_so_and_a_command_when_its_pods_run():
    assert World(COMMAND).start().status.state == "RUNNING"
    world = World(TASK).start()
    assert (world.status.phase, world.status.state) == (Phase.RUNNING, "INITIALIZING")
    progress = Progress(iteration=310, iterations=460, eta_seconds=185)
    world.heartbeat = world.beat(state=TrainerState.RUNNING, progress=progress, metrics={"loss": "0.08123"})
    world.step()
    assert world.status.state == "RUNNING"
    assert world.status.columns == Columns(pods="2/2", iteration="310/460", loss="0.0812", eta="3m5s")


@pytest.mark.parametrize("stranger", [{"job": "another"}, {"generation": 2}])
def test_a_heartbeat_of_another_job_or_generation_is_ignored(stranger):
    world = World(TASK).start()
    world.heartbeat = world.beat(progress=Progress(iteration=5), **stranger)
    world.step()
    assert world.status.progress is None


def test_a_job_whose_heartbeat_never_arrives_is_left_alone():
    world = World(TASK).start()
    before = world.status
    world.step(10 * 86400)
    assert (world.status, world.wake_at) == (before, None)


def test_time_in_a_queue_or_without_nodes_is_not_start_up_time():
    gated = {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}
    world = World(
        {**TASK, "podTemplate": gated, "activeDeadlineSeconds": 7200, "failurePolicy": {"startupTimeout": "1m"}}
    )
    world.step(86400)
    assert (world.status.reason, world.wake_at) == ("Queued", None)
    for pod in world.pods:
        pod["spec"]["schedulingGates"] = []
        set_condition(pod, "PodScheduled", False, reason="Unschedulable", message="0/2 nodes are available")
    world.step()
    world.step(3600)
    assert world.status.reason == "Unschedulable"
    for pod in world.pods:
        place(pod, world.now, waiting="ImagePullBackOff")
    world.step()
    assert world.wake() == 60
    assert (world.status.phase, world.status.reason) == (Phase.FAILED, "StartupTimeout")
    assert "ImagePullBackOff" in world.status.message


def test_half_a_gang_is_released_after_three_minutes_for_longer_each_time():
    world, pauses = World(TASK), []
    for _ in range(7):
        run(world.pods[0], world.now)
        set_condition(world.pods[1], "PodScheduled", False, reason="Unschedulable", message="no GPU")
        world.step()
        assert world.wake() == pytest.approx(180, abs=1)
        world.reap()
        assert (world.all_pods, world.status.phase, world.status.restarts) == ({}, Phase.PENDING, 0)
        pauses.append(world.wake())
    assert pauses == [pytest.approx(0.9 * full, rel=0.12) for full in (10, 20, 40, 80, 160, 300, 300)]


def test_a_refused_pod_takes_the_others_along_and_all_are_tried_again():
    world = World(TASK)
    world.refusal = Refusal("exceeded quota", final=False)
    world.step()
    assert (world.all_pods, world.status.reason, world.status.message) == ({}, "FailedCreate", "exceeded quota")
    world.wake()
    assert len(world.pods) == 2


def test_a_new_default_image_reaches_only_a_job_that_has_not_started():
    upgraded = replace(SETTINGS, trainer_image="example.com/trainer:2")
    images = []
    for world in (World(TASK), World(TASK).start()):
        world.settings = upgraded
        world.edit(replicas=3)
        world.reap()
        images.append({pod["spec"]["containers"][0]["image"] for pod in world.pods})
    assert images == [{"example.com/trainer:2"}, {"example.com/trainer:1"}]


@pytest.mark.parametrize(
    ("image", "image_id", "pinned"),
    [
        ("python:3", "docker.io/library/python@sha256:1", "python:3@sha256:1"),
        ("host:5000/a", "host:5000/a@sha256:1", "host:5000/a@sha256:1"),
        ("a@sha256:2", "docker.io/library/a@sha256:1", "a@sha256:2"),
        ("mine:1", "docker.io/library/import-2026@sha256:1", "mine:1"),  # As kind loads it.
        ("mine:1", "sha256:1", "mine:1"),
    ],
)
def test_the_image_is_pinned_to_the_digest_that_a_registry_gave(image, image_id, pinned):
    world = World({**TASK, "image": image})
    for pod in world.pods:
        run(pod, world.now)
        pod["status"]["containerStatuses"][0]["imageID"] = image_id
    world.step()
    assert world.status.image == pinned


@pytest.mark.parametrize(
    ("spec", "images"),
    [
        ({}, ["example.com/trainer:1@sha256:1"]),
        ({"image": "mine:1"}, ["kubetrain-runtime@sha256:2", "mine:1@sha256:1"]),
        ({"pip": ["a"]}, ["kubetrain-runtime@sha256:2", *["example.com/trainer:1@sha256:1"] * 2]),
    ],
)
def test_after_an_upgrade_a_replacement_gets_the_images_that_the_other_pods_run(spec, images):
    world = World(TASK | spec)
    for pod in world.pods:
        run(pod, world.now)
        pod["status"]["containerStatuses"][0]["imageID"] = f"{world.status.image.removesuffix(':1')}@sha256:1"
        pod["status"]["initContainerStatuses"] = [{"name": RUNTIME_CONTAINER, "imageID": "kubetrain-runtime@sha256:2"}]
    world.step()
    world.settings = replace(SETTINGS, trainer_image="example.com/trainer:2", runtime_image="kubetrain-runtime:2")
    del world.all_pods[world.pods[1]["metadata"]["name"]]
    world.step()
    assert world.names == ["1-0", "2-1"]
    pod = world.pods[1]["spec"]
    assert [container["image"] for container in pod.get("initContainers", []) + pod["containers"]] == images


def naming(image):
    return {"spec": {"containers": [{"name": "trainer", "image": image}]}}


def test_an_image_that_the_template_names_is_pinned_until_the_template_names_another():
    world = World(TASK | {"podTemplate": naming("mine:1")})
    for pod in world.pods:
        run(pod, world.now)
        pod["status"]["containerStatuses"][0]["imageID"] = "docker.io/library/mine@sha256:1"
    world.step()
    for edit, image in [
        ({"replicas": 3}, "mine:1@sha256:1"),
        ({"podTemplate": naming("mine:2")}, "mine:2"),
        ({"podTemplate": {}}, SETTINGS.trainer_image),
    ]:
        world.edit(suspend=True)
        world.reap()
        world.edit(suspend=False, **edit)
        assert {pod["spec"]["containers"][0]["image"] for pod in world.pods} == {world.status.image} == {image}


def check_out(pod, commit):
    ended = {"terminated": {"exitCode": 0, "message": commit}}
    pod["status"]["initContainerStatuses"] = [{"name": RUNTIME_CONTAINER, "state": ended}]


def test_the_first_checkout_pins_the_commit_and_pods_with_another_are_made_anew():
    world = World({**TASK, "source": {"git": {"url": "https://example.com/a.git"}}})
    check_out(world.pods[1], "a" * 40)
    world.step()
    assert (world.status.commit, world.names) == ("a" * 40, ["1-0", "1-1"])
    check_out(world.pods[0], "b" * 40)
    world.step()
    assert (world.status.commit, world.names, world.status.restarts) == ("a" * 40, ["2-0", "2-1"], 0)


DATA = {"volumeMounts": [{"name": "v", "mountPath": "/data"}]}


@pytest.mark.parametrize(
    ("fields", "warned"),
    [
        ({"output": "pvc://runs/x"}, False),
        ({"output": "/data/x", "volumes": [{"name": "v", "nfs": {}}], **DATA}, False),
        ({"output": "/data/x", "volumes": [{"name": "v", "emptyDir": {}}], **DATA}, True),
        ({"output": "/database", "volumes": [{"name": "v", "nfs": {}}], **DATA}, True),
        ({"output": "/tmp/x"}, True),
        ({"output": "runs/x"}, True),
        ({}, True),
    ],
)
def test_a_task_with_no_durable_output_is_warned_beside_the_trainers_own_warnings(fields, warned):
    world = World({"task": "a:B", "epochs": 1, **fields}).start()
    world.heartbeat = world.beat(warnings=["rank 1 is slow"])
    world.step()
    assert ["outlives its pods" in warning for warning in world.status.warnings] == [True] * warned + [False]


@pytest.mark.parametrize(
    ("watched", "phase"), [([], Phase.FAILED), (["ours", "b"], Phase.FAILED), (["ours"], Phase.PENDING)]
)
def test_a_job_may_share_a_namespace_only_with_an_operator_that_has_no_rights_elsewhere(watched, phase):
    world = World(TASK, replace(SETTINGS, namespace="ours", watch_namespaces=watched), namespace="ours")
    assert (world.status.phase, bool(world.created)) == (phase, phase is Phase.PENDING)


def test_a_job_of_1024_pods_keeps_a_small_status():
    world = World({**COMMAND, "replicas": 1024}).start()
    for replica in range(0, 1024, 64):
        world.exit(replica, 0)
    world.step()
    assert (len(world.created), world.status.replicas) == (1025, 1008)
    assert len(json.dumps(world.body["status"])) < 2000
