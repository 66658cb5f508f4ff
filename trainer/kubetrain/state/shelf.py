"""The checkpoints of one output."""

import json
import re
from collections.abc import Collection, Mapping

from kubetrain.state.manifest import MANIFEST_FILE, Manifest
from kubetrain.state.reading import read_piece
from kubetrain.state.storage import Storage
from kubetrain.state.tree import join, split

_FOLDER = "checkpoints"
_FINISHED_FILE = "FINISHED"


class Shelf:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @staticmethod
    def folder(iteration: int) -> str:
        return f"{_FOLDER}/iteration-{iteration:09d}"

    def location(self, iteration: int) -> str:
        return f"{self.storage.location}/{self.folder(iteration)}"

    def iterations(self) -> list[int]:
        """Newest first, of every folder, whether or not its save was completed."""
        matches = (re.fullmatch(r"iteration-([0-9]{9,})", name) for name in self.storage.names_in(_FOLDER))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def manifest(self, iteration: int) -> Manifest | None:
        """None if the save was never completed."""
        data = self.storage.read_if_there(f"{self.folder(iteration)}/{MANIFEST_FILE}")
        return None if data is None else Manifest.parse(data)

    def verify(self, manifest: Manifest) -> None:
        for tensor in manifest.tensors.values():
            for piece in tensor.pieces:
                read_piece(self.storage, self.folder(manifest.iteration), piece, tensor.dtype)

    def commit(self, manifest: Manifest) -> None:
        folder = self.folder(manifest.iteration)
        self.storage.remove(f"{folder}/{_FINISHED_FILE}")
        self.storage.write(f"{folder}/{MANIFEST_FILE}", [manifest.to_bytes()])

    def tidy(self, newest: Manifest, keep: int, damaged: Collection[int]) -> None:
        """Call this only when `newest` has just been committed, so that a good checkpoint always stays."""
        folder = self.folder(newest.iteration)
        in_use = {MANIFEST_FILE, *(piece.file for tensor in newest.tensors.values() for piece in tensor.pieces)}
        for name in set(self.storage.names_in(folder)) - in_use:
            self.storage.remove(f"{folder}/{name}")
        older = [iteration for iteration in self.iterations() if iteration < newest.iteration]
        good = [
            each
            for each in older
            if each not in damaged and self.storage.exists(f"{self.folder(each)}/{MANIFEST_FILE}")
        ]
        for iteration in set(older) - set(good[: keep - 1]):
            # The manifest goes first, so that a half-deleted checkpoint is none at all.
            self.storage.remove(f"{self.folder(iteration)}/{MANIFEST_FILE}")
            self.storage.remove(self.folder(iteration))

    def mark_finished(self, iteration: int, observation: Mapping[str, float]) -> None:
        """Says that the model file was written from this checkpoint, and what the final evaluation found."""
        self.storage.write(f"{self.folder(iteration)}/{_FINISHED_FILE}", [json.dumps(split(observation)[0]).encode()])

    def ending(self, iteration: int) -> dict[str, float] | None:
        """The last observation, if the run ended here. Without the mark, only the ending is done again."""
        try:
            return dict(join(json.loads(self.storage.read(f"{self.folder(iteration)}/{_FINISHED_FILE}")), {}))
        except (FileNotFoundError, ValueError):
            return None
