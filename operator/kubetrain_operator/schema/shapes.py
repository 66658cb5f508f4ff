"""Turns an annotated dataclass into an OpenAPI schema, of the structural kind that a CRD takes."""

import dataclasses
import json
import types
from collections.abc import Iterator
from enum import Enum
from typing import Any, Literal, Union, get_args, get_origin

from kubetrain.api.codec import encode, hints_of
from kubetrain.api.fields import About, about, camel_case, default_of, rules_of

Schema = dict[str, Any]
VALIDATIONS = "x-kubernetes-validations"
_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: Any  # Without `| None`.
    about: About
    default: Any


def fields_of(record: Any, *, only: type | None = None) -> Iterator[Field]:
    for field in dataclasses.fields(only or record):
        yield Field(
            camel_case(field.name), _without_none(hints_of(record)[field.name]), about(field), default_of(field)
        )


def _without_none(kind: Any) -> Any:
    if get_origin(kind) not in (Union, types.UnionType):
        return kind
    others = [option for option in get_args(kind) if option is not type(None)]
    return others[0] if len(others) == 1 else kind


def choices_of(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [encode(member) for member in kind] if isinstance(kind, type) and issubclass(kind, Enum) else []


def schema_of(kind: Any, limits: About, *, checked: bool) -> Schema:
    """`checked` is for what users write. Status gets no limits, since a refused write would strand the job."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _record(kind, checked)
    if choices := choices_of(kind):
        return _choice(choices, checked)
    if origin is dict:
        values = (
            _ANYTHING
            if arguments[1] is Any
            else {"additionalProperties": schema_of(arguments[1], limits, checked=checked)}
        )
        return _limited({"type": "object", **values}, checked, maxProperties=limits.max_items)
    if origin is list:
        items = schema_of(arguments[0], dataclasses.replace(limits, min_items=None, max_items=None), checked=checked)
        return _limited(
            {"type": "array", "items": items}, checked, minItems=limits.min_items, maxItems=limits.max_items
        )
    if kind not in _SCALARS:
        return dict(_ANYTHING)  # The decoder checks it, and the job fails with its words.
    schema = _limited(
        {"type": _SCALARS[kind]}, checked, minimum=limits.minimum, maximum=limits.maximum, maxLength=limits.max_length
    )
    if checked and limits.pattern:
        # In CEL and not as `pattern`, whose refusal would show the expression and not what to write.
        whole = json.dumps(f"^(?:{limits.pattern.expression})$")
        schema[VALIDATIONS] = [{"rule": f"self.matches({whole})", "message": limits.pattern.advice}]
    return schema


def _limited(schema: Schema, checked: bool, **limits: float | None) -> Schema:
    return {**schema, **{key: value for key, value in limits.items() if checked and value is not None}}


def _choice(choices: list[Any], checked: bool) -> Schema:
    if not all(isinstance(choice, str) for choice in choices):
        return dict(_ANYTHING)
    if not checked:
        return {"type": "string", "enum": choices}
    rule = f"self.lowerAscii() in {json.dumps([choice.lower() for choice in choices])}"
    return {
        "type": "string",
        "maxLength": 64,
        VALIDATIONS: [{"rule": rule, "message": f"write one of {', '.join(choices)}"}],
    }


def _record(kind: Any, checked: bool) -> Schema:
    fields = list(fields_of(kind))
    properties = {
        field.name: {"description": field.about.description, **schema_of(field.kind, field.about, checked=checked)}
        for field in fields
    }
    schema: Schema = {"type": "object", "properties": properties}
    if required := [field.name for field in fields if field.default is dataclasses.MISSING]:
        schema["required"] = required
    if rules := rules_of(kind):
        schema[VALIDATIONS] = [{"rule": rule.cel, "message": rule.message} for rule in rules]
    return schema
