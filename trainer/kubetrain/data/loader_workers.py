"""Loads batches ahead, in processes that stay from one pass over the data to the next."""

import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from kubetrain.data.order import Draw
from kubetrain.distributed import torch_internals


class LoaderWorkers:
    def __init__(self, fetch: Any, count: int, *, pin_memory: bool) -> None:
        """`fetch[draw]` loads a draw."""
        self._requests = _Requests()
        self._loader: DataLoader[Any] = DataLoader(
            fetch,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            num_workers=count,
            persistent_workers=True,
            pin_memory=pin_memory,
            worker_init_fn=leave_process_group,
        )

    def load(self, draws: Iterator[Draw]) -> Iterator[tuple[Draw, dict[str, Any]]]:
        self._requests.draws, self._requests.under_way = draws, deque()
        for loaded in self._loader:
            yield self._requests.under_way.popleft(), loaded

    def close(self) -> None:
        torch_internals.end_workers(self._loader)
        del self._loader


class _Requests:
    draws: Iterator[Draw]
    under_way: deque[Draw]

    def __iter__(self) -> Iterator[Draw]:
        for draw in self.draws:
            self.under_way.append(draw)
            # A slice of a tensor would take all the rest of it along, through shared memory.
            yield draw._replace(items=draw.items.tolist()) if isinstance(draw.items, torch.Tensor) else draw


def _unchanged(loaded: Any) -> Any:
    return loaded


def leave_process_group(worker: int = 0) -> None:
    """A SIGTERM to the whole group must leave the loaders alive until the iteration is done."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
