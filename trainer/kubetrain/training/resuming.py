"""Finds the newest good checkpoint, makes sure that it is this run's, and loads it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from kubetrain.api.errors import FieldError
from kubetrain.data.order import Position
from kubetrain.state import tree
from kubetrain.state.manifest import Damaged, Manifest
from kubetrain.state.model_file import MODEL_FILE
from kubetrain.state.reading import read_tensors
from kubetrain.state.shelf import Shelf
from kubetrain.training.assembly import Assembly
from kubetrain.training.capture import joined, shard_models
from kubetrain.training.identity import LENGTH_FIELDS, differences
from kubetrain.training.initial_weights import check_weights
from kubetrain.training.run import position_in

log = logging.getLogger("kubetrain")


@dataclass(frozen=True)
class Resumed:
    state: dict[str, Any]
    location: str
    changes: dict[str, str]
    last_observation: dict[str, float] | None
    """None unless the run ended at this checkpoint."""


class Finder:
    def __init__(self, shelf: Shelf, parts: Assembly) -> None:
        self._shelf, self._parts, self._world = shelf, parts, parts.strategy.world
        self.damaged: set[int] = set()
        self._candidates = self._manifests()
        self.newest = next(self._candidates, None)

    @property
    def position(self) -> Position:
        """Known before anything is loaded, because the schedulers are built first."""
        return position_in(tree.join(self.newest.state["run"], {})) if self.newest else Position()

    def load(self, identity: dict[str, str]) -> Resumed | None:
        """None if the output is new."""
        manifest, output = self.newest, self._shelf.storage
        while manifest:
            changes = self._accepted_changes(manifest, identity)
            if (state := self._read(manifest)) is not None:
                ending = self._world.by_first(partial(self._shelf.ending, manifest.iteration))
                return Resumed(state, self._shelf.location(manifest.iteration), changes, ending)
            manifest = next(self._candidates, None)
        if self.damaged:
            raise FieldError(
                ("output",),
                f"every checkpoint in {output.location} is damaged; `kubetrain checkpoints --check` says how. "
                "Restore them, or choose another output.",
            )
        if self._world.by_first(lambda: output.exists(MODEL_FILE)):
            raise FieldError(
                ("output",),
                f"{output.location} holds a {MODEL_FILE}, which a new run would replace, and no checkpoint. "
                "Choose another output; to start from those weights, name this one in initFrom.",
            )
        return None

    def _manifests(self) -> Iterator[Manifest]:
        for iteration in self._world.by_first(self._shelf.iterations):
            found = self._world.by_first(partial(self._manifest_or_damage, iteration))
            if isinstance(found, Manifest):
                yield found
            elif found:
                self._pass_over(iteration, found)
            elif self._world.rank == 0:
                log.warning(
                    f"Passing over {self._shelf.location(iteration)}: it has no manifest, so its save was cut off."
                )

    def _manifest_or_damage(self, iteration: int) -> Manifest | str | None:
        try:
            return self._shelf.manifest(iteration)
        except Damaged as damage:
            return str(damage)

    def _pass_over(self, iteration: int, damage: str) -> None:
        self.damaged.add(iteration)
        if self._world.rank == 0:
            log.warning(f"Passing over the damaged checkpoint {self._shelf.location(iteration)}: {damage}.")

    def _accepted_changes(self, manifest: Manifest, identity: dict[str, str]) -> dict[str, str]:
        changes = differences(manifest.state["identity"], identity)
        is_strict = self._parts.settings.resume.lower() == "strict"
        refused = [
            text
            for name, text in changes.items()
            if name == "stream shards" or (is_strict and name not in LENGTH_FIELDS)
        ]
        if refused:
            way_out = "Choose another output" + (
                "" if "stream shards" in changes else ", or set resume to allowChanges"
            )
            raise FieldError(
                ("output",),
                f"{self._shelf.storage.location} holds another run: {'; '.join(refused)}. {way_out}.",
            )
        keys = {name: tree.key_of(node) for name, node in manifest.state["weights"].items()}
        shapes = {name: manifest.tensors[key].shape for name, key in keys.items() if key}
        check_weights(self._parts.task, shapes, ("output",), self._shelf.location(manifest.iteration))
        return changes

    def _read(self, manifest: Manifest) -> dict[str, Any] | None:
        like = dict.fromkeys(manifest.tensors) | shard_models(self._parts.task, manifest)
        tensors, damage = {}, None
        try:
            tensors = read_tensors(self._shelf.storage, self._shelf.folder(manifest.iteration), manifest, like)
        except Damaged as error:
            damage = str(error)
        if damage := next(filter(None, self._world.gather(damage)), None):
            self._pass_over(manifest.iteration, damage)
            return None
        return joined(manifest.state, tensors, self._world.device)
