import pytest
import torch

from kubetrain.conformance.cases import CASES
from kubetrain.conformance.suite import run_suite
from tests.support.conformance import AT_HAND, COMPILE, REFUSALS, not_passed

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("strategy", sorted(AT_HAND - {"ddp_cpu"}))
def test_the_strategy_conforms_on_gpus(strategy, devices):
    """Two ranks share a GPU where there is only one."""
    if devices > 1 and (strategy == "single_device" or (strategy in ("dp", "ddp2") and torch.cuda.device_count() < 2)):
        pytest.skip("needs two GPUs, and a strategy for two")
    if strategy.startswith("deepspeed"):
        pytest.importorskip("deepspeed")
    cases = [*CASES, COMPILE] if strategy in ("ddp", "fsdp") else CASES
    shares = devices > torch.cuda.device_count()
    results = run_suite(strategy, 1, devices, accelerator="gpu", cases=cases, on_one_gpu=shares)
    assert not_passed(results, "FAILED") == {}
    refusals = REFUSALS.get(strategy, set()) - {"fp16 native"}
    refusals -= set() if strategy == "deepspeed_stage_3" else {"fp16 apex"}
    refusals -= set() if devices > 1 else {"a parameter that only one rank uses"}
    assert not_passed(results, "refused").keys() == refusals
