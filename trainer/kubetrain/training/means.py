"""Averages reported values over micro-batches and ranks, with one read of the device and one collective."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kubetrain.distributed.world import World
from kubetrain.reporting import as_number

_MOST_UNREAD = 4096
_MOST_IDLE_NAMES = 1024
_NOTHING = (0.0, 0.0)

_Sums = dict[str, list[float]]
"""For each name: the sum of its values, each times its weight, and the sum of the weights."""


class Means:
    def __init__(self, world: World) -> None:
        self._world = world
        self._sums: _Sums = {}
        self._unread: list[tuple[list[float], Tensor, float]] = []
        self._agreed_names: dict[str, None] = {}

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        for name, value in values.items():
            sums = self._sums.setdefault(name, [0.0, 0.0])
            sums[1] += weight
            if type(value) is float and type(name) is str:
                sums[0] += value * weight
            elif isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1:
                self._unread.append((sums, value.detach().clone(), weight))
            else:
                sums[0] += as_number(name, value) * weight
        if len(self._unread) > _MOST_UNREAD:
            self._read(0.0)

    def agree(self, fault: Tensor | float = 0.0, *counts: float) -> tuple[dict[str, float], list[float]]:
        """The means since the last call; and `fault` and `counts`, summed over the ranks. Ranks may differ in names."""
        totals = [self._read(fault), *counts]
        sums, self._sums = self._sums, {}
        if self._world.size > 1:
            sums, totals = self._over_ranks(sums, totals)
        return {name: total / weight for name, (total, weight) in sums.items()}, totals

    def _read(self, also: Tensor | float) -> float:
        """Brings what is still on a device to the host, and returns `also` as a number."""
        unread, is_on_device = self._unread, isinstance(also, Tensor) and not also.is_cpu
        if not (unread or is_on_device):
            return float(also)
        tensors: list[Any] = [value for _, value, _ in unread] + [also] * is_on_device
        numbers = torch.stack([each.reshape(()).to(tensors[0].device, torch.float32) for each in tensors]).tolist()
        for (sums, _, weight), number in zip(unread, numbers, strict=False):
            sums[0] += number * weight
        self._unread = []
        return float(numbers[-1] if is_on_device else also)

    def _over_ranks(self, sums: _Sums, counts: list[float]) -> tuple[_Sums, list[float]]:
        names = self._agreed_names
        while True:
            pairs = [number for name in names for number in sums.get(name, _NOTHING)]
            has_new_names, *totals = self._world.sum([not sums.keys() <= names.keys(), *counts, *pairs])
            if not has_new_names:
                break
            names.update((name, None) for of_rank in self._world.gather(list(sums)) for name in of_rank)
        counts, pairs = totals[: len(counts)], totals[len(counts) :]
        found = zip(names, pairs[::2], pairs[1::2], strict=True)
        sums = {name: [total, weight] for name, total, weight in found if weight}
        if len(names) - len(sums) > _MOST_IDLE_NAMES:  # Or names that come and go would make each collective longer.
            self._agreed_names = dict.fromkeys(sums)
        return sums, counts
