"""Predictions leave the device whole, also from ranks that shard the model and run filler."""

import pytest

import kubetrain as kt
from tests.support.devices import on_two_ranks
from tests.support.tasks import points
from tests.training.test_predict import Scores, check, check_files


@pytest.mark.slow
def test_two_ranks_predict_as_one_process_does_on_the_host(accelerator, tmp_path):
    def run():
        trainer = kt.Trainer(Scores, strategy="fsdp", accelerator=accelerator, batch_size=4)
        trainer.predict(points(9), to=tmp_path)
        return trainer.predict(points(9))

    check(on_two_ranks(run)[1], 9)
    check_files(tmp_path, 9)
