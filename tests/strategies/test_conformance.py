import pytest
import torch

import kubetrain as kt
from kubetrain.conformance.suite import run_suite
from tests.support.processes import kubetrain

pytestmark = pytest.mark.slow

DEEPSPEED_REFUSES = {"two objectives", "fp16 native", "fp16 apex"}
REFUSALS = {
    **dict.fromkeys(("deepspeed", "deepspeed_stage_1", "deepspeed_stage_2"), DEEPSPEED_REFUSES),
    "deepspeed_stage_3": DEEPSPEED_REFUSES | {"bf16 apex", "a parameter that only one rank uses"},
}
OWN_SHAPES = {"single_device": [(1, 1)], "dp": [(1, 2), (1, 3)], "ddp2": [(2, 2), (3, 2)], "hsdp": [(1, 2), (2, 2)]}
AT_HAND = set(kt.StrategyRegistry) - {"horovod", "tpu_spawn", "xla"}  # Those are in tests/backends.
SHAPES = [(name, *shape) for name in sorted(AT_HAND) for shape in OWN_SHAPES.get(name, [(1, 2), (3, 1)])]


def not_passed(results, verdict):
    return {result.case: result.detail for result in results if result.verdict == verdict}


@pytest.mark.parametrize(("strategy", "replicas", "devices"), SHAPES)
def test_the_strategy_trains_the_model_of_a_plain_torch_loop(strategy, replicas, devices):
    results = run_suite(strategy, replicas, devices)
    assert not_passed(results, "FAILED") == {}
    assert not_passed(results, "refused").keys() == REFUSALS.get(strategy, set())


@pytest.mark.cuda
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("strategy", sorted(AT_HAND - {"ddp_cpu"}))
def test_the_strategy_conforms_on_gpus(strategy, devices):
    if torch.cuda.device_count() < devices or (strategy == "single_device" and devices > 1):
        pytest.skip(f"needs {devices} GPU(s), and a strategy for that many")
    assert not_passed(run_suite(strategy, 1, devices, accelerator="gpu"), "FAILED") == {}


SUMMING = """
import kubetrain as kt
import torch.distributed as dist

@kt.StrategyRegistry.register("summing")
class Summing(kt.Strategy):
    distributed_backend = "ddp"
    in_lockstep = True

    def train_pass(self, forward, last):
        forward().backward()
        for parameter in self.model.parameters() if last else ():
            if parameter.requires_grad:
                parameter.grad = parameter.data * 0 if parameter.grad is None else parameter.grad
                dist.all_reduce(parameter.grad)  # The fault: it should divide by the number of ranks.
"""


def test_a_user_can_run_the_suite_and_it_catches_a_sum_in_place_of_a_mean(tmp_path):
    (tmp_path / "mine.py").write_text(SUMMING)
    done = kubetrain("conformance", "summing", "--import", "mine", cwd=tmp_path)
    verdicts = {line.split("  ")[0]: "FAILED" in line for line in done.stdout.splitlines()}
    assert done.returncode == 1, done.stderr
    assert (verdicts["no clipping, one micro-batch per device"], verdicts["a stop and a resume"]) == (True, False)
