"""The example's GPT under the trainer, beside a loop written by hand. Each has a process, and the GPU, to itself.

Both train in bf16 under AdamW with a schedule and clipping, on the same batches, and read each loss. Speed is judged by
nobody here: the rows fail only if the two did not train the same model.
"""

import math
import random
import resource
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import kubetrain as kt
from hack.gpu_check.row import Row, verdict
from kubetrain.conformance.ranks import on_ranks
from kubetrain.examples.gpt import GPT

SIZES = {
    "gpu": {"layers": 17, "width": 768, "heads": 12, "context": 1024},
    "cpu": {"layers": 2, "width": 32, "heads": 2, "context": 32},
}
BATCH_SIZE, WARM_UP, TIMED, LEARNING_RATE = 8, 10, 40, 3e-4
ITERATIONS = WARM_UP + TIMED + 2


class Unevaluated(GPT):
    def val_data(self) -> Any:
        return None


@dataclass
class Reading:
    times: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    pause: float = 0.0
    parameters: int = 0

    def note(self, loss: float, device: torch.device) -> None:
        """After each iteration. The peak is read before the save."""
        self.times.append(time.perf_counter())
        self.losses.append(loss)
        if len(self.times) == WARM_UP + TIMED:
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            self.peak_bytes = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else resident

    @property
    def seconds_per_iteration(self) -> float:
        return statistics.median(after - before for before, after in pairwise(self.times[WARM_UP : WARM_UP + TIMED]))


def with_the_trainer(accelerator: str, params: dict[str, Any], folder: Path) -> Reading:
    reading = Reading()
    trainer = kt.Trainer(
        Unevaluated,
        params=params,
        accelerator=accelerator,
        strategy="single_device",
        batch_size=BATCH_SIZE,
        iterations=ITERATIONS,
        shuffle=False,
        precision="bf16",
        gradient_clip={"value": 1.0},
        output=folder / "output",
        checkpoint={"trigger": f"at {WARM_UP + TIMED} iterations"},
    )

    def note(trainer: kt.Trainer) -> None:
        reading.note(trainer.observation["loss"], trainer.device)
        reading.pause = trainer.progress.meter.last_pause_seconds or 0.0

    trainer.extend(note)
    trainer.fit()
    return reading


def by_hand(accelerator: str, params: dict[str, Any], folder: Path) -> Reading:
    device, reading = torch.device("cuda" if accelerator == "gpu" else "cpu"), Reading()
    torch.manual_seed(0)
    model = Unevaluated(**params).to(device)
    optimizer = model.make_optimizer()
    scheduler = model.make_scheduler(optimizer, ITERATIONS)
    for batch in model.train_data().tensors[0].split(BATCH_SIZE)[:ITERATIONS]:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model.compute_loss([batch.to(device)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        reading.note(loss.item(), device)
    started = time.perf_counter()
    torch.save([model.state_dict(), optimizer.state_dict()], folder / "by-hand.pt")
    reading.pause, reading.parameters = time.perf_counter() - started, sum(map(torch.numel, model.parameters()))
    return reading


def check(accelerator: str, folder: Path) -> Iterator[Row]:
    size, text = SIZES[accelerator], folder / "text"
    letters = 2 * ITERATIONS * BATCH_SIZE * size["context"]
    text.write_bytes(bytes(random.Random(0).choices(range(32), weights=range(1, 33), k=letters)))
    params = size | {"text": text, "lr": LEARNING_RATE}
    [ours], [theirs] = (on_ranks(partial(loop, accelerator, params, folder), 1) for loop in (with_the_trainer, by_hand))
    print(ours, theirs, sep="\n")
    is_same = all(map(partial(math.isclose, rel_tol=0.02), ours.losses, theirs.losses))
    name, tokens = f"GPT of {theirs.parameters / 1e6:.3g}M", BATCH_SIZE * size["context"]
    measures = {
        "tokens a second": ("{:,.0f}", lambda each: tokens / each.seconds_per_iteration),
        "peak memory": ("{:,.0f} MiB", lambda each: each.peak_bytes / 2**20),
        "pause for a checkpoint": ("{:,.1f} ms", lambda each: each.pause * 1000),
    }
    for measure, (shown, read) in measures.items():
        detail = f"{shown.format(read(ours))}; by hand {shown.format(read(theirs))}: {read(ours) / read(theirs):.2f}"
        yield Row(f"{name}: {measure}", verdict(is_same and read(ours) > 0), detail)
