"""Takes a micro-batch out of tensors with one index operation each, in place of one for each sample."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from kubetrain.data.transfer import is_plain_tensor, transfer


def can_gather(dataset: Any) -> bool:
    """Not from subclasses, which may augment in `__getitem__`."""
    if type(dataset) is Subset:
        indices = dataset.indices
        are_numbers = indices.ndim == 1 if hasattr(indices, "ndim") else type(next(iter(indices), 0)) is int
        return are_numbers and can_gather(dataset.dataset)
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(map(is_plain_tensor, tensors))


def gather(dataset: Any, indices: Tensor) -> Any:
    """What `default_collate` would make of those samples."""
    if type(dataset) is TensorDataset:
        return [
            each.index_select(0, indices if each.is_cpu else transfer(indices, each.device)) for each in dataset.tensors
        ]
    if type(dataset) is Tensor:
        return dataset.index_select(0, transfer(indices, dataset.device))
    if isinstance(dataset.indices, Tensor):
        chosen = dataset.indices[indices].long()
    else:
        chosen = torch.tensor([dataset.indices[index] for index in indices.tolist()], dtype=torch.long, device="cpu")
    return gather(dataset.dataset, torch.where(chosen < 0, chosen + len(dataset.dataset), chosen))
