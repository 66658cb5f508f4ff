"""Finds the parts of a model that are gathered and released as one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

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


def recompute_activations(block: nn.Module) -> None:
    """In place, so that the keys of the state stay as they are."""

    def contexts() -> tuple[Any, Any]:
        # The second run gets copies of the buffers, or BatchNorm would count each batch twice.
        copies = stand_ins(
            block, lambda _, each: each if isinstance(each, nn.Parameter) else each.clone(), buffers=True
        )
        return noop_context_fn()[0], copies

    has_buffers = next(block.buffers(), None) is not None
    block.forward = partial(
        checkpoint, block.forward, use_reentrant=False, context_fn=contexts if has_buffers else noop_context_fn
    )
