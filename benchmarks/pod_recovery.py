"""What a deleted pod costs: a TrainingJob beside an Indexed Job with torchrun, on the same model and cluster.

    hack/cluster exec .venv/bin/python -m benchmarks.pod_recovery [--faults 10]

The two take turns, and so do replicas 1 and 0. The time is from the last iteration in the deleted pod to the first in
its replacement. Each of the rival's faults hits a new Job, as Kubernetes doubles a Job's back-off with each failure.
"""

import argparse
import statistics
import time

from benchmarks.cluster_runs import diary, new_session
from tests.cluster.kube import ONE_THREAD, apply, eventually, kubectl

PAUSE, SAVE_EVERY = 0.05, 100


def start_rival(session, number, image, restarts, arguments=(), **pod_fields):
    name = session.make_folder(f"rival{number}")
    torchrun = ["python3", "-m", "torch.distributed.run", "--nnodes=2", "--node-rank=$(INDEX)"]
    torchrun += [f"--master-addr={name}-0.{name}", f"--max-restarts={restarts}"]
    index = {"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/job-completion-index']"}}
    volumes = {
        "runs": {"persistentVolumeClaim": {"claimName": "runs"}},
        "code": {"configMap": {"name": session.name}},
        "tmp": {"emptyDir": {}},
    }
    container = {
        "name": "trainer",
        "image": image,
        "command": [*torchrun, "/code/rival.py", f"/runs/{name}", str(PAUSE), str(SAVE_EVERY), *arguments],
        "env": [*ONE_THREAD, {"name": "USER", "value": "rival"}, {"name": "INDEX", "valueFrom": index}],
        "volumeMounts": [{"name": key, "mountPath": f"/{key}"} for key in volumes],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "subdomain": name,
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": key, **source} for key, source in volumes.items()],
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
        **pod_fields,
    }
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": {"spec": pod}}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": name}}
    metadata = {"name": name, "labels": session.labels}
    apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job},
    )
    return name


def delete_pod(name, rank, selector, meanwhile=lambda: None):
    """Returns the seconds without an iteration, and how many iterations were redone."""
    old = eventually(lambda: diary(name, rank), lambda entries: len(entries) > 20)[-1].pod
    deleted_at = time.time()
    kubectl("delete", "pod", "-l", selector, "--field-selector=status.phase=Running", "--wait=false")
    meanwhile()
    entries = eventually(lambda: diary(name, rank), lambda entries: entries[-1].pod != old)
    first = next(index for index, entry in enumerate(entries) if entry.time > deleted_at and entry.pod != old)
    before, after = entries[first - 1 : first + 1]
    return after.time - before.time, before.iteration + 1 - after.iteration


def measure(faults, rival_restarts):
    ours, theirs = [], []
    with new_session("recovery") as session:
        job = session.start(
            "ours", PAUSE, replicas=2, strategy="ddp", checkpoint={"trigger": f"{SAVE_EVERY} iterations"}
        )
        image = job.until(state="RUNNING")["image"]
        rivals = []

        def start_next_rival():
            if len(rivals) < faults:
                rivals.append(start_rival(session, len(rivals), image, rival_restarts))

        start_next_rival()
        for number in range(faults):
            rank, rival = 1 - number % 2, rivals[number]
            # The next Job starts during this one's back-off, when the machine has nothing else to do.
            selector = f"job-name={rival},batch.kubernetes.io/job-completion-index={rank}"
            theirs.append(delete_pod(rival, rank, selector, meanwhile=start_next_rival))
            kubectl("delete", "job", rival, "--cascade=foreground")
            ours.append(delete_pod(job.name, rank, f"kubetrain.dev/job={job.name},kubetrain.dev/replica={rank}"))
            print(f"replica {rank}: kubetrain {ours[-1][0]:.1f} s, Indexed Job {theirs[-1][0]:.1f} s", flush=True)
    return ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=10)
    parser.add_argument("--rival-restarts", type=int, default=0, help="torchrun's --max-restarts")
    options = parser.parse_args()
    ours, theirs = measure(options.faults, options.rival_restarts)

    print(f"\n| A pod is deleted ({options.faults} times) | Median | Worst | Iterations redone: median | worst |")
    print("|---|---|---|---|---|")
    summary = []
    for label, results in (("kubetrain", ours), ("Indexed Job with torchrun", theirs)):
        seconds, redone = zip(*results, strict=True)
        median, worst = statistics.median(seconds), max(seconds)
        print(f"| {label} | {median:.1f} s | {worst:.1f} s | {statistics.median(redone):g} | {max(redone)} |")
        summary.append((median, worst))
    print(f"| Ratio | {summary[0][0] / summary[1][0]:.2f} | {summary[0][1] / summary[1][1]:.2f} | | |")


if __name__ == "__main__":
    main()
