"""What the tests of Horovod and torch_xla share."""

import os

import pytest

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from tests.support.processes import job_file, kubetrain
from tests.support.tasks import sigterm_at, status_of, weights_of


def needs(backend):
    """Marks for a module. Under `make test-backends` nothing is skipped, so a broken build fails."""
    is_provided = os.environ.get("KUBETRAIN_TEST_BACKEND") == backend
    return [pytest.mark.backend, pytest.mark.slow, pytest.mark.skipif(not is_provided, reason="make test-backends")]


def legs(strategy, ranks, task, stops=(None,), **settings):
    """Train in new processes, stopping and resuming at each of `stops`. None is the end. Returns the last weights."""
    settings = {"strategy": strategy, "batch_size": 8, "micro_batch_size": 2, "epochs": 2} | settings

    def train():
        for stop in stops:
            trainer = kt.Trainer(task, **settings)
            if stop:
                trainer.extend(sigterm_at(stop, rank=stop % ranks))
            trainer.fit()
            assert (trainer.state, trainer.iteration) == (("INTERRUPTED", stop) if stop else ("FINISHED", 6))
        return {name: each.cpu() for name, each in weights_of(trainer).items()}

    return on_ranks(train, ranks)[0]


def run_with_a_fault(folder, strategy, rank, signal):
    """The run of `legs` on two replicas, into folder/out. One rank gets the signal during iteration 4."""
    options = {"rank": rank, "signal": signal, "after_steps": 3}
    spec = {"task": "tests.support.tasks:Noisy", "strategy": strategy, "batchSize": 8, "microBatchSize": 2, "epochs": 2}
    spec |= {"plugins": [{"type": "tests.backends.tasks:SignalledOnce", "options": options}], "replicas": 2}
    if signal == "SIGSTOP":
        spec["failurePolicy"] = {"stallTimeout": "10s"}
    done = kubetrain("run", job_file(folder, **spec), "--output", "out", cwd=folder)
    assert done.returncode == 0, done.stderr
    return status_of(folder / "out")


def faults_in(status):
    return [(each["reason"], each["rank"], each["resumed"]) for each in status["failures"]]


def by_verdict(results, verdict):
    return {result.case: result.detail for result in results if result.verdict == verdict}
