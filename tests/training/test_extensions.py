import importlib
import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import kubetrain as kt
from kubetrain.api.rendezvous import listen
from kubetrain.conformance.ranks import on_ranks
from tests.support.tasks import Line, at, crash_at, fit, log_of, status_of


class Recorder(kt.Extension):
    def __init__(self, events=None, label: str = "", fails_in=()):
        self.events, self.label, self.fails_in = [] if events is None else events, label, fails_in

    def note(self, what):
        self.events.append(f"{self.label}{what}")
        if what in self.fails_in:
            raise RuntimeError(f"{self.label}{what}")

    def __call__(self, trainer):
        self.note(trainer.iteration)

    def initialize(self, trainer):
        self.note("initialize")

    def on_error(self, trainer, exc, tb):
        assert tb is not None
        self.note("on_error")

    def finalize(self, trainer):
        self.note("finalize")


def test_the_defaults_of_an_extension():
    extension = kt.Extension()
    assert (extension.trigger, extension.priority, extension.name) == ((1, "iteration"), 100, None)
    assert (kt.PRIORITY_WRITER, kt.PRIORITY_EDITOR, kt.PRIORITY_READER) == (300, 200, 100)
    assert Recorder().default_name == "Recorder"
    with pytest.raises(NotImplementedError):
        extension(None)


class OwnEvaluation(kt.Evaluation):
    pass


class RareEvaluation(kt.Evaluation):
    trigger = (4, "iteration")


@pytest.mark.parametrize(
    ("extension", "evaluated_at"),
    [
        ({"type": "Evaluation"}, [2, 4, 6]),
        (OwnEvaluation(), [2, 4, 6]),
        ({"type": "Evaluation", "trigger": "3 iterations"}, [3, 6]),
        (RareEvaluation(), [4, 6]),
    ],
)
def test_one_that_replaces_a_default_keeps_its_trigger_unless_it_has_another(tmp_path, extension, evaluated_at):
    validation = {"trigger": "2 iterations"}
    fit(Line(evaluates=True), output=tmp_path, iterations=6, validation=validation, extensions=[extension])
    assert sorted({line["iteration"] for line in log_of(tmp_path) if "val_loss" in line}) == evaluated_at


def test_make_extension_gives_a_function_the_attributes():
    @kt.make_extension()
    def plain(trainer):
        pass

    assert (plain.trigger, plain.priority, plain.default_name) == ((1, "iteration"), 100, "plain")
    assert (plain.initialize, plain.finalize, plain.on_error) == (None, None, None)
    events = []
    decorate = kt.make_extension(
        (2, "iteration"), "mine", 0, lambda _: events.append("end"), lambda _: events.append("start")
    )
    extension = decorate(lambda trainer: events.append(trainer.iteration))
    fit(extensions=[extension, plain])
    assert (events, extension.default_name, extension.priority) == (["start", 2, 4, 6, "end"], "mine", 0)


def test_higher_priorities_run_first_and_ties_in_the_order_added():
    events, trainer = [], kt.Trainer(Line, iterations=1)
    for label, priority in [("a", 100), ("b", 300), ("c", 100), ("d", 200)]:
        trainer.extend(lambda trainer, label=label: events.append(label), priority=priority)
    trainer.fit()
    assert events == ["b", "d", "a", "c"]


def test_the_first_call_sees_iteration_one_after_its_update():
    task, seen = Line(), []
    first = task.net.weight.detach().clone()
    fit(task, iterations=1, extensions=[lambda t: seen.append((t.iteration, torch.equal(task.net.weight, first)))])
    assert seen == [(1, False)]


def test_on_an_error_every_hook_runs_and_the_first_error_is_raised():
    events = []
    first, second = Recorder(events, "a", (1, "on_error", "finalize")), Recorder(events, "b", ("finalize",))
    with pytest.raises(RuntimeError, match="a1"):
        fit(extensions=[first, second])
    assert events == ["ainitialize", "binitialize", "a1", "aon_error", "bon_error", "afinalize", "bfinalize"]


def test_a_failing_finalize_fails_the_run_and_its_status(tmp_path):
    with pytest.raises(RuntimeError, match="finalize"):
        fit(extensions=[Recorder(fails_in=("finalize",))], output=tmp_path)
    assert (status_of(tmp_path)["state"], status_of(tmp_path)["phase"]) == ("INTERRUPTED", "Failed")


def test_names_are_made_unique_unless_the_user_chose_them():
    trainer = kt.Trainer(Line, extensions=[Recorder(), Recorder()])
    trainer.extend(Recorder(), name="mine")
    for taken in ("mine", "Recorder_1"):
        with pytest.raises(kt.MisconfigurationException, match=f'already an extension named "{taken}"'):
            trainer.extend(Recorder(), name=taken)


def test_stop_ends_the_run_as_finished_with_its_final_evaluation():
    trainer = fit(params={"evaluates": True}, extensions=[kt.make_extension(at(2))(lambda trainer: trainer.stop())])
    assert (trainer.state, trainer.iteration) == ("FINISHED", 2)
    assert {"val_loss", "test_loss"} <= trainer.observation.keys()


