"""Turns JSON values into annotated Python values, checking them, and back."""

import dataclasses
import functools
import math
import reprlib
import types
from collections import abc
from enum import Enum
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from kubetrain.api.errors import FieldError, FieldPath, did_you_mean
from kubetrain.api.fields import About, about, camel_case, rules_of

T = TypeVar("T")

hints_of = functools.cache(get_type_hints)
_rules_of = functools.cache(rules_of)
_NO_LIMITS = About()


class _Field(NamedTuple):
    name: str
    limits: About
    is_required: bool


def _is_required(field: "dataclasses.Field[Any]") -> bool:
    """It calls no factory, which may be a user's."""
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


@functools.cache
def _fields_of(kind: type) -> dict[str, _Field]:
    """By their keys in JSON. It is worked out once, as a leader decodes a report of each pod in each round."""
    return {
        camel_case(field.name): _Field(field.name, about(field), _is_required(field))
        for field in dataclasses.fields(kind)
    }


def decode(kind: type[T], value: object, path: FieldPath = (), *, lenient: bool = False) -> T:
    """Check `value` against the annotation `kind`, and return it as that type.

    `lenient` passes over unknown fields: use it for what another release of kubetrain may have written.
    """
    decoded: T = _Decoder(lenient).value(kind, value, path, _NO_LIMITS)
    return decoded


def encode(value: object) -> Any:
    """The JSON form: camelCase keys, without the fields that are None or an empty list or map."""
    if value is None or type(value) in (int, float, str, bool):
        return value
    if dataclasses.is_dataclass(kind := type(value)):
        pairs = ((key, encode(getattr(value, field.name))) for key, field in _fields_of(kind).items())
        return {key: item for key, item in pairs if item is not None and item != [] and item != {}}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, abc.Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return value


def _expected(what: str, value: object, path: FieldPath) -> FieldError:
    return FieldError(path, f"expected {what}, got {reprlib.repr(value)}.")


def _number(kind: type, value: Any, path: FieldPath, limits: About) -> Any:
    what = "a whole number" if kind is int else "a number"
    if isinstance(value, bool):
        raise _expected(what, value, path)
    try:
        # Text counts: YAML 1.1 reads 1e-3 as text, and people quote numbers.
        is_whole = hasattr(value, "__index__") or (isinstance(value, str) and value.strip().lstrip("+-").isdigit())
        number = int(value) if is_whole else float(value)
        if math.isnan(number) or (kind is int and number != int(number)):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise _expected(what, value, path) from None
    if limits.minimum is not None and number < limits.minimum:
        raise _expected(f"{limits.minimum} or more", value, path)
    if limits.maximum is not None and number > limits.maximum:
        raise _expected(f"at most {limits.maximum}", value, path)
    return kind(number)


def _text(value: object, path: FieldPath, limits: About) -> str:
    if not isinstance(value, str):
        advice = " Put it in quotes." if isinstance(value, int | float) else ""
        raise FieldError(path, _expected("text", value, path).problem + advice)
    if limits.max_length is not None and len(value) > limits.max_length:
        raise _expected(f"at most {limits.max_length} characters", value, path)
    if limits.pattern and not limits.pattern.matches(value):
        raise FieldError(path, f"cannot use {reprlib.repr(value)}: {limits.pattern.advice}.")
    return value


def _flag(value: object, path: FieldPath) -> bool:
    if not isinstance(value, bool | str) or str(value).lower() not in ("true", "false"):
        raise _expected("true or false", value, path)
    return str(value).lower() == "true"


def _choice(choices: abc.Sequence[Any], value: object, path: FieldPath) -> Any:
    if value in choices:
        return choices[choices.index(value)]
    names = [str(encode(choice)) for choice in choices]
    for name, choice in zip(names, choices, strict=True):
        if name.lower() == str(value).lower():
            return choice
    raise FieldError(
        path, _expected("one of " + ", ".join(names), value, path).problem + did_you_mean(str(value), names)
    )


