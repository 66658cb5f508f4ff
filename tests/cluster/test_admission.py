"""What the API server refuses at apply, and what it says."""

import json

import pytest
import yaml

from tests.cluster.kube import REPO, WAITS, Refused, apply, kubectl, manifest, shell

TASK = {"task": "a:B", "epochs": 1}
DRY_RUN = ("--dry-run=server",)


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({}, "write exactly one of task"),
        ({**TASK, "command": ["true"]}, "write exactly one of task"),
        ({"task": "a:B"}, "write epochs, iterations or both"),
        ({**TASK, "task": "train.py"}, "spec.task: .*write module:Class"),
        ({**TASK, "accelerator": "cuda"}, "spec.accelerator: .*write cpu, gpu, tpu or ipu"),
        ({**TASK, "replicas": 0}, "spec.replicas.* greater than or equal to 1"),
        ({**TASK, "output": "pvc://runs/../x"}, "spec.output: .*write pvc://CLAIM/FOLDER"),
        ({**TASK, "validation": {"trigger": "often"}}, 'spec.validation.trigger: .*"100 iterations"'),
        ({**TASK, "extensions": [{"trigger": "1 epoch"}]}, r"spec.extensions\[0\].type: Required"),
        ({**TASK, "failurePolicy": {"startupTimeout": "90"}}, 'startupTimeout: .*such as "90s"'),
        ({**TASK, "epoch": 3}, 'unknown field "spec.epoch"'),
        ({"command": ["true"], "batchSize": 8}, "batchSize applies to a task"),
    ],
)
def test_a_bad_spec_is_refused_with_what_to_write(spec, advice):
    with pytest.raises(Refused, match=advice):
        apply(manifest("bad", spec), options=DRY_RUN)


def test_a_name_of_64_characters_is_refused():
    with pytest.raises(Refused, match="shorten it to 63 characters"):
        apply(manifest("a" * 64, TASK), options=DRY_RUN)


def test_letter_case_does_not_matter():
    apply(manifest("case", {**TASK, "accelerator": "GPU", "validation": {"trigger": "2 Epochs"}}), options=DRY_RUN)


def test_every_example_is_accepted():
    examples = sorted((REPO / "manifests/examples").glob("*.yaml"))
    created = kubectl("apply", *DRY_RUN, "--namespace", "default", *(f"--filename={path}" for path in examples))
    assert created.count("trainingjob.kubetrain.dev/") >= len(examples) > 0


def test_the_crd_fits_the_annotation_of_a_client_side_apply(name):
    crd = yaml.safe_load((REPO / "charts/kubetrain/files/crd.yaml").read_text())
    crd["metadata"]["name"], crd["spec"]["group"] = f"trainingjobs.{name}.example.com", f"{name}.example.com"
    applied = json.loads(kubectl("apply", *DRY_RUN, "-f", "-", "-o", "json", stdin=json.dumps(crd)))
    assert 10_000 < len(applied["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"]) < 2**17


@pytest.mark.parametrize(
    "change", [{"params": {"a": {"b": 2}}}, {"params": None}, {"epochs": 2}, {"seed": 1}, {"image": "x"}]
)
def test_what_defines_a_run_never_changes(start, change):
    job = start({**TASK, "params": {"a": {"b": 1}}, "suspend": True})
    with pytest.raises(Refused, match=f"{next(iter(change))} cannot change: apply a new job on the same output"):
        job.patch(**change)


def test_pod_fields_change_only_before_the_start_or_while_suspended(start):
    job = start(shell(WAITS, nodeSelector={"no": "such-node"}, env=[{"name": "A", "value": "old"}]))
    job.until(reason="Unschedulable")
    job.patch(nodeSelector=None)
    job.until(phase="Running")

    new = [{"name": "A", "value": "new"}]
    with pytest.raises(Refused, match="env cannot change once the job has started: set suspend to true first"):
        job.patch(env=new)
    job.patch(activeDeadlineSeconds=3600, failurePolicy={"maxRestarts": 1})
    job.patch(suspend=True)
    job.patch(env=new)
    job.patch(suspend=False)

    status = job.until(phase="Running", observedGeneration=6)
    assert job.exec(job.live_pods()[0], "echo $A") == "new\n"
    assert status["restarts"] == 0
