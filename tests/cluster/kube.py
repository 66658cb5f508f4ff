"""Drives a cluster as a user would: through kubectl."""

import atexit
import base64
import contextlib
import functools
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

REPO = Path(__file__).resolve().parents[2]
CHART = REPO / "charts/kubetrain"
HACK = REPO / "hack/cluster"
OWN_CLUSTER = os.environ.get("KUBETRAIN_TEST_CLUSTER")  # Set by `hack/cluster exec`, to its state folder.
BUSYBOX = "localhost/busybox:1" if OWN_CLUSTER else "busybox:1.37"
OPERATOR_NAMESPACE = "kubetrain-system"
PATIENCE = 180

needs_own_cluster = pytest.mark.skipif(not OWN_CLUSTER, reason="needs the nodes and the Prometheus of hack/cluster")

T = TypeVar("T")
Object = dict[str, Any]


class Refused(Exception):
    pass


def run(*command: str | Path, stdin: str | None = None) -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=400)
    if done.returncode:
        raise Refused(done.stderr or done.stdout)
    return done.stdout


def kubectl(*arguments: str, stdin: str | None = None) -> str:
    return run("kubectl", *arguments, stdin=stdin)


def helm(*arguments: str | Path, namespace: str = OPERATOR_NAMESPACE, stdin: str | None = None) -> str:
    return run("helm", "--namespace", namespace, *arguments, stdin=stdin)


def get(*arguments: str) -> Object:
    return json.loads(kubectl("get", *arguments, "-o", "json"))


@functools.cache
def _proxy() -> str:
    """The socket of a `kubectl proxy` that lasts as long as this process."""
    folder = tempfile.TemporaryDirectory()
    path = f"{folder.name}/socket"
    proxy = subprocess.Popen(["kubectl", "proxy", "--unix-socket", path], stdout=subprocess.PIPE)
    atexit.register(lambda: (proxy.kill(), proxy.communicate(), folder.cleanup()))
    assert proxy.stdout.readline().startswith(b"Starting to serve")
    return path


def read(path: str) -> Object:
    """For what is polled. Starting kubectl each time would take a quarter of a small machine."""
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(_proxy())
        connection.request("GET", path)
        answer = connection.getresponse()
        if answer.status != 200:
            raise Refused(answer.read().decode())
        return json.load(answer)


def apply(*objects: Object, options: tuple[str, ...] = ()) -> None:
    kubectl("apply", *options, "-f", "-", stdin="\n".join(map(json.dumps, objects)))


