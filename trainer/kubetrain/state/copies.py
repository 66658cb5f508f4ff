"""Copies and digests of any state that a checkpoint can hold."""

import json
import zlib
from typing import Any

import torch

from kubetrain.distributed.world import World
from kubetrain.state import tree
from kubetrain.state.shards import is_distributed
from kubetrain.state.splitting import split
from kubetrain.state.store import bytes_of


def digest_of(state: Any) -> int:
    """Of all but the values of its DTensors."""
    notes, tensors = split(state)
    plain = (each.detach() for each in tensors.values() if not is_distributed(each) and each.numel())
    return zlib.crc32(json.dumps([notes, [zlib.crc32(bytes_of(each)) for each in plain]]).encode())


def copy_of(state: Any) -> Any:
    notes, tensors = split(state)
    return tree.join(notes, {key: each.detach().clone() for key, each in tensors.items()})


def from_first_rank(state: Any, world: World) -> Any:
    """Rank 0's, with the tensors that it has on its device on this rank's. Nothing waits for a device's collective."""
    notes, tensors = split(state)
    own = None if world.rank else (notes, {key: each.detach().to("cpu", copy=True) for key, each in tensors.items()})
    notes, tensors = world.broadcast(own, 0)
    devices = {key: world.device if place else torch.device("cpu") for key, place, _, _ in tree.references(notes)}
    return tree.join(notes, {key: tensors[key].to(device) for key, device in devices.items()})
