"""`dropLast`."""

import gzip
import json

import pytest

import kubetrain as kt
from tests.support.streams import Streaming
from tests.support.tasks import Line, Noisy, assert_same, fit, sigterm_at, weights_of

each_source = pytest.mark.parametrize(
    ("task", "params"), [(Noisy, {}), (Streaming, {"kind": "sharded"}), (Streaming, {"kind": "opaque"})]
)


@each_source
@pytest.mark.parametrize("batch_size", [8, 10])
def test_only_short_batches_are_left_out_and_a_resume_is_exact(task, params, batch_size, tmp_path):
    settings = {"params": params, "batch_size": batch_size, "drop_last": True}
    trainer, every = fit(task, **settings), fit(task, params=params, batch_size=batch_size).task.seen
    assert trainer.task.seen == [batch for batch in every if len(batch) == batch_size]
    assert (trainer.iteration, trainer.epoch) == (4, 2)
    for stop in (1, 2):
        fit(task, output=tmp_path, extensions=[sigterm_at(stop)], **settings)
    assert_same(weights_of(fit(task, output=tmp_path, **settings)), weights_of(trainer))


def test_the_schedule_has_the_shorter_length_and_evaluation_keeps_every_sample():
    trainer = fit(Noisy, params={"evaluates": True}, batch_size=6, drop_last=True)
    assert (trainer.iterations, trainer.schedulers[0].T_max, trainer.observation["val_index"]) == (6, 6, 3)


@pytest.mark.parametrize("before", [False, True])
def test_a_resume_sees_it_change_and_a_run_without_it_does_not_store_it(before, tmp_path):
    fit(output=tmp_path, drop_last=before, extensions=[sigterm_at(1)])
    [index] = tmp_path.glob("checkpoints/*/index-*.json.gz")
    assert (b"dropLast" in gzip.decompress(index.read_bytes())) == before
    with pytest.raises(kt.MisconfigurationException, match=f"dropLast was {json.dumps(before)} and is now"):
        fit(output=tmp_path, drop_last=not before)


@each_source
def test_turned_on_just_before_a_short_batch_it_goes_on_with_the_next_epoch(task, params, tmp_path):
    fit(task, params=params, output=tmp_path, extensions=[sigterm_at(2)])
    trainer = fit(task, params=params, output=tmp_path, drop_last=True, resume="allowChanges")
    assert (trainer.task.seen, trainer.epoch) == (fit(task, params=params, drop_last=True).task.seen[2:], 2)


@pytest.mark.parametrize("task", [Line, Streaming])
def test_data_with_no_whole_batch_is_refused(task):
    with pytest.raises(kt.MisconfigurationException, match=r"dropLast.* batch of 21"):
        fit(task, batch_size=21, drop_last=True)
