"""A run that is stopped and resumed, in one process."""

import itertools
import logging
import os
import pickle
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import kubetrain as kt
from tests.support.streams import Streaming
from tests.support.tasks import (
    Line,
    Noisy,
    assert_same,
    at,
    crash_at,
    files_in,
    fit,
    log_of,
    sigterm_at,
    status_of,
    weights_of,
)


def without_times(output):
    return [{name: value for name, value in row.items() if name != "elapsed"} for row in log_of(output)]


@settings(derandomize=True, max_examples=6, deadline=None, database=None)
@given(
    size=st.integers(5, 14),
    batch_size=st.integers(3, 6),
    micro_batch_size=st.none() | st.integers(1, 3),
    adam=st.booleans(),
    precision=st.sampled_from(["fp32", "bf16", "fp16"]),
    seed=st.integers(0, 2**40),
)
def test_a_run_stopped_at_every_iteration_in_turn_is_bit_identical(tmp_path_factory, size, adam, **settings):
    unbroken, broken = tmp_path_factory.mktemp("unbroken"), tmp_path_factory.mktemp("broken")
    settings["params"] = {"size": size, "adam": adam, "evaluates": True}
    expected, seen = fit(Noisy, output=unbroken, **settings), []
    for iteration in range(1, expected.iteration + 1):
        trainer = fit(Noisy, output=broken, extensions=[sigterm_at(iteration)], **settings)
        assert (trainer.state, trainer.iteration) == ("INTERRUPTED", iteration)
        seen += trainer.task.seen
    assert_same(weights_of(fit(Noisy, output=broken, **settings)), weights_of(expected))
    assert (seen, without_times(broken)) == (expected.task.seen, without_times(unbroken))
    assert (broken / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


@pytest.mark.parametrize("stop", [2, 10], ids=["after 2 of 10 batches", "at an epoch's end"])
def test_each_later_sample_comes_once_in_the_unbroken_order(tmp_path, stop):
    fit(batch_size=2, output=tmp_path, extensions=[sigterm_at(stop)])
    assert fit(batch_size=2, output=tmp_path).task.seen == fit(batch_size=2).task.seen[stop:]


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 0), (0, 3)])
def test_augmentation_and_dropout_with_loader_workers_resume_bit_for_bit(tmp_path, before, after):
    fit(Noisy, loader_workers=before, output=tmp_path, extensions=[sigterm_at(2)])
    assert_same(weights_of(fit(Noisy, loader_workers=after, output=tmp_path)), weights_of(fit(Noisy)))


def test_another_micro_batch_size_keeps_the_global_batches(tmp_path):
    fit(output=tmp_path, extensions=[sigterm_at(2)])
    resumed, unbroken = fit(output=tmp_path, micro_batch_size=3), fit()
    assert list(itertools.chain(*resumed.task.seen)) == list(itertools.chain(*unbroken.task.seen[2:]))
    assert_same(weights_of(resumed), weights_of(unbroken), 1e-6)


def test_a_resume_loads_no_sample_before_its_position(tmp_path):
    loaded = []

    class Watched(Line):
        def collate(self, samples):
            loaded.append(len(samples))
            return super().collate(samples)

    fit(Watched, output=tmp_path, extensions=[sigterm_at(5)])
    loaded.clear()
    fit(Watched, output=tmp_path)
    assert loaded == [4]


def test_a_crash_redoes_what_came_after_the_checkpoint_and_logs_each_iteration_once(tmp_path):
    with pytest.raises(RuntimeError):
        fit(Noisy, output=tmp_path, checkpoint={"trigger": "3 iterations"}, extensions=[crash_at(5)])
    resumed = fit(Noisy, output=tmp_path)
    assert (len(resumed.task.seen), [row["iteration"] for row in log_of(tmp_path)]) == (3, [1, 2, 3, 4, 5, 6])
    assert_same(weights_of(resumed), weights_of(fit(Noisy)))


def rates_into(rates):
    return lambda trainer: rates.append(round(trainer.optimizers[0].param_groups[0]["lr"], 6))


