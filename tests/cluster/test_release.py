"""From `make release` to a downloaded model, through a real registry. `make test-release` runs it."""

import json
import os
import subprocess

import pytest
from safetensors import safe_open

from tests.cluster.kube import CHART, HACK, REPO, Job, eventually, helm, kubectl, needs_own_cluster, on_separate_nodes
from tests.cluster.test_doctor import doctor
from tests.support.processes import job_file, kubetrain

HOST = "10.200.0.1:5000"  # The control plane's address, which exists only in the cluster's own network.
pytestmark = [
    pytest.mark.serial,
    needs_own_cluster,
    pytest.mark.skipif(not os.environ.get("KUBETRAIN_TEST_RELEASE"), reason="takes minutes: run `make test-release`"),
]


@pytest.fixture
def registry(tmp_path):
    settings = {"version": "0.1", "http": {"addr": HOST}, "storage": {"filesystem": {"rootdirectory": str(tmp_path)}}}
    (tmp_path / "registry.yaml").write_text(json.dumps(settings))
    with (tmp_path / "registry.log").open("w") as log:
        server = subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.yaml"], stdout=log, stderr=log)
    eventually(lambda: "listening on" in (tmp_path / "registry.log").read_text())
    yield f"{HOST}/ml"
    server.kill()
    server.wait()


def test_a_release_installs_with_no_setting_and_trains_a_job_that_names_no_image_or_output(registry, tmp_path, name):
    (builder := tmp_path / "buildah").write_text(f'#!/bin/sh\nexec {HACK} buildah "$@"\n')
    builder.chmod(0o755)
    variables = [f"REGISTRY={registry}", "PLAIN_HTTP=1", f"BUILDER={builder}"]
    subprocess.run(["make", "-C", REPO, "release", *variables], check=True)
    chart = (f"oci://{registry}/charts/kubetrain", "--plain-http", "--wait")
    helm("uninstall", "kubetrain", "--wait")
    try:
        helm("install", "kubetrain", *chart)
        assert doctor("--run", cwd=tmp_path)["Training"][0] == "ok"

        values = json.dumps({"profiles": {"default": {"output": "pvc://runs"}}})
        helm("upgrade", "kubetrain", *chart, "--values", "-", stdin=values)
        eventually(lambda: "the profile default" in doctor(cwd=tmp_path)["Operator"][1])
        spec = {"task": "kubetrain.examples.digits:Digits", "epochs": 2, "replicas": 2}
        file = job_file(tmp_path, name, **spec, podTemplate=on_separate_nodes(name))
        done = kubetrain("submit", file, "--no-source", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        pods = Job(name).pods()
        assert {pod["spec"]["nodeName"] for pod in pods} == {"node1", "node2"}
        assert pods[0]["spec"]["containers"][0]["image"].startswith(f"{registry}/kubetrain-trainer@sha256:")
        assert kubetrain("download", name, "--to", "got", cwd=tmp_path).returncode == 0
        with safe_open(tmp_path / "got/model.safetensors", "pt") as weights:
            assert weights.get_tensor("net.2.weight").shape == (10, 128)
    finally:
        kubectl("delete", "tj", name, "--ignore-not-found")
        helm("upgrade", "--install", "kubetrain", CHART, "--reset-values", "--wait")
