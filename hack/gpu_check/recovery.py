"""Jobs of two replicas that share the GPU, under `kubetrain run`, each with a plan of faults."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import kubetrain as kt
from hack.gpu_check.row import Row, verdict
from kubetrain.conformance.suite import pose_as_own_host
from kubetrain.distributed import cuda
from tests.support import faults, faulty_runs


class SharingAGPU(faults.Fragile):
    def __init__(self) -> None:
        super().__init__()
        pose_as_own_host()

    def prepare(self) -> None:
        assert os.environ["ACCELERATOR"] == "cpu" or "nccl" in dist.get_backend()


class PodsSharingAGPU(SharingAGPU, faults.Abreast):
    pass


@kt.StrategyRegistry.register("hsdp_on_one_gpu", description="For hack/gpu-check")
class OnTheFirstGPU(kt.StrategyRegistry["hsdp"]["strategy"]):
    """All the ranks of a pod take its first GPU."""

    def configure(self, name: str, world: Any, *others: Any) -> None:
        if world.device.type == "cuda":
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
            world.devices, cuda.check_count = [torch.device("cuda", 0)], lambda *_: None
        super().configure(name, world, *others)


class Fault(NamedTuple):
    injury: str
    rank: int
    place: str
    iteration: int
    reason: str

    @property
    def blamed(self) -> int | None:
        return None if self.injury == "kill-agent" else self.rank

    @property
    def last_whole(self) -> int:
        """An evaluation comes after its iteration's step."""
        return self.iteration - (self.place != "evaluation")


# An epoch has four iterations, and ends with an evaluation.
WORKER_FAULTS = {
    "killed": [(1, "forward", 3), (0, "backward", 4), (1, "evaluation", 4)],
    "frozen": [(0, "forward", 6), (1, "backward", 7), (0, "evaluation", 8)],
    "raising": [(1, "forward", 10), (0, "backward", 11), (1, "evaluation", 12)],
}
INJURIES = {"killed": ("kill", "WorkerKilled"), "frozen": ("stop", "Stalled"), "raising": ("raise", "WorkerError")}


def check_workers(strategy: str, accelerator: str, folder: Path) -> Iterator[Row]:
    plans = {
        f"a worker {how} in a forward pass, a backward pass and an evaluation": [
            Fault(INJURIES[how][0], *where, INJURIES[how][1]) for where in places
        ]
        for how, places in WORKER_FAULTS.items()
    }
    return _check(plans, strategy, accelerator, folder)


def check_hybrid(accelerator: str, folder: Path) -> Iterator[Row]:
    """Two pods of two ranks."""
    plans = {
        "a pod lost in a backward pass": [Fault("kill-agent", 2, "backward", 3, "WorkerKilled")],
        "a worker killed, frozen and raising": [
            Fault("kill", 1, "forward", 6, "WorkerKilled"),
            Fault("stop", 2, "backward", 7, "Stalled"),
            Fault("raise", 3, "evaluation", 8, "WorkerError"),
        ],
    }
    return _check(plans, "hsdp", accelerator, folder)


def check_device(accelerator: str, folder: Path) -> Iterator[Row]:
    acted = "" if accelerator == "gpu" else ", acted on the CPU"
    plans = {
        f"a device-side assert{acted}": [Fault("assert", 1, "forward", 6, "WorkerError")],
        f"a GPU that hangs{acted}": [Fault("hang-device", 1, "forward", 10, "Stalled")],
    }
    yield from _check(plans, "ddp", accelerator, folder)
    # Apart from the others, since smaller micro-batches have other random draws.
    halved = _run(folder / "halved", [Fault("exhaust", 1, "forward", 3, "GPUOutOfMemory")], "ddp", accelerator)
    has_gone_on = (halved.code, halved.story()) == (0, [("GPUOutOfMemory", 1, "Rescue", 2)])
    yield Row(f"ddp: out of memory{acted}", verdict(has_gone_on), f"{halved.story()}, with half the micro-batch")


def _check(plans: dict[str, list[Fault]], strategy: str, accelerator: str, folder: Path) -> Iterator[Row]:
    planned = [fault for plan in plans.values() for fault in plan]
    unbroken = _run(folder / "unbroken", [], strategy, accelerator)
    broken = _run(folder / "broken", planned, strategy, accelerator)
    story = dict(zip(planned, broken.story(), strict=False))
    for name, plan in plans.items():
        found = [story.get(fault, ("no failure",)) for fault in plan]
        is_named = [each[:2] for each in found] == [(fault.reason, fault.blamed) for fault in plan]
        redone = (0, 1) if strategy == "fsdp" else (0,)  # A snapshot may still have been on its way.
        is_rescued = all(
            each[2:] in [("Rescue", fault.last_whole - count) for count in redone]
            for each, fault in zip(found, plan, strict=True)
        )
        detail = "; ".join("{} on rank {}, {} {}".format(*each) if len(each) > 1 else each[0] for each in found)
        yield Row(f"{strategy}: {name}", verdict(is_named and is_rescued), detail)
    faulty_runs.assert_same_run(broken, unbroken)
    # After a device-side assert every call into CUDA fails, an abort included.
    healthy = set(range(4)) - {fault.rank for fault in planned if fault.injury == "assert"}
    of_a_failed_abort = ["has not left its round", *(f"NCCL could not be aborted on rank {rank}" for rank in healthy)]
    complaints = [words for words in of_a_failed_abort if words in broken.printed]
    is_clean = not complaints and (len(broken.failures), unbroken.failures) == (len(planned), [])
    detail = "; ".join([f"bit-identical after {len(broken.failures)} faults", *complaints])
    yield Row(f"{strategy}: the unbroken run's weights and log", verdict(is_clean), detail)


def _run(folder: Path, plan: list[Fault], strategy: str, accelerator: str) -> faulty_runs.Run:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = {
        "PLAN": ",".join(" ".join(map(str, fault[:4])) for fault in plan),
        "ACCELERATOR": accelerator,
        "CUDA_VISIBLE_DEVICES": ",".join([first] * 4),
    }
    spec: dict[str, Any] = {
        "task": f"{__name__}:{'Pods' * (strategy == 'hsdp')}SharingAGPU",
        "devices": 2 if strategy == "hsdp" else 1,
        "strategy": "hsdp_on_one_gpu" if strategy == "hsdp" else strategy,
        "accelerator": accelerator,
        # Each fault must need a rescue. A save that a fault cuts off is made up for after the next iteration, so
        # only the last fault may meet one.
        "checkpoint": {"trigger": "at 11 iterations"},
        "extensions": [{"type": f"{faults.__name__}:Witness"}],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    run = faulty_runs.run(folder, policy={"stallTimeout": "10s" if accelerator == "gpu" else "4s"}, **spec)
    print(f"== {folder.name}: exit code {run.code}", run.printed, sep="\n")
    return run
