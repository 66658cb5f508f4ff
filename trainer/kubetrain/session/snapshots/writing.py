"""The agents of pods that are ending make a checkpoint of the snapshots that they hold, with no word between them.

Each writes its own pieces into the output, and then those that it mirrors and that nobody has begun. A piece's listing
comes after its file. It waits a while for pieces that others have begun, and then writes those too if it has them. The
agent that finds all the listings of a snapshot commits it. What is left of one that never gets all its pieces goes when
the run next starts.
"""

import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from kubetrain.session.last_save import claim, newest_checkpoint, outdates, saving_marker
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
_BEGUN = ".begun"
_LEAST_PATIENCE_SECONDS, _POLL_SECONDS = 2.0, 0.2


def save_snapshots(paths: Sequence[Sequence[Path]], output: str, holder: Holder) -> str | None:
    """`paths` are those of each worker's slots. Returns the checkpoint's location, if this agent has committed it."""
    checkpoints, own, mirrored = Checkpoints(open_storage(output)), dict[Slot, Label](), dict[Slot, Label]()
    for memory in map(WorkerMemory, paths):
        for slot in memory.slots:
            if label := slot.read_label():
                (own if slot in memory.pairs[0] else mirrored)[slot] = label
    lock, marker = OutputLock(storage := checkpoints.storage, holder), saving_marker(holder)
    # A pod cannot know whether the newest has all its pieces, so it writes the one before too, if it still has that.
    for snapshot in sorted({each[:3] for each in (own | mirrored).values()}, reverse=True):
        mark, ranks, names = snapshot
        later = [checkpoints.at(each).folder for each in checkpoints.iterations() if each >= mark.iteration]
        is_seen_to = checkpoints.reaches(mark.iteration) or any(storage.exists(f"{each}/{marker}") for each in later)
        if is_seen_to or not lock.may_be_taken():
            return None
        store, listings = checkpoints.at(mark.iteration), [_listing_of(mark, names, rank) for rank in range(ranks)]
        pieces = [[each for each in labels.items() if each[1][:3] == snapshot] for labels in (own, mirrored)]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            begun = time.monotonic()
            for each in pieces:
                list(threads.map(partial(_write_piece, store), each))
            patience = max(2 * (time.monotonic() - begun), _LEAST_PATIENCE_SECONDS)
            if not _wait_for_others(store, listings, {listings[each.rank] for _, each in chain(*pieces)}, patience):
                list(threads.map(partial(_write_piece, store, takes_over=True), chain(*pieces)))
            if _has_all(store, listings) and claim(store, marker):
                parts = threads.map(storage.read, (f"{store.folder}/{each}" for each in listings))
                return _commit(checkpoints, mark, [Manifest.from_index(each) for each in parts], lock)
    return None


def _listing_of(mark: Mark, names: int, rank: int) -> str:
    return f".listing-{mark.digest}-{names}-{rank}"


def _write_piece(store: Store, piece: tuple[Slot, Label], *, takes_over: bool = False) -> None:
    slot, label = piece
    listing, packing, data = _listing_of(label.mark, label.names, label.rank), label.packing(), slot.mapped()
    if store.storage.exists(f"{store.folder}/{listing}") or store.has_manifest():
        return
    found = {file: [checksum_of_chunk(data[each]) for each in spans] for file, spans in packing.spans.items()}
    if found != label.checksums:
        return  # A damaged piece is left to the pod that has the other copy.
    if not (claim(store, listing + _BEGUN) or takes_over):
        return
    file, shards = f"rank-{label.rank}-{uuid.uuid4().hex[:8]}.bin", [*packing.shards_in(data).values()]
    store.write(listing, [Manifest(label.mark.iteration, "", label.state, store.put(file, shards)[0]).to_index()])
    if file not in (store.files() or [file]):  # Another agent has committed meanwhile, without this file.
        for name in (file, listing, listing + _BEGUN):
            store.storage.remove(f"{store.folder}/{name}")


def _wait_for_others(store: Store, listings: list[str], held: set[str], seconds: float) -> bool:
    """While a piece that this pod holds is being written, or each missing one. False if a writer may be dead."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        there = set(store.storage.names_in(store.folder))
        is_out_of_reach = held <= there and any(there.isdisjoint([each, each + _BEGUN]) for each in listings)
        if is_out_of_reach or store.has_manifest() or _has_all(store, listings):
            return True
        time.sleep(_POLL_SECONDS)
    return False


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
