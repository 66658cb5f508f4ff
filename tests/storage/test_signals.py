"""A signal ends every wait for the output but that of the stop's own save."""

import contextlib
import errno
import os
import signal

import pytest
from safetensors.torch import load_file

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.extensions import log
from kubetrain.session import waiting
from kubetrain.state.disk import DiskStorage
from tests.storage.test_export import Merging, assert_merged_once
from tests.support.outages import after, assert_unharmed, on_warning
from tests.support.tasks import Noisy, assert_same, at, fit, sigterm_at, status_of


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    """Only a wait that overlooks its signal gets there."""
    monkeypatch.setattr(waiting, "SECONDS_OUTSIDE_A_JOB", 30)


def fail(patch, owner, method, name):
    """For the file of that name."""
    works = getattr(owner, method)

    def fails(*arguments, **options):
        if name in [str(each).rpartition("/")[2] for each in arguments]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return works(*arguments, **options)

    patch.setattr(owner, method, fails)


def signal_in_a_wait(number=signal.SIGTERM):
    return on_warning("Waiting to", lambda: signal.raise_signal(number))


def best_at_4():
    @kt.make_extension(priority=1000)
    def score(trainer):
        trainer.observation["score"] = abs(trainer.iteration - 4)

    return [score, {"type": "KeepBest", "trigger": "4 iterations", "options": {"monitor": "score"}}]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_wait_for_the_best_weights_which_the_resume_writes(tmp_path, monkeypatch, number):
    fit(Noisy, output=tmp_path / "unbroken", extensions=best_at_4())
    output, handler = tmp_path / "out", signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, signal_in_a_wait(number), contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, handler)
        fail(patch, DiskStorage, "write", "best.safetensors")
        if number == signal.SIGINT:
            stack.enter_context(pytest.raises(KeyboardInterrupt))
        fit(Noisy, output=output, extensions=best_at_4())
    assert len(fit(Noisy, output=output, extensions=best_at_4()).task.seen) == 2
    assert_same(*(load_file(each / "best.safetensors") for each in (output, tmp_path / "unbroken")))
    assert_unharmed(output)


@pytest.mark.slow
def test_a_signal_to_one_rank_ends_the_wait_of_another(tmp_path):
    def train():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(waiting, "SECONDS_OUTSIDE_A_JOB", 30)
            fail(patch, DiskStorage, "write", "best.safetensors")
            stopped = fit(Noisy, output=tmp_path, strategy="fsdp", extensions=[sigterm_at(4, rank=1), *best_at_4()])
        resumed = fit(Noisy, output=tmp_path, strategy="fsdp", extensions=best_at_4())
        return stopped.state, stopped.progress.saved_at, resumed.state

    assert on_ranks(train, 2) == [("INTERRUPTED", 4, "FINISHED")] * 2
    assert (tmp_path / "best.safetensors").exists()


@pytest.mark.parametrize(
    ("owner", "method", "name"),
    [
        (log, "_mend", "log.jsonl"),
        (DiskStorage, "write", "model.safetensors"),
        (DiskStorage, "publish", "export"),
        (DiskStorage, "write", "FINISHED"),
        (DiskStorage, "write", "averaged.safetensors"),
    ],
)
def test_a_signal_ends_a_wait_at_the_start_or_the_end_and_no_changed_weight_is_saved(
    tmp_path, monkeypatch, owner, method, name
):
    def train():
        # A run that was stopped is saved anew after a signal.
        stop = kt.make_extension(at(6), "stop")(lambda trainer: trainer.stop())
        return fit(Merging, output=tmp_path, extensions=[stop, kt.WeightAverage()])

    with monkeypatch.context() as patch, signal_in_a_wait():
        fail(patch, owner, method, name)
        assert train().state == "INTERRUPTED"
    assert owner is log or status_of(tmp_path)["phase"] == "Suspended"
    resumed = train()
    assert (resumed.state, len(resumed.task.seen)) == ("FINISHED", 6 if owner is log else 0)
    assert (tmp_path / "averaged.safetensors").exists()
    assert_merged_once(tmp_path)


def test_the_save_of_a_stop_is_still_waited_for(disk):
    with on_warning("Waiting to save", disk.mend) as waits:
        stopped = fit(Noisy, output=disk.path / "out", extensions=[after(2, disk.freeze), sigterm_at(2)])
    assert (len(waits), stopped.progress.saved_at) == (1, 2)
