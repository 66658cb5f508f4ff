"""Whole weights in a safetensors file, under the keys of `task.state_dict()`."""

from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

from kubetrain.api.errors import FieldError
from kubetrain.state.storage import Storage, open_storage

MODEL_FILE = "model.safetensors"


def write_model(storage: Storage, weights: Mapping[str, Any], name: str = MODEL_FILE) -> None:
    tensors, seen = {}, set()
    for key, value in weights.items():
        if isinstance(value, Tensor):
            tensor = value.detach().cpu().contiguous()
            # The format knows no ties. Each key gets its own copy, so that a strict load_state_dict works.
            memory = tensor.untyped_storage().data_ptr()
            tensors[key] = tensor.clone() if memory in seen else tensor
            seen.add(memory)
    with storage.replacing(name) as draft:
        safetensors.torch.save_file(tensors, draft, metadata={"format": "pt"})


def folder_and_name(file: str) -> tuple[str, str]:
    folder, slash, name = file.rpartition("/")
    return folder or slash or ".", name


def read_model(location: str) -> dict[str, Tensor]:
    """`location` is the file, or an output that holds one."""
    folder, name = folder_and_name(location) if location.endswith(".safetensors") else (location, MODEL_FILE)
    storage = open_storage(folder)
    try:
        if not storage.exists(name):
            raise FieldError(
                ("initFrom",),
                f"there is no {name} in {folder}. For a run that has not finished, "
                "`kubetrain checkpoints OUTPUT --export FILE` writes one.",
            )
        return safetensors.torch.load_file(storage.local_copy(name))
    except (safetensors.SafetensorError, PermissionError, NotADirectoryError) as error:
        raise FieldError(("initFrom",), f"cannot read {folder}/{name}: {error}") from error
