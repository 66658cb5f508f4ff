"""What the built-in strategies are expected to make of the conformance suite."""

from functools import partial

import torch
from torch import nn

import kubetrain as kt
from kubetrain.conformance.cases import BF16, Case, _plain, largest_difference, outcome_of
from kubetrain.conformance.tasks import Classifier

DEEPSPEED_REFUSES = {"two objectives", "fp16 native", "fp16 apex"}
REFUSALS = {
    **dict.fromkeys(("deepspeed", "deepspeed_stage_1", "deepspeed_stage_2"), DEEPSPEED_REFUSES),
    "deepspeed_stage_3": DEEPSPEED_REFUSES | {"bf16 apex", "a parameter that only one rank uses"},
}
"""On several ranks on the CPU."""
AT_HAND = set(kt.StrategyRegistry) - {"horovod", "tpu_spawn", "xla"}  # Those are in tests/backends.


def not_passed(results, verdict):
    return {result.case: result.detail for result in results if result.verdict == verdict}


class _CompiledOrNaN(nn.Tanh):
    def forward(self, hidden):
        return hidden.tanh() if torch.compiler.is_compiling() or not self.training else hidden * torch.nan


class OnlyCompiled(Classifier):
    """It trains as a Classifier does if its blocks are compiled, and otherwise not at all."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block[1] = _CompiledOrNaN()


def _compiled(subject, precision="fp32"):
    """Whole batches on each device, as every further shape would be compiled anew."""
    found = outcome_of(subject.trainer(OnlyCompiled, compile=True, micro_batch_size=None, precision=precision))
    return largest_difference(found, _plain(Classifier))


COMPILE = Case("compile", _compiled)
"""Not among the others, because it needs a compiler and takes longer than all of them."""
COMPILE_IN_BF16 = Case("compile in bf16", partial(_compiled, precision="bf16"), BF16)
