"""Moves a micro-batch, whatever its shape, to a device."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch


def transfer(data: Any, device: torch.device) -> Any:
    """Lists and dicts are copied, so that a loss function that takes them apart leaves the micro-batch whole."""
    if isinstance(data, torch.Tensor):
        return data.to(device, non_blocking=device.type == "cuda")
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        if hasattr(data, "to"):  # A PackedSequence, part of which must stay on the host.
            return data.to(device)
        return type(data)(*(transfer(item, device) for item in data))
    if isinstance(data, list | tuple):
        return type(data)(transfer(item, device) for item in data)
    if isinstance(data, MutableMapping):
        moved = copy.copy(data)
        moved.update({key: transfer(item, device) for key, item in data.items()})
        return moved
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(record, field.name, transfer(getattr(data, field.name), device))
        return record
    return data.to(device) if callable(getattr(data, "to", None)) else data
