"""Takes a library's hooks off a model, for a while."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from kubetrain.distributed.torch_internals import HOOK_TABLES


@contextlib.contextmanager
def without_hooks_from(model: nn.Module, *packages: str) -> Iterator[None]:
    """The user's own hooks stay."""

    def is_theirs(hook: Any) -> bool:
        return (getattr(getattr(hook, "hook", hook), "__module__", None) or "").startswith(packages)

    tables = [(module, name, getattr(module, name)) for module in model.modules() for name in HOOK_TABLES]
    tables = [(module, name, hooks) for module, name, hooks in tables if any(map(is_theirs, hooks.values()))]
    for module, name, hooks in tables:
        setattr(module, name, OrderedDict((key, hook) for key, hook in hooks.items() if not is_theirs(hook)))
    try:
        yield
    finally:
        for module, name, hooks in tables:
            setattr(module, name, hooks)
