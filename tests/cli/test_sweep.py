"""`kubetrain sweep`: what it varies, its choices, and a sweep on this machine."""

import hashlib
import json
import math
import os
import signal
import statistics
from dataclasses import replace

import pytest

from kubetrain.api.status import Phase, Status
from kubetrain.cli.main import main
from kubetrain.cli.sweep.local import LocalRunner, read_trials
from kubetrain.cli.sweep.space import Range, parse_space
from kubetrain.cli.sweep.stopping import is_poor
from kubetrain.cli.sweep.trial import Goal, Trial, TrialNotes, TrialState
from kubetrain.job_files.job import read_job
from kubetrain.job_files.yaml_file import read_value, value_text
from tests.support.processes import is_gone, job_file, kubetrain, running, until

SCRIPT = """
import os, pathlib, sys, time
import kubetrain

score = float(sys.argv[1])
with open("starts", "a") as starts:
    print(sys.argv[1], os.getpid(), file=starts)
while score == 2 and not os.path.exists("go"):
    time.sleep(0.02)
kubetrain.report(score=score, iteration=1)
"""


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-4,3e-4, 1", [1e-4, 3e-4, 1]),
        ("[1,2],[3]", [[1, 2], [3]]),
        ("'a,b',c,null", ["a,b", "c", None]),
        ("a: b,it's #1", ["a: b", "it's #1"]),
        ("1,1,true", [1, True]),
        ("../a,1..b", ["../a", "1..b"]),
        ("0..0.5", Range(0, 0.5, is_log=False)),
        ("log:1e-5..1e-2", Range(1e-5, 1e-2, is_log=True)),
        ("-2..8", Range(-2, 8, is_log=False)),
    ],
)
def test_values_and_ranges(text, values):
    space = parse_space([f"params.x={text}", "params.fixed=[1,2]"])
    assert (repr(space.varied["params.x"]), space.fixed) == (repr(values), {"params.fixed": [1, 2]})


