"""What a killed worker costs under `kubetrain run`: beside torchrun restarting in place, and beside an unbroken run.

    python -m benchmarks.recovery [--faults 10] [--minutes 10]

Two ranks train the model of the cluster's benchmarks, and the two are killed in turn, at random moments. Exits 1 if a
figure misses its target.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.processes import children_of, until

PAUSE, SAVE_EVERY, KILL_EVERY = 0.05, 100, 30
CODE = Path(__file__).parent / "in_pods"

# The diary is kept by the optimizer, as an extension may be called again for an iteration that is not redone.
TASK = """
import os
import torch
from model import Diary
from ours import Regression

class Noted(Regression):
    def __init__(self, pause: float, ballast: int):
        super().__init__(pause)
        self.ballast = torch.nn.Parameter(torch.zeros(ballast)) if ballast else None

    def compute_loss(self, batch):
        return super().compute_loss(batch) + (0 if self.ballast is None else self.ballast[0])

    def make_optimizer(self):
        optimizer, diary, weight = super().make_optimizer(), Diary(".", os.environ["RANK"]), self.net[0].weight
        optimizer.register_step_post_hook(lambda *_: diary.note(int(optimizer.state[weight]["step"])))
        return optimizer
"""


class Training:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process

    def diary(self, rank):
        path = self.folder / f"rank-{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(float(line.split()[0]), int(line.split()[1])) for line in lines]

    def status(self):
        return json.loads((self.folder / "output/status.json").read_text())

    def redone(self):
        return max(len(each) - len({iteration for _, iteration in each}) for each in map(self.diary, (0, 1)))

    def workers(self):
        """The processes at the ends of the tree that train, by rank: each launcher starts rank 0 first."""
        found, level = [], [self.process.pid]
        while level := [child for parent in level for child in children_of(parent)]:
            for pid in level:
                words = Path(f"/proc/{pid}/cmdline").read_text() + Path(f"/proc/{pid}/comm").read_text()
                found += [pid] if "rival.py" in words or words.endswith("worker\n") else []
        return found

    def wait_for_iterations(self, count):
        before = len(self.diary(0))
        until(lambda: len(self.diary(0)) >= before + count)

    def kill(self, rank):
        """Returns the seconds from that rank's last iteration to its next, and how many were redone."""
        redone_before = self.redone()
        os.kill(self.workers()[rank], signal.SIGKILL)
        time.sleep(0.01)
        entries = self.diary(rank)
        after = until(lambda: self.diary(rank)[len(entries) :])[0]
        until(lambda: min(self.diary(each)[-1][1] for each in (0, 1)) > entries[-1][1] + 1)
        return after[0] - entries[-1][0], self.redone() - redone_before


@contextlib.contextmanager
def training(command, files=(), **variables):
    with tempfile.TemporaryDirectory() as name:
        for file, text in dict(files).items():
            Path(name, file).write_text(text)
        environment = os.environ | {"PYTHONPATH": str(CODE), "OMP_NUM_THREADS": "1", "TMPDIR": name} | variables
        with subprocess.Popen(command, cwd=name, env=environment, stderr=subprocess.DEVNULL) as process:
            try:
                started = Training(Path(name), process)
                started.wait_for_iterations(10)
                yield started
            finally:
                process.terminate()


def kubetrain_run(spec, files):
    common = {"replicas": 2, "epochs": 10**6, "output": "output", "failurePolicy": {"maxRestarts": 10**6}}
    job = {"apiVersion": "kubetrain.dev/v1alpha1", "kind": "TrainingJob", "spec": common | spec}
    return training([sys.executable, "-m", "kubetrain", "run", "job.yaml"], {"job.yaml": json.dumps(job)} | files)


def ours(ballast=0):
    spec = {
        "task": "noted:Noted",
        "params": {"pause": PAUSE, "ballast": ballast},
        "strategy": "ddp",
        "batchSize": 24,
        "checkpoint": {"trigger": f"{SAVE_EVERY} iterations"},
    }
    return kubetrain_run(spec, {"noted.py": TASK})


def torchrun(script, *arguments):
    """With a store for each start, without which it often never recovers, and looking at its workers every 10 ms."""
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options += ["--max-restarts=1000", "--monitor-interval=0.01"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, str(CODE / script), ".", *map(str, arguments)]
    return training(command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", GLOO_SOCKET_IFNAME="lo")


def kill_in_turn(runs, faults, chance):
    results = [[] for _ in runs]
    for number in range(faults):
        for run, of_run in zip(runs, results, strict=True):
            run.wait_for_iterations(5)
            time.sleep(chance.random())
            of_run.append(run.kill(number % 2))
    return results


def show(label, results):
    seconds, redone = zip(*results, strict=True)
    median, worst = statistics.median(seconds), max(seconds)
    print(f"| {label} | {median:.2f} s | {worst:.2f} s | {statistics.median(redone):g} | {max(redone)} |", flush=True)
    return median, worst, max(redone)


def one_kill(faults, chance):
    with ours() as mine, torchrun("rival.py", PAUSE, SAVE_EVERY) as rival:
        results = kill_in_turn([mine, rival], faults, chance)
    print(f"| A worker is killed ({faults} times) | Median | Worst | Iterations redone: median | worst |")
    print("|---|---|---|---|---|")
    (median, worst, redone), theirs = show("kubetrain", results[0]), show("torchrun, in place", results[1])
    print(f"| Ratio | {median / theirs[0]:.3f} | {worst / theirs[1]:.3f} | | |")
    with ours(ballast=10**7) as heavy:
        show("kubetrain, with 120 MB of state", kill_in_turn([heavy], faults, chance)[0])
    return max(median / theirs[0], worst / theirs[1]) <= 0.1 and not redone


def steady_kills(minutes):
    with ours() as broken, ours() as unbroken:
        start, kills = time.time(), round(minutes * 60 / KILL_EVERY)
        for number in range(kills):
            time.sleep(max(start + (number + 0.5) * KILL_EVERY - time.time(), 0))
            os.kill(broken.workers()[number % 2], signal.SIGKILL)
        time.sleep(max(start + minutes * 60 - time.time(), 0))
        done = [
            [step for at, step in run.diary(0) if start <= at <= start + minutes * 60] for run in (broken, unbroken)
        ]
        made, redone = [each[-1] - each[0] for each in done], broken.redone()
        restarts = broken.status()["restarts"]
    print(f"\n{kills} kills, {restarts} restarts, {minutes:g} minutes: {made[0]} iterations beside {made[1]} unbroken,")
    print(f"{made[0] / made[1]:.1%} of the throughput, {redone} redone.")
    return made[0] / made[1] >= 0.95 and not redone and restarts == kills


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=10, help="0 leaves out the comparison with torchrun")
    parser.add_argument("--minutes", type=float, default=10, help="0 leaves out the long run")
    options = parser.parse_args()
    met = [
        not options.faults or one_kill(options.faults, random.Random(0)),
        not options.minutes or steady_kills(options.minutes),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
