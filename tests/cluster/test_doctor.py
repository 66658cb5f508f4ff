"""`kubetrain doctor`, run as a user would."""

import json
import re

from tests.cluster.kube import apply, eventually, get, kubectl, needs_own_cluster
from tests.support.processes import kubetrain


def doctor(*arguments, cwd, code=0):
    """By subject: the level, and all that it says."""
    done = kubetrain("doctor", *arguments, cwd=cwd)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stdout + done.stderr
    findings = re.findall(r"^(\w+) +(\w+) +(.*(?:\n .*)*)", done.stdout, re.MULTILINE)
    return {subject: (level, text) for level, subject, text in findings}


@needs_own_cluster
def test_it_proves_a_sound_namespace_with_a_job_on_two_nodes(tmp_path):
    found = doctor("--run", "--gpus=0", cwd=tmp_path)
    subjects = ("Operator", "Pods", "Storage", "Queue", "Training", "Network", "Prometheus")
    assert {subject: found[subject][0] for subject in subjects} == dict.fromkeys(subjects, "ok"), found
    assert "node1 and node2" in found["Training"][1]
    assert float(re.search(r"of (\S+) GB/s", found["Network"][1])[1]) > 0


@needs_own_cluster
def test_an_editor_is_told_what_is_wrong_what_cannot_be_seen_and_the_way_out(tmp_path, namespace):
    kubectl("create", "serviceaccount", "editor", "-n", namespace)
    binding = ("--clusterrole=edit", f"--serviceaccount={namespace}:editor")
    kubectl("create", "rolebinding", "editor", *binding, "-n", namespace)
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "-ojson"))
    config["users"][0]["user"] = {"token": kubectl("create", "token", "editor", "-n", namespace).strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    quota = {"metadata": {"name": "cpus", "namespace": namespace}, "spec": {"hard": {"requests.cpu": "8"}}}
    apply({"apiVersion": "v1", "kind": "ResourceQuota", **quota})
    eventually(lambda: get("resourcequota", "cpus", "-n", namespace).get("status", {}).get("used"))
    as_editor = ("--kubeconfig", tmp_path / "config", "-n", namespace)

    found = doctor(*as_editor, cwd=tmp_path)
    levels = {subject: found[subject][0] for subject in ("Operator", "Pods", "Storage", "GPUs")}
    assert levels == {"Operator": "ok", "Pods": "warning", "Storage": "warning", "GPUs": "unknown"}
    assert all("\n" in text for level, text in found.values() if level != "ok"), "each has its way out"
    assert "wants `resources`" in found["Pods"][1]
    assert 'no profile "big"' in doctor(*as_editor, "--profile=big", cwd=tmp_path, code=1)["Operator"][1]
    assert "the role `edit`" in doctor(*as_editor[:2], "-n", "default", cwd=tmp_path, code=1)["Operator"][1]
    assert not get("tj", "-n", namespace)["items"]
