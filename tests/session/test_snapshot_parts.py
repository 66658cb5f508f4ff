"""Where copies go, how much room there is, and what a slot holds after its worker has died at any point."""

import itertools
import random
import sys
from collections import Counter

import pytest
import torch

from kubetrain.agent.memory import PodMemory
from kubetrain.api.link import MOST_MIRRORS
from kubetrain.session.snapshots.limits import Demand, Room, free_room, lacking_bytes
from kubetrain.session.snapshots.mirrors import mirror_pods
from kubetrain.session.snapshots.slots import Label, Slot
from kubetrain.state.plan import Mark


def test_a_copy_is_in_another_pod_and_on_another_node_while_one_has_room():
    chance = random.Random(0)
    small = (nodes for pods in range(2, 7) for nodes in itertools.product("abc", repeat=pods))
    for nodes in (*small, *(chance.choices("abcdefgh", range(1, 9), k=125) for _ in range(20))):
        mirrors, most = mirror_pods(nodes), max(Counter(nodes).values())
        assert all(mirror != pod for pod, mirror in enumerate(mirrors)), nodes
        assert max(Counter(mirrors).values()) <= MOST_MIRRORS, nodes
        on_the_same_node = sum(nodes[mirror] == nodes[pod] for pod, mirror in enumerate(mirrors))
        assert on_the_same_node == max(most - MOST_MIRRORS * (len(nodes) - most), 0), nodes


def test_pods_on_nodes_of_their_own_are_in_pairs():
    mirrors = mirror_pods([f"node-{number}" for number in range(8)])
    assert [mirrors[each] for each in mirrors] == [*range(8)]


V2 = {"memory.max": "1000", "memory.current": "900", "memory.stat": "shmem 7\ninactive_file 30\nactive_file 20\n"}
V1 = {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "900", "memory.stat": "total_inactive_file 50\n"}


@pytest.mark.parametrize(
    ("own", "cgroups", "expected"),
    [
        ("0::/", {"": V2}, 150),
        ("0::/", {"": V2 | {"memory.max": "max"}}, float("inf")),
        ("0::/pod/container", {"pod": V2, "pod/container": V2 | {"memory.max": "5000"}}, 150),
        ("4:memory:/not/mounted\n3:cpu,cpuacct:/", {"memory": V1}, 150),
    ],
    ids=["v2", "no limit", "a lower limit above", "v1"],
)
def test_room_is_what_the_tightest_limit_leaves_with_the_page_cache(tmp_path, own, cgroups, expected):
    files = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:      3 kB\n", "proc/self/cgroup": own}
    files |= {f"sys/fs/cgroup/{path}/{name}": text for path, each in cgroups.items() for name, text in each.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_room(tmp_path) == (expected, 3072)


def test_ranks_share_their_pods_room_and_their_nodes_and_take_half_of_it():
    demands = [Demand(pod, node, 100, 0, 5) for pod, node in [(0, "a"), (0, "a"), (1, "a"), (2, "b")]]
    lacking = [lacking_bytes(demands[0], demands, Room(*room)) for room in [(410, 615), (400, 615), (410, 600)]]
    assert lacking == [0, 10, 15]


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_a_slot_has_a_piece_only_between_its_seal_and_its_next_use(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # As in the Python of conda.
    memory, label = PodMemory(1), Label(Mark(3, digest=9), 2, 0, 1, {"run": 1}, {"file": [7]}, b"an\nindex")
    path = memory.paths[0][0]
    (slot := Slot(path)).reserve(100, None)
    slot.data.fill_(5)
    assert (Slot(path).read_label(), memory.is_in_use) == (None, True)
    slot.seal(label.mark, 64, label.to_bytes())
    assert (later := Slot(path)).read_label() == label
    assert torch.equal(later.mapped()[:64], torch.full((64,), 5, dtype=torch.uint8))
    slot.data[70] ^= 1
    assert Slot(path).read_label() is None
    slot.data[70] ^= 1
    slot.void()
    assert Slot(path).read_label() is None
    slot.release()
    assert not memory.is_in_use
