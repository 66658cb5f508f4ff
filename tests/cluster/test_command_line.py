"""`submit`, `status`, `logs` and `download`, run as a user would."""

import json
import os
import random
import re
import signal
from pathlib import Path

import pytest
import yaml

import kubetrain as kt
from tests.cluster.kube import WAITS, Job, apply, eventually, get, kubectl, names, needs_own_cluster, shell
from tests.cluster.link import link_to_the_api_server
from tests.support.processes import job_file, kubetrain, running


def succeeds(*arguments, cwd):
    done = kubetrain(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def fails(*arguments, cwd, code=1):
    done = kubetrain(*arguments, cwd=cwd)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stdout + done.stderr
    return done


def write_job(folder, spec):
    job_file(folder, folder.name, **spec).rename(folder / "job.yaml")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sources_of(name):
    """The ConfigMaps that the job owns."""
    config_maps = get("configmaps")["items"]
    return [each for each in config_maps if name in (by["name"] for by in each["metadata"].get("ownerReferences", ()))]


def test_init_submit_and_download_give_the_model_that_run_gives(here, name):
    from safetensors.numpy import load_file

    succeeds("init", cwd=here)
    succeeds("run", cwd=here)
    done = succeeds("submit", cwd=here)
    assert "Shipping 2 files" in done.stderr
    assert "iteration 640/640: loss=" in done.stderr
    assert done.stdout.startswith(f"{name} has finished.")
    assert f"pvc://runs/{name}" in succeeds("status", cwd=here).stdout
    assert "[0] iteration 640/640" in succeeds("logs", cwd=here).stdout

    succeeds("download", cwd=here)
    local, fetched = (load_file(here / f"runs/{each}/model.safetensors") for each in (name, f"{name}-download"))
    assert local.keys() == fetched.keys()
    assert all(abs(local[key] - fetched[key]).max() < 1e-5 for key in local)

    (source,) = names(sources_of(name))
    kubectl("delete", "tj", name)
    eventually(lambda: source not in names(get("configmaps")["items"]))


def test_submitting_again_after_an_edit(here, name):
    write_job(here, shell("./say/it", output=f"pvc://runs/{name}"))
    (here / "say").mkdir()
    (here / "say/it").write_text("#!/bin/sh\necho one; exit 7")
    (here / "say/it").chmod(0o755)
    (here / "job.yaml").write_text((here / "job.yaml").read_text() + '  failurePolicy: {maxRestarts: "0"}\n')
    assert "exit code 7" in fails("submit", cwd=here).stdout
    assert kubetrain("status", cwd=here).returncode == 0
    fails("status", "--watch", cwd=here)

    (here / "say/it").write_text("#!/bin/sh\necho two")
    succeeds("submit", cwd=here)  # A failed job is replaced unasked.
    assert "there already, unchanged" in succeeds("submit", cwd=here).stderr

    (here / "say/it").write_text("#!/bin/sh\necho three")
    assert "differs from it in: the code" in fails("submit", cwd=here).stderr
    assert "would replace" in succeeds("submit", "--replace", "--dry-run", cwd=here).stderr
    assert succeeds("logs", cwd=here).stdout.endswith("[0] two\n")
    beside = json.loads(succeeds("submit", "--new", "--detach", "-o", "json", cwd=here).stdout)
    assert beside["spec"]["output"] == f"pvc://runs/{beside['metadata']['name']}" != f"pvc://runs/{name}"
    succeeds("submit", "--replace", cwd=here)
    assert succeeds("logs", cwd=here).stdout.endswith("[0] three\n")
    assert [each["metadata"]["ownerReferences"][0]["uid"] for each in sources_of(name)] == [
        get("tj", name)["metadata"]["uid"]
    ]


def test_ctrl_c_leaves_the_job_and_logs_follow_it_into_new_pods(here, name, tmp_path):
    job = Job(name)
    write_job(here, shell(f"echo hello $PET_NODE_RANK; {WAITS}", replicas=2, terminationGracePeriodSeconds=1))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore it.
    try:
        with running("submit", "--no-source", cwd=here) as submit:
            eventually(lambda: "is running on 2 pods" in (here / "printed").read_text())
            os.killpg(submit.pid, signal.SIGINT)
            assert submit.wait() == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert f"{name} goes on." in (here / "printed").read_text()

    def lines():
        return [line for line in (tmp_path / "printed").read_text().splitlines() if line[:4] in ("[0] ", "[1] ")]

    with running("logs", f"tj/{name}", "-f", cwd=tmp_path) as logs:
        eventually(lambda: len(lines()) == 2)
        job.finish(job.pods()[1], 3)
        job.until(phase="Running", restarts=1)
        eventually(lambda: sum("hello" in line for line in lines()) == 4)
        for pod in (last := job.live_pods()):
            job.finish(pod)
            eventually(lambda pod=pod: "told to exit" in job.log(pod))
        assert logs.wait(120) == 0
    new_pod = f"[1] --- now in pod {last[1]['metadata']['name']} ---"
    of_one = ["[1] hello 1", "[1] told to exit", new_pod, "[1] hello 1", "[1] told to exit"]
    assert [line for line in lines() if line.startswith("[1]")] == of_one

    # The pod that failed is kept, so its log is still there.
    merged = [line.split(" ", 1) for line in succeeds("logs", "--timestamps", cwd=here).stdout.splitlines()]
    assert [time for time, _ in merged] == sorted(time for time, _ in merged)
    assert [text for _, text in merged if text.startswith("[1] ")] == of_one
    assert [text for _, text in merged[-2:]] == ["[0] told to exit", "[1] told to exit"]
    only = succeeds("logs", "--replica", "0", "--tail", "1", cwd=here).stdout
    assert (only.splitlines()[-1], "hello" in only, "[1" in only) == ("[0] told to exit", False, False)


def test_download_while_it_runs_after_it_ends_and_after_it_is_gone(here, name):
    job, odd = Job(name), "-a b;$(x)"
    script = (
        f'mkdir -p "$KUBETRAIN_OUTPUT/sub"; cp data "$KUBETRAIN_OUTPUT"; cd "$KUBETRAIN_OUTPUT"; echo 1 > \'sub/{odd}\''
    )
    write_job(here, shell(f"{script}; ln -s /etc/passwd link; echo ready; {WAITS}", output=f"pvc://runs/{name}/{odd}"))
    (here / "data").write_bytes(data := random.randbytes(2**20 - 4096))  # Nearly all that a ConfigMap takes.
    assert succeeds("submit", "-d", cwd=here).stdout == f"trainingjob.kubetrain.dev/{name}\n"
    job.until(phase="Running")
    eventually(lambda: "ready" in job.log(job.pods()[0]))
    expected = {"data": data, f"sub/{odd}": b"1\n"}

    assert "Left out './link'" in succeeds("download", "--to", "a", cwd=here).stderr
    assert files_in(here / "a") == expected
    assert "has no nothing. It has: data link sub" in fails("download", name, "nothing", cwd=here).stderr
    job.finish(job.pods()[0])
    job.until(phase="Succeeded")
    succeeds("download", name, f"sub/{odd}", "--to", "b", cwd=here)
    assert files_in(here / "b") == {f"sub/{odd}": b"1\n"}
    kubectl("delete", "tj", name)
    succeeds("download", f"pvc://runs/{name}/{odd}", "--to", "c", cwd=here)
    assert files_in(here / "c") == expected
    assert "download-" not in kubectl("get", "tj", "-oname")


def test_submitting_again_restores_the_shipped_config_map(here, name):
    write_job(here, shell("true", suspend=True))
    (here / "code.py").write_text(f"# No other job shares this: {name}")
    shipped = json.loads(succeeds("submit", "-ojson", cwd=here).stdout)["spec"]["source"]["configMap"]
    before = get("configmap", shipped)
    kubectl("delete", "configmap", shipped)
    assert "Restoring the ConfigMap" in succeeds("submit", cwd=here).stderr
    after = get("configmap", shipped)
    assert after["binaryData"] == before["binaryData"]
    assert after["metadata"]["ownerReferences"] == before["metadata"]["ownerReferences"]


def test_a_namespace_with_no_claim(here, name, namespace):
    if get("storageclasses")["items"]:
        pytest.skip("this cluster has storage classes of its own")
    eventually(lambda: kubectl("get", "serviceaccount/default", "-n", namespace, "--ignore-not-found"))
    write_job(here, shell("true", output="pvc://rnus/a"))
    assert (
        'spec.output: this namespace has no claim "rnus"' in fails("submit", "-n", namespace, cwd=here, code=2).stderr
    )
    write_job(here, shell("true", output="runs/a"))
    assert "its output is lost with its pod" in succeeds("submit", "-n", namespace, cwd=here).stderr
    assert "ended with it" in fails("-n", namespace, "download", cwd=here).stderr
    assert f'there is no job "{name}"' in fails("status", cwd=here).stderr

    metadata = {"name": name, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    apply({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata, "provisioner": "none"})
    try:
        options = ("submit", "-n", namespace, "--replace", "-o", "yaml")
        eventually(lambda: "PersistentVolumeClaim" in succeeds(*options, "--dry-run", cwd=here).stdout)
        write_job(here, shell("true", output="runs/a", replicas=2))
        assert 'Create a ReadWriteMany claim "runs"' in fails(*options, cwd=here, code=2).stderr
        assert not get("pvc", "-n", namespace)["items"], "a claim that never binds would block later jobs"
        write_job(here, shell("true", output="runs/a"))
        assert yaml.safe_load(succeeds(*options, "-d", cwd=here).stdout)["spec"]["output"] == "pvc://runs/a"
        claim = get("pvc", "runs", "-n", namespace)
        assert claim["spec"]["storageClassName"] == name

        # Two jobs on that disk must run on the node that it is attached to.
        succeeds("submit", "-n", namespace, "--new", "-d", cwd=here)
        pods = eventually(lambda: get("pods", "-n", namespace)["items"], lambda pods: len(pods) == 2)
        for pod, other in (pods, pods[::-1]):
            (term,) = pod["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
            assert term["labelSelector"]["matchLabels"].items() <= other["metadata"]["labels"].items()
    finally:
        kubectl("delete", "storageclass", name)


@needs_own_cluster
def test_a_user_who_may_only_view_is_told_so_and_nothing_is_left_behind(here, name, namespace, tmp_path):
    kubectl("create", "serviceaccount", "viewer", "-n", namespace)
    binding = ("--clusterrole=view", f"--serviceaccount={namespace}:viewer")
    kubectl("create", "rolebinding", "viewer", *binding, "-n", namespace)
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "-ojson"))
    config["users"].append(
        {"name": "viewer", "user": {"token": kubectl("create", "token", "viewer", "-n", namespace).strip()}}
    )
    context = {**config["contexts"][0]["context"], "user": "viewer", "namespace": namespace}
    config["contexts"].append({"name": "viewer", "context": context})
    (tmp_path / "config").write_text(json.dumps(config))
    as_viewer = ("--kubeconfig", tmp_path / "config", "--context", "viewer")
    write_job(here, shell("true", suspend=True))
    (here / "code.py").write_text("")

    with pytest.raises(kt.ForbiddenError) as refusal:
        kt.Client(kubeconfig=tmp_path / "config", context="viewer").submit(here / "job.yaml", ship=False)
    assert (refusal.value.code, refusal.value.reason) == (403, "Forbidden")
    assert "ask for the role `edit`" in fails("submit", *as_viewer, cwd=here).stderr
    assert set(names(get("configmaps", "-n", namespace)["items"])) <= {"kube-root-ca.crt"}
    succeeds("submit", "-n", namespace, cwd=here)
    assert eventually(lambda: "is suspended" in succeeds("status", *as_viewer, cwd=here).stdout)


@needs_own_cluster
def test_following_outlasts_a_broken_connection_and_sees_the_end_of_a_job_deleted_at_once(here, name, tmp_path):
    link, job = link_to_the_api_server(tmp_path / "config"), Job(name)
    by_link = ("--kubeconfig", tmp_path / "config")
    write_job(
        here, shell(f"for n in $(seq 9999); do echo line $n; sleep 0.1; done & {WAITS}", ttlSecondsAfterFinished=0)
    )

    def numbers():
        return [int(each) for each in re.findall(r"line (\d+)\n", (tmp_path / "printed").read_text())]

    with link.listener, running("submit", "--no-source", *by_link, cwd=here) as submit:
        eventually(lambda: "is running" in (here / "printed").read_text())
        with running("logs", name, "-f", *by_link, cwd=tmp_path) as logs:
            first = len(eventually(numbers))
            eventually(lambda: len(numbers()) > first)
            link.cut()
            eventually(lambda: "Lost the connection" in (here / "printed").read_text())
            so_far = len(job.log(job.pods()[0]).splitlines())
            link.is_down = False
            eventually(lambda: len(numbers()) > so_far + 10)
            job.finish(job.pods()[0])
            assert (submit.wait(120), logs.wait(120)) == (0, 0)
    assert numbers() == list(range(1, len(numbers()) + 1))
    assert f"{name} has finished." in (here / "printed").read_text()


FORMS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "several documents": lambda text: f"---\n# Nothing.\n---\n{text}---\n".encode(),
    "exponent": lambda text: text.replace("0.01", "1e-2").encode(),
    "anchor": lambda text: text.replace("replicas: 2", "<<: &size {replicas: 2}").encode(),
}


def test_kubectl_reads_a_file_as_people_save_it_to_the_job_that_we_read(tmp_path):
    from kubetrain.job_files.job import read_job

    clean, file = (Path(__file__).parents[2] / "manifests/examples/digits.yaml").read_text(), tmp_path / "job.yaml"
    clean = clean.replace("name: digits", "name: as-people-save-it")
    for form, rewrite in FORMS.items():
        file.write_bytes(rewrite(clean))
        served = json.loads(kubectl("create", "--dry-run=server", "-ojson", "-f", str(file)))
        assert served["spec"] == read_job(file).written_spec() == yaml.safe_load(clean)["spec"], form


def test_the_api_server_takes_what_convert_makes(tmp_path):
    from tests.cli.test_convert import PYTORCH_JOB, TRAIN_JOB

    (tmp_path / "old.yaml").write_text(json.dumps(PYTORCH_JOB) + "\n---\n" + json.dumps(TRAIN_JOB))
    converted = succeeds("convert", "old.yaml", cwd=tmp_path).stdout
    assert kubectl("create", "--dry-run=server", "-f", "-", stdin=converted).count("created") == 2