def test_a_learning_rate_that_drops_at_epoch_4_still_does_after_a_resume_at_epoch_2(tmp_path):
    class Dropping(Line):
        def make_scheduler(self, optimizer, iterations):
            return torch.optim.lr_scheduler.MultiStepLR(optimizer, [4 * 3])

    rates = []
    fit(Dropping, epochs=5, output=tmp_path, extensions=[rates_into(rates), sigterm_at(2 * 3)])
    fit(Dropping, epochs=5, output=tmp_path, extensions=[rates_into(rates)])
    assert rates == [0.1] * 11 + [0.01] * 4


class Patience(kt.Extension):
    """Every check is a bad one."""

    def __init__(self):
        self.bad = 0

    def __call__(self, trainer):
        self.bad += 1
        if self.bad == 3:
            trainer.stop()

    def state_dict(self):
        return {"bad": self.bad}

    def load_state_dict(self, state):
        self.bad = state["bad"]


def test_early_stopping_resumed_after_two_bad_checks_stops_after_one_more_and_stays_stopped(tmp_path):
    fit(output=tmp_path, extensions=[Patience(), sigterm_at(2)])
    for trained in (1, 0):
        trainer = fit(output=tmp_path, extensions=[Patience()])
        assert (trainer.state, trainer.iteration, len(trainer.task.seen)) == ("FINISHED", 3, trained)


def test_a_stop_and_a_signal_in_one_iteration_stay_a_stop(tmp_path):
    fit(output=tmp_path, extensions=[Patience(), sigterm_at(3)])
    assert fit(output=tmp_path, extensions=[Patience()]).iteration == 3


def test_after_evaluating_and_saving_at_3_the_next_evaluation_is_at_6_on_the_whole_set(tmp_path):
    every_3 = {"trigger": "3 iterations"}
    settings = {
        "batch_size": 2,
        "params": {"evaluates": True},
        "validation": every_3,
        "checkpoint": every_3,
        "output": tmp_path,
    }
    with pytest.raises(RuntimeError):
        fit(extensions=[crash_at(4)], **settings)
    fit(extensions=[sigterm_at(7)], **settings)
    assert {row["iteration"]: row["val_index"] for row in log_of(tmp_path) if "val_index" in row} == {3: 3.0, 6: 3.0}


def test_sigterm_during_a_long_evaluation_saves_and_the_resume_finishes_that_iteration(tmp_path, monkeypatch):
    monkeypatch.setattr("kubetrain.training.evaluate.PATIENCE_SECONDS", 0)
    evaluated, readers = [], []

    class Interrupted(Line):
        def compute_loss(self, batch):
            if not self.training:
                evaluated.append(1)
                if len(evaluated) == 2:
                    os.kill(os.getpid(), signal.SIGTERM)
            return super().compute_loss(batch)

    reader = [lambda trainer: readers.append((trainer.iteration, trainer.observation.get("val_index")))]
    settings = {
        "params": {"evaluates": True},
        "validation": {"batch_size": 1},
        "output": tmp_path,
        "extensions": reader,
    }
    trainer = fit(Interrupted, **settings)
    assert (trainer.state, trainer.iteration, len(evaluated)) == ("INTERRUPTED", 3, 2)
    assert len(fit(Interrupted, **settings).task.seen) == 3
    assert readers == [(1, None), (2, None), (3, 3.0), (4, None), (5, None), (6, 3.0)]
    assert [(row["iteration"], row.get("val_index")) for row in log_of(tmp_path)] == readers


