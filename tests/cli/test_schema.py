"""The JSON Schema for editors, under a validator that is not ours."""

import json

import pytest
from jsonschema import Draft7Validator

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError
from kubetrain.api.spec import Spec
from kubetrain.cli.main import main
from kubetrain.job_files.yaml_file import read_documents
from kubetrain_operator.schema.editor import build_editor_schema
from tests.support.processes import EXAMPLES

SCHEMA = json.loads(build_editor_schema())


def test_the_command_prints_a_schema_whose_patterns_javascript_can_read(capsys):
    assert main(["schema"]) == 0
    printed = capsys.readouterr().out
    Draft7Validator.check_schema(json.loads(printed))
    assert "(?i" not in printed
    assert "x-kubernetes" not in printed


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_passes(example):
    (job,) = [each.value for each in read_documents(example) if each.value["kind"] == "TrainingJob"]
    Draft7Validator(SCHEMA).validate(job)


@pytest.mark.parametrize(
    ("fields", "is_good"),
    [
        ({"precision": "BF16", "accelerator": "Gpu", "resume": "allowChanges"}, True),
        ({"validation": {"trigger": "At 10, 20 Epochs"}, "output": None}, True),
        ({"params": {"anything": [1, None]}, "podTemplate": {"spec": {"hostIPC": True}}}, True),
        ({"precision": "bf16x"}, False),
        ({"batchsize": 8}, False),
        ({"replicas": 0}, False),
        ({"extensions": [{"type": "A", "trigger": "often"}]}, False),
        ({"plugins": [{"type": "A"}]}, False),
        ({"resume": "allow_changes"}, False),
        ({"extensions": [{"name": "a"}]}, False),
        ({"failurePolicy": {"maxRestart": 1}}, False),
        ({"output": "pvc://runs/../x"}, False),
    ],
)
def test_it_agrees_with_the_decoder(fields, is_good):
    spec = {"task": "a:B", "epochs": 1, **fields}
    job = {"apiVersion": "kubetrain.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "a"}, "spec": spec}
    try:
        is_decoded = bool(decode(Spec, spec, ("spec",)))
    except FieldError:
        is_decoded = False
    assert Draft7Validator(SCHEMA).is_valid(job) == is_decoded == is_good
