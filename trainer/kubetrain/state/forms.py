"""Takes apart the values that JSON lacks, and puts them together again. A form is a tag and a simpler content."""

import base64
import dataclasses
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy
import torch

from kubetrain.state.classes import UnknownClass, attributes_of, class_named, name_of, set_attributes

Form = tuple[str, Any]

_COLLECTIONS: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset", torch.Size: "$size"}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_BASES: list[Any] = [
    OrderedDict,
    Counter,
    defaultdict,
    dict,
    deque,
    list,
    set,
    tuple,
    frozenset,
    str,
    bytes,
    float,
    int,
]
_OWN_GPU = "cuda:own"
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str, deque, Counter, OrderedDict)}


class Pairs(list[tuple[Any, Any]]):
    """The items of a mapping, whose keys need not be text."""


def forms_of(value: Any) -> Iterator[Form]:
    """The exact form first. A container of a class of its own can also go as a plain one, with the empty tag."""
    kind = type(value)
    if kind in _COLLECTIONS:
        yield _COLLECTIONS[kind], list(value)
    elif kind is dict or kind is Counter or (kind is OrderedDict and not vars(value)):
        yield {dict: "$dict", Counter: "$counter", OrderedDict: "$ordered"}[kind], Pairs(value.items())
    elif kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
        yield "$defaultdict", {"factory": value.default_factory and value.default_factory.__name__, "value": {**value}}
    elif kind is deque:
        yield "$deque", [list(value), value.maxlen]
    elif kind is float and not math.isfinite(value):
        yield "$float", repr(value)
    elif kind is complex:
        yield "$complex", [value.real, value.imag]
    elif kind is bytes or kind is bytearray:
        yield f"${kind.__name__}", base64.b64encode(value).decode()
    elif kind is range:
        yield "$range", [value.start, value.stop, value.step]
    elif kind is torch.device:
        is_own = value.type == "cuda" and torch.cuda.is_initialized() and value.index == torch.cuda.current_device()
        yield "$device", _OWN_GPU if is_own else str(value)
    elif kind in _CONSTANTS:
        yield "$torch", str(value).removeprefix("torch.")
    elif isinstance(value, Enum):
        yield "$enum", {"class": name_of(kind), "value": value.value}
    else:
        yield from _forms_of_object(value)


def _forms_of_object(value: Any) -> Iterator[Form]:
    base = next((each for each in _BASES if isinstance(value, each)), None)
    plain = None if base is None else _as_plain(value, base)
    if base not in (None, defaultdict, deque) or (base is None and dataclasses.is_dataclass(type(value))):
        yield "$object", {"class": name_of(type(value)), "value": plain, "attributes": attributes_of(value)}
    if base is not None or isinstance(value, Mapping):
        yield "", dict(value) if base is None else plain


def _as_plain(value: Any, base: Any) -> Any:
    if issubclass(base, dict):
        return dict(value.items())
    if base is deque:
        return deque(value, value.maxlen)
    return str.__str__(value) if base is str else base(value)


def _object_from(content: dict[str, Any]) -> Any:
    plain = content["value"]
    if plain is None:
        if not hasattr(kind := class_named(content["class"], object), "__dataclass_fields__"):
            raise UnknownClass(content["class"])
        value = object.__new__(kind)
    else:
        try:
            value = _filled(class_named(content["class"], type(plain)), plain)
        except (UnknownClass, TypeError):  # The class is gone, or only C can build it. Its items are still of use.
            return plain
    set_attributes(value, content["attributes"])
    return value


def _filled(kind: Any, plain: Any) -> Any:
    base: Any = OrderedDict if issubclass(kind, OrderedDict) else type(plain)
    value = base.__new__(kind, plain)
    if isinstance(plain, dict):
        for key, item in plain.items():
            base.__setitem__(value, key, item)
    elif isinstance(plain, list | set):
        base.__init__(value, plain)
    return value


def _device_named(name: str) -> torch.device:
    if name == _OWN_GPU:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return torch.device(name)


def _constant_named(name: str) -> Any:
    if not isinstance(constant := vars(torch).get(name), _CONSTANTS):
        raise UnknownClass(f"torch.{name}")
    return constant


READERS: dict[str, Callable[[Any], Any]] = {tag: kind for kind, tag in _COLLECTIONS.items()} | {
    "$dict": dict,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$ordered": OrderedDict,
    "$defaultdict": lambda content: defaultdict(_FACTORIES.get(content["factory"]), content["value"]),
    "$deque": lambda content: deque(*content),
    "$float": float,
    "$complex": lambda content: complex(*content),
    "$bytes": base64.b64decode,
    "$bytearray": lambda text: bytearray(base64.b64decode(text)),
    "$range": lambda content: range(*content),
    "$device": _device_named,
    "$torch": _constant_named,
    "$enum": lambda content: class_named(content["class"], Enum)(content["value"]),
    "$object": _object_from,
}


def is_plain_array(value: Any) -> bool:
    """A subclass has more than its elements, such as a mask."""
    is_plain = isinstance(value, numpy.generic) or type(value) in (numpy.ndarray, numpy.memmap)
    return is_plain and value.dtype.kind not in "OVT"


def array_apart(array: Any) -> tuple[torch.Tensor, list[Any]]:
    """Its bytes, and the other arguments of `array_from`."""
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    raw = torch.from_numpy(numpy.frombuffer(array.tobytes("F" if is_fortran else "C"), numpy.uint8).copy())
    return raw, [array.dtype.str, list(array.shape) if isinstance(array, numpy.ndarray) else None, *"F" * is_fortran]


def array_from(raw: torch.Tensor, dtype: str, shape: list[int] | None, order: Any = "C") -> Any:
    array: Any = numpy.ndarray(shape or (), dtype, raw.numpy(), order=order)
    return array[()] if shape is None else array
