"""Runs a model on other tensors than its own, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from kubetrain.distributed.torch_internals import tensor_tables


@contextmanager
def stand_ins(
    model: nn.Module, make: Callable[[nn.Module, Tensor], Tensor], *, buffers: bool = False
) -> Iterator[None]:
    """Put `make(module, tensor)` in the place of each parameter, and of each buffer if asked. Ties are kept."""
    made: dict[int, Tensor] = {}
    originals: list[tuple[dict[str, Any], str, Tensor]] = []
    try:
        for module in model.modules():
            for table in tensor_tables(module, buffers=buffers):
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
