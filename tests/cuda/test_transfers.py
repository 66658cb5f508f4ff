"""What passes between a device and the host."""

import warnings

import pytest
import torch

import kubetrain as kt
from kubetrain.data.transfer import transfer
from kubetrain.state.shards import own_shard
from kubetrain.state.staging import StagingBuffer
from tests.support.costs import BUSY, per_iteration
from tests.support.faulty_runs import assert_same_run, run
from tests.support.tasks import Line, fit


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{}, BUSY])
def test_an_iteration_waits_for_a_gpu_once(settings, tmp_path):
    class Quiet(Line):
        def compute_loss(self, batch):
            kt.report(mean=batch[1].mean())
            return (self.net(batch[0]) - batch[1]).square().mean()

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            waits = per_iteration(lambda: len(said), Quiet, accelerator="gpu", devices=1, output=tmp_path, **settings)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert waits == [1, 1, 1]


@pytest.mark.cuda
def test_uploads_arrive_whole_while_the_device_is_busy():
    device, sums = torch.device("cuda", 0), []
    for number in range(50):
        batch = transfer([torch.full((2**20,), float(number)), torch.ones(1).expand(3)], device)
        torch.cuda._sleep(10**6)
        sums.append(batch[0].double().mean() + batch[1].sum())
    assert torch.stack(sums).tolist() == [number + 3 for number in range(50)]


def test_a_staged_state_is_whole_when_the_copy_returns_and_pinned_for_a_gpu(device):
    stage = StagingBuffer(device)
    for rows in (2**4, 2**10):  # The second outgrows the buffer.
        if device.type == "cuda":
            torch.cuda._sleep(10**8)
        values = torch.arange(rows * 2**10, device=device).view(rows, -1).T
        [staged] = stage.copy([own_shard("key", values)])
        found = staged.values
        assert torch.equal(found.clone(), values.cpu())
        assert found.is_pinned() == (device.type == "cuda")


def test_a_reported_tensor_counts_with_the_value_that_it_had_at_the_call(accelerator):
    class Reusing(Line):
        def compute_loss(self, batch):
            value, number = torch.full((), 2.5, device=batch[0].device), torch.tensor([1.5]).numpy()
            kt.report(value=value, number=number)
            value += 1.5
            number += 1
            return super().compute_loss(batch)

    observation = fit(Reusing, accelerator=accelerator, micro_batch_size=2).observation
    assert (observation["value"], observation["number"]) == (2.5, 1.5)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_lone_worker_that_raises_is_rescued_from_its_gpu(tmp_path):
    on_a_gpu = {"accelerator": "gpu", "replicas": 1}
    found = run(tmp_path / "broken", "raise 0 forward 7", **on_a_gpu)
    assert_same_run(found, run(tmp_path / "unbroken", **on_a_gpu))
    assert found.story() == [("WorkerError", 0, "Rescue", 6)]
