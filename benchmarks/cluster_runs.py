"""Runs of the model in `in_pods` on hack/cluster, watched through the folder of the claim `runs`."""

import contextlib
import secrets
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.cluster.kube import ONE_THREAD, OWN_CLUSTER, Job, apply, kubectl, manifest, spread_over_nodes

RUNS = Path(str(OWN_CLUSTER), "volumes/runs")


class Entry(NamedTuple):
    time: float
    iteration: int
    pod: str


def diary(name, rank):
    path = RUNS / name / f"rank-{rank}"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Entry(float(time), int(iteration), pod) for time, iteration, pod in map(str.split, lines)]


@dataclass(frozen=True)
class Session:
    """All its objects and folders are named after it."""

    name: str

    def make_folder(self, suffix):
        name = f"{self.name}-{suffix}"
        (RUNS / name).mkdir()
        (RUNS / name).chmod(0o777)
        return name

    @property
    def labels(self):
        return {"benchmark": self.name}

    def start(self, suffix, pause, disk=None, **fields):
        name = self.make_folder(suffix)
        if disk:
            disk.hold_output_of(name)
        spec = {
            "task": "ours:Regression",
            "params": {"pause": pause},
            "extensions": [{"type": "ours:Witness"}],
            "source": {"configMap": self.name},
            "output": f"pvc://runs/{name}/output",
            "batchSize": 24,
            "iterations": 1_000_000,
            "env": ONE_THREAD,
            "podTemplate": spread_over_nodes(name),
        }
        apply(manifest(name, {**spec, **fields}, labels=self.labels))
        return Job(name)


@contextlib.contextmanager
def new_session(kind):
    """After an error the folders stay, to be looked at."""
    if not OWN_CLUSTER:
        sys.exit("run this under `hack/cluster exec`")
    session = Session(f"{kind}-{secrets.token_hex(2)}")
    files = [f"--from-file={path}" for path in Path(__file__).with_name("in_pods").glob("*.py")]
    kubectl("create", "configmap", session.name, *files)
    try:
        yield session
    finally:
        kubectl("delete", "tj,jobs,services", "-l", f"benchmark={session.name}", "--cascade=foreground")
        kubectl("delete", "configmap", session.name)
    for folder in RUNS.glob(f"{session.name}-*"):
        shutil.rmtree(folder)
