"""`kubetrain sweep` and `compare`, with jobs on the cluster."""

import json
import os
import signal

import pytest

from tests.cluster.kube import eventually, get, kubectl, needs_own_cluster
from tests.support.processes import job_file, kubetrain, running

# It is halfway until the test lets it go on. The poor one would never end.
SCRIPT = """
import os, pathlib, sys, time
import kubetrain

loss, go = float(sys.argv[1]), pathlib.Path(os.environ["KUBETRAIN_OUTPUT"]).parent / "go"
while not go.exists() or loss > 5:
    kubetrain.report(val_loss=loss + 1, iteration=1, iterations=2)
    time.sleep(0.3)
kubetrain.report(val_loss=loss, iteration=2, iterations=2)
"""
ODD = "=1+1 $(x) {{y}}"


@pytest.fixture
def trials(name):
    yield lambda: get("tj", f"--selector=kubetrain.dev/sweep={name}")["items"]
    kubectl("delete", "tj", f"--selector=kubetrain.dev/sweep={name}", "--wait=false")


@needs_own_cluster
def test_a_sweep_that_is_killed_midway_is_picked_up_and_outlasts_a_failure(tmp_path, name, make_claim, trials):
    volume, here = make_claim(name, 0o777), tmp_path / "project"
    here.mkdir()
    (here / "train.py").write_text(SCRIPT)
    spec = {"script": "train.py", "args": ["0"], "output": f"pvc://{name}/run", "failurePolicy": {"maxRestarts": 0}}
    file = job_file(here, **spec, ttlSecondsAfterFinished=0, terminationGracePeriodSeconds=1)
    values = f"args[0]='3','2','{ODD}','9','1','1.5'"
    command = ["sweep", file, "--set", values, "--metric", "val_loss", "--stop-early", "--name", name]

    def notes():
        return [json.loads(each["metadata"]["annotations"]["kubetrain.dev/trial"]) for each in trials()]

    with running(*command, "--parallel", 2, cwd=here) as process:
        eventually(notes, lambda found: len(found) > 1 and all("curves" in each for each in found))
        os.kill(process.pid, signal.SIGKILL)
    first = [each["metadata"]["uid"] for each in trials()]
    assert len(first) == 2
    (here / "train.py").write_text("raise SystemExit('This edit came after the sweep began.')")
    (volume / "go").touch()
    eventually(lambda: all(each["status"]["phase"] == "Succeeded" for each in trials()))

    done = kubetrain(*command, cwd=here)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The trials keep the code that the sweep began with" in done.stderr
    best, settings = done.stdout.splitlines()[-2:]
    assert best.startswith(f"The best trial is {name}-4, with the least val_loss: 1. Its output is pvc://{name}/run-4-")
    assert settings == """Its settings: --set 'args[0]="1"'"""
    jobs = trials()
    assert [each["metadata"]["name"] for each in jobs] == [f"{name}-{number}" for number in range(6)]
    assert [each["metadata"]["uid"] for each in jobs[:2]] == first
    assert jobs[2]["spec"]["args"] == [ODD]
    assert jobs[2]["metadata"]["annotations"]["kubetrain.dev/settings"] == f"args[0]={ODD}"
    assert len({each["spec"]["output"] for each in jobs}) == 6

    compared = kubetrain("compare", f"sweep/{name}", "-o", "json", "--plot", "curves.svg", cwd=here)
    assert compared.returncode == 0, compared.stderr
    assert [(row["state"], row["settings"]["args[0]"], row["results"]) for row in json.loads(compared.stdout)] == [
        ("Succeeded", "3", {"val_loss": 3}),
        ("Succeeded", "2", {"val_loss": 2}),
        ("Failed", ODD, {}),
        ("StoppedEarly", "9", {"val_loss": 10}),
        ("Succeeded", "1", {"val_loss": 1}),
        ("Succeeded", "1.5", {"val_loss": 1.5}),
    ]
    assert (here / "curves.svg").stat().st_size
