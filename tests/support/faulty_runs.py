"""Runs a job whose task injures itself, and compares what it leaves with an unbroken run's."""

from collections import Counter
from typing import NamedTuple

from safetensors.torch import load_file

from tests.support.faults import notes
from tests.support.processes import job_file, kubetrain
from tests.support.tasks import assert_same, log_of, status_of

HERE = "tests.support.faults"
JOB = {
    "task": f"{HERE}:Fragile",
    "replicas": 2,
    "batchSize": 8,
    "epochs": 4,
    "output": "out",
    "checkpoint": {"trigger": "5 iterations"},
    "extensions": [
        {"type": f"{HERE}:shrink", "name": "before"},
        {"type": f"{HERE}:Witness"},
        {"type": f"{HERE}:shrink", "name": "after"},
        {"type": "WeightAverage", "options": {"decay": 0.5}},
        {"type": "KeepBest"},
    ],
}


class Run(NamedTuple):
    folder: object
    code: int
    printed: str

    @property
    def failures(self):
        return status_of(self.folder / "out").get("failures", [])

    def story(self):
        return [(each["reason"], each.get("rank"), *each["resumed"].values()) for each in self.failures]

    def steps(self, rank):
        return Counter(iteration for of_rank, iteration in notes(self.folder, "step") if of_rank == rank)

    def results(self):
        files = {path.name: load_file(path) for path in (self.folder / "out").glob("*.safetensors")}
        rows = [
            {name: value for name, value in row.items() if name != "elapsed"} for row in log_of(self.folder / "out")
        ]
        return files, rows


def write_job(folder, plan="", policy=None, **changes):
    spec = JOB | {"failurePolicy": {"maxRestarts": 20} | (policy or {}), "env": [{"name": "PLAN", "value": plan}]}
    return job_file(folder, **{key: value for key, value in (spec | changes).items() if value is not None})


def run(folder, plan="", policy=None, **changes):
    folder.mkdir(exist_ok=True)
    done = kubetrain("run", write_job(folder, plan, policy, **changes), cwd=folder)
    return Run(folder, done.returncode, done.stderr)


def assert_same_run(found, expected):
    assert found.code == 0, found.printed
    (files, rows), (expected_files, expected_rows) = found.results(), expected.results()
    assert_same(files, expected_files)
    assert rows == expected_rows
