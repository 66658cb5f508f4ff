"""Runs the cases on a strategy's real processes."""

import contextlib
import importlib
import io
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kubetrain.api.errors import MisconfigurationException, NonFiniteError
from kubetrain.conformance.cases import CASES, Case, Mismatch, Subject
from kubetrain.conformance.ranks import on_ranks
from kubetrain.strategies.registry import StrategyRegistry
from kubetrain.strategies.selection import registered_name


class Result(NamedTuple):
    case: str
    verdict: str
    """`passed`, `refused` or `FAILED`."""
    detail: str


def run_suite(
    strategy: str,
    replicas: int,
    devices: int,
    *,
    accelerator: str = "cpu",
    options: Mapping[str, Any] | None = None,
    modules: Sequence[str] = (),
    cases: Sequence[Case] = CASES,
    on_one_gpu: bool = False,
) -> list[Result]:
    """`modules` are imported first, in each process, to register strategies."""
    _import_all(modules)
    kind = StrategyRegistry[registered_name(strategy)]["strategy"]
    arguments: dict[str, Any] = {"strategy": strategy, "strategy_options": options, "accelerator": accelerator}
    if getattr(kind, "drives_all_devices", False):
        arguments["devices"], devices = devices, 1
    # The replicas share this machine, so they must not each count its accelerators from 0.
    shape = (1, replicas * devices) if accelerator.lower() != "cpu" else (replicas, devices)
    if on_one_gpu:
        shape = replicas * devices, 1
    with tempfile.TemporaryDirectory(prefix="kubetrain-") as folder:
        run_cases = partial(_run_cases, Subject(arguments, Path(folder)), modules, cases, on_one_gpu)
        by_rank = on_ranks(run_cases, *shape, timeout=900)
    # FAILED sorts first, so a case that fails on any rank has failed.
    return [min(results, key=lambda result: result.verdict) for results in zip(*by_rank, strict=True)]


def _import_all(modules: Sequence[str]) -> None:
    for module in modules:
        importlib.import_module(module)


def pose_as_own_host() -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines. NVIDIA does not support this."""
    os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _run_cases(subject: Subject, modules: Sequence[str], cases: Sequence[Case], on_one_gpu: bool) -> list[Result]:
    if on_one_gpu:
        pose_as_own_host()
    _import_all(modules)
    results = []
    for case in cases:
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                difference = case.difference(subject)
        except MisconfigurationException as refusal:
            results.append(Result(case.name, "refused" if case.may_refuse else "FAILED", str(refusal)))
        except (Mismatch, NonFiniteError) as fault:
            results.append(Result(case.name, "FAILED", str(fault)))
        else:
            verdict = "passed" if difference <= case.tolerance else "FAILED"
            results.append(Result(case.name, verdict, f"differs by {difference:.1e}; {case.tolerance:g} is allowed"))
    return results
