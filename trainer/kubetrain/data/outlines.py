"""A few numbers that stand for some samples, by which the ranks find out whether they have the same ones."""

import array
import dataclasses
import math
import os
import re
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy
from torch import Tensor

from kubetrain.data.transfer import is_plain_tensor

_MOST_SEARCHED = 1000
_MOST_ELEMENTS = 64
_MOST_ITEMS = 16
_MOST_LEVELS = 4
_LONGEST_FILE_PATH = 4096
_FILE_PATH = re.compile(r"/.*|[^\s<>]+")


class Leaf(NamedTuple):
    """One part of a sample."""

    exact: object
    floats: tuple[float, ...] = ()
    tolerance: float = 1e-4
    """Of the largest of the floats. Another processor may round the same sample otherwise."""
    kind: Literal["text", "array", "other"] = "other"

    def is_like(self, other: "Leaf") -> bool:
        if (self.exact, len(self.floats)) != (other.exact, len(other.floats)):
            return False
        largest = max((abs(each) for each in self.floats if math.isfinite(each)), default=0.0)
        return numpy.allclose(self.floats, other.floats, rtol=0, atol=self.tolerance * largest, equal_nan=True)


Outline = dict[str, Leaf]
"""By each part's path, such as `sample['image']`."""


def outline_of(parts: Mapping[str, Any]) -> Outline:
    """Its cost hardly depends on their size, and it reads no device."""
    return {path: leaf for name, part in parts.items() for path, leaf in _leaves(name, part, _MOST_LEVELS)}


def digest_of(outline: Outline, without: Collection[str] = ()) -> int:
    """Outlines with different digests can still be alike, within their tolerance."""
    return sum(
        zlib.crc32(array.array("d", leaf.floats), zlib.crc32(repr((path, leaf.exact)).encode()))
        for path, leaf in outline.items()
        if path not in without
    )


def unlike(one: Outline, other: Outline) -> list[str]:
    """The paths that both have, and at which they differ."""
    return [path for path, leaf in one.items() if not leaf.is_like(other.get(path, leaf))]


def side_texts(outline: Outline) -> set[str]:
    """The paths of text in a sample that also has a tensor or an array. Such text may only say where it came from."""
    with_arrays = {path.partition("[")[0] for path, leaf in outline.items() if leaf.kind == "array"}
    return {path for path, leaf in outline.items() if leaf.kind == "text" and path.partition("[")[0] in with_arrays}


def _leaves(path: str, value: Any, levels: int) -> Iterator[tuple[str, Leaf]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if levels and isinstance(value, Mapping):
        keys = sorted(key for key in value if isinstance(key, str))
    elif levels and isinstance(value, list | tuple):
        keys = range(len(value))  # type: ignore[assignment]
    else:
        yield path, _leaf(value)
        return
    yield path, Leaf(len(value))
    for key in keys[:: _step(len(keys), _MOST_ITEMS)]:
        yield from _leaves(f"{path}[{key!r}]", value[key], levels - 1)


def _leaf(value: Any) -> Leaf:
    """What has no form that is the same in every process counts by its type alone."""
    if isinstance(value, float):
        return Leaf("float", (float(value),))
    if isinstance(value, str | os.PathLike):
        return _leaf(_without_folder(value).encode(errors="replace"))._replace(kind="text")
    if isinstance(value, bytes):
        return Leaf(zlib.crc32(value[:: _step(len(value), 2**14)]))
    if isinstance(value, Tensor) and is_plain_tensor(value) and value.is_cpu and not value.is_quantized:
        elements = value.detach().reshape(-1)[:: _step(value.numel(), _MOST_ELEMENTS)].tolist()
    elif isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufSU":
        elements = numpy.asarray(value).flat[:: _step(value.size, _MOST_ELEMENTS)].tolist()
    else:
        return Leaf(value if isinstance(value, int) else type(value).__name__)
    if elements and isinstance(elements[0], str):  # The type's width would count the folders too.
        return Leaf((value.shape, [_without_folder(each) for each in elements]), kind="text")
    form = f"{value.dtype} {tuple(value.shape)}"
    leaf = (
        Leaf(form, tuple(elements), 2e-2 if "float16" in form else 1e-4) if "float" in form else Leaf((form, elements))
    )
    return leaf if isinstance(value, numpy.generic) else leaf._replace(kind="array")


def _without_folder(value: str | os.PathLike[Any]) -> str:
    """Each process may have its own copy of a file. Prose or markup that holds a slash stays whole."""
    text = os.fsdecode(value)
    is_file_path = not isinstance(value, str) or (len(text) <= _LONGEST_FILE_PATH and _FILE_PATH.fullmatch(text))
    return text.rstrip("/").rpartition("/")[2] if is_file_path else text


def _step(size: int, most: int) -> int:
    """Odd, so that it does not stay in one column of an image."""
    return max(math.ceil(size / most), 1) | 1


def objects_in(root: Any) -> Iterator[Any]:
    """The nearest first. A long list holds samples, and is not searched."""
    pending = deque([root])
    for _ in range(_MOST_SEARCHED):
        if not pending:
            return
        yield (each := pending.popleft())
        if type(each) in (list, tuple, dict) and len(each) <= 64:
            pending += each.values() if type(each) is dict else each
        elif not isinstance(each, type | ModuleType):
            pending += getattr(each, "__dict__", {}).values()
