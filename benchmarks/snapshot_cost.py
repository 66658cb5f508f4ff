"""What snapshots cost a sharded GPT under `kubetrain run`, beside the same job with `rescue: false`.

    python -m benchmarks.snapshot_cost [--tokens 32768 4096 256] [--minutes 8]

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

RANKS, CONTEXT, TOKENS_IN_A_TURN, LEAST_TURNS_IN_A_BLOCK = 2, 64, 2048, 8
MODEL = {"layers": 3, "width": 512, "heads": 8, "context": CONTEXT}


class Turns(kt.Extension):
    """A turn is a micro-batch, or several short iterations. None ends between a snapshot and the pass after it."""

    current = None

    def __init__(self, iterations: int):
        Turns.current, self.iterations, self.micro_batches, self.protected = self, iterations, 0, []

    def initialize(self, trainer):
        TimeBudget.share /= 2  # It goes by the clock, and half of that time is the other job's.
        self.line, self.began = Client("turns"), time.perf_counter()

    def __call__(self, trainer):
        self.micro_batches = 0
        self.protected.append(trainer.progress.unprotected_iterations == 1)  # The one that has just ended.
        if trainer.iteration % self.iterations == 0:
            self.end_turn()

    def end_turn(self):
        self.line.send((time.perf_counter() - self.began, self.protected))
        self.line.recv()
        self.protected, self.began = [], time.perf_counter()


class InTurns(GPT):
    def val_data(self):
        return None

    def compute_loss(self, batch):
        if Turns.current.micro_batches:
            Turns.current.end_turn()
        Turns.current.micro_batches += 1
        return super().compute_loss(batch)


@contextlib.contextmanager
def job(tokens, *, rescue):
    """Gives a function that lets it take a turn, and returns its seconds and which iterations were protected."""
    spec = {
        "task": f"{__spec__.name}:InTurns",
        "params": MODEL,
        "strategy": "fsdp",
        "replicas": RANKS,
        "batchSize": tokens // CONTEXT,
        "microBatchSize": min(tokens, TOKENS_IN_A_TURN) // CONTEXT // RANKS,
        "iterations": 10**6,
        "extensions": [
            {"type": f"{__spec__.name}:Turns", "options": {"iterations": max(TOKENS_IN_A_TURN // tokens, 1)}}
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
    """A block of turns is a whole number of iterations. The first two warm up."""
    blocks = []
    with job(tokens, rescue=True) as protected, job(tokens, rescue=False) as bare:
        end, order = time.monotonic() + 60 * minutes, [protected, bare]
        while time.monotonic() < end or len(blocks) < 4:
            turns = {protected: [], bare: []}
            for _ in range(max(tokens // TOKENS_IN_A_TURN, LEAST_TURNS_IN_A_BLOCK)):
                for take_turn in order:
                    turns[take_turn].append(take_turn())
                order.reverse()
            order.reverse()
            ours, theirs = (sum(seconds for seconds, _ in each) for each in turns.values())
            blocks.append((1 - theirs / ours, theirs, [each for _, of_turn in turns[protected] for each in of_turn]))
    costs, seconds, iterations = zip(*blocks[2:], strict=True)
    cost, error = statistics.fmean(costs), statistics.stdev(costs) / len(costs) ** 0.5
    count, share = sum(map(len, iterations)), statistics.fmean(map(statistics.fmean, iterations))
    print(f"| {tokens:,} | {sum(seconds) / count:.2f} s | {share:.0%} | {cost:.1%} ± {error:.1%} |", flush=True)
    return share == 1 and cost <= 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768, 4096, 256], help="in an iteration")
    parser.add_argument("--minutes", type=float, default=8, help="for each row")
    options = parser.parse_args()
    state = 3 * sum(each.nbytes for each in GPT(**MODEL).parameters())
    print(f"{state / 1e6:.0f} MB of weights and moments. The cost is a mean, with its standard error.\n")
    print("| Tokens in an iteration | Its time | Iterations protected | Cost in throughput |\n|---|---|---|---|")
    met = [measure(tokens, options.minutes) for tokens in sorted(options.tokens, reverse=True)]
    return 0 if met[0] else 1


if __name__ == "__main__":
    sys.exit(main())
