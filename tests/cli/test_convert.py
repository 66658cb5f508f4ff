import copy
import sys

import pytest
import yaml

from kubetrain.cli.main import main
from kubetrain.job_files.job import read_job
from tests.support.processes import kubetrain

SCRIPT = 'echo "$RANK of ${WORLD_SIZE}"\ntorchrun train.py --lr 2e-5\n'
CONTAINER = {
    "name": "pytorch",
    "image": "example.com/train:1",
    "imagePullPolicy": "Always",
    "command": ["sh", "-c"],
    "args": [SCRIPT],
    "env": [{"name": "LR", "value": "2e-5"}, {"name": "SURE", "value": "y"}],
    "resources": {"limits": {"nvidia.com/gpu": 2, "cpu": None}},
}
POD = {
    "schedulerName": "gang",
    "volumes": [{"name": "scratch", "emptyDir": {}}],
    "containers": [{"name": "logger", "image": "example.com/logger"}, CONTAINER],
}
ROLE = {"restartPolicy": "OnFailure", "template": {"metadata": {"labels": {"team": "a"}}, "spec": POD}}
PYTORCH_JOB = {
    "apiVersion": "kubeflow.org/v1",
    "kind": "PyTorchJob",
    "metadata": {"name": "old", "uid": "1", "labels": {"queue": "q"}},
    "spec": {
        "nprocPerNode": "2",
        "runPolicy": {"backoffLimit": 5, "ttlSecondsAfterFinished": 60, "cleanPodPolicy": "All"},
        "pytorchReplicaSpecs": {"Master": copy.deepcopy(ROLE), "Worker": copy.deepcopy(ROLE) | {"replicas": 3}},
    },
}
NODE_PATCH = {"name": "node", "template": {"spec": {"template": {"spec": {"nodeSelector": {"pool": "big"}}}}}}
TRAIN_JOB = {
    "apiVersion": "trainer.kubeflow.org/v1alpha1",
    "kind": "TrainJob",
    "metadata": {"name": "new"},
    "spec": {
        "runtimeRef": {"name": "torch-distributed"},
        "initializer": {"dataset": {"storageUri": "s3://data"}},
        "trainer": {
            "command": ["torchrun", "train.py"],
            "numNodes": 2,
            "numProcPerNode": 4,
            "env": [{"name": "A", "value": "1"}],
        },
        "podTemplateOverrides": [
            {
                "targetJobs": [{"name": "node"}],
                "spec": {"containers": [{"name": "node", "env": [{"name": "B", "value": "2"}]}]},
            }
        ],
        "runtimePatches": [
            {"manager": "x", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [NODE_PATCH]}}}}
        ],
    },
}


@pytest.fixture
def convert(tmp_path, capsys):
    def convert(*documents):
        (tmp_path / "old.yaml").write_text(yaml.safe_dump_all(documents).replace(": 2e-5", ': "2e-5"'))
        code = main(["convert", str(tmp_path / "old.yaml")])
        printed = capsys.readouterr()
        (tmp_path / "job.yaml").write_text(printed.out)
        return code, printed.out, printed.err

    return convert


def changed(job, path, value):
    job = holder = copy.deepcopy(job)
    *parents, last = path.split(".")
    for step in parents:
        holder = holder[int(step) if step.isdigit() else step]
    holder[last] = value
    return job


def test_a_pytorch_job_keeps_its_command_and_its_pods_and_names_what_is_lost(convert, tmp_path):
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "other"}}
    code, printed, notes = convert(config_map, PYTORCH_JOB)
    other, job = yaml.safe_load_all(printed)
    spec = read_job(tmp_path / "job.yaml").spec
    assert (code, other, job["metadata"]) == (0, config_map, {"name": "old", "labels": {"queue": "q"}})
    assert (spec.command, spec.replicas, spec.devices, spec.image) == (
        ["sh", "-c", SCRIPT],
        4,
        2,
        "example.com/train:1",
    )
    assert (spec.env[-2:], spec.volumes, '"y"' in printed) == (CONTAINER["env"], POD["volumes"], True)
    assert (spec.failure_policy.max_restarts, spec.ttl_seconds_after_finished) == (5, 60)
    containers = [{"name": "trainer", "imagePullPolicy": "Always"}, POD["containers"][0]]
    assert spec.pod_template == {
        "metadata": {"labels": {"team": "a"}},
        "spec": {"schedulerName": "gang", "containers": containers},
    }
    assert [line.split(": ")[1] for line in notes.splitlines() if "not carried" in line] == [
        "spec.runPolicy.cleanPodPolicy"
    ]


