"""Strikes jobs with a seeded series of faults, and compares their weights with those of unbroken runs.

    hack/cluster exec .venv/bin/python -m benchmarks.chaos [--jobs ddp ddp_fully_sharded] [--faults 100] [--seed 0]

Each job gets every fault. They train until the last fault is over, and the unbroken runs then go as far. The seed fixes
the faults and their victims, but not the instruction that they hit. SIGUSR1 skips the remaining faults.

The jobs `fsdp` and `mesh` save no periodic checkpoint, and so depend on their snapshots. With those, all workers are
also killed at once, after the other faults. `elastic` is compared with a run on one pod.
"""

import argparse
import bisect
import collections
import contextlib
import functools
import itertools
import math
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from safetensors.numpy import load_file

from benchmarks.chaos_faults import ALL_WORKERS, OF_A_JOB, OF_THE_CLUSTER, OF_THE_STORAGE, shared_disk
from benchmarks.cluster_runs import RUNS, diary, new_session
from tests.cluster.kube import eventually
from tests.support.tasks import log_of

_SAVING, _UNSAVED = ({"checkpoint": {"trigger": each}} for each in ("5 iterations", "1000 hours"))
JOBS = {
    "ddp": {"replicas": 3, **_SAVING},
    "ddp_fully_sharded": {"replicas": 3, **_SAVING},
    "fsdp": {"replicas": 3, **_UNSAVED},
    "mesh": {"replicas": 2, "devices": 2, "strategyOptions": {"tensor": 2}, **_UNSAVED},
    "elastic": {
        "strategy": "fsdp",
        "replicas": 3,
        "minReplicas": 1,
        "deterministic": True,
        "microBatchSize": 8,
        **_SAVING,
    },
    "spare": {"strategy": "ddp", "replicas": 2, "spares": 1, **_SAVING},
}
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
PATIENCE = 300
CYCLE_SECONDS = 0.5
"""From one save to the next, or for a job that saves none, from one snapshot to the next."""
cut_short = threading.Event()


def saves_periodically(name):
    return JOBS[name]["checkpoint"] == _SAVING["checkpoint"]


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
    def __init__(self, job, saves, seed):
        self.job, self.saves, self.dice, self.victims_gone = job, saves, random.Random(seed), []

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
        if moment == SAVE and not self.saves:  # A snapshot follows the diary's line, and takes milliseconds.
            path, deadline = RUNS / self.job.name / "rank-0", time.monotonic() + PATIENCE
            before = path.stat().st_size
            while path.stat().st_size == before:
                assert time.monotonic() < deadline, f"{self.job.name} does not train: {self.job.status}"
                time.sleep(0.0005)
            time.sleep(delay * 0.005)
        elif moment == SAVE:  # A checkpoint's folder is there before its files and its manifest.
            folder, deadline = RUNS / self.job.name / "output/checkpoints", time.monotonic() + PATIENCE
            before = set(folder.glob("*"))
            while set(folder.glob("*")) <= before:
                assert time.monotonic() < deadline, f"{self.job.name} does not save: {self.job.status}"
                time.sleep(0.002)
        elif moment == TRAINING:
            time.sleep(delay * CYCLE_SECONDS)

    def strike(self, kind, moment):
        await_moment = functools.partial(self.await_moment, moment, self.dice.random())
        self.victims_gone.append(OF_A_JOB[kind](self.job, self.dice, await_moment))


def rampage(targets, disk, faults, dice):
    """Returns the time at which each fault was begun."""
    began, times = time.monotonic(), []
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
            times.append(time.time())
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
    return times


def redone_by_fault(job, times):
    """The iterations that some rank had completed, and then did again. A diary goes back where that began."""
    redone = [0] * len(times)
    for rank in range(len(list((RUNS / job.name).glob("rank-*")))):
        for before, after in itertools.pairwise(diary(job.name, rank)):
            if (number := bisect.bisect(times, after.time) - 1) >= 0:
                redone[number] = max(redone[number], before.iteration + 1 - after.iteration)
    return redone


def weights(job):
    tensors = load_file(RUNS / job.name / "output/model.safetensors")
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


def assert_tidy(output, iterations):
    """Nothing is left of a failed write, and the log has one line for each iteration."""
    stay = {"checkpoints", "log.jsonl", "model.safetensors", "run.json", "status.json"}
    stay |= {".fence.json", ".claim.json", ".sides"}
    left = {path.name for path in output.iterdir()} - stay
    left |= {path.name for path in (output / "checkpoints").iterdir() if not (path / "manifest.json").exists()}
    assert not left, f"{output} still has {left}"
    logged = [row["iteration"] for row in log_of(output)]
    assert logged == list(range(1, iterations + 1)), f"{output}/log.jsonl is not whole"


