"""Splits a state into JSON and tensors, and joins them again, with no pickle anywhere."""

import base64
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy
import torch
from torch import Tensor

from kubetrain.api.errors import MisconfigurationException
from kubetrain.state.shards import is_distributed

SHARDED, ON_DEVICE = "sharded", "device"
_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def split(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """The state's JSON, and its tensors by the keys that the JSON refers to. A shared tensor is kept once."""
    tensors: dict[str, Tensor] = {}
    keys: dict[int, str] = {}

    def refer(tensor: Tensor, path: str) -> str:
        if id(tensor) not in keys:
            while path in tensors:
                path += "'"
            keys[id(tensor)], tensors[path] = path, tensor
        return keys[id(tensor)]

    def walk(value: Any, path: str) -> Any:
        if isinstance(value, numpy.ndarray | numpy.generic):
            return _numpy_to_json(value, path, refer)
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"$float": repr(value)}
        if isinstance(value, Tensor):
            if value.is_sparse:
                return {"$sparse": refer(value.to_dense(), path)}
            place = SHARDED if is_distributed(value) else None if value.is_cpu else ON_DEVICE
            return {"$tensor": refer(value, path)} | ({"place": place} if place else {})
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, Mapping):
            items = {key: walk(item, f"{path}/{key}".removeprefix("/")) for key, item in value.items()}
            if not isinstance(value, Counter) and all(isinstance(key, str) and key[:1] != "$" for key in items):
                return items
            pairs = [[walk(key, path), item] for key, item in items.items()]
            return {"$counter" if isinstance(value, Counter) else "$dict": pairs}
        if isinstance(value, list | tuple | set | frozenset | deque):
            listed = [walk(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"$deque": [listed, value.maxlen]}
            return next(({tag: listed} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), listed)
        raise _cannot_save(type(value).__name__, path)

    return walk(state, ""), tensors


def _cannot_save(what: str, path: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"A checkpoint cannot hold the {what} at {path}. "
        "A state_dict() may hold tensors, arrays, numbers and text, in lists, tuples, sets and dicts."
    )


def _numpy_to_json(value: Any, path: str, refer: Callable[[Tensor, str], str]) -> Any:
    if value.dtype.kind in "OV":
        raise _cannot_save(f"NumPy array of {value.dtype}", path)
    raw = torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy())
    shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
    return {"$numpy": [refer(raw, path), value.dtype.str, shape]}


def join(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(tree, list):
        return [join(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tag = next(iter(tree), "")
    if not tag.startswith("$"):
        return {key: join(item, tensors) for key, item in tree.items()}
    content = join(tree[tag], tensors)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    readers: dict[str, Callable[[], Any]] = {
        "$tensor": lambda: tensors[content],
        "$sparse": lambda: tensors[content].to_sparse(1),
        "$float": lambda: float(content),
        "$bytes": lambda: base64.b64decode(content),
        "$dict": lambda: dict(content),
        "$counter": lambda: Counter(dict(content)),
        "$deque": lambda: deque(*content),
        "$numpy": lambda: _numpy_from(tensors[content[0]], *content[1:]),
    }
    return readers[tag]()


def _numpy_from(raw: Tensor, dtype: str, shape: list[int] | None) -> Any:
    array = raw.numpy().view(dtype)
    return array[0] if shape is None else array.reshape(shape)


def key_of(node: Any) -> str | None:
    """The key of the tensor that a piece of the JSON stands for, if it stands for one."""
    return node.get("$tensor") if isinstance(node, dict) else None


def references(tree: Any) -> Iterator[tuple[str, str | None]]:
    """The keys of the tensors in this JSON, each with where it was if not plainly on the host."""
    if isinstance(tree, dict) and (key := tree.get("$tensor") or tree.get("$sparse") or tree.get("$numpy", [""])[0]):
        yield key, tree.get("place")
    elif isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from references(item)


def merged(trees: Sequence[Any]) -> Any:
    """One JSON with the names that any of these have, as keys or in `params`. Otherwise the first counts."""
    first = trees[0]
    if len(trees) == 1 or not isinstance(first, dict | list) or any(type(each) is not type(first) for each in trees):
        return first
    if isinstance(first, list):
        return [merged(items) for items in zip(*trees, strict=True)] if len(set(map(len, trees))) == 1 else first
    if any(name.startswith("$") for each in trees for name in each):
        return first
    found = {name: [each[name] for each in trees if name in each] for name in dict.fromkeys(chain(*trees))}
    return {
        name: list(dict.fromkeys(chain(*values))) if name == "params" and type(values[0]) is list else merged(values)
        for name, values in found.items()
    }
