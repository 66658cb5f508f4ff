"""What each rank does: which samples it trains on, and which shard of the state it holds."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from kubetrain.distributed.world import World

REPLICATE, SHARD, EXPERT, CONTEXT, TENSOR = "replicate", "shard", "expert", "context", "tensor"
_DATA_AXES = (REPLICATE, SHARD, EXPERT)


@dataclass(frozen=True)
class Topology:
    """The ranks as a grid. They have different samples along `replicate`, `shard` and `expert`, and share a loss along
    any other axis. They hold the same state along `replicate`, and different parts of it along any other.
    """

    rank: int
    axes: Mapping[str, int]
    """The size of each, the outermost first."""

    @property
    def data_rank(self) -> int:
        """Ranks with the same number have the same samples."""
        return self._number_along(_DATA_AXES)

    @property
    def data_size(self) -> int:
        return math.prod(self.axes.get(axis, 1) for axis in _DATA_AXES)

    @property
    def counts_its_samples(self) -> bool:
        """True for one of the ranks that share a loss, so that a sum over all ranks counts each sample once."""
        return self._number_along(self.axes.keys() - _DATA_AXES) == 0

    @property
    def state_shard(self) -> int:
        """Ranks with the same number hold the same part of the state."""
        return self._number_along(self.axes.keys() - {REPLICATE})

    def device_mesh(self, world: World) -> DeviceMesh:
        """All ranks must call this."""
        return _mesh_of(world, self._grid(), tuple(self.axes))

    def mesh_apart(self, world: World, axis: str | None) -> DeviceMesh:
        """`replicate` if there are replicas, then all the other axes as `shard`, and last this one, if any."""
        grid, own = self._grid(), [axis] if axis else []
        grid = grid.movedim(list(self.axes).index(axis), -1) if axis else grid
        outer = [REPLICATE] if self.axes[REPLICATE] > 1 else []
        sizes = [self.axes[name] if name != SHARD else -1 for name in (*outer, SHARD, *own)]
        return _mesh_of(world, grid.reshape(sizes), (*outer, SHARD, *own))

    def _grid(self) -> torch.Tensor:
        return torch.arange(math.prod(self.axes.values()), device="cpu").view(*self.axes.values())

    def _number_along(self, names: Collection[str]) -> int:
        number, stride = 0, math.prod(self.axes.values())
        for name, size in self.axes.items():
            stride //= size
            if name in names:
                number = number * size + self.rank // stride % size
        return number


def _mesh_of(world: World, ranks: torch.Tensor, names: tuple[str, ...]) -> DeviceMesh:
    """`init_device_mesh` would make groups with torch's default timeout."""
    if len(names) == 1:
        everyone: Any = dist.group.WORLD
        return DeviceMesh.from_group(everyone, world.device.type)
    lines = [ranks.movedim(axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(ranks.shape)]
    return DeviceMesh.from_group(
        [world.subgroup(each) for each in lines], world.device.type, ranks, mesh_dim_names=names
    )
