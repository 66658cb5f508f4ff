"""Faults of the storage and of the terminal, under `kubetrain run`."""

import json
import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import pytest

import kubetrain as kt
from kubetrain.session import waiting
from kubetrain.state.store import Store
from tests.support.disks import SmallDisk
from tests.support.processes import ENVIRONMENT, KUBETRAIN, job_file, kubetrain, running, until
from tests.support.tasks import Line, log_of, status_of

pytestmark = pytest.mark.slow
HERE = "tests.storage.test_jobs"


class Chatty(Line):
    def compute_loss(self, batch):
        print("words", flush=True)
        time.sleep(0.01)
        return super().compute_loss(batch)


class SlowSaves(Chatty):
    def prepare(self):
        put, pauses = Store.put, iter([1.1, 10**6])

        def slow_put(store, *arguments):
            time.sleep(next(pauses))
            return put(store, *arguments)

        Store.put = slow_put


class SavesOnce(kt.Extension):
    def __call__(self, trainer):
        if trainer.iteration == 2:
            trainer.save()


class DeletesAndDies(kt.Extension):
    def __call__(self, trainer):
        if trainer.iteration == 3 and not Path("trash").exists():
            until(lambda: trainer.progress.saved_at)
            trainer.publish_status()
            Path("out").rename("trash")
            os.kill(os.getpid(), signal.SIGKILL)


class DiesOnAFullDisk(kt.Extension):
    def __call__(self, trainer):
        if trainer.rank == 0 and not Path("died").exists():
            if trainer.iteration == 1:
                SmallDisk(Path("disk")).fill()
            if trainer.iteration == 4:
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)


if "RANK" in os.environ:  # In a worker.
    waiting.STALE_SECONDS = 0.1


def status_if_there(output):
    return status_of(output) if (output / "status.json").exists() else {}


def test_a_terminal_that_closes_saves_the_run_as_sigterm_does(tmp_path):
    job = job_file(tmp_path, task=f"{HERE}:Chatty", batchSize=8, epochs=10**6, output="out")
    terminal, ours = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *KUBETRAIN, "run", job]
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdin=ours, stdout=ours, stderr=ours) as process:
        try:
            os.close(ours)
            shown = b""
            while shown.count(b"words") < 3:
                shown += os.read(terminal, 1000)
            os.killpg(process.pid, signal.SIGHUP)  # As a shell passes it on to its jobs.
            os.close(terminal)
            assert process.wait() == 128 + signal.SIGHUP
        finally:
            process.kill()
    status = status_of(tmp_path / "out")
    assert (status["phase"], status["restarts"]) == ("Suspended", 0)
    assert status["checkpoint"].endswith(f"{status['progress']['iteration']:09d}")


def test_a_save_that_outlasts_the_grace_period_is_warned_of_before_and_what_it_lost_is_said_after(tmp_path):
    spec = {"batchSize": 8, "epochs": 10**6, "output": "out", "terminationGracePeriodSeconds": 1}
    job = job_file(tmp_path, task=f"{HERE}:SlowSaves", extensions=[{"type": f"{HERE}:SavesOnce"}], **spec)
    with running("run", job, cwd=tmp_path) as process:
        until(lambda: "checkpoint" in status_if_there(tmp_path / "out"))
        process.terminate()
        assert process.wait() == 143
    before, after = status_of(tmp_path / "out")["warnings"]
    assert ("a pod has 1 s to stop" in before, "Iterations 3 to" in after) == (True, True)
    assert after in (tmp_path / "printed").read_text()


def test_a_restart_that_finds_its_output_deleted_says_that_it_begins_again(tmp_path):
    extensions = [{"type": f"{HERE}:{name}"} for name in ("SavesOnce", "DeletesAndDies")]
    job = job_file(tmp_path, task=f"{HERE}:Chatty", batchSize=8, epochs=2, output="out", extensions=extensions)
    done = kubetrain("run", job, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "iteration-000000002 is lost: the output was deleted" in json.dumps(status_of(tmp_path / "out")["warnings"])


def test_a_disk_that_is_full_across_a_restart_costs_no_other_restart_and_no_line_of_the_log(tmp_path, disk):
    class_name, output = f"{HERE}:DiesOnAFullDisk", disk.path / "out"
    spec = {"replicas": 2, "batchSize": 8, "epochs": 2, "output": str(output), "failurePolicy": {"maxRestarts": 1}}
    job = job_file(tmp_path, task=f"{HERE}:Chatty", extensions=[{"type": class_name}], **spec)
    with running("run", job, cwd=tmp_path) as process:
        until(lambda: process.poll() is not None or "Waiting to open" in (tmp_path / "printed").read_text())
        disk.mend()
        assert process.wait() == 0, (tmp_path / "printed").read_text()
    [failure] = status_of(output)["failures"]
    assert (failure["resumed"]["source"], [row["iteration"] for row in log_of(output)]) == ("Rescue", [*range(1, 7)])
