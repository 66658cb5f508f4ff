"""Writes a checkpoint through torch's distributed checkpoints, with files of our own that hold no pickle."""

import math
import uuid
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from kubetrain.distributed import torch_internals
from kubetrain.state.manifest import Manifest, Piece, StoredTensor
from kubetrain.state.staging import Staged
from kubetrain.state.status_file import utc_now
from kubetrain.state.storage import Storage

PIECE_BYTES = 32 * 2**20
"""A piece is read and checked whole, so this bounds what a resized rank reads beyond its own part."""


def write_checkpoint(
    storage: Storage,
    folder: str,
    staged: list[Staged],
    commit: Callable[[Manifest], None],
    *,
    iteration: int,
    state: dict[str, Any],
    rank: int,
    group: Any,
) -> None:
    """Every rank writes its part, and then rank 0 commits. If any fails, all raise. `group` is None for one rank."""
    # A new name each time: a second save at one iteration must not harm the first until it has been committed.
    part = f"rank-{rank}-{uuid.uuid4().hex[:8]}.bin"

    def finish(tensors: dict[str, StoredTensor]) -> None:
        commit(Manifest(iteration, utc_now(), state, tensors))

    writer = _Writer(storage, folder, part, staged, finish)
    try:
        torch_internals.save_through(writer, _Planner(), group)
    except dcp.CheckpointException as error:
        raise first_cause(error) from None


def first_cause(error: dcp.CheckpointException) -> BaseException:
    return error.failures[min(error.failures)][0]


class _Planner(dcp.DefaultSavePlanner):
    """Who writes what was settled when the state was staged, so that no rank copies what it will not write."""

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return all_plans, Metadata({})


class _Writer(dcp.StorageWriter):
    def __init__(
        self,
        storage: Storage,
        folder: str,
        part: str,
        staged: list[Staged],
        finish: Callable[[dict[str, StoredTensor]], None],
    ) -> None:
        self._storage, self._folder, self._part, self._staged, self._finish = storage, folder, part, staged, finish

    def write_data(self, plan: SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results, offset = [], 0
        for key, dtype, shape, start, data in self._staged:
            pieces = []
            for first in range(0, len(data), PIECE_BYTES):
                chunk = data[first : first + PIECE_BYTES]
                span = start + first // dtype.itemsize, len(chunk) // dtype.itemsize
                pieces.append(Piece(*span, self._part, offset + first, zlib.crc32(chunk)))
            results.append(WriteResult(MetadataIndex(key), len(data), StoredTensor(dtype, shape, pieces)))
            offset += len(data)
        if offset:
            self._storage.write(f"{self._folder}/{self._part}", (each.data for each in self._staged))
        return finished(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        tensors: dict[str, StoredTensor] = {}
        for result in (result for of_rank in results for result in of_rank):
            dtype, shape, pieces = result.storage_data
            tensors.setdefault(result.index.fqn, StoredTensor(dtype, shape, [])).pieces.extend(pieces)
        for key, tensor in tensors.items():
            if sum(piece.length for piece in tensor.pieces) != math.prod(tensor.shape):
                raise RuntimeError(f"The ranks do not agree on {key}, so the checkpoint would not be whole.")
        self._finish(tensors)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def finished(result: Any) -> Future[Any]:
    future: Future[Any] = torch.futures.Future()
    future.set_result(result)
    return future
