"""Checks `env` for what no process could be started with, without building the values."""

import re
from collections import Counter

from kubetrain.api.errors import FieldError, FieldPath
from kubetrain.api.spec import Spec

_MOST_BYTES = 128 * 1024
"""Linux's limit on one variable, and on one word of a command."""
_MOST_BYTES_IN_ALL = 2**20
"""Half of its usual limit on all of them together."""
_NAME = re.compile(r"[ -<>-~]+")


def check_variables(spec: Spec) -> None:
    sizes: dict[str, int] = {}
    for index, variable in enumerate(spec.env):
        path, name = ("spec", "env", index), variable.get("name")
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            problem = f"cannot use {name!r:.60}: write printable ASCII text with no =, and put the value under `value`."
            raise FieldError((*path, "name"), problem)
        sizes[name] = _checked_size(str(variable.get("value", "")), sizes, (*path, "value"), len(name) + 1)
    words = [_checked_size(word, sizes, ("spec", "command", index)) for index, word in enumerate(spec.command)]
    if sum([*sizes.values(), *words]) > _MOST_BYTES_IN_ALL:
        raise FieldError(
            ("spec", "env"), "with each $(NAME) written out, these have over 1 MiB. Put long texts in files."
        )


def _checked_size(text: str, sizes: dict[str, int], path: FieldPath, of_name: int = 0) -> int:
    if "\0" in text:
        raise FieldError(path, "a process cannot be given the character \\0.")
    uses = Counter(name for name in re.findall(r"\$\(([^()]*)\)", text) if name in sizes)
    size = len(text.encode(errors="replace")) + sum(n * (sizes[name] - len(f"$({name})")) for name, n in uses.items())
    if of_name + size >= _MOST_BYTES:
        raise FieldError(path, f"with each $(NAME) written out this has {size} bytes, and Linux allows 128 KiB.")
    return size
