"""The parts of a model that are gathered, recomputed and compiled as one."""

import contextlib
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.plugins.stand_ins import stand_ins


def find_blocks(model: nn.Module, class_names: Sequence[str] | None) -> list[nn.Module]:
    """The outermost modules of the named classes; by default, the items of the outermost ModuleList or Sequential."""
    present = {type(module).__name__ for module in model.modules()}
    for name in class_names or ():
        if name not in present:
            raise FieldError(
                ("strategyOptions", "blocks"), f"the task has no module of class {name}.{did_you_mean(name, present)}"
            )

    def below(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if isinstance(child, torch.jit.ScriptModule):  # FSDP2 cannot make a unit of it, or of its parts.
                continue
            is_item = isinstance(parent, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
            if is_item if class_names is None else type(child).__name__ in class_names:
                yield child
            else:
                yield from below(child)

    # A block that shares a weight with the outside stays with the root, which is whole during the entire pass.
    uses = _uses(model)
    blocks = dict.fromkeys(below(model))
    return [block for block in blocks if (own := _uses(block)) and all(uses[key] == own[key] for key in own)]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def recomputing(block: nn.Module, forward: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The block's `forward`, keeping no activations: the backward pass runs it again."""
    # torch keeps a GPU's generator only if a positional argument is on that GPU.
    on_device = torch.empty(0, device=device)

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _SecondRun(block)

    def run(*args: Any, **kwargs: Any) -> Any:
        # The keywords stay out of `checkpoint`, which would take some for its own.
        return checkpoint(
            lambda _, *given: forward(*given, **kwargs), on_device, *args, use_reentrant=False, context_fn=contexts
        )

    return run


class _SecondRun(contextlib.ExitStack):
    """Made before the first run. torch puts its own generators back, and this does the rest."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._block, self._states = block, (random.getstate(), numpy.random.get_state())

    def __enter__(self) -> "_SecondRun":
        self.callback(random.setstate, random.getstate())
        self.callback(numpy.random.set_state, numpy.random.get_state())
        random.setstate(self._states[0])
        numpy.random.set_state(self._states[1])
        # It gets copies of the buffers, or BatchNorm would count each batch twice.
        if buffers := set(self._block.buffers()):
            copies = stand_ins(self._block, lambda _, each: each.clone() if each in buffers else each, buffers=True)
            self.enter_context(copies)
        return self


@contextlib.contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Only for a while, so that the task keeps its state's keys, and can be copied and exported as it was written."""
    own = {block: vars(block)["forward"] for block in forwards if "forward" in vars(block)}
    for block, forward in forwards.items():
        vars(block)["forward"] = forward
    try:
        yield
    finally:
        for block in forwards:
            del vars(block)["forward"]
        for block, forward in own.items():
            vars(block)["forward"] = forward
