"""Moves a micro-batch, whatever its shape, to a device."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch


def transfer(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """`dtype` is for fp32 tensors only. The micro-batch itself is left as it is."""
    if isinstance(data, torch.Tensor):
        return data.to(device, dtype if data.dtype is torch.float32 else None, non_blocking=device.type == "cuda")
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return type(data)(*(transfer(item, device, dtype) for item in data))
    if isinstance(data, list | tuple):
        return type(data)(transfer(item, device, dtype) for item in data)
    if isinstance(data, MutableMapping):
        moved = copy.copy(data)
        moved.update({key: transfer(item, device, dtype) for key, item in data.items()})
        return moved
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(record, field.name, transfer(getattr(data, field.name), device, dtype))
        return record
    return data.to(device) if callable(getattr(data, "to", None)) else data
