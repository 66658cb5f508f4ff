"""Makes a rank's piece of its share of the state: what is copied at once, what later, and what not at all."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from kubetrain.session.shares import is_replicated
from kubetrain.session.snapshots.copying import Piece
from kubetrain.session.snapshots.packing import Packing
from kubetrain.session.snapshots.slots import Slot
from kubetrain.state.checksums import checksum_of
from kubetrain.state.shards import Shard, is_distributed
from kubetrain.state.store import bytes_of


class PieceMaker:
    def __init__(self, rank: int, device: torch.device, *, may_defer: bool) -> None:
        self._rank, self._device, self._may_defer = rank, device, may_defer
        self._layout: object = None
        self._views: dict[Slot, tuple[Tensor, dict[str, Shard]]] = {}
        """For each slot, the bytes that it had mapped, and the shards in them."""
        self._checksums: dict[str, int] = {}
        self._changing: set[str] = set()
        """The keys of tensors that change outside a step, though they are frozen or belong to an optimizer."""
        self._tried: set[str] = set()
        self._piece: Piece | None = None
        self._on_trial: list[tuple[Shard, Shard]] = []

    def lay_out(self, shards: list[Shard], tensors: Mapping[str, Tensor], frozen: Collection[str]) -> int:
        """Returns the piece's size. A weight counts as frozen only while its checksum stays, as in a checkpoint."""
        checksums = {
            each.key: checksum_of(each) for each in shards if each.key in frozen and each.key not in self._changing
        }
        self._changing |= {key for key, each in checksums.items() if self._checksums.get(key, each) != each}
        self._checksums = {key: each for key, each in checksums.items() if key not in self._changing}
        self._shards, self._tensors = shards, tensors
        layout = [(each.key, each.values.dtype, each.shape, each.box, each.key in self._checksums) for each in shards]
        if layout != self._layout:
            sharded = {each.key for each in shards if is_distributed(tensors[each.key])}
            self._layout, self._views = layout, {}
            self._packing = Packing(self._rank, shards, self._checksums, sharded)
        return self._packing.size

    def piece_for(self, slot: Slot, state: dict[str, Any], names: int) -> Piece:
        """Of the shards that were last laid out."""
        views, shards, tensors = self.shards_in(slot), self._shards, self._tensors
        self._shards, self._tensors = [], {}
        still = [
            (each.key, each.values.dtype, each.box, self._checksums[each.key])
            for each in shards
            if each.key in self._checksums
        ]
        frozen = int.from_bytes(hashlib.sha256(ascii(still).encode()).digest()[:7], "little")
        piece = self._piece = Piece(state, names, self._packing, frozen)
        for shard in shards:
            key, tensor = shard.key, tensors[shard.key]
            if not shard.box.numel or (key in self._checksums and slot.frozen == frozen):
                continue
            can_wait = key not in self._checksums and key not in self._changing and self._is_stepped(shard, tensor)
            if can_wait and key in self._tried:
                piece.defer(key, views[key].values, shard.values, tensor)
            else:
                piece.now.append((views[key].values, shard.values))
                self._on_trial += [(views[key], shard)] * can_wait
        return piece

    def note_passes(self) -> None:
        """Between the passes and the step that follow a piece. What they have changed can never wait again.

        A tensor's first copy is compared with it, since torch does not count a write through `.data`.
        """
        for copy, live in self._on_trial:
            if not numpy.array_equal(bytes_of(copy.values), bytes_of(live.values)):
                self._changing.add(live.key)
            self._tried.add(live.key)
        self._changing.update(self._piece.touched() if self._piece else ())
        self._on_trial, self._piece = [], None

    def shards_in(self, slot: Slot) -> dict[str, Shard]:
        if slot not in self._views or self._views[slot][0] is not slot.data:
            self._views[slot] = slot.data, self._packing.shards_in(slot.data)
        return self._views[slot][1]

    def _is_stepped(self, shard: Shard, tensor: Tensor) -> bool:
        """A forward pass can reach a plain weight, and a scheduler may change what is in an optimizer's groups."""
        is_near = shard.values.is_cpu or shard.values.device == self._device
        is_hidden = is_distributed(tensor) or shard.key.startswith("optimizers/")
        is_stepped = is_replicated(shard.key, tensor) and "/groups/" not in shard.key
        return self._may_defer and is_near and is_hidden and is_stepped