def test_what_a_writer_reports_reaches_readers_and_the_log(tmp_path):
    counter, seen = torch.zeros(()), []
    writer = kt.make_extension(priority=kt.PRIORITY_WRITER)(lambda _: kt.report({"a/b": 1}, count=counter.add_(1)))
    fit(iterations=3, output=tmp_path, extensions=[lambda trainer: seen.append(trainer.observation["count"]), writer])
    assert seen == [1, 2, 3]
    assert [(row["count"], row["a/b"]) for row in log_of(tmp_path)] == [(1, 1), (2, 1), (3, 1)]


@pytest.mark.parametrize("value", ["text", torch.ones(2), None])
def test_reporting_what_is_not_one_number_says_so(value):
    with pytest.raises(TypeError, match="report: odd must be one number"):
        fit(extensions=[lambda _: kt.report(odd=value)])


def test_report_does_nothing_outside_training():
    trainer = fit()
    kt.report(late=1)
    assert "late" not in trainer.observation


def test_extensions_can_be_written_as_in_a_job_file(capsys):
    importlib.import_module("ipykernel")  # Merely having it imported is not being in a notebook.
    fit(extensions=[{"type": "ProgressBar", "trigger": "2 iterations", "options": {"seconds": 0}}])
    assert [line.split(":")[0].split(",")[0] for line in capsys.readouterr().err.splitlines()] == [
        f"iteration {number}/6" for number in (2, 4, 6, 6)
    ]
    with pytest.raises(kt.MisconfigurationException, match=r'extensions\[0\]\.type: .*Did you mean "ProgressBar"'):
        fit(extensions=[{"type": "Progressbars"}])


def test_the_output_holds_a_log_and_a_status(tmp_path):
    trainer = fit(params={"evaluates": True}, output=tmp_path)
    rows, status = log_of(tmp_path), status_of(tmp_path)
    assert [(row["iteration"], row["epoch"]) for row in rows] == [(1, 0), (2, 0), (3, 1), (4, 1), (5, 1), (6, 2)]
    assert rows[-1]["test_loss"] == trainer.observation["test_loss"]
    assert (status["state"], status["phase"], status["progress"]["iteration"]) == ("FINISHED", "Succeeded", 6)
    assert float(status["metrics"]["val_loss"]) == pytest.approx(rows[-1]["val_loss"], rel=1e-5)


def test_a_failed_runs_status_has_the_cause(tmp_path):
    with pytest.raises(RuntimeError):
        fit(extensions=[crash_at(2)], output=tmp_path)
    status = status_of(tmp_path)
    assert (status["state"], status["reason"]) == ("INTERRUPTED", "WorkerError")
    assert status["message"].startswith("RuntimeError: crash")


def test_status_stays_small_whatever_is_reported(tmp_path):
    fit(iterations=1, output=tmp_path, extensions=[lambda _: kt.report({f"n{each}": 1 for each in range(5000)})])
    status = status_of(tmp_path)
    assert (len(status["metrics"]), "loss" in status["metrics"], len(log_of(tmp_path)[0]) > 5000) == (64, True, True)
    assert "at most 64" in status["warnings"][0]


def test_prometheus_serves_reported_names_as_text():
    with listen("127.0.0.1") as free:
        port = free.getsockname()[1]
    name, samples = 'a"b\\{c}', {}

    @kt.make_extension(priority=0)
    def scrape(trainer):
        text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        for family in text_string_to_metric_families(text):
            samples.update({(each.name, each.labels.get("name")): each.value for each in family.samples})
        if ("kubetrain_metric", name) in samples:
            trainer.stop()

    fit(epochs=10**6, extensions=[lambda _: kt.report({name: 7}), kt.Prometheus(port), scrape])
    assert samples["kubetrain_metric", name] == 7
    assert samples["kubetrain_iterations_total", None] >= 1
    assert samples["kubetrain_skipped_iterations_total", None] == 0


@pytest.mark.slow
def test_one_ranks_wish_for_a_checkpoint_gets_one_of_that_iteration(tmp_path):
    def train():
        def wish(trainer):
            if trainer.iteration in (2, 4) and trainer.rank == trainer.world_size - 1:
                trainer.save()

        trainer = fit(output=(output := tmp_path / str(kt.Trainer(Line).world_size)), extensions=[wish])
        return sorted(int(path.name[-9:]) for path in output.glob("checkpoints/*")), trainer.progress.saved_at

    assert [train(), *on_ranks(train, 2)] == [([2, 4, 6], 6)] * 3


@pytest.mark.parametrize(("stop", "expected"), [(None, [4, 6, 6]), (5, [4, 5])])
def test_an_extension_that_runs_at_the_end_sees_the_last_iteration(stop, expected):
    class Last(kt.Extension):
        trigger, runs_at_end = "4 iterations", True

        def __call__(self, trainer):
            calls.append(trainer.iteration)

    calls = []
    fit(extensions=[Last(), lambda trainer: trainer.iteration == stop and trainer.stop()])
    assert calls == expected


@pytest.mark.parametrize("ask", [kt.Trainer.save, lambda trainer: trainer.write_weights("mine.safetensors")])
def test_what_needs_an_output_or_a_run_says_so(ask):
    with pytest.raises(kt.MisconfigurationException, match="Call it from an extension"):
        ask(kt.Trainer(Line))
    with pytest.raises(kt.MisconfigurationException, match="Set output"):
        fit(extensions=[ask])
