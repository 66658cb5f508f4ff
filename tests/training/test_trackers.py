"""MLflow on a local store and W&B offline, on their real libraries. The oracle is the output's log."""

import json
import math
import os
import struct

import pytest

import kubetrain as kt
from kubetrain.api.rendezvous import listen
from kubetrain.extensions.tracker_clients import Ending, MLflowClient, Row, Superseded, TrackedRun
from tests.support.faults import Tracked
from tests.support.processes import ENVIRONMENT, job_file, kubetrain, until
from tests.support.tasks import fit, log_of, sigterm_at

mlflow = pytest.importorskip("mlflow")
records = pytest.importorskip("wandb.proto.wandb_internal_pb2")

SECRET = "not-for-a-tracker"
BLOCK_BYTES, HEADER_BYTES = 2**15, 7


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlruns").as_uri())
    for name in ("TMPDIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path.parent))
    return mlflow.MlflowClient(uri)


def runs_in(store):
    return store.search_runs([each.experiment_id for each in store.search_experiments()])


def history_in(store, name):
    [run] = runs_in(store)
    return [(each.step, each.value) for each in store.get_metric_history(run.info.run_id, name)]


def records_in(file):
    """An offline run is a log in LevelDB's format, after a header of its own."""
    data, start, record = file.read_bytes(), HEADER_BYTES, b""
    while start + HEADER_BYTES <= len(data):
        if (left := -start % BLOCK_BYTES) and left < HEADER_BYTES:
            start += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, start)
        start += HEADER_BYTES + size
        record += data[start - size : start]
        if kind in (1, 4) and start <= len(data):  # It is whole, or this is its last piece.
            yield records.Record.FromString(record)
            record = b""


def offline_records(output, kind):
    files = sorted(output.glob("wandb/offline-run-*/*.wandb"))
    return [getattr(each, kind) for file in files for each in records_in(file) if each.HasField(kind)]


def as_dict(items):
    return {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}


def fail_at_14(trainer):
    if trainer.iteration == 14:
        raise ValueError("bad luck")


@pytest.mark.slow
def test_through_kills_an_outage_a_stop_and_an_error_there_is_one_run_with_each_step_once(tmp_path, store):
    output, params = tmp_path / "out", {"evaluates": True, "hf_token": SECRET}

    def has_ended(status, exit_code):
        codes = [each.exit_code for each in offline_records(output, "exit")]
        return ([run.info.status for run in runs_in(store)], codes[-1:]) == ([status], [exit_code])

    def go_on(*extensions, epochs=5, uri=None):
        trackers = [kt.MLflow(uri, "tests"), kt.WandB("tests")]
        return fit(Tracked, params=params, epochs=epochs, output=output, extensions=[*extensions, *trackers])

    # The first kill comes before any checkpoint. The second goes back to one, and leaves no restart.
    job = job_file(
        tmp_path,
        task="tests.support.faults:Tracked",
        extensions=[
            {"type": "tests.support.faults:Witness"},
            {"type": "MLflow", "options": {"experiment": "tests"}},
            {"type": "WandB", "options": {"project": "tests"}},
        ],
        env=[{"name": "PLAN", "value": "kill 0 extension 3,kill 0 extension 9"}],
        failurePolicy={"maxRestarts": 1, "rescue": False},
        checkpoint={"trigger": "3 iterations"},
        **{"params": params, "batchSize": 8, "epochs": 5, "output": "out"},
    )
    done = kubetrain("run", job, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ENVIRONMENT["PYTHONPATH"]})
    assert done.returncode == 1, done.stderr
    until(lambda: has_ended("KILLED", 255))
    assert [step for step, _ in history_in(store, "loss")] == list(range(1, 9))

    with listen("127.0.0.1") as silent:  # It never answers.
        assert go_on(sigterm_at(12), uri=f"http://127.0.0.1:{silent.getsockname()[1]}").iteration == 12
    with pytest.raises(ValueError, match="bad luck"):
        go_on(fail_at_14)
    until(lambda: has_ended("FAILED", 1))
    go_on(epochs=6)
    assert has_ended("FINISHED", 0)

    rows, sent = log_of(output), [as_dict(each.item) for each in offline_records(output, "history")]
    assert len(rows) == 18
    for name in ("loss", "val_loss", "test_loss"):
        expected = [(row["iteration"], row[name]) for row in rows if name in row]
        assert history_in(store, name) == expected
        assert [(row["_step"], row[name]) for row in sent if name in row] == expected
    assert [row["_step"] for row in sent] == list(range(1, 19))
    assert len({each.run_id for each in offline_records(output, "run")}) == 1

    [run], config = runs_in(store), as_dict(offline_records(output, "config")[-1].update)
    assert (run.info.run_name, run.data.params["params.lr"], run.data.params["batchSize"]) == ("job", "0.1", "8")
    assert (run.data.params["epochs"], run.data.tags["changed.epochs"]) == ("5", "6")
    assert (config["params.lr"], config["epochs"]) == (0.1, 6)
    files = [each for top in (tmp_path / "mlruns", output / "wandb") for each in top.rglob("*") if each.is_file()]
    assert [each for each in files if SECRET.encode() in each.read_bytes()] == []


def attempt(number):
    run = TrackedRun(
        "mlflow", {"uri": None, "experiment": None}, "id", "name", {"a (b)": 1}, None, None, 0, False, number, 0
    )
    (client := MLflowClient(run)).open()
    return client


def test_an_attempt_on_a_machine_that_was_given_up_does_not_end_its_successors_run(store):
    first, _ = attempt(1), attempt(2)
    with pytest.raises(Superseded):
        first.close(Ending.KILLED)
    assert [run.info.status for run in runs_in(store)] == ["RUNNING"]


def test_names_that_mlflow_refuses_and_more_values_than_it_takes_at_once_arrive(store):
    values = {"top@1 (%)": 1.0, "../up": math.inf, "é/x": 3.0}
    attempt(1).send([Row(step, 0.0, values) for step in range(1, 401)])
    assert runs_in(store)[0].data.metrics.keys() == {"top_1 ___", "___up", "é/x"}
    assert len(history_in(store, "é/x")) == 400
