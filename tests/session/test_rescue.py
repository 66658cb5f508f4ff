"""Survivors' stores, between real ranks that each have a pod's folder. The state is a dict, and there is no Trainer."""

import shutil

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from kubetrain.conformance.ranks import on_ranks
from kubetrain.distributed.topology import Topology
from kubetrain.distributed.world import World
from kubetrain.session import rescue as module
from kubetrain.session.rescue import Rescue, save_as_checkpoint
from kubetrain.session.restoring import Restorer
from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.frozen import FrozenWeights
from kubetrain.state.lock import Holder
from kubetrain.state.manifest import Damaged
from kubetrain.state.storage import open_storage
from tests.support.boxes import tensors_in

pytestmark = pytest.mark.slow

VALUES = torch.arange(24.0).view(4, 6)


class Pod:
    """What one rank does with its pod's folder."""

    def __init__(self, root):
        self.world = world = World.of_this_process("cpu", 1)
        world.join()
        self.number = world.rank // world.local_size
        self.folder = root / str(self.number)
        self.folder.mkdir(exist_ok=True)
        axes = {"replicate": world.size // world.local_size, "shard": world.local_size}
        self.mesh = Topology(world.rank, axes).device_mesh(world)
        self.rescue = Rescue(self.folder, world, world.local_rank, world.local_size, FrozenWeights())
        module.BOX_BYTES = 40  # A file travels in several pieces.

    def cut(self, values):
        return distribute_tensor(values, self.mesh, [Replicate(), Shard(1)], src_data_rank=None)

    def hand_on(self, iteration, values, extensions=3, calls=0):
        state = {
            "weights": {"w": nn.Parameter(self.cut(values))},
            "extensions": {"Mine": {"calls": calls}, "Other": torch.tensor(self.world.rank)},
            "cut_short": "Mine",
            "run": {"counts": iteration},
            "rescue": {"saved_at": 0},
        }
        self.rescue.hand_on(iteration, extensions, {}, lambda: state)

    def restore(self):
        """The iteration, the weights' first value, the rank whose extension it is, and the files that came."""
        self.world.barrier()
        tensors, received = {"weights/w": self.cut(torch.zeros(4, 6)), "extensions/Other": torch.tensor(-1)}, set()
        transfer = self.rescue._transfer

        def noted(path, size, sender, receiver):
            received.update([path.name] * (receiver == self.world.rank))
            transfer(path, size, sender, receiver)

        self.rescue._transfer = noted
        if (found := Restorer(self.world, None, self.rescue, FrozenWeights()).restore(lambda _: tensors)) is None:
            return None
        whole = tensors["weights/w"].full_tensor()
        assert torch.equal(whole, VALUES + whole[0, 0])
        return found.manifest.iteration, int(whole[0, 0]), int(tensors["extensions/Other"]), sorted(received)


def test_all_replicas_go_on_from_one_survivor_and_only_what_a_pod_lacks_travels(tmp_path):
    def run():
        pod = Pod(tmp_path)
        # Pod 0 is behind, 1 and 2 are alike, 3 differs at the same mark, and 4 and 5 are new.
        if pod.number < 4:
            pod.hand_on(7, VALUES + (pod.number in (0, 3)), extensions=2 if pod.number == 0 else 3)
        return pod.restore(), len(list(pod.folder.iterdir()))

    both = ["model-0.bin", "rest-0.bin"]
    expected = [(both, 0), ([], 1), (["rest-0.bin"], 1), (both, 1), (both, 0), (both, 0)]
    assert on_ranks(run, 6) == [((7, 0, 1, files), kept) for files, kept in expected]


def test_shards_are_combined_across_pods_but_never_across_marks(tmp_path):
    cases = {
        "one from each pod": ({1: {}, 2: {}}, (7, 0, 1)),
        "a shard is lost": ({0: {}, 2: {}}, None),
        "one has stepped": ({2: {}, 3: {"iteration": 8}}, None),
        "the newer is not whole": ({1: {"iteration": 8, "values": VALUES + 1}, 2: {}, 3: {}}, (7, 0, 2)),
        "one is further inside an extension": ({2: {}, 3: {"calls": 1}}, None),
    }

    def run():
        found = []
        for name, (survivors, _) in cases.items():
            (tmp_path / name).mkdir(exist_ok=True)
            pod = Pod(tmp_path / name)
            if pod.world.rank in survivors:
                pod.hand_on(**{"iteration": 7, "values": VALUES} | survivors[pod.world.rank])
            found.append((restored := pod.restore()) and restored[:3])
        return found

    assert on_ranks(run, 2, 2) == [[expected for _, expected in cases.values()]] * 4


def test_an_agent_saves_its_pods_shards_only_if_they_are_whole_and_sound(tmp_path):
    def run():
        pod = Pod(tmp_path)
        if pod.world.rank:
            pod.hand_on(7, VALUES)

    on_ranks(run, 2, 2)
    output, holder = str(tmp_path / "output"), Holder(name="a job", job="uid", generation=1)
    assert save_as_checkpoint(tmp_path / "0", output, holder, 3) is None
    damaged = shutil.copytree(tmp_path / "1", tmp_path / "damaged")
    next(damaged.glob("1-*/model-1.bin")).write_bytes(b"\0" * 52)
    with pytest.raises(Damaged):
        save_as_checkpoint(damaged, str(tmp_path / "elsewhere"), holder, 3)
    assert list(tmp_path.glob("elsewhere/**/manifest.json")) == []

    assert save_as_checkpoint(tmp_path / "1", output, holder, 3) == f"{output}/checkpoints/iteration-000000007"
    store = Checkpoints(open_storage(output)).at(7)
    store.verify(store.manifest())
    tensors = tensors_in(store)
    assert (tensors["weights/w"].tolist(), tensors["extensions/Other"]) == (VALUES.tolist(), 2)


def test_a_survivor_with_little_room_leaves_nothing_and_a_newer_whole_state_replaces_an_older(tmp_path):
    def run():
        pod, usage = Pod(tmp_path), shutil.disk_usage
        shutil.disk_usage = lambda path: usage(path)._replace(free=VALUES.nbytes)
        with pytest.raises(OSError, match="half of the room"):
            pod.hand_on(7, VALUES)
        left, shutil.disk_usage = list(pod.folder.iterdir()), usage
        for iteration in (7, 8, 6):
            pod.hand_on(iteration, VALUES + iteration)
        return left, len(list(pod.folder.iterdir())), pod.restore()

    assert on_ranks(run, 2) == [([], 1, (8, 8, 0, files)) for files in ([], ["rest-0.bin"])]


def test_a_damaged_store_is_dropped_and_the_half_filled_model_is_not_trained(tmp_path):
    def run():
        pod = Pod(tmp_path)
        if pod.number:
            pod.hand_on(7, VALUES)
            next(pod.folder.glob("*/model-0.bin")).write_bytes(b"")
        with pytest.raises(RuntimeError, match="built anew"):
            pod.restore()
        return pod.restore()

    assert on_ranks(run, 2) == [None, None]
