"""Whole weights in a safetensors file, under the keys of `task.state_dict()`.

What safetensors has no place for, such as a sparse buffer, is described in its metadata as in a checkpoint's index.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from kubetrain.api.errors import FieldError
from kubetrain.distributed.torch_internals import versions_in
from kubetrain.state import tree
from kubetrain.state.splitting import Weights, split
from kubetrain.state.storage import Storage, open_storage

MODEL_FILE = "model.safetensors"
_NOTES = "kubetrain"


def write_model(storage: Storage, weights: Mapping[str, Any], name: str = MODEL_FILE) -> None:
    write_split_model(storage, *split({"weights": Weights(weights), "versions": versions_in(weights)}), name)


def write_split_model(storage: Storage, state: dict[str, Any], tensors: Mapping[str, Tensor], name: str) -> None:
    """From the JSON of a state, so that no class of the user's is needed."""
    keys = {entry: key for entry, node in state["weights"].items() if (key := tree.key_of(node))}
    plain = {entry: tensors[key] for entry, key in keys.items() if _is_known_to_safetensors(tensors[key].dtype)}
    others = {entry: node for entry, node in state["weights"].items() if entry not in plain}
    notes = {"weights": others, "versions": state.get("versions", {})}
    parts = {each.key: tensors[each.key].detach() for each in tree.references(notes)}
    notes["dtypes"] = {key: str(each.dtype).removeprefix("torch.") for key, each in parts.items()}
    as_bytes = {f"{_NOTES}/{key}": _dense(each).unsqueeze(-1).view(torch.uint8) for key, each in parts.items()}
    stored, seen = {}, set()
    for key, value in (plain | as_bytes).items():
        # The format knows no ties. Each key gets its own copy, so that a strict load_state_dict works.
        memory = (tensor := _dense(value)).untyped_storage().data_ptr()
        stored[key] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    with storage.replacing(name) as draft:
        safetensors.torch.save_file(stored, draft, metadata={"format": "pt", _NOTES: json.dumps(notes)})
        _settle_header(draft)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


@functools.cache
def _is_known_to_safetensors(dtype: torch.dtype) -> bool:
    try:
        return (
            safetensors.torch.load(safetensors.torch.save({"": torch.empty(2, dtype=dtype, device="cpu")})) is not None
        )
    except (KeyError, safetensors.SafetensorError):
        return False


def _settle_header(path: Path) -> None:
    """safetensors writes the metadata in a random order, and the same model has to be the same bytes."""
    with path.open("r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        if header.startswith(opening := b'{"__metadata__":{"%s"' % _NOTES.encode()):
            rest = header.removeprefix(opening).replace(b',"format":"pt"}', b"}", 1)
            file.seek(8)
            file.write(b'{"__metadata__":{"format":"pt","%s"' % _NOTES.encode() + rest)


def folder_and_name(file: str) -> tuple[str, str]:
    folder, slash, name = file.rpartition("/")
    return folder or slash or ".", name


def read_model(location: str, device: torch.device) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights and the modules' versions. `location` is the file, or an output that holds one.

    Dense weights stay on the host. Other tensors go to `device` if they were on one.
    """
    folder, name = folder_and_name(location) if location.endswith(".safetensors") else (location, MODEL_FILE)
    storage = open_storage(folder)
    try:
        if not storage.exists(name):
            raise FieldError(
                ("initFrom",),
                f"there is no {name} in {folder}. For a run that has not finished, "
                "`kubetrain checkpoints OUTPUT --export FILE` writes one.",
            )
        return _read(storage.local_copy(name), device)
    except (safetensors.SafetensorError, PermissionError, NotADirectoryError) as error:
        raise FieldError(("initFrom",), f"cannot read {folder}/{name}: {error}") from error


def _read(path: Path, device: torch.device) -> tuple[dict[str, Any], dict[str, Any]]:
    with safetensors.safe_open(path, "pt") as file:
        notes = json.loads((file.metadata() or {}).get(_NOTES, "{}"))
    tensors, parts = safetensors.torch.load_file(path), {}
    for key, place in {each.key: each.place for each in tree.references(notes)}.items():
        part = tensors.pop(f"{_NOTES}/{key}").view(getattr(torch, notes["dtypes"][key])).squeeze(-1)
        parts[key] = part.to(device if place else "cpu", copy=True)
    others = tree.join(notes, parts)
    return tensors | others.get("weights", {}), others.get("versions", {})
