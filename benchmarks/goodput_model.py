"""Models the goodput of large jobs, with snapshots and with checkpoints alone. It runs no job.

    python benchmarks/goodput_model.py [--node 600] [--failures 6.5] ...

docs/explanation/scale.md explains the model, and says where each input comes from.
"""

import argparse
import math
from types import SimpleNamespace
from typing import NamedTuple

BYTES_PER_PARAMETER, GPUS_PER_POD, SECONDS_PER_DAY = 12, 8, 86400
SNAPSHOT_LIMIT, CHECKPOINT_INTERVAL = 0.02, 300
"""The share of the time that snapshots may take, and the seconds between kubetrain's checkpoints by default."""


class Job(NamedTuple):
    billions: int
    gpus: int
    tokens: int
    """For each GPU in an iteration."""
    set_up: float
    """Seconds for NCCL's set-up, building the task, and what a first iteration takes beyond the others."""


JOBS = [Job(8, 16, 16384, 20), Job(70, 512, 8192, 40), Job(405, 16384, 1024, 120)]
INPUTS = {
    # Measured: docs/reference/figures.md, under Snapshots.
    "restart": (1.09, "seconds in which kubetrain restarts its workers"),
    "rival_restart": (5.36, "seconds in which torchrun does"),
    # Published: the Llama 3 report's 419 interruptions in 54 days, on 2,048 nodes.
    "failures": (3.8, "faults in 1,000 days of one node"),
    "hardware": (0.78, "share of the faults that need another node"),
    # Assumed.
    "snapshot_cost": (0.004, "share of the time that snapshots take, if each fits in an iteration"),
    "hangs": (0.2, "share of the faults that are hangs"),
    "stall_timeout": (600, "seconds to notice a hang"),
    "notice": (15, "seconds to notice any other fault"),
    "node": (60, "seconds to get a node, and start a pod there"),
    "set_up": (1, "factor for each job's time to set up"),
    "both_copies": (0.05, "share of the faults that destroy both copies of a snapshot"),
    "pause": (0.5, "seconds that a checkpoint stops training, beyond its copy"),
    "hop": (0.1, "milliseconds for one hop of the vote"),
    "tflops": (400, "TFLOP/s that a GPU achieves"),
    "pcie": (50, "GB/s between a GPU and its host"),
    "network": (100, "Gb/s of TCP for a pod"),
    "fabric": (400, "Gb/s for a GPU over NCCL"),
    "storage": (2, "GB/s between a pod and the storage"),
    "all_storage": (1000, "GB/s between all pods and the storage"),
}
VARIATIONS = {
    "Nothing": {},
    "6.5 faults in 1,000 days of a node": {"failures": 6.5},
    "Faults come ten times as often": {"failures": 38},
    "A hang is noticed in 1 minute": {"stall_timeout": 60},
    "A node takes 10 minutes to get": {"node": 600},
    "A spare node is ready in 1 s": {"node": 1},
    "Setting up takes five times as long": {"set_up": 5},
    "The storage is a tenth as fast": {"storage": 0.2, "all_storage": 100},
    "A checkpoint's pause is its copy and 5 s": {"pause": 5},
    "A checkpoint's pause is only its copy": {"pause": 0},
    "Snapshots that keep up take 0.1%": {"snapshot_cost": 0.001},
    "Snapshots always take 2%": {"snapshot_cost": SNAPSHOT_LIMIT},
    "A pod has 400 Gb/s of TCP": {"network": 400},
    "Half of the faults destroy both copies": {"both_copies": 0.5},
    "A hop of the vote takes 1 ms": {"hop": 1},
}


class Times(NamedTuple):
    """Seconds that do not depend on how the job recovers."""

    between_faults: float
    iteration: float
    outage: float
    """To notice a fault, get a node and set up again."""
    copy: float
    """Of a rank's piece, from its GPU to its host."""
    storage: float
    """To write the whole state to the storage, or to read it."""


class Method(NamedTuple):
    """What one way to recover costs."""

    overhead: float
    """While nothing fails, as a share of the time spent on training."""
    down: float
    """Seconds from a fault until training goes on."""
    redone: float
    """Seconds of training that a fault undoes."""

    def goodput(self, times):
        return max(times.between_faults - self.redone, 0) / (times.between_faults + self.down) / (1 + self.overhead)


def piece_of(job):
    """The GB of state that one rank holds."""
    return job.billions * BYTES_PER_PARAMETER / job.gpus


