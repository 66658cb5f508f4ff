"""Reads any part of a checkpoint's tensors, whatever number of ranks wrote them. torch plans the resharding."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from kubetrain.distributed import torch_internals
from kubetrain.state.manifest import Damaged, Manifest, Piece
from kubetrain.state.shards import assemble, own_elements
from kubetrain.state.storage import Storage
from kubetrain.state.writing import finished, first_cause


def read_tensors(storage: Storage, folder: str, manifest: Manifest, like: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors whose keys are in `like`: each cut as its value there is, or whole where that is None."""
    spans = {key: own_elements(manifest.tensors[key].shape, model) for key, model in like.items()}
    flats = {
        key: torch.empty(len(span), dtype=manifest.tensors[key].dtype, device="cpu") for key, span in spans.items()
    }
    reader = _Reader(storage, folder, manifest)
    try:
        torch_internals.load_through(reader, _Planner(spans, flats))
    except dcp.CheckpointException as error:
        raise first_cause(error) from None
    return {key: assemble(flat, manifest.tensors[key].shape, like[key]) for key, flat in flats.items()}


def read_piece(storage: Storage, folder: str, piece: Piece, dtype: torch.dtype) -> bytes:
    """Only what is missing or changed is damage. An outage must not send a job back to an older checkpoint."""
    size = piece.length * dtype.itemsize
    try:
        data = storage.read(f"{folder}/{piece.file}", piece.offset, size)
    except FileNotFoundError:
        raise Damaged(f"{piece.file} is missing") from None
    if len(data) != size:
        raise Damaged(f"{piece.file} is truncated")
    if zlib.crc32(data) != piece.crc32:
        raise Damaged(f"{piece.file} does not match its checksum")
    return data


def _chunk(start: int, length: int) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([start]), torch.Size([length]))


class _Planner(dcp.DefaultLoadPlanner):
    def __init__(self, spans: Mapping[str, range], flats: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._spans, self._flats = spans, flats

    def create_local_plan(self) -> LoadPlan:
        stored: Any = self.metadata and self.metadata.state_dict_metadata
        wanted = ((key, _chunk(span.start, len(span))) for key, span in self._spans.items() if span)
        return LoadPlan(
            [item for key, chunk in wanted for item in create_read_items_for_chunk_list(key, stored[key], [chunk])]
        )

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self._flats[read_item.dest_index.fqn].narrow(0, read_item.dest_offsets[0], read_item.lengths[0])


class _Reader(dcp.StorageReader):
    def __init__(self, storage: Storage, folder: str, manifest: Manifest) -> None:
        self._storage, self._folder, self._tensors = storage, folder, manifest.tensors

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(
            {
                key: TensorStorageMetadata(
                    TensorProperties(each.dtype),
                    torch.Size([math.prod(each.shape)]),
                    [_chunk(piece.start, piece.length) for piece in each.pieces],
                )
                for key, each in self._tensors.items()
            }
        )

    def read_data(self, plan: LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            stored = self._tensors[item.storage_index.fqn]
            piece = stored.pieces[item.storage_index.index or 0]
            data = bytearray(read_piece(self._storage, self._folder, piece, stored.dtype))
            values = torch.frombuffer(data, dtype=stored.dtype).narrow(0, item.storage_offsets[0], item.lengths[0])
            planner.resolve_tensor(item).copy_(values)
        return finished(None)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