def test_an_elastic_job_gets_the_endpoint_that_kubeflow_would_set(convert, tmp_path):
    convert(changed(PYTORCH_JOB, "spec.elasticPolicy", {"minReplicas": 1, "maxReplicas": 4}))
    endpoint = {"name": "PET_RDZV_ENDPOINT", "value": "$(PET_MASTER_ADDR):$(PET_MASTER_PORT)"}
    assert endpoint in read_job(tmp_path / "job.yaml").spec.env


def test_an_elastic_policy_is_carried_over(convert, tmp_path):
    policy = {"minReplicas": 2, "maxReplicas": 64, "rdzvBackend": "c10d", "metrics": [{"type": "Resource"}]}
    _, _, notes = convert(changed(PYTORCH_JOB, "spec.elasticPolicy", policy))
    spec = read_job(tmp_path / "job.yaml").spec
    assert (spec.min_replicas, spec.replicas) == (2, 4)
    assert [key for key in policy if f"elasticPolicy.{key}" in notes] == ["maxReplicas", "metrics"]


def test_an_elastic_policy_is_left_out_under_kueue(convert, tmp_path):
    old = changed(PYTORCH_JOB, "metadata.labels", {"kueue.x-k8s.io/queue-name": "q"})
    _, _, notes = convert(changed(old, "spec.elasticPolicy", {"minReplicas": 2}))
    assert read_job(tmp_path / "job.yaml").spec.min_replicas is None
    assert "elasticPolicy.minReplicas: not carried over: Kueue" in notes


def test_a_train_job_keeps_the_index_of_its_pods(convert, tmp_path):
    convert(TRAIN_JOB)
    assert {"name": "JOB_COMPLETION_INDEX", "value": "$(PET_NODE_RANK)"} in read_job(tmp_path / "job.yaml").spec.env


