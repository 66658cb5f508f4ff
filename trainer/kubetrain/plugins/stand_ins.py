"""Runs a model on other tensors than its own, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def stand_ins(
    model: nn.Module, make: Callable[[nn.Module, Tensor], Tensor], *, buffers: bool = False
) -> Iterator[None]:
    """Put `make(module, tensor)` in the place of each parameter, and of each buffer if asked. Ties are kept."""
    made: dict[int, Tensor] = {}
    originals: list[tuple[dict[str, Any], str, Tensor]] = []
    try:
        for module in model.modules():
            tables: list[dict[str, Any]] = [module._parameters, module._buffers] if buffers else [module._parameters]
            for table in tables:
                for name, tensor in table.items():
                    if tensor is not None:
                        if id(tensor) not in made:
                            made[id(tensor)] = make(module, tensor)
                        originals.append((table, name, tensor))
                        table[name] = made[id(tensor)]
        yield
    finally:
        for table, name, tensor in originals:
            table[name] = tensor
