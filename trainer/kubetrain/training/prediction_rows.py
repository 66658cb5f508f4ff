"""What `predict` may return, and how the results of micro-batches are joined.

A result has a row for each sample: it is a tensor or an array, or a list of any values. A dict or a tuple holds several
such results, or None.
"""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy
import torch
from torch import Tensor

from kubetrain.api.errors import MisconfigurationException
from kubetrain.distributed.world import World
from kubetrain.state.shards import is_distributed

_RESULT = "result"
_CONTAINERS = (Tensor, numpy.ndarray, Mapping, list, tuple, type(None))


class GatheredRows:
    """Keeps a rank's rows until the end, when all ranks get those of all."""

    is_full = False

    def __init__(self, world: World) -> None:
        self._world, self._outline = world, Outline()
        self._rows: list[tuple[int, Any]] = []

    def add(self, first: int, count: int, rows: Any) -> None:
        self._outline.check(rows)
        self._rows.append((first, rows))

    def flush(self, end: int) -> None:
        """Nothing leaves a rank before the end."""

    def finish(self, samples: int) -> Any:
        if self._world.size == 1:
            return joined(self._rows)
        # A class from a notebook's cell is known only to cloudpickle.
        return joined(each for own in self._world.gather(cloudpickle.dumps(self._rows)) for each in pickle.loads(own))


class Outline:
    """Refuses rows that cannot be joined to the first ones, as they come and not after hours."""

    def __init__(self) -> None:
        self._first: dict[str, str] | None = None

    def check(self, rows: Any) -> None:
        found = dict(_kinds_in(rows, _RESULT))
        first = self._first = self._first or found
        if where := next((each for each in first | found if first.get(each) != found.get(each)), None):
            raise MisconfigurationException(
                f"predict() must return the same kind of result for each micro-batch, but {where} is "
                f"{first.get(where, 'missing')} in one and {found.get(where, 'missing')} in another. For rows of "
                "different lengths, return a list with an item for each sample."
            )


def rows_on_host(result: Any, count: int) -> Any:
    """A copy that holds no memory of a device, or of a larger tensor."""
    if result is None:
        raise MisconfigurationException("predict() returned None. Return a row or an item for each sample.")
    return _rows_in(result, count, _RESULT)


def joined(by_first_sample: Iterable[tuple[int, Any]]) -> Any:
    results, outline = [rows for _, rows in sorted(by_first_sample, key=lambda each: each[0])], Outline()
    for rows in results:
        outline.check(rows)
    return _joined(results)


def _rows_in(result: Any, count: int, where: str) -> Any:
    if result is None:
        return None
    if isinstance(result, Mapping):
        return {key: _rows_in(each, count, f"{where}[{key!r}]") for key, each in result.items()}
    if isinstance(result, tuple):
        # `default_collate` makes a tuple of the samples' texts, which is then an item for each.
        if hasattr(result, "_fields") or any(isinstance(each, _CONTAINERS) for each in result):
            return _like(result, [_rows_in(each, count, f"{where}[{index}]") for index, each in enumerate(result)])
        result = list(result)
    if isinstance(result, numpy.ndarray):
        result = torch.from_numpy(result.copy()) if result.dtype.kind in "biufc" else result.tolist()
    if isinstance(result, Tensor) and result.shape[:1] == (count,):
        return _on_host(result)
    if isinstance(result, list) and len(result) == count:
        return _on_host(result)
    if isinstance(result, Tensor):
        found = f"a tensor of shape {tuple(result.shape)}"
    elif isinstance(result, list):
        found = f"a list of {len(result)}. Several results go in a tuple or a dict"
    else:
        found = f"of type {type(result).__name__}"
    raise MisconfigurationException(
        f"predict() must return a tensor with a row, or a list with an item, for each of a micro-batch's {count} "
        f"sample(s), but {where} is {found}."
    )


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        whole = (value.full_tensor() if is_distributed(value) else value).detach().to_dense()  # type: ignore[attr-defined]
        return torch.empty(whole.shape, dtype=whole.dtype, device="cpu").copy_(whole)
    if isinstance(value, Mapping):
        return {key: _on_host(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_on_host(each) for each in value]
    return _like(value, [_on_host(each) for each in value]) if isinstance(value, tuple) else value


def _kinds_in(rows: Any, where: str) -> Iterator[tuple[str, str]]:
    if isinstance(rows, dict | tuple):
        yield where, "a dict" if isinstance(rows, dict) else "a tuple"
        for key, each in rows.items() if isinstance(rows, dict) else enumerate(rows):
            yield from _kinds_in(each, f"{where}[{key!r}]")
    elif isinstance(rows, Tensor):
        yield where, f"{rows.dtype} with rows of shape {tuple(rows.shape[1:])}"
    else:
        yield where, "None" if rows is None else "a list"


def _joined(results: Sequence[Any]) -> Any:
    first = results[0]
    if isinstance(first, dict):
        return {key: _joined([each[key] for each in results]) for key in first}
    if isinstance(first, tuple):
        return _like(first, [_joined(each) for each in zip(*results, strict=True)])
    if isinstance(first, Tensor):
        return torch.cat(list(results))
    return None if first is None else [item for each in results for item in each]


def _like(original: Any, items: list[Any]) -> Any:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)
