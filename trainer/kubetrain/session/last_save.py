"""What agents go by when they save what their workers have left, with no collective to agree through."""

import contextlib
import os
import socket

from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.lock import Holder
from kubetrain.state.manifest import Damaged, Manifest
from kubetrain.state.store import Store


def saving_marker(holder: Holder) -> str:
    """Whoever claims it commits that checkpoint, from survivors' stores or from snapshots."""
    return f".saving-{holder.job}-{holder.generation}"


def claim(store: Store, marker: str) -> bool:
    """Whether a job in an unfinished checkpoint falls to this process, as the first to make that file."""
    path, own = f"{store.folder}/{marker}", f"{socket.gethostname()} {os.getpid()}".encode()
    try:
        store.storage.write(path, [own], must_be_new=True)
    except FileExistsError:
        return store.storage.read_if_there(path) == own  # It may be from a try that the storage made fail.
    return True


def outdates(survivor: Manifest, checkpoint: Manifest | None, *, wins_a_tie: bool = False) -> bool:
    """Whether it is further on in the same run. Another job may have had the output while this one waited."""
    if checkpoint is None:
        return True
    is_known = checkpoint.iteration == survivor.state["rescue"]["saved_at"]
    is_same_run = is_known or checkpoint.state["identity"] == survivor.state["identity"]
    return is_same_run and survivor.iteration + wins_a_tie > checkpoint.iteration


def newest_checkpoint(checkpoints: Checkpoints) -> Manifest | None:
    for iteration in checkpoints.iterations():
        with contextlib.suppress(Damaged):
            if manifest := checkpoints.at(iteration).manifest():
                return manifest
    return None