def times_of(job, given):
    pods = job.gpus / GPUS_PER_POD
    noticing = given.hangs * given.stall_timeout + (1 - given.hangs) * given.notice
    return Times(
        between_faults=1000 * SECONDS_PER_DAY / (given.failures * pods),
        iteration=6 * job.billions * job.tokens / given.tflops / 1000,
        outage=noticing + given.hardware * given.node + given.set_up * job.set_up,
        copy=piece_of(job) / given.pcie,
        storage=piece_of(job) * job.gpus / min(given.storage * pods, given.all_storage),
    )


def checkpoints(times, given, *, background, interval=None):
    """Returns the interval, which is Young's unless one is given, and what checkpoints cost at it."""
    pause = given.pause + times.copy + (0 if background else times.storage)
    writing = times.storage if background else 0  # A checkpoint is of no use until it is written.
    interval = interval or max(math.sqrt(2 * pause * times.between_faults), writing, times.iteration)
    down = times.outage + given.rival_restart + times.storage + times.copy
    return interval, Method(pause / interval, down, (interval + pause) / 2 + writing)


def hops_of(job):
    return 2 + 2 * math.ceil(math.log2(job.gpus / GPUS_PER_POD) / 2)


def snapshots(job, times, given):
    mirror = piece_of(job) * GPUS_PER_POD * 8 / given.network
    every = math.ceil((times.copy + mirror) / times.iteration)
    vote = hops_of(job) * given.hop / 1000 / times.iteration
    from_pod = piece_of(job) * 8 / given.fabric
    # A snapshot counts from when the next one begins, so on average the newest is one and a half intervals old.
    age_of_snapshot = 1.5 * every * times.iteration
    age_of_checkpoint = max(CHECKPOINT_INTERVAL, times.storage) / 2 + times.storage
    lost = given.both_copies
    return Method(
        overhead=vote + (given.snapshot_cost if every == 1 else SNAPSHOT_LIMIT),
        down=times.outage + given.restart + times.copy + (1 - lost) * from_pod + lost * times.storage,
        redone=(1 - lost) * age_of_snapshot + lost * age_of_checkpoint,
    )


def duration(seconds):
    for unit, size in (("days", SECONDS_PER_DAY), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def goodputs(job, given):
    times = times_of(job, given)
    methods = {
        "Checkpoints that stop training": checkpoints(times, given, background=False)[1],
        "Checkpoints written in the background": checkpoints(times, given, background=True)[1],
        "kubetrain, with snapshots": snapshots(job, times, given),
    }
    return {name: f"{method.goodput(times):.1%}" for name, method in methods.items()}


def parts(job, given):
    times = times_of(job, given)
    interval, rival = checkpoints(times, given, background=True)
    ours = snapshots(job, times, given)
    return {
        "Both: the time between faults": duration(times.between_faults),
        "Both: an iteration": duration(times.iteration),
        "Both: noticing, getting a node and setting up": duration(times.outage),
        "Checkpoints: the best interval": duration(interval),
        "Checkpoints: the cost while nothing fails": f"{rival.overhead:.2%}",
        "Checkpoints: restarting and reading the state": duration(rival.down - times.outage),
        "Checkpoints: the training that a fault undoes": duration(rival.redone),
        "kubetrain: the vote in each iteration": f"{hops_of(job)} hops, {hops_of(job) * given.hop:.1f} ms",
        "kubetrain: the cost while nothing fails": f"{ours.overhead:.2%}",
        "kubetrain: restarting and reading the state": duration(ours.down - times.outage),
        "kubetrain: the training that a fault undoes": duration(ours.redone),
    }


def variations(job, given):
    rows = {}
    for change, inputs in VARIATIONS.items():
        _, rival, ours = goodputs(job, SimpleNamespace(**vars(given) | inputs)).values()
        rows[change] = f"{ours} / {rival}"
    return rows


def table(title, work_out, given):
    columns = [work_out(job, given) for job in JOBS]
    rows = [[title, *(f"{job.billions}B on {job.gpus:,} GPUs" for job in JOBS)]]
    rows += [[label, *(each[label] for each in columns)] for label in columns[0]]
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, (default, meaning) in INPUTS.items():
        option = f"--{name.replace('_', '-')}"
        parser.add_argument(option, type=float, default=default, help=f"{meaning} (default: {default})")
    return parser


def tables(given):
    titles = {"Goodput": goodputs, "Part": parts, "What changes": variations}
    return [table(title, work_out, given) for title, work_out in titles.items()]


if __name__ == "__main__":
    print(*tables(arguments().parse_args()), sep="\n\n")
