"""Works out the bytes, memory and time of snapshots for a large job. Nothing here is measured.

    python benchmarks/snapshot_arithmetic.py [8:16 70:64] [--network 100] ...

Each job is BILLIONS_OF_PARAMETERS:GPUS, fully sharded, with fp32 weights and Adam's two moments.
"""

import argparse
import math

BYTES_PER_PARAMETER, SLOTS_PER_RANK = 12, 4
ASSUMPTIONS = {
    "gpus-per-pod": (8, "GPUs in a pod"),
    "tokens": (16384, "tokens for each GPU in an iteration"),
    "tflops": (400, "TFLOP/s that a GPU achieves"),
    "pcie": (50, "GB/s between a GPU and its host"),
    "network": (100, "Gb/s of TCP for a pod"),
    "fabric": (400, "Gb/s for a GPU over NCCL"),
    "storage": (2, "GB/s that a pod writes to the output"),
}


def work_out(job, given):
    billions, gpus = map(float, job.split(":"))
    piece = billions * BYTES_PER_PARAMETER / gpus
    of_pod = piece * given.gpus_per_pod
    copy, mirror = piece / given.pcie, of_pod * 8 / given.network
    iteration = 6 * billions * given.tokens / given.tflops / 1000
    every = math.ceil((copy + mirror) / iteration)
    return {
        "": f"{billions:g}B on {gpus:g} GPUs",
        "A rank's piece": f"{piece:.1f} GB",
        "Snapshots in a pod's memory": f"{SLOTS_PER_RANK * of_pod:.0f} GB",
        "Free memory that a pod needs for that": f"{2 * SLOTS_PER_RANK * of_pod:.0f} GB",
        "An iteration": f"{iteration:.1f} s",
        "The copy to the host, beside the passes": f"{copy:.2f} s",
        "The copy to another pod, likewise": f"{mirror:.1f} s",
        "Iterations from one snapshot to the next": f"{every}",
        "Iterations that a fault redoes, at most": f"{2 * every - 1}",
        "Reading a piece back: from the pod's own memory": f"{copy:.2f} s",
        "From another pod's": f"{copy + piece * 8 / given.fabric:.2f} s",
        "Writing a pod's pieces when all are stopped": f"{of_pod / given.storage:.0f} s",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=["8:16", "70:64"])
    for name, (default, meaning) in ASSUMPTIONS.items():
        parser.add_argument(f"--{name}", type=float, default=default, help=f"{meaning} (default: {default})")
    given = parser.parse_args()
    columns = [work_out(job, given) for job in given.jobs]
    for label in columns[0]:
        print("|", " | ".join([label, *(each[label] for each in columns)]), "|")
        if not label:
            print("|---" * (1 + len(columns)) + "|")


if __name__ == "__main__":
    main()