@pytest.mark.parametrize("value", [1e-05, 1e20, "1e-5", "no", "", " a", "[a", "a\nb", "a: b", None, [1, "2"], {"a": 1}])
def test_the_best_settings_can_be_given_to_set_as_they_are_printed(value):
    assert repr(read_value(value_text(value), "")) == repr(value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "params.lr=1"], "Say what to vary"),
        (["--set", "params.lr=1,,2"], "one of the values is empty"),
        (["--set", "params.lr=log:0..1"], "above 0 after log:"),
        (["--set", "params.lr=2..1"], "LOW below HIGH"),
        (["--set", "params.lr=0...1"], "with two dots"),
        (["--set", "batchSize=8,16", "--set", "validation.batches=2"], "judged on different samples"),
        (["--set", "output=a,b"], "gives each trial its own"),
        (["--set", "params.lrr=1,2"], 'Did you mean "lr"?'),
        (["--set", "params.lr=1,fast"], "spec.params.lr: expected a number, got 'fast'"),
        (["--set", "batchSize=0..8"], "spec.batchSize: expected 1 or more"),
        (["--set", "seed=1,2", "--trials", "3"], "--trials is for a search"),
        (["--set", "seed=1,2", "--name", "a,b=c"], "--name: cannot use"),
        ([f"--set=params.p{n}=1,2" for n in range(40)], "at most 1000 trials"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    job_file(tmp_path, task="kubetrain.examples.digits:Digits", epochs=1)
    assert main(["sweep", "--local", *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def trial_with(number, settings, value, phase=Phase.SUCCEEDED):
    notes = TrialNotes(number=number, settings=settings, definition="", token="")
    return Trial("", notes, Status(phase=phase, metrics={} if value is None else {"x": str(value)}), None)


def test_a_search_closes_in_on_the_best_and_goes_on_past_failures():
    pytest.importorskip("optuna")
    space, trials = parse_space(["lr=log:1e-8..1", "layers=[1],[1,2]", "depth=1..3"]), []
    for number in range(40):
        settings = space.choose(number, trials, Goal("x", maximizes=True), 40)
        distance = abs(math.log10(settings["lr"]) + 5)
        phase = Phase.FAILED if distance > 4 else Phase.RUNNING if number == 12 else Phase.SUCCEEDED
        trials.append(trial_with(number, settings, None if phase is Phase.FAILED else -distance, phase))
    assert {(tuple(each.notes.settings["layers"]), type(each.notes.settings["depth"])) for each in trials} == {
        ((1,), int),
        ((1, 2), int),
    }
    # Draws at random would be 2 away.
    assert statistics.median(abs(math.log10(each.notes.settings["lr"]) + 5) for each in trials[20:]) < 1


@pytest.mark.parametrize("maximizes", [False, True])
def test_only_a_finished_trial_with_a_finite_value_can_be_the_best(maximizes):
    extreme = 9 if maximizes else -9
    trials = [trial_with(0, {}, "nan"), trial_with(1, {}, extreme * math.inf), trial_with(2, {}, extreme, Phase.FAILED)]
    trials += [trial_with(3, {}, 1), trial_with(4, {}, 2)]
    assert min(trials, key=Goal("x", maximizes).result_of).notes.number == (4 if maximizes else 3)


GOOD = [[(0.1, 5.0), (0.5, 2.0), (1.0, 1.0)], [(0.3, 4.0), (0.5, 3.0), (0.6, 1.0)]]


@pytest.mark.parametrize(
    ("curve", "others", "stops"),
    [
        ([(0.5, 3.5)], GOOD, True),
        ([(0.5, math.inf)], GOOD, True),
        ([(0.5, 3.0)], GOOD, False),
        ([(0.3, 2.5), (0.5, 9.0)], GOOD, False),  # Its best counts.
        ([(0.4, 4.5)], GOOD, False),  # What the others showed later does not.
        ([(0.2, 9.0)], [GOOD[0]] * 2, False),  # Too early.
        ([(0.95, 9.0)], [GOOD[0]] * 2, False),  # Nearly done.
        ([(0.7, 9.0)], GOOD, False),  # Only one other has come as far.
        ([(0.5, 9.0)], [[(1.0, 1.0)]] * 2, False),  # They were seen only at their end.
    ],
)
def test_the_median_rule(curve, others, stops):
    assert is_poor(curve, others) is stops


@pytest.mark.slow
def test_a_local_trial_that_is_stopped_early_stays_so_and_trials_at_once_have_their_own_gpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    (tmp_path / "wait.py").write_text("import os, time; os.mkdir(os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(600)")
    job = read_job(job_file(tmp_path, script="wait.py", accelerator="gpu", replicas=2))
    with LocalRunner.opened("sweep", parallel=2) as runner:
        changes = runner.changes()
        for number in range(2):
            runner.start(trial_with(number, {}, None).notes, job)
        until(lambda: next(changes) or all((tmp_path / each).exists() for each in "7531"))
        runner.note(replace(runner.trials[1].notes, stopped_early=True), stops=True)
        until(lambda: next(changes) or runner.trials[1].state is TrialState.STOPPED)
    states = [each.state for each in read_trials(tmp_path / "runs/sweep").values()]
    assert states == [TrialState.ACTIVE, TrialState.STOPPED]
    (tmp_path / "wait.py").write_text("")
    assert kubetrain("run", "runs/sweep/1.yaml", cwd=tmp_path).returncode == 0
    assert read_trials(tmp_path / "runs/sweep")[1].state is TrialState.SUCCEEDED


@pytest.mark.slow
def test_a_local_sweep_is_picked_up_after_a_kill_and_a_wrong_metric_costs_one_trial(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    job_file(tmp_path, script="train.py", failurePolicy={"maxRestarts": 0})
    command = [
        "sweep",
        "--local",
        "--set",
        "args=['1'],['2'],[none],['0']",
        "--set",
        "spares=0",
        "--maximize",
        "--metric",
    ]

    def starts():
        return [line.split() for line in (tmp_path / "starts").read_text().splitlines()]

    slip = kubetrain(*command, "scores", cwd=tmp_path)
    assert (slip.returncode, 'Did you mean "score"?' in slip.stderr, len(starts())) == (2, True, 1)
    with running(*command, "score", cwd=tmp_path) as process:
        until(lambda: len(starts()) == 2)
        assert "Another command is running" in kubetrain(*command, "score", cwd=tmp_path).stderr
        os.kill(process.pid, signal.SIGKILL)
        until(lambda: is_gone(int(starts()[1][1])))
    (tmp_path / "go").touch()
    (tmp_path / "train.py").write_text(edited := SCRIPT + "# An edit.")
    done = kubetrain(*command, "score", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [value for value, _ in starts()] == ["1", "2", "2", "0"]
    [folder] = (tmp_path / "runs").iterdir()
    assert f"The best trial is {folder.name}-1, with the greatest score: 2." in done.stdout
    assert """Its settings: --set spares=0 --set 'args=["2"]'""" in done.stdout
    assert "This folder has changed" in done.stderr
    assert "could not convert string to float" in (folder / "2.log").read_text()
    rows = json.loads(kubetrain("compare", folder, "-o", "json", cwd=tmp_path).stdout)
    assert [(row["state"], row["settings"]) for row in rows[1:3]] == [
        ("Succeeded", {"args": ["2"], "code.files.train.py": hashlib.sha256(edited.encode()).hexdigest()}),
        ("Failed", {"args": ["none"]}),
    ]
    other = kubetrain("sweep", "--local", "--set", "args=[a],[b]", "--name", folder.name, cwd=tmp_path)
    assert (other.returncode, "Choose another --name" in other.stderr) == (2, True)
