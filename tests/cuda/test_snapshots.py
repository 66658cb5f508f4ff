"""A snapshot is copied on a side stream, while the device goes on."""

import pytest
import torch

from tests.support.snapshots import Wide, crash, go_on


class Lagging(Wide):
    """The device is still busy with a step when the host takes its snapshot."""

    def make_optimizer(self):
        optimizer = super().make_optimizer()
        optimizer.register_step_pre_hook(lambda *_: torch.cuda._sleep(10**8) if self.net[0].bias.is_cuda else None)
        return optimizer


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_lone_rank_goes_on_from_its_own_memory(tmp_path, accelerator, precision):
    settings = {"task": Lagging, "strategy": "single_device", "accelerator": accelerator, "precision": precision}
    crash(tmp_path, 5, devices=1, **settings)
    assert go_on(tmp_path, devices=1, **settings) == ("Rescue", 4)
