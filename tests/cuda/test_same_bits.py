"""`deterministic` and `Audit` with a device's own kernels and NCCL."""

import pytest

from kubetrain.conformance.ranks import on_ranks
from tests.strategies.test_deterministic import SETTINGS, Awkward, bits_of
from tests.support.devices import on_two_ranks
from tests.support.tasks import fit, weights_of
from tests.training.test_audit import ALWAYS


@pytest.mark.slow
def test_two_audited_ranks_raise_no_alarm_and_end_with_the_bits_of_one(accelerator):
    def trained(strategy, extensions):
        settings = SETTINGS | {"strategy": strategy, "accelerator": accelerator, "precision": "bf16"}
        trainer = fit(Awkward, iterations=3, extensions=extensions, **settings)
        return bits_of(weights_of(trainer)), trainer.progress.audited_at

    ((expected, _),) = on_ranks(lambda: trained("single_device", []), 1)
    assert on_two_ranks(lambda: [trained(each, [ALWAYS]) for each in ("ddp", "fsdp")])[0] == [(expected, 2)] * 2
