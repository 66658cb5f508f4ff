"""The state that a survivor leaves with its agent: raw tensors, then JSON. It lives no longer than the pod."""

import contextlib
import json
import math
import mmap
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kubetrain.state import tree
from kubetrain.state.lock import Holder, OutputLock
from kubetrain.state.manifest import Damaged, Manifest
from kubetrain.state.shelf import Shelf
from kubetrain.state.staging import Staged
from kubetrain.state.storage import open_storage
from kubetrain.state.writing import write_checkpoint

_LENGTH_BYTES = 8
_SUFFIX = ".parcel"


@dataclass(frozen=True)
class Label:
    """All but the tensors' bytes."""

    standing: tuple[int, ...]
    """The iteration, then whatever else makes one parcel better than another."""
    state: dict[str, Any]
    tensors: dict[str, tuple[torch.dtype, tuple[int, ...]]]

    @property
    def iteration(self) -> int:
        return self.standing[0]

    def sizes(self) -> list[int]:
        return [math.prod(shape) * dtype.itemsize for dtype, shape in self.tensors.values()]

    def outdates(self, checkpoint: Manifest | None) -> bool:
        """Whether it is further on in the same run. Another job may have had the output while this one waited."""
        if checkpoint is None:
            return True
        is_known = checkpoint.iteration == self.state["rescue"]["saved_at"]
        is_same_run = is_known or checkpoint.state["identity"] == self.state["identity"]
        return is_same_run and self.iteration > checkpoint.iteration


def _standing_of(path: Path) -> tuple[int, ...]:
    return tuple(map(int, path.stem.split("-")))


def best_in(folder: Path) -> Path | None:
    return max(folder.glob(f"*{_SUFFIX}"), key=_standing_of, default=None)


def write(folder: Path, standing: Sequence[int], capture: Callable[[], Any], on_progress: Callable[[], None]) -> None:
    """Of a pod's workers that have the same to leave, only the first does. What it outdoes goes once it is whole."""
    path = folder / ("-".join(map(str, standing)) + _SUFFIX)
    if (best := best_in(folder)) and _standing_of(best) >= tuple(standing):
        return
    draft = path.with_suffix(".draft")
    with contextlib.suppress(FileExistsError), draft.open("xb") as file:
        try:
            state, tensors = tree.split(capture())
            for tensor in tensors.values():
                plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
                file.write(bytes_of(plain).numpy().data)
                on_progress()
            kinds = {key: [str(each.dtype).removeprefix("torch."), each.shape] for key, each in tensors.items()}
            length = file.write(json.dumps([state, kinds]).encode())
            file.write(length.to_bytes(_LENGTH_BYTES, "little"))
            file.flush()
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)
        discard(folder, tuple(standing))


def discard(folder: Path, below: tuple[int, ...]) -> None:
    for path in folder.glob(f"*{_SUFFIX}"):
        if _standing_of(path) < below:
            path.unlink(missing_ok=True)


def clear_drafts(folder: Path) -> None:
    for draft in folder.glob("*.draft"):
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[Label, list[memoryview]]:
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    length = int.from_bytes(data[-_LENGTH_BYTES:], "little")
    state, kinds = json.loads(bytes(data[-_LENGTH_BYTES - length : -_LENGTH_BYTES]))
    tensors = {key: (getattr(torch, dtype), tuple(shape)) for key, (dtype, shape) in kinds.items()}
    label, pieces, offset = Label(_standing_of(path), state, tensors), [], 0
    for size in label.sizes():
        pieces.append(data[offset : offset + size])
        offset += size
    return label, pieces


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def save_as_checkpoint(folder: Path, output: str, holder: Holder, keep: int) -> str | None:
    """Returns its location, or None if the output has as much already or another pod is seeing to it."""
    if (path := best_in(folder)) is None:
        return None
    (label, pieces), storage = read(path), open_storage(output)
    shelf, claim = Shelf(storage), OutputLock(storage, holder)
    if not label.outdates(_newest(shelf)):
        return None
    place = shelf.folder(label.iteration)
    try:
        storage.write(f"{place}/.saving-{holder.job}-{holder.generation}", [b"%d" % os.getpid()], must_be_new=True)
    except FileExistsError:
        return None

    def commit(manifest: Manifest) -> None:
        claim.confirm()
        shelf.commit(manifest)
        shelf.tidy(manifest, keep, ())

    staged = [Staged(key, *kind, 0, piece) for (key, kind), piece in zip(label.tensors.items(), pieces, strict=True)]
    claim.take()
    try:
        write_checkpoint(
            storage, place, staged, commit, iteration=label.iteration, state=label.state, rank=0, group=None
        )
    finally:
        claim.release()
    return shelf.location(label.iteration)


def _newest(shelf: Shelf) -> Manifest | None:
    for iteration in shelf.iterations():
        with contextlib.suppress(Damaged):
            if manifest := shelf.manifest(iteration):
                return manifest
    return None
