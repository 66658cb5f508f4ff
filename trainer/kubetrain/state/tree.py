"""The JSON half of a state: what it refers to, and how it is joined with its tensors. `splitting` makes it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from kubetrain.api.errors import MisconfigurationException
from kubetrain.state.forms import READERS, array_from
from kubetrain.state.strides import view_from, with_strides
from kubetrain.state.tensor_forms import TENSOR_READERS, cuts_for_shards, shards_from

SHARDED, ON_DEVICE = "sharded", "device"
_READERS = READERS | TENSOR_READERS | {"$view": view_from}


class Reference(NamedTuple):
    """To one of the tensors, with how it lay in memory."""

    key: str
    place: str | None = None
    """None on the host."""
    strides: list[int] | None = None
    cuts: list[int | None] | None = None


def join(tree: Any, tensors: Mapping[str, Tensor], *, as_given: Collection[str] = ()) -> Any:
    """Each tensor gets the strides that it had, but for those `as_given`."""
    made: dict[str | int, Any] = {}

    def tensor_for(node: dict[str, Any], is_part_of_shard: bool) -> Tensor:
        if (key := node["$tensor"]) not in made:
            tensor: Any = tensors[key]
            if is_part_of_shard:
                tensor = tensor.to_local()[0]
            made[key] = with_strides(tensor, node["strides"]) if "strides" in node and key not in as_given else tensor
        return made[key]  # type: ignore[no-any-return]

    def walk(node: Any, is_part_of_shard: bool = False) -> Any:
        if isinstance(node, list):
            return [walk(item, is_part_of_shard) for item in node]
        if not isinstance(node, dict):
            return node
        if not (tag := next(iter(node), "")).startswith("$"):
            return {key: walk(item, is_part_of_shard) for key, item in node.items()}
        content = node[tag]
        if tag == "$tensor":
            return tensor_for(node, is_part_of_shard)
        if tag == "$shared":
            if content[0] not in made:
                made[content[0]] = walk(content[1], is_part_of_shard)
            return made[content[0]]
        if tag == "$shards":
            mesh = getattr(tensors[next(references(content)).key], "device_mesh", None)
            cuts = cuts_for_shards(content, mesh)
            return shards_from(walk(content, True), mesh, cuts)
        if tag == "$numpy":
            return array_from(tensors[content[0]], *content[1:])
        if tag == "$sparse":  # Format 1 stored it dense.
            return tensors[content].to_sparse(1)
        if tag not in _READERS:
            raise MisconfigurationException(
                f"The stored state has a {tag}, which is new to this kubetrain. Upgrade it."
            )
        return _READERS[tag](walk(content, is_part_of_shard))

    return walk(tree)


def key_of(node: Any) -> str | None:
    """The key of the dense tensor that a piece of the JSON stands for, if it stands for one."""
    return node.get("$tensor") if isinstance(node, dict) else None


def nodes_in(tree: Any) -> Iterator[dict[str, Any]]:
    """The objects of this JSON, each before those within it."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list) and not key_of(tree):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from nodes_in(item)


def references(tree: Any) -> Iterator[Reference]:
    for node in nodes_in(tree):
        if key := node.get("$tensor") or node.get("$sparse") or node.get("$numpy", [""])[0]:
            yield Reference(key, node.get("place"), node.get("strides"), node.get("cuts"))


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
