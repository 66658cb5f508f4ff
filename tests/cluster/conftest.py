"""These tests create and delete things, so they never take whichever cluster kubectl happens to point at."""

import contextlib
import json
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.cluster.kube import OWN_CLUSTER, Job, Object, Refused, apply, get, kubectl, manifest, set_gpus

HERE = Path(__file__).parent
Start = Callable[..., Job]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.is_relative_to(HERE):
            item.add_marker(pytest.mark.cluster)
            # With `--dist loadgroup`, the tests that set a node's devices take turns, and a module's jobs start once.
            if "gpu_node" in item.fixturenames or item.path.name == "test_accelerators.py":
                item.add_marker(pytest.mark.xdist_group("nodes"))
            elif "bad_jobs" in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group("bad jobs"))


@pytest.fixture(scope="package", autouse=True)
def cluster() -> Iterator[None]:
    chosen = os.environ.get("KUBETRAIN_TEST_KUBECONFIG")
    if not chosen and not OWN_CLUSTER:
        reason = "no cluster: run under `hack/cluster exec`, or set KUBETRAIN_TEST_KUBECONFIG"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with pytest.MonkeyPatch.context() as patch:
        if not OWN_CLUSTER:
            patch.setenv("KUBECONFIG", str(chosen))
        yield


@pytest.fixture
def name() -> str:
    return f"test-{secrets.token_hex(3)}"


@pytest.fixture
def here(tmp_path: Path, name: str) -> Iterator[Path]:
    """A project's folder. Its jobs are deleted after the test."""
    (tmp_path / name).mkdir()
    yield tmp_path / name
    if jobs := [each for each in kubectl("get", "tj", "-oname").split() if name in each]:
        kubectl("delete", *jobs, "--wait=false")


@contextlib.contextmanager
def starting_jobs(default_name: str | None = None) -> Iterator[Start]:
    jobs: list[Job] = []

    def start(
        spec: Object, name: str | None = None, namespace: str = "default", verb="apply", **metadata: object
    ) -> Job:
        job = Job(name or (default_name if not jobs else None) or f"test-{secrets.token_hex(3)}", namespace)
        kubectl(verb, "-f", "-", stdin=json.dumps(manifest(job.name, spec, namespace, **metadata)))
        jobs.append(job)
        return job

    yield start
    for job in jobs:
        with contextlib.suppress(Refused):  # pytest shows this only if the test failed.
            print(job.status, job.recent_logs())
        job.kubectl("delete", "tj", job.name, "--ignore-not-found")


@pytest.fixture
def start(name: str) -> Iterator[Start]:
    """Applies a job, and deletes it after the test. The first is called `name`."""
    with starting_jobs(name) as function:
        yield function


@pytest.fixture
def namespace(name: str) -> Iterator[str]:
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    yield name
    kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")


@pytest.fixture(scope="package")
def tasks(cluster: None) -> Iterator[Object]:
    """A `source` that holds tasks.py."""
    name = f"tasks-{secrets.token_hex(3)}"
    kubectl("create", "configmap", name, "--namespace", "default", f"--from-file={HERE / 'tasks.py'}")
    yield {"configMap": name}
    kubectl("delete", "configmap", name, "--namespace", "default")


@pytest.fixture
def gpu_node() -> Iterator[str]:
    """A node whose GPUs the test may set."""
    nodes = get("nodes")["items"]
    if any(node["status"]["capacity"].get("nvidia.com/gpu", "0") != "0" for node in nodes):
        pytest.skip("this cluster has real GPUs")
    node = next(node["metadata"]["name"] for node in reversed(nodes) if not node["spec"].get("taints"))
    yield node
    set_gpus(node, 0)


@pytest.fixture
def make_claim() -> Iterator[Callable[..., Path]]:
    """Makes a claim in `default` on a new folder, owned by root, that both nodes of hack/cluster see."""
    made: list[str] = []

    def make(name: str, mode: int) -> Path:
        folder = Path(str(OWN_CLUSTER), "volumes", name)
        folder.mkdir()
        folder.chmod(mode)
        size, shared = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        owner = {"namespace": "default", "name": name}
        volume = {**shared, "capacity": size, "hostPath": {"path": str(folder)}, "claimRef": owner}
        claim = {**shared, "resources": {"requests": size}, "volumeName": name}
        apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume},
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": claim},
        )
        made.append(name)
        return folder

    yield make
    for name in made:
        kubectl("delete", "pvc,pv", name, "--wait=false")
