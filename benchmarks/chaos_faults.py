"""The faults of the chaos run. One that strikes a job returns a function that says whether its victim is gone."""

import contextlib
import errno
import functools
import signal
import threading
import time

from benchmarks.cluster_runs import RUNS
from tests.cluster.kube import HACK, OPERATOR_NAMESPACE, Refused, eventually, kubectl, leader, names, run
from tests.cluster.processes import first_process, processes_of
from tests.support.disks import faulty_mount, small_disk


def _choose(job, dice, victims_in):
    """During a recovery there may be none for a moment."""
    draw = dice.random()  # One draw, however long the wait, so that the seed decides the later ones.

    def look():
        pods = [pod for pod in job.live_pods() if "deletionTimestamp" not in pod["metadata"]]
        return [(pod, victim) for pod in pods for victim in victims_in(pod)]

    found = eventually(look)
    return found[int(draw * len(found))]


def workers_in(pod):
    return [process for process in processes_of(pod) if process.name == "worker" and process.state != "T"]


def _agent(pod):
    return [agent] if (agent := first_process(pod)) and agent.state != "T" else []


def _send(number, victims_in, job, dice, await_moment):
    while True:
        _, process = _choose(job, dice, victims_in)
        await_moment()
        if process.send(number):
            return lambda: not process.exists


def _kill_all_workers(job, dice, await_moment):
    victims = eventually(lambda: [worker for pod in job.live_pods() for worker in workers_in(pod)])
    await_moment()
    for victim in victims:
        victim.send(signal.SIGKILL)
    return lambda: not any(victim.exists for victim in victims)


def _take_away(how, job, dice, await_moment):
    pod, _ = _choose(job, dice, lambda pod: [pod])
    await_moment()
    with contextlib.suppress(Refused):  # The operator may have been quicker.
        how(job, pod)
    return lambda: not processes_of(pod)


def _delete(job, pod):
    job.kubectl("delete", "pod", *names([pod]), "--wait=false")


def _partition(dice, until_training):
    """Too short for Kubernetes to give the node up, and both shorter and longer than `stallTimeout`."""
    node, seconds = dice.choice(["node1", "node2"]), dice.uniform(1, 12)
    run(HACK, "cut", node)
    try:
        time.sleep(seconds)
    finally:
        run(HACK, "mend", node)


def _lose_node(dice, until_training):
    node = dice.choice(["node1", "node2"])
    run(HACK, "stop", node)
    try:
        until_training()
    finally:
        run(HACK, "start", node)


def _kill_operator(dice, until_training):
    """The next faults meet no operator, until the lease runs out."""
    pod = leader()
    eventually(lambda: first_process(pod)).send(signal.SIGKILL)
    kubectl("delete", "pod", *names([pod]), "--namespace", OPERATOR_NAMESPACE, "--wait=false")  # Spares the back-off.


class SharedDisk:
    """The jobs' outputs are on a small disk, behind a FUSE mount. Their diaries are not."""

    def __init__(self, disk, mount):
        self._disk, self._mount = disk, mount
        self._mender = threading.Thread()

    def hold_output_of(self, name):
        (self._mount.path / name).mkdir()
        (RUNS / name / "output").symlink_to(f"../{self._mount.path.name}/{name}")

    def strike(self, kind, dice):
        """It mends by itself, after more or less than `stallTimeout`. Meanwhile the next fault can strike."""
        OF_THE_STORAGE[kind](self._disk, self._mount)
        self._mender = threading.Timer(dice.uniform(2, 15), lambda: (self._mount.mend(), self._disk.mend()))
        self._mender.start()

    def until_mended(self):
        if self._mender.is_alive():
            self._mender.join()


@contextlib.contextmanager
def shared_disk(name):
    backing, path = RUNS / f"{name}-disk", RUNS / f"{name}-mount"
    with small_disk(backing, "256m") as disk, faulty_mount(backing, path) as mount:
        for node in ("node1", "node2"):  # A node has only the mounts that there were when it started.
            run(HACK, "stop", node)
            run(HACK, "start", node)
        yield SharedDisk(disk, mount)


ALL_WORKERS = "SIGKILL all workers"
OF_A_JOB = {
    ALL_WORKERS: _kill_all_workers,
    "SIGKILL a worker": functools.partial(_send, signal.SIGKILL, workers_in),
    "SIGSTOP a worker": functools.partial(_send, signal.SIGSTOP, workers_in),
    "SIGKILL an agent": functools.partial(_send, signal.SIGKILL, _agent),
    "SIGSTOP an agent": functools.partial(_send, signal.SIGSTOP, _agent),
    "delete a pod": functools.partial(_take_away, _delete),
    "evict a pod": functools.partial(_take_away, lambda job, pod: job.evict(pod)),
}
OF_THE_CLUSTER = {"partition": _partition, "kill the operator": _kill_operator, "lose a node": _lose_node}
OF_THE_STORAGE = {
    "fill the disk": lambda disk, mount: disk.fill(),
    "make it read-only": lambda disk, mount: disk.freeze(),
    "ESTALE": lambda disk, mount: mount.fail(errno.ESTALE),
    "EIO": lambda disk, mount: mount.fail(errno.EIO),
}
