"""Runs the real command line."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

from kubetrain.api.processes import is_alive, is_stopped

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "manifests/examples"
KUBETRAIN = [sys.executable, "-m", "kubetrain"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "trainer"), os.environ.get("PYTHONPATH")]))
}


def job_file(folder, name="job", **spec):
    job = {"apiVersion": "kubetrain.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": name}, "spec": spec}
    path = Path(folder, f"{name}.yaml")
    path.write_text(yaml.safe_dump(job, sort_keys=False))
    return path


def kubetrain(*arguments, cwd, env=ENVIRONMENT):
    command = [*KUBETRAIN, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@contextlib.contextmanager
def running(*arguments, cwd):
    """In a process group of its own. What it prints is in `cwd/printed`."""
    with Path(cwd, "printed").open("w") as printed:
        command = [*KUBETRAIN, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=cwd, env=ENVIRONMENT, stdout=printed, stderr=printed, start_new_session=True
        )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def frozen(*pids):
    """Stops them in that order, and leaves none behind."""
    handles = [os.pidfd_open(pid) for pid in pids]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
            until(lambda pid=pid: is_stopped(pid))
        yield
    finally:
        for handle in handles:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            os.close(handle)


def until(probe, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


def is_gone(pid):
    return not is_alive(pid)


def children_of(pid):
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return [int(child) for child in found.stdout.split()]