class Outcome(NamedTuple):
    status: dict
    is_same: bool
    """Whether the weights are those of the unbroken run."""
    redone_alone: dict
    """For each kind of fault, the iterations that were redone after each one that came alone."""
    redone_together: list
    """The same for faults that struck before the job had recovered from the one before."""


def outcome_of(status, is_same, faults, redone):
    alone, together = collections.defaultdict(list), []
    for (kind, moment), (_, next_moment), count in zip(faults, [*faults[1:], (None, None)], redone, strict=True):
        (together if RECOVERY in (moment, next_moment) else alone[kind]).append(count)
    return Outcome(status, is_same, dict(alone), together)


def _as_reference(spec):
    fixed = {name: value for name, value in spec.items() if name not in ("minReplicas", "spares")}
    return fixed | _UNSAVED | ({"replicas": 1} if "minReplicas" in spec else {})


def run_chaos(names, count, seed, *, shape=None, is_untimed=False):
    """Each job's outcome. `is_untimed` takes a snapshot after each iteration however slow the machine is."""
    dice, saves = random.Random(seed), [saves_periodically(name) for name in names]
    faults = schedule(count, dice)
    if not all(saves):
        faults += [(ALL_WORKERS, (SAVE, TRAINING)[number % 2]) for number in range(math.ceil(count / 20))]
    specs = [{"strategy": name} | JOBS[name] | (shape or {}) for name in names]
    with new_session("chaos") as session, contextlib.ExitStack() as stack:
        needs_disk = any(kind in OF_THE_STORAGE for kind, _ in faults)
        disk = stack.enter_context(shared_disk(session.name)) if needs_disk else None
        witness = {"extensions": [{"type": "ours:Witness", "options": {"isUntimed": is_untimed}}]}
        jobs = [
            session.start(n, CYCLE_SECONDS / (5 if saves[n] else 1), disk, **spec, **witness, **SETTINGS)
            for n, spec in enumerate(specs)
        ]
        try:
            targets = [Target(job, each, dice.random()) for job, each in zip(jobs, saves, strict=True)]
            times = rampage(targets, disk, faults, dice)
            for job in jobs:
                (RUNS / job.name / "enough").touch()
            statuses = [job.until(phase="Succeeded") for job in jobs]
        except Exception:
            for job in jobs:
                print(job.status, job.recent_logs(), file=sys.stderr)
            raise
        unbroken = [
            session.start(f"whole{n}", 0, iterations=status["progress"]["iteration"], **_as_reference(spec))
            for n, (spec, status) in enumerate(zip(specs, statuses, strict=True))
        ]
        for job in unbroken:
            ended = eventually(lambda job=job: job.status, lambda status: "completionTime" in status, seconds=900)
            assert (ended["phase"], ended["restarts"]) == ("Succeeded", 0), f"the reference was not unbroken: {ended}"
        same = [weights(job) == weights(whole) for job, whole in zip(jobs, unbroken, strict=True)]
        redone = [redone_by_fault(job, times) for job in jobs]
        print("the same weights:", same, "redone:", redone)  # Before an untidy output can end the run.
        for job, status in zip(jobs, statuses, strict=True):
            assert_tidy(RUNS / job.name / "output", status["progress"]["iteration"])
    print("moments:", dict(collections.Counter(moment for _, moment in faults)))
    return {name: outcome_of(statuses[n], same[n], faults, redone[n]) for n, name in enumerate(names)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["ddp", "ddp_fully_sharded"])
    for name, default in (("faults", 100), ("seed", 0), ("replicas", None), ("devices", None)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    signal.signal(signal.SIGUSR1, lambda *_: cut_short.set())
    shape = {name: value for name in ("replicas", "devices") if (value := getattr(options, name))}
    is_met = True
    for name, outcome in run_chaos(options.jobs, options.faults, options.seed, shape=shape).items():
        status, verdict = outcome.status, "bit-identical to" if outcome.is_same else "DIFFERENT FROM"
        print(f"{name}: {status['progress']['iteration']} iterations, weights {verdict} the unbroken run's")
        print(f"  {status['restarts']} restarts: {status['restartsByReason']}\n  {status['goodput']}")
        print(f"  redone after single faults: {outcome.redone_alone}\n  after others: {outcome.redone_together}")
        most = max(map(max, outcome.redone_alone.values()))
        is_met &= outcome.is_same and (most <= 1 or saves_periodically(name))
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
