"""Loads micro-batches, in the training process or in a loader worker."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, TensorDataset, default_collate

from kubetrain.api.enums import AutoRestartBatchKeys
from kubetrain.data.layout import Layout
from kubetrain.data.order import Draw
from kubetrain.data.seeds import derive, seed_host

Collate = Callable[[list[Any]], Any]


class Fetch:
    """Indexed by a draw, so that a DataLoader can run it in its workers."""

    def __init__(self, dataset: Any, collate: Collate | None, layout: Layout, seed: int) -> None:
        self._dataset, self._collate, self._layout, self._seed = dataset, collate or default_collate, layout, seed
        # Not for subclasses, which may augment in __getitem__.
        self._tensors = dataset.tensors if type(dataset) is TensorDataset and collate is None else None

    def __getitem__(self, draw: Draw) -> dict[str, Any]:
        """This rank's micro-batches by number. The position travels with them, so it never counts a prefetch."""
        numbers = (number for own in self._layout.passes(len(draw.items)) for number in own)
        return {
            "micro_batches": {number: self.micro_batch(draw, number) for number in numbers},
            AutoRestartBatchKeys.PL_SAMPLERS.value: draw.end,
        }

    def micro_batch(self, draw: Draw, number: int) -> Any:
        items = draw.items[self._layout.spans(len(draw.items))[number]]
        if self._tensors is not None and not isinstance(items, list):
            return [tensor.index_select(0, items.to(tensor.device)) for tensor in self._tensors]
        seed_host(derive(self._seed, "load", draw.end.iteration, number))
        if isinstance(self._dataset, IterableDataset):
            return self._collate(items)
        indices = items if isinstance(items, list) else items.tolist()
        get_many = getattr(self._dataset, "__getitems__", None)
        return self._collate(get_many(indices) if get_many else [self._dataset[index] for index in indices])
