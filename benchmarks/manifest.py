"""The size of a checkpoint's manifest for many small tensors, and the time to resume from it.

    python -m benchmarks.manifest [--ranks 8] [--tensors 20000]

The ranks save under fsdp, and one process resumes. It uses only the public interface, so it runs on any release.
"""

import argparse
import os
import signal
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks


class Many(kt.Task):
    """Each parameter has 40 numbers, and SGD's momentum has as many."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.parts = nn.ParameterList(torch.ones(8, 5) for _ in range(tensors // 2))

    def train_data(self) -> Any:
        return torch.ones(64)

    def compute_loss(self, batch: torch.Tensor) -> Any:
        return torch.cat(list(self.parts)).mean() * batch.mean()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def fit(tensors: int, output: Path, **settings: Any) -> float:
    """Seconds from the call of `fit` until the extensions are initialized. It stops after one more iteration."""
    times: list[float] = []

    @kt.make_extension(initializer=lambda _: times.append(time.perf_counter()))
    def stop(trainer: kt.Trainer) -> None:
        os.kill(os.getpid(), signal.SIGTERM)

    trainer = kt.Trainer(Many, params={"tensors": tensors}, epochs=9, output=output, extensions=[stop], **settings)
    started = time.perf_counter()
    trainer.fit()
    return times[0] - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--tensors", type=int, default=20_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sharded = {"strategy": "fsdp", "strategy_options": {"blocks": []}}
        on_ranks(partial(fit, options.tensors, Path(folder), **sharded), options.ranks, timeout=1800)
        sizes = {path.name: path.stat().st_size for path in Path(folder).glob("checkpoints/*/*")}
        [seconds] = on_ranks(partial(fit, options.tensors, Path(folder)), 1)
    data = sum(size for name, size in sizes.items() if name.endswith(".bin"))
    print(f"Tensors: {data / 1e6:.1f} MB. Manifest: {(sum(sizes.values()) - data) / 1e6:.2f} MB.")
    print(f"Resuming: {seconds:.1f} s.")


if __name__ == "__main__":
    main()
