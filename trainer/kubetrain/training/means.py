"""Averages reported values over micro-batches and ranks, with one read of the device and one collective."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kubetrain.reporting import as_number
from kubetrain.strategies.world import World

_MOST_UNREAD = 4096


class Means:
    def __init__(self, world: World) -> None:
        self._world = world
        self._unread: list[tuple[str, Any, float]] = []
        self._sums: dict[str, tuple[float, float]] = {}
        self._agreed_names: dict[str, None] = {}

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        for name, value in values.items():
            is_on_device = isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1
            self._unread.append((name, value.detach() if is_on_device else as_number(name, value), weight))
        if len(self._unread) > _MOST_UNREAD:
            self._read([])

    def agree(self, counts: Sequence[Tensor | float] = ()) -> tuple[dict[str, float], list[float]]:
        """The means since the last call, and each of `counts` summed over the ranks. Ranks may differ in names."""
        totals = self._read(counts)
        sums, self._sums = self._sums, {}
        if self._world.size > 1:
            sums, totals = self._over_ranks(sums, totals)
        return {name: total / weight for name, (total, weight) in sums.items() if weight}, totals

    def _read(self, counts: Sequence[Tensor | float]) -> list[float]:
        numbers = _to_host([*(value for _, value, _ in self._unread), *counts])
        for (name, _, weight), number in zip(self._unread, numbers, strict=False):
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + number * weight, weights + weight
        self._unread = []
        return numbers[len(numbers) - len(counts) :]

    def _over_ranks(
        self, sums: dict[str, tuple[float, float]], counts: list[float]
    ) -> tuple[dict[str, tuple[float, float]], list[float]]:
        while True:
            names = self._agreed_names
            pairs = [number for name in names for number in sums.get(name, (0.0, 0.0))]
            has_new_names, *totals = self._world.sum([not sums.keys() <= names.keys(), *counts, *pairs])
            if not has_new_names:
                pairs = totals[len(counts) :]
                return dict(zip(names, zip(pairs[::2], pairs[1::2], strict=True), strict=True)), totals[: len(counts)]
            names.update((name, None) for of_rank in self._world.gather(list(sums)) for name in of_rank)


def _to_host(values: list[Any]) -> list[float]:
    on_device = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    if on_device:
        read = iter(
            torch.stack([value.reshape(()).to(on_device[0].device, torch.float32) for value in on_device]).tolist()
        )
        values = [next(read) if isinstance(value, Tensor) and not value.is_cpu else value for value in values]
    return [float(value) for value in values]
