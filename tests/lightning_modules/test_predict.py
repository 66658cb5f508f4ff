"""A LightningModule predicts as under Lightning's own Trainer."""

import pytest

pytest.importorskip("lightning")

import lightning
import torch
from torch.utils.data import DataLoader

import kubetrain as kt
from tests.lightning_modules.modules import network, points
from tests.support.tasks import assert_same


class Predicting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.calls = network(), []

    def forward(self, inputs):
        return self.net(inputs)

    def setup(self, stage):
        self.calls.append(stage)

    def on_predict_start(self):
        self.calls.append(("start", self.trainer.predicting))

    def predict_step(self, batch, batch_idx):
        return self(batch[0]) + batch_idx

    def on_predict_batch_end(self, outputs, batch, batch_idx):
        self.calls.append(len(outputs))

    def on_predict_end(self):
        self.calls.append("end")


def test_predict_step_and_its_hooks_run_as_under_lightning():
    loader, ours, theirs = DataLoader(points(7, 0), batch_size=3), Predicting(), Predicting()
    plain = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    expected = torch.cat(plain.predict(theirs, loader))
    assert_same(kt.Trainer(ours).predict(loader), expected)
    assert ours.calls == theirs.calls
    assert_same(kt.Trainer(ours, batch_size=3).predict(points(7, 0)), expected)


def test_a_value_cannot_be_logged_in_a_prediction():
    class Logging(Predicting):
        def predict_step(self, batch):
            self.log("size", 1.0)

    with pytest.raises(kt.MisconfigurationException, match="is called in a prediction"):
        kt.Trainer(Logging).predict(points(3, 0))
