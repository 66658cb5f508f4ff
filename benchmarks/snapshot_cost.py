"""What snapshots cost a sharded GPT under `kubetrain run`, beside the same job with `rescue: false`.

    python -m benchmarks.snapshot_cost [--tokens 32768 4096 256] [--minutes 4]

The two jobs, each of two pods, take turns, so that the machine's drift hits both alike. Exits 1 if the row with the
most tokens leaves an iteration unprotected, or costs more than 1%.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

import kubetrain as kt
from kubetrain.examples.gpt import GPT
from kubetrain.session.snapshots.limits import TimeBudget
from tests.support.processes import ENVIRONMENT, KUBETRAIN, job_file

RANKS, CONTEXT, MICRO_BATCH, LEAST_TOKENS_IN_A_TURN, WARM_UP_TURNS = 2, 64, 32, 4096, 3
MODEL = {"layers": 3, "width": 512, "heads": 8, "context": CONTEXT}


class Unevaluated(GPT):
    def val_data(self):
        return None


class Turns(kt.Extension):
    """It comes last in an iteration, so a snapshot lies within the turn that follows."""

    def __init__(self, iterations: int):
        self.iterations, self.protected = iterations, 0

    def initialize(self, trainer):
        TimeBudget.share /= 2  # It goes by the clock, and half of that time is the other job's.
        self.line, self.began = Client("turns"), time.perf_counter()

    def __call__(self, trainer):
        self.protected += trainer.progress.unprotected_iterations == 1  # The one that has just ended.
        if trainer.iteration % self.iterations == 0:
            self.line.send(((time.perf_counter() - self.began) / self.iterations, self.protected / self.iterations))
            self.line.recv()
            self.protected, self.began = 0, time.perf_counter()


@contextlib.contextmanager
def job(tokens, *, rescue):
    """Gives a function that lets it take a turn, and returns an iteration's seconds and the share protected."""
    spec = {
        "task": f"{__spec__.name}:Unevaluated",
        "params": MODEL,
        "strategy": "fsdp",
        "replicas": RANKS,
        "batchSize": tokens // CONTEXT,
        "microBatchSize": min(tokens // CONTEXT // RANKS, MICRO_BATCH),
        "iterations": 10**6,
        "extensions": [
            {"type": f"{__spec__.name}:Turns", "options": {"iterations": max(LEAST_TOKENS_IN_A_TURN // tokens, 1)}}
        ],
        "failurePolicy": {"rescue": rescue, "maxRestarts": 0},
    }
    with tempfile.TemporaryDirectory() as folder, Listener(str(Path(folder, "turns"))) as listener:
        command, variables = [*KUBETRAIN, "run", job_file(folder, **spec)], ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, cwd=folder, env=variables, stderr=subprocess.DEVNULL) as process:
            try:
                lines = [listener.accept() for _ in range(RANKS)]
                for line in lines:
                    line.recv()

                def take_turn():
                    for line in lines:
                        line.send(None)
                    return max(line.recv() for line in lines)

                yield take_turn
            finally:
                process.kill()


def measure(tokens, minutes):
    """Blocks of four turns each, in the order ABBA BAAB, as a snapshot may be left out of some."""
    with job(tokens, rescue=True) as protected, job(tokens, rescue=False) as bare:
        for take_turn in (protected, bare) * WARM_UP_TURNS:
            take_turn()
        end, turns = time.monotonic() + 60 * minutes, {protected: [], bare: []}
        while time.monotonic() < end:
            for take_turn in (protected, bare, bare, protected, bare, protected, protected, bare):
                turns[take_turn].append(take_turn())
    (ours, shares), (theirs, _) = (zip(*each, strict=True) for each in turns.values())
    costs = [1 - sum(theirs[at : at + 4]) / sum(ours[at : at + 4]) for at in range(0, len(ours), 4)]
    cost, error = statistics.fmean(costs), statistics.stdev(costs) / len(costs) ** 0.5
    share = statistics.fmean(shares)
    print(f"| {tokens:,} | {statistics.median(theirs):.2f} s | {share:.0%} | {cost:.1%} ± {error:.1%} |", flush=True)
    return share == 1 and cost <= 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768, 4096, 256], help="in an iteration")
    parser.add_argument("--minutes", type=float, default=4, help="for each row")
    options = parser.parse_args()
    state = 3 * sum(each.nbytes for each in GPT(**MODEL).parameters())
    print(f"{state / 1e6:.0f} MB of weights and moments. The cost is a mean, with its standard error.\n")
    print("| Tokens in an iteration | Its time | Iterations protected | Cost in throughput |\n|---|---|---|---|")
    met = [measure(tokens, options.minutes) for tokens in sorted(options.tokens, reverse=True)]
    return 0 if met[0] else 1


if __name__ == "__main__":
    sys.exit(main())
