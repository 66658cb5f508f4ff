"""`kubetrain run` with `--smoke`, `--debug` and `--new`."""

import json
import subprocess

import pytest

from tests.support.processes import ENVIRONMENT, KUBETRAIN, job_file, kubetrain
from tests.support.tasks import status_of

MODULE = """
import os, pathlib
from tests.support.tasks import Line, points

class Long(Line):
    def val_data(self):
        return points(10_000)

    test_data = val_data

    def compute_loss(self, batch):
        with open(f"calls{os.environ['RANK']}", "a") as calls:
            print(os.getpid(), "train" if self.training else "evaluate", file=calls)
        return super().compute_loss(batch)

    def make_scheduler(self, optimizer, iterations):
        pathlib.Path("length").write_text(str(iterations))

    def export(self, folder):
        pathlib.Path("exported").write_text(str(folder))
        (folder / "mine").touch()

class Broken(Line):
    def compute_loss(self, batch):
        breakpoint()
        hint = "in the frame"
        raise ValueError("my own words")
"""
SCRIPT = """
import os, sys
import helper
breakpoint()
print("as a rank of", os.environ["WORLD_SIZE"], __name__, sys.argv[1:])
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    return tmp_path


def debugged(folder, typed):
    command = [*KUBETRAIN, "run", "--debug"]
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, input=typed, capture_output=True, text=True)


@pytest.mark.slow
def test_a_smoke_test_trains_evaluates_resumes_and_exports_and_keeps_nothing(folder):
    job_file(folder, task="mine:Long", devices=2, batchSize=4, iterations=1_000_000, output="out")
    done = kubetrain("run", "--smoke", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "wrote: checkpoints, export, log.jsonl, model.safetensors" in done.stdout
    pids, calls = zip(*map(str.split, (folder / "calls1").read_text().splitlines()), strict=True)
    assert list(calls) == (["train"] * 2 + ["evaluate"] * 2) * 2 + ["evaluate"] * 2
    assert pids[3] != pids[4]
    assert (folder / "length").read_text() == "1000000"
    assert not (folder / "out").exists()
    assert not (folder / (folder / "exported").read_text()).exists()


@pytest.mark.slow
def test_a_breakpoint_and_a_post_mortem_work_in_a_job_of_many_ranks(folder):
    job_file(folder, task="mine:Broken", replicas=2, strategy="fsdp", loaderWorkers=2, batchSize=8, epochs=1)
    done = debugged(folder, "p 'samples', len(batch[0])\ncontinue\np hint.upper()\nquit\n")
    assert done.returncode == 1
    assert "('samples', 4)" in done.stdout
    assert "IN THE FRAME" in done.stdout
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.endswith("job failed on rank 0 (WorkerError): ValueError: my own words\n")


@pytest.mark.slow
def test_a_script_is_debugged_as_one_rank(folder):
    (folder / "code").mkdir()
    (folder / "code/train.py").write_text(SCRIPT)
    (folder / "code/helper.py").touch()
    job_file(
        folder,
        script="code/train.py",
        args=["$(WORD)"],
        env=[{"name": "WORD", "value": "a b"}],
        replicas=3,
        output="out",
    )
    done = debugged(folder, "p 6 * 7\ncontinue\n")
    assert done.returncode == 0, done.stderr
    assert "42\n" in done.stdout
    assert "as a rank of 1 __main__ ['a b']" in done.stdout
    assert json.loads((folder / "out/run.json").read_text())["finished"]


@pytest.mark.slow
def test_ctrl_c_at_the_prompt_is_pdbs_and_quitting_is_no_failure(folder):
    job_file(folder, task="mine:Broken", epochs=1, output="out")
    done = debugged(folder, "import signal; signal.raise_signal(signal.SIGINT)\nquit\n")
    assert "KeyboardInterrupt" in done.stdout
    assert done.stderr.endswith("job was interrupted.\n")
    assert status_of(folder / "out")["phase"] == "Suspended"
    assert json.loads((folder / "out/run.json").read_text())["name"] == "job"


@pytest.mark.slow
def test_a_new_run_stands_beside_the_old_output_and_says_what_made_it(folder):
    (folder / "train.py").write_text("import os; assert not os.listdir(os.environ['KUBETRAIN_OUTPUT'])")
    (folder / "out").mkdir()
    job_file(folder, script="train.py", output="out", env=[{"name": "MINE", "value": "s3cr3t"}])
    done = kubetrain("run", "--new", "--set", "args=[--lr, '0.1', --token, s3cr3t]", cwd=folder)
    assert done.returncode == 0, done.stderr
    [new] = folder.glob("out-*")
    assert new.name in done.stdout
    assert not list((folder / "out").iterdir())
    record = json.loads(text := (new / "run.json").read_text())
    assert record["spec"]["args"] == ["--lr", "0.1", "--token", "(withheld)"]
    assert list(record["code"]["files"]) == ["train.py"]
    assert "s3cr3t" not in text


@pytest.mark.parametrize(("option", "spec"), [("--smoke", {"script": "a.py"}), ("--debug", {"command": ["true"]})])
def test_what_an_option_cannot_serve_is_refused(tmp_path, option, spec):
    done = kubetrain("run", option, job_file(tmp_path, **spec), cwd=tmp_path)
    assert done.returncode == 2
    assert f"job.yaml:6: spec.{next(iter(spec))}: {option} needs a task" in done.stderr
