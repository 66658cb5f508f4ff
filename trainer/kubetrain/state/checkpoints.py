"""The checkpoints of one output: a store for each iteration that was saved."""

import json
import re
from collections.abc import Collection, Mapping

from kubetrain.state.manifest import Manifest
from kubetrain.state.storage import Storage
from kubetrain.state.store import MANIFEST_FILE, Store
from kubetrain.state.tree import join, split

_FOLDER = "checkpoints"
_FINISHED_FILE = "FINISHED"


class Checkpoints:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def at(self, iteration: int) -> Store:
        return Store(self.storage, f"{_FOLDER}/iteration-{iteration:09d}")

    def iterations(self) -> list[int]:
        """Newest first, of every folder, whether or not its save was completed."""
        matches = (re.fullmatch(r"iteration-([0-9]{9,})", name) for name in self.storage.names_in(_FOLDER))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def commit(self, manifest: Manifest) -> set[str]:
        """Returns the files that the checkpoint consists of."""
        self.storage.remove(self._path(manifest.iteration, _FINISHED_FILE))
        return self.at(manifest.iteration).commit(manifest)

    def tidy(self, newest: int, its_files: set[str], keep: int, damaged: Collection[int]) -> None:
        """Call this only when `newest` has just been committed, so that a good checkpoint always stays."""
        for name in set(self.storage.names_in(self.at(newest).folder)) - its_files:
            self.storage.remove(self._path(newest, name))
        older = [iteration for iteration in self.iterations() if iteration < newest]
        good = [each for each in older if each not in damaged and self.storage.exists(self._path(each, MANIFEST_FILE))]
        for iteration in set(older) - set(good[: keep - 1]):
            # The manifest goes first, so that a half-deleted checkpoint is none at all.
            self.storage.remove(self._path(iteration, MANIFEST_FILE))
            self.storage.remove(self.at(iteration).folder)

    def mark_finished(self, iteration: int, observation: Mapping[str, float]) -> None:
        """Says that the model file was written from this checkpoint, and what the final evaluation found."""
        self.at(iteration).write(_FINISHED_FILE, [json.dumps(split(observation)[0]).encode()])

    def ending(self, iteration: int) -> dict[str, float] | None:
        """The last observation, if the run ended here. Without the mark, only the ending is done again."""
        try:
            return dict(join(json.loads(self.storage.read(self._path(iteration, _FINISHED_FILE))), {}))
        except (FileNotFoundError, ValueError):
            return None

    def _path(self, iteration: int, file: str) -> str:
        return f"{self.at(iteration).folder}/{file}"
