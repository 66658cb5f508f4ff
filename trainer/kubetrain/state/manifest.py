"""The file that makes a folder a checkpoint. docs/checkpoint-format.md describes it."""

import json
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kubetrain.api.errors import MisconfigurationException

FORMAT = 1
MANIFEST_FILE = "manifest.json"


class Damaged(Exception):
    """A checkpoint's files are not what was written."""


class Piece(NamedTuple):
    """A run of a flattened tensor's elements, and where its bytes are."""

    start: int
    length: int
    file: str
    offset: int
    crc32: int


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: list[Piece]


@dataclass(frozen=True)
class Manifest:
    iteration: int
    time: str
    state: dict[str, Any]
    """The JSON half of the state."""
    tensors: dict[str, StoredTensor]

    @property
    def size(self) -> int:
        return sum(piece.length * each.dtype.itemsize for each in self.tensors.values() for piece in each.pieces)

    def to_bytes(self) -> bytes:
        tensors = {
            key: {"dtype": str(each.dtype).removeprefix("torch."), "shape": each.shape, "pieces": each.pieces}
            for key, each in self.tensors.items()
        }
        content = {"iteration": self.iteration, "time": self.time, "state": self.state, "tensors": tensors}
        return json.dumps({"format": FORMAT, "crc32": _checksum(content), "content": content}).encode()

    @staticmethod
    def parse(data: bytes) -> "Manifest":
        try:
            document = json.loads(data)
            if document["format"] > FORMAT:
                raise MisconfigurationException(
                    f"The checkpoint is in format {document['format']}, and this kubetrain reads up to {FORMAT}. "
                    "Upgrade kubetrain."
                )
            content = document["content"]
            if _checksum(content) != document["crc32"]:
                raise Damaged(f"{MANIFEST_FILE} does not match its checksum")
            tensors = {key: _stored_tensor(**each) for key, each in content["tensors"].items()}
            return Manifest(content["iteration"], content["time"], content["state"], tensors)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{MANIFEST_FILE} cannot be read ({type(error).__name__}: {error})") from error


def _stored_tensor(dtype: str, shape: list[int], pieces: list[list[Any]]) -> StoredTensor:
    stored = StoredTensor(getattr(torch, dtype), tuple(shape), [Piece(*piece) for piece in pieces])
    if not isinstance(stored.dtype, torch.dtype) or any("/" in piece.file for piece in stored.pieces):
        raise ValueError("a tensor has no valid type or file")
    return stored


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, separators=(",", ":")).encode())
