"""Tokens a second, and how much of the GPUs' arithmetic that uses."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from kubetrain.training.extension import PRIORITY_WRITER, Extension
from kubetrain.training.task import TOKENS

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

_PEAK_TERAFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "MI300X": 1307,
    "MI325X": 1307,
}
"""For dense bf16 and fp16, from the makers' data sheets. The first whose words are all in the GPU's name counts."""


class TokenRate(Extension):
    """`tokens_per_second` over all ranks, and on a known GPU in half precision, `mfu`."""

    priority = PRIORITY_WRITER

    def initialize(self, trainer: "Trainer") -> None:
        is_half = trainer.strategy.precision.dtype is not torch.float32
        peak = (
            peak_flops(torch.cuda.get_device_name(trainer.device)) if is_half and trainer.device.type == "cuda" else 0
        )
        devices = trainer.world_size * len(trainer.strategy.world.devices)
        self._most_tokens_a_second = peak * devices / max(flops_per_token(trainer.task), 1)

    def __call__(self, trainer: "Trainer") -> None:
        seconds = trainer.elapsed - trainer.progress.before.elapsed
        if seconds > 0 and (tokens := trainer.observation.get(TOKENS)):
            trainer.observation["tokens_per_second"] = tokens / seconds
            if self._most_tokens_a_second:
                trainer.observation["mfu"] = tokens / seconds / self._most_tokens_a_second


def peak_flops(gpu: str) -> float:
    words = set(gpu.replace("-", " ").split())
    known = (peak for name, peak in _PEAK_TERAFLOPS.items() if words.issuperset(name.split()))
    return 0.0 if "MIG" in words else next(known, 0) * 1e12


def flops_per_token(model: nn.Module) -> float:
    """For each weight of a matrix: 2 forwards, 2 backwards, and 2 more if it trains. Attention is left out."""
    configs = (getattr(each, "config", None) for each in model.modules())
    chosen = next(filter(None, (getattr(each, "num_experts_per_tok", 0) for each in configs)), 0)
    total = 0.0
    for module in model.modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            share = chosen / len(weight) if weight.ndim == 3 and chosen else weight.ndim > 1
            total += (6 if weight.requires_grad else 4) * share * weight.numel()
    return total
