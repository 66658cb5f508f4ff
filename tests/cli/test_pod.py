"""What the agent reads from its pod: the CPUs, the network and the memory's fate."""

import os

import pytest

from kubetrain.agent.pod import NO_RESOURCES, choose_interface, count_oom_kills, share_cpus
from kubetrain.api.assignment import Assignment
from kubetrain.api.spec import Spec


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)


@pytest.mark.parametrize(
    ("replicas", "requested", "limit", "threads", "warning"),
    [
        (2, 0, "max", "1", NO_RESOURCES),
        (2, 16, "max", "8", None),
        (2, 1, "800000", None, None),  # The limit is shared out later.
        (1, 0, "max", None, NO_RESOURCES),
    ],
)
def test_pods_with_no_cpu_limit_do_not_each_take_the_whole_node(tmp_path, replicas, requested, limit, threads, warning):
    (tmp_path / "cpus").write_text(str(requested))
    (tmp_path / "cpu.max").write_text(f"{limit} 100000")
    spec = Spec(script="train.py", replicas=replicas, devices=2)
    assignment = Assignment(job="", name="", namespace="", replica=0, spec=spec)
    assert share_cpus(tmp_path, assignment, tmp_path) == warning
    assert os.environ.get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(("address", "interface"), [("127.0.0.1", "lo"), ("192.0.2.99", None)])
def test_gloo_is_given_the_interface_that_has_the_pods_address(address, interface):
    os.environ["KUBETRAIN_POD_IP"] = address
    choose_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("memory.events", "max 9\noom 4\noom_kill 3\noom_group_kill 0\n"),
        ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"),
    ],
)
def test_oom_kills_are_counted_in_both_kinds_of_cgroup(tmp_path, file, text):
    assert count_oom_kills(tmp_path) == 0
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    assert count_oom_kills(tmp_path) == 3
