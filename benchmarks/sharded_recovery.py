"""What a killed worker costs with 1 GB of sharded state: beside torchrun, which restarts from a distributed checkpoint.

    python -m benchmarks.sharded_recovery [--faults 6]

The clock runs from the kill until both ranks have begun a forward pass again. Each launcher has the machine to itself,
and the checkpoint is on the local disk and in the page cache. Exits 1 if the median is over 0.25 of torchrun's.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import time

from benchmarks.recovery import kubetrain_run, torchrun
from tests.support.processes import until

TASK = """
import os
import torch
import kubetrain as kt
from model import Diary, build_optimizer, build_stack

class Stack(kt.Task):
    def __init__(self):
        super().__init__()
        self.net, self.diary = build_stack(), Diary(".", os.environ["RANK"])
        open("/proc/self/comm", "w").write("worker")

    def train_data(self):
        return torch.randn(64, 2048)

    def compute_loss(self, batch):
        self.diary.note(0)
        return self.net(batch).square().mean()

    def make_optimizer(self):
        return build_optimizer(self.parameters())
"""


def kill_in_turn(run, faults):
    """Early in an iteration, so that the next line in a diary can only be the next round's."""
    chance, seconds = random.Random(0), []
    for number in range(faults):
        victim = run.workers()[number % 2]
        run.wait_for_iterations(2)
        time.sleep(0.1 + 0.5 * chance.random())
        lines, killed_at = [len(run.diary(rank)) for rank in (0, 1)], time.time()
        os.kill(victim, signal.SIGKILL)
        again = [until(lambda rank=rank, lines=lines: run.diary(rank)[lines[rank] :])[0][0] for rank in (0, 1)]
        seconds.append(max(again) - killed_at)
    return statistics.median(seconds), max(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=6)
    faults = parser.parse_args().faults
    spec = {
        "task": "stack:Stack",
        "strategy": "fsdp",
        "strategyOptions": {"metaInit": True},
        "batchSize": 4,
        "checkpoint": {"trigger": "1000 hours"},
    }
    with kubetrain_run(spec, {"stack.py": TASK}) as run:
        ours = kill_in_turn(run, faults)
        sources = {each["resumed"]["source"] for each in run.status()["failures"] if "resumed" in each}
    with torchrun("sharded_rival.py") as run:
        theirs = kill_in_turn(run, faults)
    print(f"| A worker is killed ({faults} times), with 1 GB of sharded state | Median | Worst |\n|---|---|---|")
    for label, (median, worst) in {"kubetrain": ours, "torchrun and a distributed checkpoint": theirs}.items():
        print(f"| {label} | {median:.2f} s | {worst:.2f} s |")
    print(f"| Ratio | {ours[0] / theirs[0]:.3f} | {ours[1] / theirs[1]:.3f} |")
    assert sources == {"Rescue"}, f"kubetrain went on from {sources}"
    return 0 if ours[0] / theirs[0] <= 0.25 else 1


if __name__ == "__main__":
    sys.exit(main())
