"""Loads micro-batches, in the training process or in a loader worker."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from kubetrain.api.enums import AutoRestartBatchKeys
from kubetrain.data.gather import can_gather, gather
from kubetrain.data.layout import Layout
from kubetrain.data.order import Draw
from kubetrain.data.seeds import derive, seed_host

POSITION = AutoRestartBatchKeys.PL_SAMPLERS.value

Collate = Callable[[list[Any]], Any]


class Fetch:
    def __init__(self, dataset: Any, collate: Collate | None, layout: Layout, seed: int) -> None:
        self._dataset, self._collate, self._layout, self._seed = dataset, collate or default_collate, layout, seed
        self._gathers = collate is None and can_gather(dataset)

    def __getitem__(self, draw: Draw) -> dict[str, Any]:
        """For a DataLoader's workers. The position travels with the data, so it never counts a prefetch."""
        return {"micro_batches": self.micro_batches(draw), POSITION: draw.end}

    def micro_batches(self, draw: Draw) -> dict[int, Any]:
        """This rank's, by number."""
        return {number: self.micro_batch(draw, number) for number in self._layout.cut(draw.size).own}

    def micro_batch(self, draw: Draw, number: int) -> Any:
        spans = self._layout.cut(draw.size).spans
        items = draw.items if len(spans) == 1 else draw.items[spans[number]]
        if self._gathers:
            return gather(self._dataset, torch.tensor(items, device="cpu") if type(items) is list else items)
        seed_host(derive(self._seed, "load", draw.end.iteration, number))
        if isinstance(self._dataset, IterableDataset):
            return self._collate(list(items))
        indices = list(items) if isinstance(items, list) else items.tolist()
        get_many = getattr(self._dataset, "__getitems__", None)
        return self._collate(get_many(indices) if get_many else [self._dataset[index] for index in indices])
