"""The CRD, the reference and install.yaml follow from the code, and the chart from its values."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
import yaml

from hack.generate import CHART, REPO, generated_files, install_text
from kubetrain.api.codec import decode
from kubetrain.api.enums import AMPType
from kubetrain.api.fields import About, described
from kubetrain_operator.model.settings import OperatorSettings
from kubetrain_operator.schema.shapes import schema_of

DIGEST = "sha256:" + "a" * 64


def render(helm, *options, chart=CHART, **values):
    command = [helm, "template", "kubetrain", chart, "--namespace", "ops", "--kube-version", "1.34", "--values", "-"]
    done = subprocess.run([*command, *options], input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return [document for document in yaml.load_all(done.stdout, yaml.CSafeLoader) if document]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs Python 3.11")
def test_the_crd_the_references_and_the_dashboards_have_not_drifted_from_the_code():
    assert [path.name for path, text in generated_files().items() if path.read_text() != text] == [], "make generate"


def test_install_yaml_has_not_drifted_from_the_chart(helm):
    committed = (REPO / "manifests/install.yaml").read_text()
    objects = [list(filter(None, yaml.safe_load_all(text))) for text in (committed, install_text(helm))]
    assert objects[0] == objects[1], "run `make generate`"


def test_the_chart_has_the_packages_version():
    (version,) = re.findall('^version = "(.*)"', (REPO / "pyproject.toml").read_text(), re.MULTILINE)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@dataclass(frozen=True, kw_only=True)
class Sample:
    amp: AMPType | None = described("", None)
    mode: Literal["strict", "allowChanges"] = described("", "strict")
    limit: float = described("", minimum=0.5)


def test_choices_are_taken_in_any_case_and_a_field_with_no_default_is_required():
    schema = schema_of(Sample, About(), checked=True)
    amp, mode, limit = schema["properties"].values()
    assert amp["x-kubernetes-validations"][0]["rule"] == 'self.lowerAscii() in ["apex", "native"]'
    assert mode["x-kubernetes-validations"][0]["message"] == "write one of strict, allowChanges"
    assert (limit["type"], limit["minimum"], schema["required"]) == ("number", 0.5, ["limit"])


@pytest.mark.parametrize(
    ("values", "image"),
    [
        ({}, f"ours/kubetrain-operator@{DIGEST}"),
        ({"registry": "mirror"}, f"mirror/kubetrain-operator@{DIGEST}"),
        ({"registry": "mine", "tag": "v3"}, "mine/kubetrain-operator:v3"),
        ({"registry": "mine", "repository": "other"}, f"mine/other:{importlib.metadata.version('kubetrain')}"),
    ],
)
def test_a_released_chart_names_its_own_images_unless_the_values_name_others(helm, tmp_path, values, image):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    with (chart / "Chart.yaml").open("a") as file:
        yaml.dump({"annotations": {"kubetrain.dev/registry": "ours", "kubetrain.dev/kubetrain-operator": DIGEST}}, file)
    (deployment,) = [item for item in render(helm, chart=chart, image=values) if item["kind"] == "Deployment"]
    assert deployment["spec"]["template"]["spec"]["containers"][0]["image"] == image


def test_both_images_take_a_registry_a_digest_and_pull_secrets(helm):
    image = {"registry": "registry.example.com/ml", "pullSecrets": [{"name": "pull"}]}
    objects = render(helm, image={**image, "digest": DIGEST}, trainerImage={**image, "tag": "v2"})
    (pod,) = [item["spec"]["template"]["spec"] for item in objects if item["kind"] == "Deployment"]
    assert pod["containers"][0]["image"] == f"registry.example.com/ml/kubetrain-operator@{DIGEST}"
    assert pod["imagePullSecrets"] == [{"name": "pull"}]
    settings = decode(OperatorSettings, json.loads(pod["containers"][0]["env"][0]["value"]))
    assert settings.trainer_image == "registry.example.com/ml/kubetrain-trainer:v2"
    assert (settings.trainer_pull_secrets, settings.network_policy_peers) == ([{"name": "pull"}], None)


def test_a_namespaced_install_without_the_crd_has_nothing_cluster_wide(helm):
    objects = render(helm, watchNamespaces=["a", "b"], crd={"install": False}, monitoring={"dashboards": False})
    assert {item["metadata"].get("namespace") for item in objects} == {"ops", "a", "b"}
    assert {item["kind"] for item in objects} == {"ServiceAccount", "Role", "RoleBinding", "Deployment"}


def test_the_operators_pods_take_labels_variables_and_a_disruption_budget(helm):
    extras = {"commonLabels": {"team": "ml"}, "podLabels": {"a": "b"}, "env": [{"name": "X", "value": "1"}]}
    objects = {each["kind"]: each for each in render(helm, podDisruptionBudget={"enabled": True}, **extras)}
    del objects["CustomResourceDefinition"]
    assert {each["metadata"]["labels"]["team"] for each in objects.values()} == {"ml"}
    deployment, budget = objects["Deployment"]["spec"], objects["PodDisruptionBudget"]["spec"]
    assert (budget["selector"], budget["maxUnavailable"]) == (deployment["selector"], 1)
    assert "team" not in deployment["selector"]["matchLabels"], "a selector cannot change in an upgrade"
    assert deployment["template"]["metadata"]["labels"]["a"] == "b"
    assert deployment["template"]["spec"]["containers"][0]["env"][1:] == extras["env"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 1}, "replica"),
        ({"image": {"digest": "abc"}}, "digest"),
        ({"networkPolicy": {"enable": True}}, "enable"),
    ],
)
def test_a_wrong_value_is_refused(helm, values, named):
    with pytest.raises(ValueError, match=named):
        render(helm, **values)
