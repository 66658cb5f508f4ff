"""The model as a task."""

import os
import time
from pathlib import Path

from model import Diary, build_data, build_model, build_optimizer
from torch import nn
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain.session.snapshots.limits import TimeBudget


class Regression(kt.Task):
    """`pause` stands for the time that a device would take."""

    def __init__(self, pause: float):
        super().__init__()
        Path("/proc/self/comm").write_text("worker")  # So that it can be told from its pod's other processes.
        self.pause, self.net = pause, build_model()

    def train_data(self):
        return TensorDataset(*build_data())

    def compute_loss(self, batch):
        time.sleep(self.pause)
        x, y = batch
        return nn.functional.mse_loss(self.net(x), y)

    def make_optimizer(self):
        return build_optimizer(self.parameters())

    def tensor_parallel_plan(self):
        return {"net.0": "colwise_gather_output", "net.4": "rowwise_split_input"}


class Witness(kt.Extension):
    """Keeps the diary beside the output, and ends the run once there is a file named `enough`."""

    trigger = (1, "iteration")

    def __init__(self, is_untimed: bool = False):
        if is_untimed:
            TimeBudget.share = TimeBudget.most_seconds = 1e6

    def initialize(self, trainer):
        self.folder = Path(os.environ["KUBETRAIN_OUTPUT"]).parent
        self.diary = Diary(self.folder, trainer.rank)

    def __call__(self, trainer):
        self.diary.note(trainer.iteration)
        if (self.folder / "enough").exists():
            trainer.stop()
