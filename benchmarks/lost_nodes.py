"""What a dead node costs beside an Indexed Job, and what a spare saves when a pod is deleted.

    hack/cluster exec .venv/bin/python -m benchmarks.lost_nodes [--nodes 4] [--pods 10]

The time is the longest between two iterations of rank 0. The plug of node1 and of node2 is pulled in turn, under three
new jobs each time, whose pods are spread evenly. The Indexed Job has our 30 s toleration, and its collectives time
out after 30 s and not torch's 30 minutes. Then two jobs, one with a spare, take turns to lose a pod that trains.
"""

import argparse
import itertools
import statistics
import sys
import time

from benchmarks.chaos_faults import workers_in
from benchmarks.cluster_runs import diary, new_session
from benchmarks.pod_recovery import PAUSE, SAVE_EVERY, start_rival
from tests.cluster.kube import evenly_over_nodes, eventually, kubectl, leader, names, plug_pulled

SAVING = {"checkpoint": {"trigger": f"{SAVE_EVERY} iterations"}}
OURS = {
    "Elastic: 4 pods under `fsdp`, going on with 2": {"strategy": "fsdp", "replicas": 4, "minReplicas": 2},
    "Fixed: 2 pods under `ddp`": {"strategy": "ddp", "replicas": 2},
}
RIVAL = "Indexed Job with torchrun"
TOLERATIONS = [
    {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
    for key in ("not-ready", "unreachable")
]
NODE_TARGET, SPARE_TARGET = 0.15, 0.3


def longest_pause(name, since):
    """Once the job has trained again for a while: the seconds without an iteration, and how many were redone."""
    eventually(lambda: sum(each.time > since for each in diary(name, 0)) > 20, seconds=600)
    pairs = [(one, other) for one, other in itertools.pairwise(diary(name, 0)) if other.time > since]
    before, after = max(pairs, key=lambda pair: pair[1].time - pair[0].time)
    return after.time - before.time, before.iteration + 1 - after.iteration


def lose_node(session, number):
    node, jobs = f"node{1 + number % 2}", {}
    for at, (label, spec) in enumerate(OURS.items()):
        spread = evenly_over_nodes("kubetrain.dev/job", f"{session.name}-{number}-{at}")
        jobs[label] = session.start(f"{number}-{at}", PAUSE, **spec, **SAVING, podTemplate={"spec": spread})
    for label, job in jobs.items():
        image = job.until(state="RUNNING", replicas=OURS[label]["replicas"])["image"]
    spread = evenly_over_nodes("job-name", f"{session.name}-rival{number}")
    rival = start_rival(session, number, image, 0, ["30"], tolerations=TOLERATIONS, **spread)
    eventually(lambda: len(diary(rival, 0)) > 20)
    has_operator = leader()["spec"]["nodeName"] == node
    with plug_pulled(node):
        since = time.time()
        found = {label: longest_pause(job.name, since) for label, job in jobs.items()}
        kubectl("delete", "tj", *(job.name for job in jobs.values()), "--wait=false")  # They would take its cores.
        found[RIVAL] = longest_pause(rival, since)
        kubectl("delete", "job", rival, "--wait=false")
    print(node, "(the operator led from there)" * has_operator, found, flush=True)
    return found


def lose_pods(session, count):
    spec = {"strategy": "ddp", "replicas": 2, **SAVING}
    jobs = {
        "With a spare": session.start("spare", PAUSE, **spec, spares=1),
        "Without": session.start("none", PAUSE, **spec),
    }
    found = {label: [] for label in jobs}
    for number, (label, job) in itertools.product(range(count), jobs.items()):
        jobs["With a spare"].until(state="RUNNING", spares=1)
        before = job.until(lambda status: "progress" in status, state="RUNNING")["restarts"]
        victim = [pod for pod in job.live_pods() if workers_in(pod)][number % 2]
        since = time.time()
        kubectl("delete", "pod", *names([victim]))
        job.until(lambda status, before=before: status["restarts"] > before, state="RUNNING")
        eventually(lambda job=job: sum(bool(workers_in(pod)) for pod in job.live_pods()) == 2)
        longest_pause(job.name, time.time())
        found[label].append(longest_pause(job.name, since))
        print(label, found[label][-1], flush=True)
    return found


def show(title, found, rival):
    """Returns the first row's ratio."""
    print(f"\n| {title} | Median | Worst | Ratio of medians | Most iterations redone |\n|---|---|---|---|---|")
    medians = {label: statistics.median(seconds for seconds, _ in each) for label, each in found.items()}
    for label, results in found.items():
        worst, redone = map(max, zip(*results, strict=True))
        print(
            f"| {label} | {medians[label]:.2f} s | {worst:.2f} s | {medians[label] / medians[rival]:.3f} | {redone} |"
        )
    return next(iter(medians.values())) / medians[rival]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--pods", type=int, default=10)
    options, is_met = parser.parse_args(), True
    with new_session("lost") as session:
        if trials := [lose_node(session, number) for number in range(options.nodes)]:
            found = {label: [each[label] for each in trials] for label in trials[0]}
            is_met &= show(f"A node's plug is pulled ({options.nodes} times)", found, RIVAL) <= NODE_TARGET
        if options.pods:
            is_met &= (
                show(f"A pod is deleted ({options.pods} times)", lose_pods(session, options.pods), "Without")
                <= SPARE_TARGET
            )
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
