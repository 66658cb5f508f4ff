"""Strikes two jobs with a seeded series of faults, and compares their weights with those of unbroken runs.

    hack/cluster exec .venv/bin/python -m benchmarks.chaos [--faults 100] [--seed 0]

One job is `ddp` and one `ddp_fully_sharded`, and each gets every fault. They train until the last fault is over, and
the unbroken runs then go as far. The seed fixes the faults and their victims, but not the instruction that they hit.
SIGUSR1 skips the remaining faults.
"""

import argparse
import collections
import contextlib
import functools
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from safetensors.numpy import load_file

from benchmarks.chaos_faults import OF_A_JOB, OF_THE_CLUSTER, OF_THE_STORAGE, shared_disk
from benchmarks.cluster_runs import RUNS, diary, new_session
from tests.cluster.kube import eventually
from tests.support.tasks import log_of

STRATEGIES = ("ddp", "ddp_fully_sharded")
# Of a hundred faults. A short run has one of each, from the top.
SHARES = {
    "SIGKILL a worker": 24,
    "delete a pod": 11,
    "SIGSTOP a worker": 11,
    "SIGKILL an agent": 12,
    "partition": 6,
    "evict a pod": 8,
    "kill the operator": 4,
    "SIGSTOP an agent": 6,
    "lose a node": 2,
    **dict.fromkeys(OF_THE_STORAGE, 4),
}
TRAINING, SAVE, RECOVERY, OUTAGE = "while training", "during a save", "during a recovery", "during an outage"
SETTINGS = {
    "failurePolicy": {"maxRestarts": 100_000, "stallTimeout": "4s", "startupTimeout": "60s"},
    "terminationGracePeriodSeconds": 10,
}
PAUSE, SAVE_EVERY, PATIENCE = 0.1, 5, 300
cut_short = threading.Event()


