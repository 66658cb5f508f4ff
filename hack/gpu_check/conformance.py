"""The conformance suite, in every precision and with compile. Two ranks share the GPU, and talk through NCCL."""

import importlib.util
import shutil
from collections.abc import Iterator
from pathlib import Path

from hack.gpu_check.row import SKIPPED, Row, verdict
from kubetrain.conformance.cases import CASES, Case
from kubetrain.conformance.suite import run_suite
from tests.support.conformance import COMPILE, COMPILE_IN_BF16


def check(strategy: str, ranks: int, accelerator: str, folder: Path) -> Iterator[Row]:
    subject = f"{strategy} on {ranks} rank{'s' * (ranks > 1)}"

    def row(what: str, cases: list[Case]) -> Row:
        results = run_suite(strategy, ranks, 1, accelerator=accelerator, cases=cases, on_one_gpu=accelerator == "gpu")
        print(*results, sep="\n")
        # These two strategies have no reason to refuse a case.
        faults = [f"{result.case}: {result.detail}" for result in results if result.verdict != "passed"]
        detail = faults[0] if faults else results[0].detail if len(results) == 1 else f"{len(results)} cases"
        return Row(f"{subject}: {what}", verdict(not faults), detail)

    yield row("fp32, bf16, fp16", CASES)
    if accelerator == "gpu" and not importlib.util.find_spec("triton"):
        yield Row(f"{subject}: compile", SKIPPED, "needs triton")
    elif not shutil.which("g++"):
        yield Row(f"{subject}: compile", SKIPPED, "needs g++")
    else:
        yield row("compile", [COMPILE])
        if (strategy, ranks) == ("fsdp", 2):  # Only there do compiled blocks get weights of another type.
            yield row("compile in bf16", [COMPILE_IN_BF16])
