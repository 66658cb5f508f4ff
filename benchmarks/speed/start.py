"""From `kubectl apply` to the first iteration, beside an Indexed Job with torchrun on the same cluster."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.cluster_runs import Session, diary, new_session
from benchmarks.pod_recovery import PAUSE, start_rival
from benchmarks.speed.finding import Finding
from tests.cluster.kube import OWN_CLUSTER, eventually, kubectl


def _seconds_until_first(name: str, applied: float) -> float:
    first = max(eventually(lambda rank=rank: diary(name, rank))[0].time for rank in (0, 1))
    return first - applied


def _ours(session: Session, number: int) -> tuple[float, str]:
    applied = time.time()
    job = session.start(f"ours{number}", PAUSE, replicas=2, strategy="ddp")
    seconds, image = _seconds_until_first(job.name, applied), job.until(state="RUNNING")["image"]
    kubectl("delete", "tj", job.name, "--cascade=foreground")
    return seconds, image


def _theirs(session: Session, number: int, image: str) -> float:
    applied = time.time()
    name = start_rival(session, number, image, restarts=0)
    seconds = _seconds_until_first(name, applied)
    kubectl("delete", "job", name, "--cascade=foreground")
    return seconds


def measure(device: str, effort: float) -> Iterator[Finding]:
    if not OWN_CLUSTER:
        print("Left out: the start of a job needs hack/cluster.")
        return
    ours, theirs = [], []
    with new_session("start") as session:
        for number in range(1 + max(round(5 * effort), 1)):
            seconds, image = _ours(session, number)
            ours.append(seconds)
            theirs.append(_theirs(session, number, image))
    medians = (statistics.median(each[1:]) for each in (ours, theirs))  # The first round fills the nodes' caches.
    yield Finding("From `kubectl apply` to the first iteration", *medians, "s", "An Indexed Job with torchrun", 0.85)
