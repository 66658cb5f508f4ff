"""`kubetrain export`, and `kubetrain checkpoints --export`. Neither holds more than a slab of the weights at a time."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.location import BEST_FILE
from kubetrain.cli.checkpoints import chosen_checkpoints
from kubetrain.state import layouts, tree
from kubetrain.state.checkpoints import Checkpoints, frozen_stores_of
from kubetrain.state.checksums import checksum_of_stored
from kubetrain.state.frozen import NamedCopy, copies_from_json, other_weights
from kubetrain.state.lazy import LazyTensor, read_whole
from kubetrain.state.manifest import Damaged, Manifest
from kubetrain.state.model_file import MODEL_FILE, ModelFile, contents_of_model, folder_and_name, has_model
from kubetrain.state.origins import ModelSource
from kubetrain.state.shards import Box
from kubetrain.state.storage import Storage, open_storage
from kubetrain.state.tensor_files import TensorEntry, plan_model
from kubetrain.state.tensor_forms import cannot_cut_anew


class _Weights(NamedTuple):
    what: str
    state: dict[str, Any]
    """`weights` and `versions`, as in a checkpoint."""
    tensors: dict[str, LazyTensor]
    pretrained: dict[str, NamedCopy]

    def read(self, key: str, box: Box) -> Tensor:
        return self.tensors[key].read(box)

    def check_pretrained(self, entries: Iterable[TensorEntry]) -> None:
        for key in sorted(self.pretrained.keys() & {each.key for each in entries}):
            if not (origin := (copy := self.pretrained[key]).origin):
                continue
            if not origin.source.tensors:
                raise MisconfigurationException(f"{origin.source} has no weights here. Name their folder with --base.")
            if checksum_of_stored(origin) != copy.checksum:
                raise other_weights(origin, key)

    def based_on(self, folder: str) -> "_Weights":
        """The checksums show whether it is the same model."""
        moved = functools.cache(lambda source: ModelSource(str(Path(folder).absolute()), None, source.file))
        origins = {
            key: replace(each.origin, source=moved(each.origin.source))
            for key, each in self.pretrained.items()
            if each.origin
        }
        pretrained = {key: replace(self.pretrained[key], origin=each) for key, each in origins.items()}
        return self._replace(tensors=self.tensors | origins, pretrained=pretrained)


class _Merged(NamedTuple):
    """A weight with its LoRA added, in fp32."""

    base: LazyTensor
    down: LazyTensor
    up: LazyTensor
    scale: float
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    def read(self, box: Box) -> Tensor:
        down, up = read_whole(self.down).float(), read_whole(self.up).float()
        left, right = (down.T, up.T) if self.is_transposed else (up, down)
        rows, columns = box.within(Box.of_whole(self.shape))
        return self.base.read(box).float() + self.scale * (left[rows] @ right[:, columns])


def export(
    output: str, to: str, iteration: int | None, dtype_name: str | None, *, best: bool, merge: bool, base: str | None
) -> int:
    source, target, dtype = open_storage(output), open_storage(to), dtype_name and getattr(torch, dtype_name)
    if target.names_in(""):
        raise MisconfigurationException(f"{to} is not empty. Name a new folder with --to.")
    models = layouts.read_index(source)[1]
    if merge and not any(each.adapter for each in models.values()):
        raise MisconfigurationException(f"{output} has no adapter on a model from `pretrained`. Remove --merge.")

    def write(weights: _Weights) -> None:
        weights = weights.based_on(base) if base else weights
        if not models:
            _write_model(weights, target, MODEL_FILE, dtype or None, may_split=True)
        for path, layout in models.items():
            folder, as_adapter = layouts.folder_in_export(path, models), layout.adapter is not None and not merge
            _write_huggingface(weights, layout, target, folder, dtype or None, as_adapter=as_adapter)
            layouts.copy_files(source, path, layout, target, folder, dtype or None, as_adapter=as_adapter)
        print(f"Wrote {weights.what} to {to}{', with the adapter merged into the model' if merge else ''}.")

    if best and not has_model(source, BEST_FILE):
        raise MisconfigurationException(f"{output} has no {BEST_FILE}. The extension KeepBest writes it.")
    if best or (iteration is None and _has_finished(source)):
        write(_of_file(f"{source.location}/{BEST_FILE if best else MODEL_FILE}"))
        return 0
    return _from_newest_good(output, iteration, write)


def export_checkpoint(output: str, iteration: int | None, file: str) -> int:
    def write(weights: _Weights) -> None:
        folder, name = folder_and_name(file)
        _write_model(weights, open_storage(folder), name, None, may_split=False)
        print(f"Wrote {weights.what} to {file}.")

    return _from_newest_good(output, iteration, write)


def _has_finished(output: Storage) -> bool:
    """A run that was made longer still has the model file of its earlier end."""
    checkpoints = Checkpoints(output)
    return has_model(output) and all(checkpoints.ending(each) is not None for each in checkpoints.iterations()[:1])


def _from_newest_good(output: str, iteration: int | None, write: Callable[[_Weights], None]) -> int:
    checkpoints, iterations = chosen_checkpoints(output, iteration)
    for each in iterations:
        try:
            if manifest := checkpoints.at(each).manifest():
                write(_of_checkpoint(checkpoints, manifest))
                return 0
        except Damaged as damage:
            print(f"The checkpoint at iteration {each} is damaged: {damage}.", file=sys.stderr)
    print(f"There is no good checkpoint to export in {output}.", file=sys.stderr)
    return 1


def _of_checkpoint(checkpoints: Checkpoints, manifest: Manifest) -> _Weights:
    state = {"weights": manifest.state["weights"], "versions": manifest.state.get("versions", {})}
    if in_shards := next((node["$shards"] for node in tree.nodes_in(state) if "$shards" in node), None):
        raise cannot_cut_anew(in_shards["value"], in_shards["count"])
    copies = copies_from_json(manifest.state.get("frozen", {}))
    keys = {each.key for each in tree.references(state)} - copies.keys()
    tensors: dict[str, LazyTensor] = {**checkpoints.at(manifest.iteration).lazy_tensors(manifest, keys)}
    for name in frozen_stores_of(manifest):
        held = [key for key, each in copies.items() if each.store == name]
        tensors |= checkpoints.frozen(name).lazy_tensors(checkpoints.frozen_manifest(name), held)
    tensors |= {key: each.origin for key, each in copies.items() if each.origin}
    pretrained = {key: each for key, each in copies.items() if each.origin}
    return _Weights(f"the weights of iteration {manifest.iteration}", state, tensors, pretrained)


def _of_file(location: str) -> _Weights:
    try:
        file = ModelFile(location)
    except FieldError as error:
        raise MisconfigurationException(error.problem) from error
    tensors: dict[str, LazyTensor] = {
        **file.dense,
        **{name: each.origin for name, each in file.named.items() if each.origin},
    }
    weights = {name: {"$tensor": name} for name in tensors} | file.notes.get("weights", {})
    state = {"weights": weights, "versions": file.notes.get("versions", {})}
    return _Weights(f"the weights of {location}", state, tensors | file.parts, file.named)


def _write_model(weights: _Weights, target: Storage, name: str, dtype: torch.dtype | None, *, may_split: bool) -> None:
    entries, metadata = contents_of_model(weights.state, weights.tensors, {})
    weights.check_pretrained(entries.values())
    entries = {
        key: each if each.as_bytes else each._replace(dtype=layouts.cast(each.dtype, dtype))
        for key, each in entries.items()
    }
    plan_model(name, entries, metadata, may_split=may_split).write(target, weights.read)


def _write_huggingface(
    weights: _Weights,
    layout: layouts.ExportLayout,
    target: Storage,
    folder: str,
    dtype: torch.dtype | None,
    *,
    as_adapter: bool,
) -> None:
    keys = {name: key for name, node in weights.state["weights"].items() if (key := tree.key_of(node))}
    if not as_adapter:
        weights = weights._replace(tensors=weights.tensors | _merged(layout, keys, weights.tensors))
    elif changed := layout.changed_in_base(keys, weights.pretrained):
        raise MisconfigurationException(f"{changed} is not as it was pretrained, and not in the adapter. Add --merge.")
    entries = layout.entries(keys, weights.tensors, dtype, as_adapter=as_adapter)
    weights.check_pretrained(entries.values())
    name = folder + (layouts.ADAPTER_FILE if as_adapter else MODEL_FILE)
    plan_model(name, entries, {}, may_split=not as_adapter).write(target, weights.read)


def _merged(
    layout: layouts.ExportLayout, keys: Mapping[str, str], tensors: Mapping[str, LazyTensor]
) -> dict[str, LazyTensor]:
    if layout.merges is None:
        raise MisconfigurationException(
            "Only plain LoRA on linear layers that are tied to no other can be merged here. Export the adapter, "
            "and use PEFT's merge_and_unload()."
        )
    return {
        keys[name]: _Merged(tensors[keys[name]], tensors[keys[down]], tensors[keys[up]], scale, is_transposed)
        for name, (down, up, scale, is_transposed) in layout.merges.items()
    }