@dataclasses.dataclass(frozen=True)
class _Decoder:
    lenient: bool

    def value(self, kind: Any, value: Any, path: FieldPath, limits: About) -> Any:
        if kind in (int, float):
            return _number(kind, value, path, limits)
        if kind is bool:
            return _flag(value, path)
        if kind is str:
            return _text(value, path, limits)
        origin, arguments = (kind, ()) if type(kind) is type else (get_origin(kind) or kind, get_args(kind))
        if isinstance(origin, type) and dataclasses.is_dataclass(origin):
            return value if isinstance(value, origin) else self.record(origin, value, path)
        if origin in (Union, types.UnionType):
            return self.either(arguments, value, path, limits)
        if origin is Literal:
            return _choice(arguments, value, path)
        if origin in (list, tuple, abc.Sequence):
            return self.items(origin, arguments, value, path, limits)
        if origin in (dict, abc.Mapping):
            return self.entries(arguments or (Any, Any), value, path, limits)
        if kind is Path:
            return value if isinstance(value, Path) else Path(_text(value, path, limits))
        if isinstance(origin, type) and issubclass(origin, Enum):
            return _choice(list(origin), value, path)
        return value

    def either(self, kinds: tuple[Any, ...], value: object, path: FieldPath, limits: About) -> Any:
        if value is None and type(None) in kinds:
            return None
        if len(kinds) == 2 and kinds[1] is type(None):
            return self.value(kinds[0], value, path, limits)
        errors = []
        # The value's own type goes first, so that `int | str` leaves "5" as text.
        for kind in sorted((kind for kind in kinds if kind is not type(None)), key=lambda k: k is not type(value)):
            try:
                return self.value(kind, value, path, limits)
            except FieldError as error:
                errors.append(error)
        raise errors[0]

    def items(self, origin: type, kinds: tuple[Any, ...], value: object, path: FieldPath, limits: About) -> Any:
        if not isinstance(value, list | tuple):
            raise _expected("a list", value, path)
        self.check_count(value, path, limits)
        if origin is not tuple or not kinds or kinds[-1] is ...:
            kinds = (kinds[0] if kinds else Any,) * len(value)
        elif len(kinds) != len(value):
            raise _expected(f"a list of {len(kinds)} items", value, path)
        items = [self.value(kinds[index], item, (*path, index), limits) for index, item in enumerate(value)]
        return tuple(items) if origin is tuple else items

    def entries(self, kinds: tuple[Any, ...], value: object, path: FieldPath, limits: About) -> dict[Any, Any]:
        if not isinstance(value, abc.Mapping):
            raise _expected("a map of names to values", value, path)
        self.check_count(value, path, limits)
        return {
            self.value(kinds[0], key, path, limits): self.value(kinds[1], item, (*path, str(key)), limits)
            for key, item in value.items()
        }

    @staticmethod
    def check_count(value: abc.Sized, path: FieldPath, limits: About) -> None:
        if limits.min_items is not None and len(value) < limits.min_items:
            raise _expected(f"{limits.min_items} or more items", value, path)
        if limits.max_items is not None and len(value) > limits.max_items:
            raise _expected(f"at most {limits.max_items} items", value, path)

    def record(self, kind: type, value: object, path: FieldPath) -> Any:
        if not isinstance(value, abc.Mapping):
            raise _expected("a map of fields", value, path)
        fields, given = _fields_of(kind), {}
        for key, item in value.items():
            # Python callers write snake_case; job files must be spelt as the API server wants them.
            field = fields.get(key if path[:1] == ("spec",) and "params" not in path else camel_case(str(key)))
            if field is None and not self.lenient:
                hint = did_you_mean(camel_case(str(key)), fields) or f" The fields are: {', '.join(fields)}."
                raise FieldError((*path, str(key)), f"no such field.{hint}")
            if field is not None and item is not None:
                given[field.name] = self.value(hints_of(kind)[field.name], item, (*path, key), field.limits)
        for key, field in fields.items():
            if field.is_required and field.name not in given:
                raise FieldError(path, f"the field {key} is missing.")
        record = kind(**given)
        for rule in _rules_of(kind):
            if not rule.holds(record):
                raise FieldError(path, f"{rule.message}.")
        return record
