"""The arithmetic behind `mfu`."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from kubetrain.training.token_rate import flops_per_token, peak_flops


@pytest.mark.parametrize(
    ("gpu", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", 0),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 0),
    ],
)
def test_a_gpu_is_known_by_the_words_of_its_name(gpu, teraflops):
    assert peak_flops(gpu) == teraflops * 1e12


def test_the_flops_of_a_token_are_those_that_torch_counts():
    model = nn.Sequential(
        nn.Embedding(50, 8), nn.Linear(8, 16).requires_grad_(False), nn.LayerNorm(16), nn.Linear(16, 50)
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(7)).sum().backward()
    assert 7 * flops_per_token(model) == counter.get_total_flops()
