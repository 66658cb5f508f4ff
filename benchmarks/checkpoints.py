"""What a checkpoint costs: the pause beside a blocking `torch.save`, the memory, and the time to resume.

    python benchmarks/checkpoints.py [--accelerator gpu]

Exits 1 if a figure misses its target.
"""

import argparse
import contextlib
import io
import os
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain.reporting import resident_bytes
from kubetrain.session.saving import Saver

ROUNDS = 7
SAMPLES = 10_000_000


class Heavy(kt.Task):
    """36 million parameters: 432 MB with AdamW's moments."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(16)))

    def train_data(self) -> Any:
        return torch.randn(64, 1500)

    def compute_loss(self, batch: torch.Tensor) -> Any:
        return self.layers(batch).square().mean()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class Long(kt.Task):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def train_data(self) -> Any:
        return TensorDataset(torch.zeros(1).expand(SAMPLES))

    def compute_loss(self, batch: Any) -> Any:
        return (self.weight * batch[0]).mean()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def timed(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def peak_during(action: Callable[[], Any]) -> int:
    thread, peak = threading.Thread(target=action), resident_bytes()
    thread.start()
    while thread.is_alive():
        peak = max(peak, resident_bytes())
        time.sleep(0.001)
    return max(peak, resident_bytes())


def saving(folder: Path, accelerator: str) -> tuple[float, float, float, int]:
    """The median pause and the median `torch.save`, taken in turn; the extra memory, in copies; the state's bytes."""
    pauses, blocking, growth, state_bytes = [], [], [], []
    save, rehearse = Saver.save, Saver.rehearse

    def measured_rehearse(saver: Saver) -> None:
        before = resident_bytes()
        rehearse(saver)
        growth.append(peak_during(saver.wait) - before)

    def measured_save(saver: Saver) -> None:
        state = {"model": trainer.task.state_dict(), "optimizer": trainer.optimizers[0].state_dict()}
        state_bytes.append(3 * sum(each.nbytes for each in trainer.task.parameters()))
        (folder / "blocking.pt").unlink(missing_ok=True)
        blocking.append(timed(lambda: torch.save(state, folder / "blocking.pt")))
        before = resident_bytes()
        pauses.append(timed(lambda: save(saver)))
        growth.append(growth[0] + peak_during(saver.wait) - before)

    Saver.save, Saver.rehearse = measured_save, measured_rehearse  # type: ignore[method-assign, assignment]
    checkpoint = {"trigger": "2 iterations", "keep": 1}
    trainer = kt.Trainer(
        Heavy, accelerator=accelerator, iterations=2 * ROUNDS + 1, output=folder / "heavy", checkpoint=checkpoint
    )
    trainer.fit()
    Saver.save, Saver.rehearse = save, rehearse  # type: ignore[method-assign]
    return statistics.median(pauses), statistics.median(blocking), max(growth) / state_bytes[0], state_bytes[0]


def resuming(folder: Path) -> tuple[float, float]:
    """Median seconds from building the trainer to the end of its first iteration, at an epoch's start and its end."""

    def run(output: Path, stop_at: int) -> float:
        def stop(trainer: kt.Trainer) -> None:
            if trainer.iteration >= stop_at:
                ends.append(time.perf_counter())
                os.kill(os.getpid(), signal.SIGTERM)

        ends: list[float] = []
        start = time.perf_counter()
        kt.Trainer(Long, batch_size=1000, epochs=1, output=output, extensions=[stop]).fit()
        return ends[0] - start

    places = {"start": 1, "end": SAMPLES // 1000 - 2}
    times: dict[str, list[float]] = {name: [] for name in places}
    for name, iteration in places.items():
        run(folder / name, iteration)
    for _ in range(ROUNDS):
        for name in places:
            shutil.rmtree(folder / "copy", ignore_errors=True)
            times[name].append(run(shutil.copytree(folder / name, folder / "copy"), 0))
    return statistics.median(times["start"]), statistics.median(times["end"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    accelerator = parser.parse_args().accelerator
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        pause, blocking, copies, size = saving(Path(folder), accelerator)
        at_start, at_end = resuming(Path(folder))
    print(f"State: {size / 1e6:.0f} MB")
    print(f"Pause: {pause:.3f} s; torch.save: {blocking:.3f} s; ratio {pause / blocking:.3f} (target 0.15)")
    print(f"Extra memory: {copies:.3f} copies of the state (target 1)")
    print(f"Resuming: {at_start:.2f} s at the epoch's start, {at_end:.2f} s at its end; ratio {at_end / at_start:.2f}")
    return int(pause / blocking > 0.15 or copies > 1.02 or at_end / at_start > 1.15)


if __name__ == "__main__":
    sys.exit(main())
