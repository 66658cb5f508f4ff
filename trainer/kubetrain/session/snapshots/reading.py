"""Finds the newest snapshot that has all its pieces, and gives each rank its boxes.

A rank reads what its own slots have. The rest comes from a rank that has it, chunk by chunk over the devices' own
network, so nobody holds more than one chunk beside its part of the state. Whoever uses a chunk checks it.
"""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kubetrain.api.link import pulse
from kubetrain.distributed.world import World
from kubetrain.session.snapshots.packing import Chunk, Packing, checksum_of_chunk, chunks_in
from kubetrain.session.snapshots.slots import Slot, WorkerMemory
from kubetrain.state import tree
from kubetrain.state.manifest import Damaged, Manifest, joined
from kubetrain.state.plan import Mark, Read
from kubetrain.state.shards import Shard
from kubetrain.state.status_file import utc_now

_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None)


class SnapshotReader:
    """All ranks call each method."""

    def __init__(self, memory: WorkerMemory, world: World) -> None:
        self._memory, self._world = memory, world
        self.manifest: Manifest | None = None
        """Of the newest snapshot that has all its pieces."""
        self.mark: Mark | None = None
        self.lacking: tuple[int, list[int]] | None = None
        """If there is none: the iteration of one that there is a part of, and the ranks whose pieces are gone."""
        self._own: dict[str, tuple[Slot, Packing]] = {}
        """By file."""

    def find(self) -> None:
        world = self._world
        labels = {slot: label for slot in self._memory.slots if (label := slot.read_label())}
        holders: dict[tuple[Mark, int, int], dict[int, int]] = defaultdict(dict)
        for holder, of_holder in enumerate(world.gather([(each[:3], each.rank) for each in labels.values()])):
            for snapshot, rank in of_holder:
                if rank == holder or rank not in holders[snapshot]:
                    holders[snapshot][rank] = holder
        if not (whole := [snapshot for snapshot, found in holders.items() if len(found) == snapshot[1]]):
            for (mark, ranks, _), found in sorted(holders.items())[:1]:
                self.lacking = mark.iteration, sorted(set(range(ranks)) - found.keys())
            return
        self.mark, senders = max(whole)[0], holders[max(whole)]
        pieces = []
        for slot, label in labels.items():
            if label.mark == self.mark:
                packing = label.packing()
                self._own |= dict.fromkeys(packing.spans, (slot, packing))
                if senders[label.rank] == world.rank:
                    pieces.append((label.rank, label.state, packing.manifest.tensors, label.checksums, world.rank))
        listing = None
        if every := sorted(each for of_rank in world.gather_on_first(pieces) for each in of_rank):
            files = {file: (sender, sums) for *_, of_piece, sender in every for file, sums in of_piece.items()}
            state = tree.merged([each[1] for each in every]) | {"survivor": {"mark": self.mark}}
            listing = Manifest(self.mark.iteration, utc_now(), state, joined(each[2] for each in every)), files
        self.manifest, self._files = world.broadcast(listing, 0)

    def read(self, reads: Mapping[str, Sequence[Read]], targets: Mapping[str, Shard]) -> None:
        """Damage is raised only at the end, as other ranks may depend on this one."""
        world, self._damage = self._world, ""
        for key in reads:
            _make_resident(targets[key].values)
        wanted: dict[str, dict[str, list[Read]]] = defaultdict(dict)
        for key, of_key in reads.items():
            for read in of_key:
                wanted[read.file].setdefault(key, []).append(read)
        for file in wanted.keys() & self._own.keys():
            for number, chunk in enumerate(self._chunks(file)):
                self._use(file, number, chunk, self._own_bytes(file, number), wanted[file], targets)
        files, missing = sorted(self._files), wanted.keys() - self._own.keys()
        counts = dict(zip(files, world.sum([each in missing for each in files]), strict=True))
        popular = {file for file in files if counts[file] > world.size / 2}
        receivers = defaultdict(list)
        for rank, of_rank in enumerate(world.gather(missing - popular)):
            for file in of_rank:
                receivers[file].append(rank)
        if receivers:  # NCCL must connect all ranks before two of them can talk on their group.
            world.spread(None, 1, 0, None)
        for file in filter(counts.__getitem__, files):
            sender = self._files[file][0]
            # Each passes it on to the next, so that a rank has few connections however many replicas there are.
            chain = [sender, *sorted(receivers[file], key=lambda rank: (rank - sender) % world.size)]
            for number, chunk in enumerate(self._chunks(file) if file in popular or world.rank in chain else ()):
                own = self._own_bytes(file, number) if world.rank == sender else None
                data = world.spread(own, chunk.size, sender, None if file in popular else chain)
                if file in missing:
                    self._use(file, number, chunk, data, wanted[file], targets)
                pulse.tick()
        if self._damage:
            raise Damaged(self._damage)

    def drop(self) -> None:
        """It is of no use. Every other snapshot goes too."""
        self.manifest = self.mark = None
        self.keep()

    def keep(self) -> None:
        """Every other snapshot goes, so that each pair of slots has a free one."""
        self._memory.keep_only(self.mark)

    def _chunks(self, file: str) -> list[Chunk]:
        assert self.manifest
        return list(chunks_in(self.manifest, file))

    def _own_bytes(self, file: str, number: int) -> Tensor:
        slot, packing = self._own[file]
        return slot.mapped()[packing.spans[file][number]]

    def _use(
        self,
        file: str,
        number: int,
        chunk: Chunk,
        data: Tensor,
        reads: Mapping[str, Sequence[Read]],
        targets: Mapping[str, Shard],
    ) -> None:
        if checksum_of_chunk(data) != self._files[file][1][number]:
            self._damage = f"the piece of rank {file.rpartition('-')[2]} does not match its checksum"
        for record in chunk.records:
            for read in reads.get(record.key, ()):
                target = targets[record.key]
                stored = data[record.offset : record.offset + record.size].view(*record.box.sizes, -1)
                into = target.values.unsqueeze(-1).view(torch.uint8)
                into[read.part.within(target.box)] = stored[read.part.within(record.box)]
        pulse.tick()


def _make_resident(tensor: Tensor) -> None:
    """Faulting new pages in one by one takes longer than all the rest of a restore. An old kernel ignores this."""
    if tensor.is_cpu and tensor.is_contiguous():
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), _MADV_POPULATE_WRITE)
