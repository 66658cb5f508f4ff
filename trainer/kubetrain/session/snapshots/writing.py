"""The agents of pods that are ending make a checkpoint of the snapshots that they hold, with no word between them.

Each writes its own pieces into the output, and then those that it mirrors and that nobody has begun. A piece's listing
comes after its file. The agent that finds all the listings of a snapshot commits it. What is left of one that never
gets all its pieces goes when the run next starts.
"""

import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from kubetrain.session.last_save import claim, newest_checkpoint, outdates
from kubetrain.session.snapshots.packing import checksum_of_chunk
from kubetrain.session.snapshots.slots import Label, Slot, WorkerMemory
from kubetrain.state import tree
from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.lock import Holder, OutputLock
from kubetrain.state.manifest import Manifest, joined
from kubetrain.state.plan import Holding, Mark, plan_restore
from kubetrain.state.status_file import utc_now
from kubetrain.state.storage import open_storage
from kubetrain.state.store import Store

_AT_ONCE = 8


def save_snapshots(paths: Sequence[Sequence[Path]], output: str, holder: Holder) -> str | None:
    """`paths` are those of each worker's slots. Returns the checkpoint's location, if this agent has committed it."""
    checkpoints, own, mirrored = Checkpoints(open_storage(output)), dict[Slot, Label](), dict[Slot, Label]()
    for memory in map(WorkerMemory, paths):
        for slot in memory.slots:
            if label := slot.read_label():
                (own if slot in memory.pairs[0] else mirrored)[slot] = label
    lock = OutputLock(checkpoints.storage, holder)
    # A pod cannot know whether the newest has all its pieces, so it writes the one before too, if it still has that.
    for mark, ranks in sorted({(each.mark, each.ranks) for each in (own | mirrored).values()}, reverse=True):
        if checkpoints.reaches(mark.iteration) or not lock.may_be_taken():
            return None
        store = checkpoints.at(mark.iteration)
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            for labels in (own, mirrored):
                pieces = [each for each in labels.items() if each[1].mark == mark]
                list(threads.map(partial(_write_piece, store), pieces))
            listings = [_listing_of(mark, rank) for rank in range(ranks)]
            if _has_all(store, listings) and claim(store, f".saving-{mark.digest}"):
                parts = threads.map(checkpoints.storage.read, (f"{store.folder}/{each}" for each in listings))
                return _commit(checkpoints, mark, [Manifest.from_index(each) for each in parts], lock)
    return None


def _listing_of(mark: Mark, rank: int) -> str:
    return f".listing-{mark.digest}-{rank}"


def _write_piece(store: Store, piece: tuple[Slot, Label]) -> None:
    slot, label = piece
    listing, packing, data = _listing_of(label.mark, label.rank), label.packing(), slot.mapped()
    found = {file: [checksum_of_chunk(data[each]) for each in spans] for file, spans in packing.spans.items()}
    if found != label.checksums or store.storage.exists(f"{store.folder}/{listing}"):
        return  # A damaged piece is left to the pod that has the other copy.
    if not claim(store, marker := f".writing-{label.mark.digest}-{label.rank}"):
        return
    if store.has_manifest():  # Its commit has removed the marker of whoever wrote this piece.
        store.storage.remove(f"{store.folder}/{marker}")
    else:
        file, shards = f"rank-{label.rank}-{uuid.uuid4().hex[:8]}.bin", [*packing.shards_in(data).values()]
        store.write(listing, [Manifest(label.mark.iteration, "", label.state, store.put(file, shards)[0]).to_index()])


def _has_all(store: Store, names: list[str]) -> bool:
    """A question by name gets past a cached listing."""
    unseen = set(names).difference(store.storage.names_in(store.folder))
    return all(store.storage.exists(f"{store.folder}/{name}") for name in unseen)


def _commit(checkpoints: Checkpoints, mark: Mark, parts: list[Manifest], lock: OutputLock) -> str | None:
    store, state = checkpoints.at(mark.iteration), tree.merged([each.state for each in parts])
    manifest = Manifest(mark.iteration, utc_now(), state, joined(each.tensors for each in parts))
    is_whole = plan_restore([Holding(mark, manifest.tensors)], {})
    if not (is_whole and outdates(manifest, newest_checkpoint(checkpoints))):
        return None
    del state["rescue"]
    lock.take()
    try:
        store.check_files(manifest.files)
        lock.confirm()
        # Other checkpoints are left alone, as another agent may be committing the other snapshot.
        checkpoints.keep_only(mark.iteration, checkpoints.commit(manifest))
    finally:
        lock.release()
    return store.location