def schedule(count, dice):
    """Pairs of a kind and a moment."""
    rest = [kind for kind, share in SHARES.items() for _ in range(share - 1)]
    dice.shuffle(rest)
    kinds = ([*SHARES, *rest] * (count // 100 + 1))[:count]
    dice.shuffle(kinds)
    faults = []
    for kind in kinds:
        moments = [TRAINING, TRAINING, SAVE] if kind not in OF_THE_CLUSTER else [TRAINING]
        if faults and faults[-1][0] in OF_A_JOB and kind != "lose a node":
            moments.append(RECOVERY)
        if faults and faults[-1][0] in OF_THE_STORAGE and kind in OF_A_JOB:
            moments = [OUTAGE]
        faults.append((kind, dice.choice(moments)))
    return faults


class Target:
    def __init__(self, job, seed):
        self.job, self.dice, self.victims_gone = job, random.Random(seed), []

    def until_training(self):
        eventually(lambda: all(gone() for gone in self.victims_gone), seconds=PATIENCE)
        self.victims_gone.clear()
        enough, since = len(diary(self.job.name, 0)) + 3, time.monotonic()
        while len(diary(self.job.name, 0)) < enough:
            time.sleep(0.1)
            if time.monotonic() - since > 10:
                status = self.job.status
                assert status.get("phase") != "Failed", f"{self.job.name} has failed: {status}"
                assert time.monotonic() - since < PATIENCE, f"{self.job.name} is stuck: {status}"
                time.sleep(1)

    def await_moment(self, moment, delay):
        if moment == SAVE:  # A checkpoint's folder is there before its files and its manifest.
            folder, deadline = RUNS / self.job.name / "output/checkpoints", time.monotonic() + PATIENCE
            before = set(folder.glob("*"))
            while set(folder.glob("*")) <= before:
                assert time.monotonic() < deadline, f"{self.job.name} does not save: {self.job.status}"
                time.sleep(0.002)
        elif moment == TRAINING:
            time.sleep(delay * PAUSE * SAVE_EVERY)

    def strike(self, kind, moment):
        await_moment = functools.partial(self.await_moment, moment, self.dice.random())
        self.victims_gone.append(OF_A_JOB[kind](self.job, self.dice, await_moment))


def rampage(targets, disk, faults, dice):
    began = time.monotonic()
    with ThreadPoolExecutor(len(targets)) as pool:

        def on_each(method, *arguments):
            list(pool.map(lambda target: method(target, *arguments), targets))

        for number, (kind, moment) in enumerate(faults):
            if cut_short.is_set():
                print(f"cut short after {number} of {len(faults)} faults")
                del faults[number:]
                break
            if disk and moment != OUTAGE:
                disk.until_mended()
            if moment == OUTAGE:
                time.sleep(dice.random() * 2)
            elif moment == RECOVERY:  # A worker is back in a fraction of a second, and a pod in several.
                time.sleep(dice.random() * (0.1 if faults[number - 1][0] == "SIGKILL a worker" else 5))
            else:
                on_each(Target.until_training)
            print(f"{time.monotonic() - began:5.0f} s  {number + 1:3}  {kind} {moment}", flush=True)
            if kind in OF_A_JOB:
                on_each(Target.strike, kind, moment)
            elif kind in OF_THE_STORAGE:
                targets[0].await_moment(moment, dice.random())
                disk.strike(kind, dice)
            else:
                OF_THE_CLUSTER[kind](dice, lambda: on_each(Target.until_training))
        if disk:
            disk.until_mended()
        on_each(Target.until_training)


def weights(job):
    tensors = load_file(RUNS / job.name / "output/model.safetensors")
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


def assert_tidy(output, iterations):
    """Nothing is left of a failed write, and the log has one line for each iteration."""
    stay = {"checkpoints", "log.jsonl", "model.safetensors", "status.json", ".fence.json", ".claim.json"}
    left = {path.name for path in output.iterdir()} - stay
    left |= {path.name for path in (output / "checkpoints").iterdir() if not (path / "manifest.json").exists()}
    assert not left, f"{output} still has {left}"
    logged = [row["iteration"] for row in log_of(output)]
    assert logged == list(range(1, iterations + 1)), f"{output}/log.jsonl is not whole"


def run_chaos(count, seed, replicas=3, devices=1):
    """Returns the final status of each strategy's job, and whether its weights are those of the unbroken run."""
    dice, shape = random.Random(seed), {"replicas": replicas, "devices": devices}
    faults = schedule(count, dice)
    with new_session("chaos") as session, contextlib.ExitStack() as stack:
        needs_disk = any(kind in OF_THE_STORAGE for kind, _ in faults)
        disk = stack.enter_context(shared_disk(session.name)) if needs_disk else None
        saving = {"checkpoint": {"trigger": f"{SAVE_EVERY} iterations"}}
        jobs = [
            session.start(n, PAUSE, disk, strategy=s, **shape, **saving, **SETTINGS) for n, s in enumerate(STRATEGIES)
        ]
        try:
            rampage([Target(job, dice.random()) for job in jobs], disk, faults, dice)
            for job in jobs:
                (RUNS / job.name / "enough").touch()
            statuses = [job.until(phase="Succeeded") for job in jobs]
        except Exception:
            for job in jobs:
                print(job.status, job.recent_logs(), file=sys.stderr)
            raise
        unbroken = [
            session.start(f"whole{n}", 0, strategy=strategy, iterations=status["progress"]["iteration"], **shape)
            for n, (strategy, status) in enumerate(zip(STRATEGIES, statuses, strict=True))
        ]
        for job in unbroken:
            ended = eventually(lambda job=job: job.status, lambda status: "completionTime" in status, seconds=900)
            assert (ended["phase"], ended["restarts"]) == ("Succeeded", 0), f"the reference was not unbroken: {ended}"
        same = [weights(job) == weights(whole) for job, whole in zip(jobs, unbroken, strict=True)]
        print("the same weights:", same)  # Before an untidy output can end the run.
        for job, status in zip(jobs, statuses, strict=True):
            assert_tidy(RUNS / job.name / "output", status["progress"]["iteration"])
    print("moments:", dict(collections.Counter(moment for _, moment in faults)))
    return dict(zip(STRATEGIES, zip(statuses, same, strict=True), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("faults", 100), ("seed", 0), ("replicas", 3), ("devices", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    signal.signal(signal.SIGUSR1, lambda *_: cut_short.set())
    results = run_chaos(options.faults, options.seed, options.replicas, options.devices)
    for strategy, (status, same) in results.items():
        verdict = "bit-identical to" if same else "DIFFERENT FROM"
        print(f"{strategy}: {status['progress']['iteration']} iterations, weights {verdict} the unbroken run's")
        print(f"  {status['restarts']} restarts: {status['restartsByReason']}\n  {status['goodput']}")
    sys.exit(0 if all(same for _, same in results.values()) else 1)


if __name__ == "__main__":
    main()
