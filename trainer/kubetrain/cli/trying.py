"""What `run --debug` and `run --smoke` change in a job."""

import math
from dataclasses import replace

from kubetrain.api.errors import FieldError
from kubetrain.api.spec import Spec
from kubetrain.api.spec.training import ExtensionEntry, Validation

SMOKE_ITERATIONS = 2
"""Before the interruption, and again after it."""
_TRACKERS = ("MLflow", "WandB")


def in_one_process(spec: Spec) -> Spec:
    if spec.command:
        raise FieldError(("spec", "command"), "--debug needs a task or a script. Run the command in your debugger.")
    ranks = spec.replicas * spec.device_count
    alone = replace(spec, replicas=1, min_replicas=None, spares=0, accelerator=spec.device_type.lower(), devices=1)
    if not spec.task:
        return alone
    if ranks > 1:
        # The passes keep their size, so that they fit the device, and draw the same random numbers.
        size = spec.micro_batch_size or math.ceil(spec.batch_size / ranks)
        alone = replace(alone, strategy="auto", strategy_options={}, micro_batch_size=size)
    return replace(alone, loader_workers=0, compile=False)  # A breakpoint works in neither.


def for_a_smoke_test(spec: Spec, output: str) -> Spec:
    if not spec.task:
        problem = "--smoke needs a task. Only your program knows how to be short: tell it so with --set args=[...]."
        raise FieldError(("spec", "script" if spec.script else "command"), problem)
    smoke = ExtensionEntry(type="kubetrain.training.smoke:Smoke", options={"iterations": SMOKE_ITERATIONS})
    return replace(
        spec,
        output=output,
        spares=0,
        validation=replace(spec.validation or Validation(), trigger=f"{SMOKE_ITERATIONS} iterations"),
        extensions=[*(each for each in spec.extensions if each.type not in _TRACKERS), smoke],
        failure_policy=replace(spec.failure_policy, max_restarts=0),
    )
