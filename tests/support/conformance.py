"""What the built-in strategies are expected to make of the conformance suite."""

import kubetrain as kt

DEEPSPEED_REFUSES = {"two objectives", "fp16 native", "fp16 apex"}
REFUSALS = {
    **dict.fromkeys(("deepspeed", "deepspeed_stage_1", "deepspeed_stage_2"), DEEPSPEED_REFUSES),
    "deepspeed_stage_3": DEEPSPEED_REFUSES | {"bf16 apex", "a parameter that only one rank uses"},
}
"""On several ranks on the CPU."""
AT_HAND = set(kt.StrategyRegistry) - {"horovod", "tpu_spawn", "xla"}  # Those are in tests/backends.


def not_passed(results, verdict):
    return {result.case: result.detail for result in results if result.verdict == verdict}
