"""Finds out whether the ranks have the same data. Each takes its own part of a batch, so otherwise samples are lost.

A dataset is compared at the start, by a few samples. A stream, or an order of the user's, is compared in the vote on
each batch.
"""

import contextlib
import random
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.batches import Batch, Batches, can_gather
from kubetrain.data.order import IndexOrder
from kubetrain.data.outlines import Outline, outline_of, unlike
from kubetrain.data.seeds import derive, generators_kept, seed_host
from kubetrain.data.transfer import transfer
from kubetrain.distributed.world import World

_SAMPLES = 8
_REREADS = 16
_MOST_SEARCHED = 1000


def compare_batch(world: World, batches: Batches, batch: Batch) -> None:
    """After a vote that has found different digests. It returns if they differ only by rounding."""
    own = batch.draw.outline or {}
    for rank, paths in enumerate(world.gather(unlike(own, world.broadcast(own, 0)))):
        if not paths:
            continue
        where = f"on rank {rank} than on rank 0, in batch {batch.end.iteration}"
        if isinstance(batches.order, IndexOrder):
            raise MisconfigurationException(f"order_samples() gives another order {where}. Draw from its generator.")
        raise MisconfigurationException(
            f"The stream of {batches.name} is another {where}: {paths[0]} differs. Yield all the samples on every "
            "rank, in one order: the trainer shards them. Draw from the global generators of torch, random or NumPy, "
            "which it seeds, or in collate()."
        )


def compare_datasets(world: World, batches: Batches) -> None:
    """A part that also differs between two reads on one rank is an augmentation with a generator of its own."""
    if world.size == 1 or not isinstance(batches.order, IndexOrder):
        return
    last = len(batches.dataset) - 1
    indices = sorted({last * step // (_SAMPLES - 1) for step in range(_SAMPLES)})
    own = _outlines(batches, indices, world.device)
    by_sample = zip(indices, own, world.broadcast(own, 0), strict=True)
    worst = max(((unlike(mine, first), index) for index, mine, first in by_sample), key=lambda each: len(each[0]))
    rank, (paths, index) = max(enumerate(world.gather(worst)), key=lambda each: len(each[1][0]))
    if not paths:
        return
    first, *again = _outlines(batches, [index] * _REREADS, world.device)
    noisy = set[str]().union(*world.gather({path for each in again for path in unlike(first, each)}))
    if paths := [path for path in paths if path not in noisy]:
        raise MisconfigurationException(
            f"{batches.name} is another dataset on rank {rank} than on rank 0: at index {index}, {paths[0]} differs. "
            "Return the same samples in the same order on all ranks: the trainer shards them. Sort any list of files, "
            "and split or shuffle with the global generators of torch, random or NumPy, which it seeds."
        )


def _outlines(batches: Batches, indices: Sequence[int], device: torch.device) -> list[Outline]:
    """Where a loader worker would read the samples, one does: the dataset may open a file that no fork can share."""
    read = partial(_read, batches.dataset, batches.seed)
    with generators_kept(device):
        if batches.worker_count and not can_gather(batches.dataset):
            requests: Any = indices
            [outlines] = DataLoader(requests, batch_size=len(indices), num_workers=1, collate_fn=read)
            return list(outlines)
        with _own_generators_kept(batches.dataset):
            return read(indices)


def _read(dataset: Any, seed: int, indices: Sequence[int]) -> list[Outline]:
    outlines: list[Outline] = []
    for index in indices:
        seed_host(derive(seed, "comparison", index))
        try:
            sample = transfer(dataset[index], torch.device("cpu")) if can_gather(dataset) else dataset[index]
            outlines.append(outline_of({"sample": sample}))
        except Exception:  # Training may never come to this sample, and otherwise raises the error in its place.
            outlines.append({})
    return outlines


@contextlib.contextmanager
def _own_generators_kept(dataset: Any) -> Iterator[None]:
    """So that the comparison does not change what a dataset with its own seeded generator gives in training."""
    with contextlib.ExitStack() as stack:
        for each in _parts_of(dataset):
            if type(each) is random.Random:
                stack.callback(each.setstate, each.getstate())
            elif isinstance(each, torch.Generator | numpy.random.RandomState):
                stack.callback(each.set_state, each.get_state())  # type: ignore[arg-type]
            elif isinstance(each, numpy.random.Generator):
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        yield


def _parts_of(root: Any) -> Iterator[Any]:
    """The nearest first. A long list holds samples, and is not searched."""
    pending = deque([root])
    for _ in range(_MOST_SEARCHED):
        if not pending:
            return
        yield (each := pending.popleft())
        if type(each) in (list, tuple, dict) and len(each) <= 64:
            pending += each.values() if type(each) is dict else each
        elif not isinstance(each, type | ModuleType):
            pending += getattr(each, "__dict__", {}).values()
