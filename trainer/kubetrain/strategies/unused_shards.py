"""Makes FSDP2 reduce a zero for a parameter that this rank did not use, so that all ranks reduce the same tensors."""

from collections.abc import Sequence
from typing import Any

import torch


def reduce_unused_too(root: Any, units: Sequence[Any]) -> None:
    if hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
        return
    # Older releases leave such a parameter out, and then abort, or add up the gradients of different parameters.
    for unit in units:
        if group := unit._get_fsdp_state()._fsdp_param_group:
            _fill_in_before_reducing(group)


def _fill_in_before_reducing(group: Any) -> None:
    reduce = group.post_backward

    def fill_in_and_reduce(*unused: Any) -> None:
        for each in group.fsdp_params:
            whole = getattr(each, "_unsharded_param", None)
            if whole is not None and whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros_like(whole)
        reduce(*unused)

    group.post_backward = fill_in_and_reduce