@pytest.fixture
def keyboard():
    """A shell starts a background job, such as CI, with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("keyboard")
def test_ctrl_c_saves_before_it_is_raised(tmp_path):
    interrupt = kt.make_extension(at(2))(lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(output=tmp_path, extensions=[interrupt])
    assert (status_of(tmp_path)["state"], len(fit(output=tmp_path).task.seen)) == ("INTERRUPTED", 4)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == (
        signal.default_int_handler,
        signal.SIG_DFL,
    )


class Holding(kt.Extension):
    def __init__(self, state=None):
        self.state, self.at_start = state, None

    def __call__(self, trainer):
        pass

    def initialize(self, trainer):
        self.at_start = self.state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_numpy_state_in_an_extension_comes_back_before_initialize_and_nothing_is_unpickled(tmp_path, monkeypatch):
    state = {
        "rng": np.random.RandomState(1).get_state(),
        "best": np.float32(0.5),
        7: (float("inf"), {1, 2}),
        "$t": torch.eye(2),
    }
    fit(output=tmp_path, extensions=[Holding(state), sigterm_at(2)])
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    monkeypatch.delattr(torch, "load")
    fit(output=tmp_path, extensions=[holder := Holding()])
    monkeypatch.undo()
    assert repr(holder.at_start) == repr(state)


def test_state_that_cannot_be_saved_is_refused_before_training(tmp_path):
    task = Line()
    with pytest.raises(
        kt.MisconfigurationException, match="cannot hold the object at extensions/Holding/extension/thing"
    ):
        fit(task, output=tmp_path, extensions=[Holding({"thing": object()})])
    assert task.seen == []


def test_a_triggers_state_and_the_clock_go_on(tmp_path):
    class EveryOther(Holding):
        def __call__(self, trainer):
            self.state = not self.state
            return not self.state

    fired, times = [], []
    for stops in ([sigterm_at(3)], []):
        recorder = kt.make_extension(EveryOther())(lambda trainer: fired.append(trainer.iteration))
        fit(output=tmp_path, extensions=[recorder, lambda trainer: times.append(trainer.elapsed), *stops])
    assert (fired, times) == ([2, 4, 6], sorted(times))


def test_a_finished_run_does_not_train_again_or_rewrite_its_model(tmp_path):
    first = fit(params={"evaluates": True}, output=tmp_path)
    before, log, status = files_in(tmp_path), log_of(tmp_path), status_of(tmp_path)
    again = fit(params={"evaluates": True}, output=tmp_path)
    assert (again.state, again.task.seen, again.observation) == ("FINISHED", [], first.observation)
    assert_same(weights_of(again), weights_of(first))
    changed = {path.name for path, content in files_in(tmp_path).items() if before.get(path) != content}
    assert changed <= {"log.jsonl", "status.json"}
    assert (log_of(tmp_path), status_of(tmp_path)["metrics"]) == (log, status["metrics"])


def test_a_failed_export_loses_no_training(tmp_path):
    errors = [OSError("no")]

    class Exporting(Line):
        def export(self, folder):
            if errors:
                raise errors.pop()
            (folder / "done").touch()

    with pytest.raises(OSError, match="no"):
        fit(Exporting, output=tmp_path)
    assert (fit(Exporting, output=tmp_path).task.seen, (tmp_path / "export/done").exists()) == ([], True)
    assert len(log_of(tmp_path)) == 6


class Cousin(Line):
    pass


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"task": Cousin}, 'task was "tests.support.tasks:Line" and is now ".*:Cousin"'),
        ({"params": {"lr": 0.2}}, "params.lr was 0.1 and is now 0.2"),
        ({"task": Line(lr=0.2)}, "optimizer: lr was 0.1 and is now 0.2"),
        ({"batch_size": 4}, "batchSize was 8 and is now 4"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"task": Line(size=21)}, "data length was 20 and is now 21"),
    ],
)
def test_strict_refuses_another_run_by_name_and_touches_nothing(tmp_path, change, named):
    fit(output=tmp_path, extensions=[sigterm_at(2)])
    before = files_in(tmp_path)
    with pytest.raises(kt.MisconfigurationException, match=named):
        fit(output=tmp_path, **change)
    assert files_in(tmp_path) == before


def test_writing_out_a_default_is_no_change(tmp_path):
    fit(output=tmp_path, extensions=[sigterm_at(2)])
    assert len(fit(output=tmp_path, params={"lr": "1e-1"}).task.seen) == 4


def test_more_epochs_go_on_with_the_schedule_of_the_new_length_and_say_so(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rates, expected = [], []
    fit(Noisy, output=tmp_path)
    fit(Noisy, epochs=4, output=tmp_path, extensions=[rates_into(rates), sigterm_at(8)])
    fit(Noisy, epochs=4, output=tmp_path, extensions=[rates_into(rates)])
    fit(Noisy, epochs=4, extensions=[rates_into(expected)])
    note = "After iteration 6: epochs was 2 and is now 4. The schedule is built for the new length."
    assert (rates, log_of(tmp_path)[6]["notes"], note in caplog.text) == (expected[6:], [note], True)
    assert [row["iteration"] for row in log_of(tmp_path)] == list(range(1, 13))


def test_allow_changes_goes_on_with_the_new_values_and_records_them(tmp_path):
    first, rates = fit(output=tmp_path, extensions=[sigterm_at(1)]), []
    changes = {"batch_size": 5, "params": {"lr": 0.01}}
    trainer = fit(output=tmp_path, resume="allowChanges", extensions=[rates_into(rates)], **changes)
    assert sorted(itertools.chain(*first.task.seen, *trainer.task.seen[:3])) == list(range(20))
    assert (set(rates), trainer.iteration, trainer.iterations) == ({0.01}, 8, 8)
    assert "batchSize was 8 and is now 5" in log_of(tmp_path)[1]["notes"][0]
    assert fit(output=tmp_path, **changes).state == "FINISHED"


def test_another_batch_size_gets_a_schedule_that_ends_with_the_run(tmp_path):
    fit(Noisy, output=tmp_path, extensions=[sigterm_at(1)])
    trainer = fit(Noisy, output=tmp_path, batch_size=4, resume="allowChanges")
    assert (trainer.iteration, trainer.optimizers[0].param_groups[0]["lr"]) == (9, pytest.approx(0))


def test_even_allow_changes_refuses_weights_that_do_not_fit(tmp_path):
    fit(output=tmp_path)
    with pytest.raises(kt.MisconfigurationException, match=r"do not fit the task: it lacks net\.0\.weight"):
        fit(Noisy, output=tmp_path, resume="allowChanges")


@pytest.mark.parametrize("source", ["first", "first/model.safetensors"])
def test_init_from_starts_a_new_run_from_weights_and_is_not_needed_to_resume(tmp_path, source):
    first = fit(output=tmp_path / "first")
    settings = {"seed": 1, "init_from": tmp_path / source, "output": tmp_path / "second"}
    fit(extensions=[sigterm_at(2)], **settings)
    (tmp_path / "first/model.safetensors").unlink()
    assert_same(weights_of(fit(**settings)), weights_of(fit(first.task, seed=1)))


def test_init_from_names_what_is_missing_or_does_not_fit(tmp_path):
    with pytest.raises(kt.MisconfigurationException, match=r"initFrom: there is no model\.safetensors"):
        fit(init_from=tmp_path)
    save_file({"net.weight": torch.ones(2, 4), "net.bias": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(kt.MisconfigurationException, match=r"net.weight is \[2, 4\] there and \[1, 4\] here"):
        fit(init_from=tmp_path)


def test_a_model_with_no_checkpoint_is_not_overwritten(tmp_path):
    save_file({"precious": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(kt.MisconfigurationException, match="name this one in initFrom"):
        fit(output=tmp_path)
    assert list(load_file(tmp_path / "model.safetensors")) == ["precious"]


@pytest.mark.parametrize("kind", ["sharded", "opaque"])
@pytest.mark.parametrize("stop", [1, 2, 3, 4])
def test_a_stream_resumes_exactly_and_only_an_opaque_one_is_read_again(tmp_path, caplog, kind, stop):
    settings = {"params": {"kind": kind}, "loader_workers": stop % 2 * 2}
    unbroken = fit(Streaming, params={"kind": kind})
    fit(Streaming, output=tmp_path, extensions=[sigterm_at(stop)], **settings)
    resumed = fit(Streaming, output=tmp_path, **settings)
    assert sorted(itertools.chain(*unbroken.task.seen[:3])) == list(range(20))
    assert resumed.task.seen == unbroken.task.seen[stop:]
    assert_same(weights_of(resumed), weights_of(unbroken))
    is_replayed = kind == "opaque" and stop != 3
    assert ("of the stream again" in caplog.text) == is_replayed
    assert (resumed.task.stream.reads > sum(map(len, resumed.task.seen))) == is_replayed