def eventually(look: Callable[[], T], holds: Callable[[T], object] = bool, seconds: float = PATIENCE) -> T:
    deadline = time.monotonic() + seconds
    while not holds(seen := look()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s: {seen}"
        time.sleep(0.3)
    return seen


def iteration_of(status: Object) -> int:
    return status.get("progress", {}).get("iteration", 0)


def is_live(pod: Object) -> bool:
    return pod["status"]["phase"] not in ("Succeeded", "Failed")


def names(pods: list[Object]) -> list[str]:
    return [pod["metadata"]["name"] for pod in pods]


def uids(pods: list[Object]) -> list[str]:
    return [pod["metadata"]["uid"] for pod in pods]


def holder() -> str | None:
    return get("lease", "kubetrain", "--namespace", OPERATOR_NAMESPACE).get("spec", {}).get("holderIdentity")


def leader() -> Object:
    """The operator's pod that holds the lease, once the pods of an earlier rollout have gone."""

    def look() -> list[Object]:
        pods = get("pods", "--namespace", OPERATOR_NAMESPACE, "-l", "app.kubernetes.io/name=kubetrain")["items"]
        name = holder()
        return [pod for pod in pods if pod["metadata"]["name"] == name and "deletionTimestamp" not in pod["metadata"]]

    return eventually(look)[0]


@dataclass(frozen=True)
class Job:
    name: str
    namespace: str = "default"

    def kubectl(self, *arguments: str) -> str:
        return kubectl("--namespace", self.namespace, *arguments)

    @property
    def status(self) -> Object:
        path = f"/apis/kubetrain.dev/v1alpha1/namespaces/{self.namespace}/trainingjobs/{self.name}"
        return read(path).get("status", {})

    def until(self, holds: Callable[[Object], object] = bool, **fields: object) -> Object:
        """The first status for which `holds` is true and the fields are as given. Fails early if the job ends.

        Patience starts anew whenever the job has trained further, since its speed depends on what else is running.
        """

        def reached(status: Object) -> bool:
            found = all(status.get(key) == value for key, value in fields.items()) and bool(holds(status))
            assert found or status.get("phase") not in ("Succeeded", "Failed"), f"the job has ended: {status}"
            return found

        def reached_or_past(iteration: int) -> Object:
            return eventually(lambda: self.status, lambda status: reached(status) or iteration_of(status) > iteration)

        status = self.status
        while not reached(status):
            status = reached_or_past(iteration_of(status))
        return status

    def until_iteration(self, iteration: int) -> Object:
        return self.until(lambda status: iteration_of(status) >= iteration)

    def patch(self, **spec: object) -> None:
        self.kubectl("patch", "tj", self.name, "--type", "merge", "-p", json.dumps({"spec": spec}))

    def children(self, kind: str) -> list[Object]:
        return get(kind, "--namespace", self.namespace, "-l", f"kubetrain.dev/job={self.name}")["items"]

    def pods(self) -> list[Object]:
        pods = read(f"/api/v1/namespaces/{self.namespace}/pods?labelSelector=kubetrain.dev/job={self.name}")["items"]
        return sorted(pods, key=lambda pod: int(pod["metadata"]["labels"]["kubetrain.dev/replica"]))

    def live_pods(self) -> list[Object]:
        return [pod for pod in self.pods() if is_live(pod)]

    def exec(self, pod: Object, script: str) -> str:
        return self.kubectl("exec", pod["metadata"]["name"], "-c", "trainer", "--", "sh", "-c", script)

    def finish(self, pod: Object, code: int = 0) -> None:
        """Make a pod that runs `WAITS` exit. The exec may be cut off by that."""
        self.exec(pod, f"(sleep 0.3; echo {code} > /tmp/next; mv /tmp/next /tmp/code) > /dev/null 2>&1 &")

    def evict(self, pod: Object) -> None:
        name = pod["metadata"]["name"]
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction"
        kubectl("create", "--raw", path, "-f", "-", stdin=eviction)

    def recent_logs(self) -> str:
        try:
            return self.kubectl(
                "logs", "-l", f"kubetrain.dev/job={self.name}", "--prefix", "--tail=40", "--ignore-errors"
            )
        except Refused as refusal:
            return str(refusal)

    def log(self, pod: Object | str) -> str:
        return self.kubectl("logs", pod if isinstance(pod, str) else pod["metadata"]["name"], "-c", "trainer")

    def event_reasons(self) -> list[str]:
        selector = f"involvedObject.kind=TrainingJob,involvedObject.name={self.name}"
        events = get("events", "--namespace", self.namespace, "--field-selector", selector)["items"]
        return [event["reason"] for event in events]


def manifest(name: str, spec: Object, namespace: str = "default", **metadata: object) -> Object:
    metadata = {"name": name, "namespace": namespace, **metadata}
    return {"apiVersion": "kubetrain.dev/v1alpha1", "kind": "TrainingJob", "metadata": metadata, "spec": spec}


def shell(script: str, **spec: object) -> Object:
    """The spec of a job that needs no torch, and so starts in a second or two."""
    return {"image": BUSYBOX, "command": ["sh", "-c", script], **spec}


WAITS = "until [ -e /tmp/code ]; do sleep 0.2; done; echo told to exit; exit $(cat /tmp/code)"

# Where all nodes are one machine, each pod would take all its cores, and their threads would spin against each other.
ONE_THREAD = [{"name": "OMP_NUM_THREADS", "value": "1"}]


def line(tasks: Object) -> Object:
    return {"task": "tasks:Line", "source": tasks, "env": ONE_THREAD}


def on_separate_nodes(name: str) -> Object:
    """A pod template."""
    term = {"labelSelector": {"matchLabels": {"kubetrain.dev/job": name}}, "topologyKey": "kubernetes.io/hostname"}
    return {"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}}


def spread_over_nodes(name: str) -> Object:
    """A pod template that still lets a replacement go to the only node that is left."""
    term = {"labelSelector": {"matchLabels": {"kubetrain.dev/job": name}}, "topologyKey": "kubernetes.io/hostname"}
    wish = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]}
    return {"spec": {"affinity": {"podAntiAffinity": wish}}}


def evenly_over_nodes(label: str, value: str) -> Object:
    """Fields of a pod. A node that is down does not count, nor one that the pod keeps off."""
    rule = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
    rule |= {"nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": {label: value}}}
    return {"topologySpreadConstraints": [rule]}


@contextlib.contextmanager
def plug_pulled(node: str) -> Iterator[None]:
    """Its link goes first, or its dying processes would still close their connections."""
    run(HACK, "cut", node)
    try:
        run(HACK, "stop", node)
        yield
    finally:
        run(HACK, "start", node)


@contextlib.contextmanager
def no_operator() -> Iterator[None]:
    operator = ("deployment/kubetrain", "--namespace", OPERATOR_NAMESPACE)
    replicas = kubectl("get", *operator, "-o", "jsonpath={.spec.replicas}")
    kubectl("scale", *operator, "--replicas=0")
    try:
        kubectl("wait", "--for=delete", "pods", "--all", "--namespace", OPERATOR_NAMESPACE, "--timeout=100s")
        yield
    finally:
        kubectl("scale", *operator, f"--replicas={replicas}")


def set_gpus(node: str, count: int) -> None:
    """The scheduler and the kubelet count them like real ones. There is no device behind them."""
    amount = {"nvidia.com/gpu": str(count)}
    status = {"capacity": amount, "allocatable": amount}
    kubectl("patch", "node", node, "--subresource=status", "-p", json.dumps({"status": status}))


def read_from_claim(start: Callable[..., Job], *paths: str) -> list[bytes]:
    """Files on the claim `runs`, fetched by a job, which works on any cluster."""
    job = start(shell("; ".join(f'base64 "$KUBETRAIN_OUTPUT/{path}"; echo -' for path in paths), output="pvc://runs"))
    job.until(phase="Succeeded")
    return [base64.b64decode(part) for part in job.log(job.pods()[0]).split("-")[:-1]]


def prometheus(query: str) -> list[float]:
    with urllib.request.urlopen(f"http://127.0.0.1:9090/api/v1/query?query={urllib.parse.quote(query)}") as answer:
        return [float(series["value"][1]) for series in json.load(answer)["data"]["result"]]
