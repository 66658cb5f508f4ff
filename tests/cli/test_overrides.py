"""`--set`."""

import pytest

from kubetrain.cli.main import main
from kubetrain.job_files.job import read_job
from kubetrain.job_files.overrides import parse_overrides
from tests.support.processes import job_file

JOB = """\
apiVersion: kubetrain.dev/v1alpha1
kind: TrainingJob
metadata:
  name: digits
spec:
  task: kubetrain.examples.digits:Digits
  params: &shared
    lr: 0.001
  strategyOptions: *shared
  extensions: [{type: Table}]
  epochs: 2
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "job.yaml").write_text(JOB)
    return file


def job_with(file, *assignments):
    return read_job(file, parse_overrides(assignments))


@pytest.mark.parametrize("text", ["3e-4", "64", "true", "null", "[1, 2e-3]", "{a: b}", "'64'", "16:9", "2026-01-01"])
def test_a_value_has_the_type_that_it_would_have_in_the_file(file, text):
    given = job_with(file, f"params.lr={text}").spec.params
    file.write_text(JOB.replace("0.001", text))
    assert repr(given) == repr(read_job(file).spec.params)


@pytest.mark.parametrize(
    "text", ["a: b", "best #1", "a=b", "it's", "*all", "&x", "!!python/none", "- a", "%", "<<", "ü"]
)
def test_text_stays_whole(file, text):
    assert job_with(file, f"params.note={text}").spec.params["note"] == text


def test_a_word_for_a_program_is_text_with_no_quotes(tmp_path):
    file = job_file(tmp_path, script="train.py", args=["a", "b", "c"], env=[{"name": "A"}])
    job = read_job(file, parse_overrides(["args[0]=1.10", "args[1]='no'", "env[0].value=[1"]) | {"args[2]": 0.5})
    assert (job.spec.args, job.spec.env[0]["value"]) == (["1.10", "no", "0.5"], "[1")


def test_paths_reach_new_maps_items_and_metadata_and_leave_an_alias_alone(file):
    job = job_with(
        file,
        *("epochs=9", "params.lr=1", "validation.batches=3", "extensions[0].trigger=2 epochs", "spec.iterations=5"),
        *("epochs=", r"metadata.labels.kueue\.x-k8s\.io/queue-name=team"),
    )
    spec = job.spec
    assert (spec.params, spec.strategy_options) == ({"lr": 1}, {"lr": 0.001})
    assert (spec.epochs, spec.iterations, spec.validation.batches) == (None, 5, 3)
    assert spec.extensions[0].trigger == "2 epochs"
    assert job.metadata["labels"] == {"kueue.x-k8s.io/queue-name": "team"}
    assert job.written_spec()["validation"] == {"batches": 3}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epochs=many", "job.yaml, with epochs set: spec.epochs: expected a whole number, got 'many'."),
        ("batchsize=3", 'job.yaml, with batchsize set: spec.batchsize: no such field. Did you mean "batchSize"?'),
        ("param.lr=3", 'with param.lr set: spec.param: no such field. Did you mean "params"?'),
        ("params.lrr=3", 'with params.lrr set: spec.params.lrr: Digits has no such parameter. Did you mean "lr"?'),
        ("params.lr=fast", "with params.lr set: spec.params.lr: expected a number, got 'fast'."),
        ("epochs.x=1", "spec.epochs: this is 2, which has no field x."),
        ("extensions.0.name=a", "spec.extensions: this is a list: write [0]"),
        ("extensions[1].name=a", "spec.extensions: there is no item 1."),
        ("params..lr=1", "cannot set 'params..lr'"),
        ("epochs", "--set epochs: write PATH=VALUE"),
        ("params.lr=[1", "--set params.lr: expected ',' or ']'"),
    ],
)
def test_a_bad_one_is_named(file, capsys, assignment, message):
    assert main(["validate", "--set", assignment]) == 2
    assert message in capsys.readouterr().err


def test_a_fault_of_the_file_keeps_its_line(file, capsys):
    file.write_text(JOB.replace("0.001", "fast"))
    assert main(["validate", "--set", "params.hidden=3"]) == 2
    assert "job.yaml:8: spec.params.lr" in capsys.readouterr().err