def test_what_another_controller_owns_is_left_out_and_named(convert):
    queue = {"kueue.x-k8s.io/queue-name": "q"}
    old = changed(TRAIN_JOB, "metadata.labels", queue | {"kueue.x-k8s.io/prebuilt-workload-name": "old"})
    old = changed(changed(old, "spec.suspend", True), "spec.annotations", {"scheduling.k8s.io/group-name": "old"})
    own_name = {"fieldRef": {"fieldPath": "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}
    code, printed, notes = convert(changed(old, "spec.trainer.env", [{"name": "JOB", "valueFrom": own_name}]))
    job = yaml.safe_load(printed)
    assert (code, job["metadata"]["labels"], "suspend" in job["spec"], ": old" in printed) == (0, queue, False, False)
    for named in ("prebuilt-workload-name", "group-name", "suspend is not carried", "not have jobset.sigs.k8s.io/"):
        assert named in notes


def test_the_gates_that_kueue_has_put_on_an_admitted_job_are_left_out(convert):
    gates = [{"name": "kueue.x-k8s.io/topology"}, {"name": "mine"}]
    old = PYTORCH_JOB
    for role in PYTORCH_JOB["spec"]["pytorchReplicaSpecs"]:
        old = changed(old, f"spec.pytorchReplicaSpecs.{role}.template.spec.schedulingGates", list(gates))
    _, printed, notes = convert(old)
    assert yaml.safe_load(printed)["spec"]["podTemplate"]["spec"]["schedulingGates"] == gates[1:]
    assert "kueue.x-k8s.io/topology is not carried over" in notes


def test_the_list_that_kubectl_get_prints_is_converted_item_by_item(convert):
    code, printed, _ = convert({"apiVersion": "v1", "kind": "List", "items": [PYTORCH_JOB, TRAIN_JOB]})
    jobs = [(job["kind"], job["metadata"]["name"]) for job in yaml.safe_load_all(printed)]
    assert (code, jobs) == (0, [("TrainingJob", "old"), ("TrainingJob", "new")])


@pytest.mark.parametrize("vendor", ["nvidia.com", "amd.com"])
def test_fewer_processes_than_gpus_stay_so(convert, tmp_path, vendor):
    convert(
        yaml.safe_load(yaml.safe_dump(changed(PYTORCH_JOB, "spec.nprocPerNode", "1")).replace("nvidia.com", vendor))
    )
    spec = read_job(tmp_path / "job.yaml").spec
    assert (spec.device_count, {"name": "PET_NPROC_PER_NODE", "value": "1"} in spec.env) == (2, True)


def test_a_train_job_gets_its_patches_and_says_what_the_runtime_hides(convert, tmp_path):
    code, _, notes = convert(TRAIN_JOB)
    spec = read_job(tmp_path / "job.yaml").spec
    assert (code, spec.command, spec.replicas, spec.devices) == (0, ["torchrun", "train.py"], 2, 4)
    assert [each["name"] for each in spec.env] == ["JOB_COMPLETION_INDEX", "B", "A"]
    assert spec.node_selector == {"pool": "big"}
    for named in ("spec.initializer: not carried over", "the runtime torch-distributed adds", "chart's trainer image"):
        assert named in notes


WORKER = "spec.pytorchReplicaSpecs.Worker"
ONLY_MASTER = changed(PYTORCH_JOB, WORKER, None)
MAIN = "spec.pytorchReplicaSpecs.Master.template.spec.containers.1"


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (changed(PYTORCH_JOB, f"{WORKER}.replicas", "$NODES"), "Worker.replicas: $NODES is a placeholder"),
        (changed(ONLY_MASTER, f"{MAIN}.image", "${IMAGE}"), "image: ${IMAGE} is a placeholder"),
        (changed(ONLY_MASTER, f"{MAIN}.command", None), "entrypoint cannot be known"),
        (changed(PYTORCH_JOB, f"{WORKER}.template.spec.schedulerName", "x"), "differs from the Master's"),
        (changed(PYTORCH_JOB, "spec.pytorchReplicaSpecs", {}), "no Master and no Worker"),
        (changed(PYTORCH_JOB, f"{WORKER}", "three"), "expected a map"),
        (changed(TRAIN_JOB, "spec.runtimeRef.name", "openmpi-cuda"), "MPI runtime"),
        (changed(TRAIN_JOB, "spec.trainer.command", ["/usr/bin/mpirun", "x"]), "it starts MPI"),
        ({"kind": "MPIJob"}, "only: MPIJob. MPI needs a launcher"),
        ({"kind": "Wrapper", "spec": [TRAIN_JOB]}, "old.yaml:3: this TrainJob is part of the Wrapper"),
    ],
    ids=range(10),
)
def test_what_cannot_be_converted_is_refused_with_the_reason_and_no_output(convert, job, reason):
    code, printed, notes = convert(job)
    assert (code, printed, reason in notes) == (2, "", True), notes


@pytest.mark.slow
def test_a_script_that_reads_kubeflows_variables_runs_after_conversion(convert, tmp_path):
    program = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); assert d.get_world_size() == 2"
    role = {"template": {"spec": {"containers": [{"name": "pytorch", "command": [sys.executable, "-c", program]}]}}}
    convert(changed(PYTORCH_JOB, "spec", {"pytorchReplicaSpecs": {"Master": role, "Worker": role}}))
    done = kubetrain("run", "job.yaml", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_validate_exits_0_or_2(convert, tmp_path):
    convert(TRAIN_JOB)
    assert [main(["validate", str(tmp_path / name)]) for name in ("job.yaml", "old.yaml")] == [0, 2]
