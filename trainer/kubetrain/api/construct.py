"""Finds the classes that a job names, and checks the job's options against their annotations."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError, FieldPath, did_you_mean
from kubetrain.api.fields import camel_case

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BARE_FLAG = " kubectl reads a bare y, n, on or off as true or false: put the name in quotes."


def load(reference: str, path: FieldPath) -> Any:
    """Import `module:Name`. `path` is the field that named it."""
    module_name, _, attributes = reference.partition(":")
    try:
        found = importlib.import_module(module_name)
    except Exception as error:
        raise FieldError(path, f'cannot import "{module_name}": {type(error).__name__}: {error}') from error
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            raise FieldError(path, f'"{module_name}" has no "{attribute}".{did_you_mean(attribute, dir(found))}')
        found = getattr(found, attribute)
    return found


def check_arguments(
    factory: Callable[..., Any], given: Mapping[str, Any], path: FieldPath, preset: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Keyword arguments for `factory`: `given`, turned into the annotated types, over `preset`. camelCase is fine."""
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    parameters = list(inspect.signature(function).parameters.values())[isinstance(factory, type) :]
    named = {parameter.name: parameter for parameter in parameters if parameter.kind in _NAMED}
    # The constructors of object and of nn.Module declare **kwargs only to refuse them.
    author = next((base.__name__ for base in getattr(factory, "__mro__", ()) if "__init__" in vars(base)), None)
    is_bare = author in ("object", "Module")
    takes_any = not is_bare and any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters)
    spellings = {camel_case(name): parameter for name, parameter in named.items()} | named
    owner = getattr(factory, "__name__", repr(factory))
    arguments: dict[str, Any] = {}
    for key, value in given.items():
        if parameter := spellings.get(key):
            if parameter.name in arguments:
                raise FieldError((*path, key), f"{parameter.name} is given twice.")
            arguments[parameter.name] = _checked(function, parameter, value, (*path, key))
        elif takes_any:
            arguments[key] = value
        else:
            takes = f"It takes: {', '.join(named)}." if named else "It takes none."
            hint = _BARE_FLAG if key in ("true", "false") else did_you_mean(key, named)
            raise FieldError((*path, key), f"{owner} has no such parameter.{hint} {takes}")
    arguments = {**(preset or {}), **arguments}
    for name, parameter in named.items():
        if name not in arguments and parameter.default is parameter.empty:
            raise FieldError(path, f"{owner} needs the parameter {name}.")
    return arguments


def _checked(function: Any, parameter: inspect.Parameter, value: object, path: FieldPath) -> object:
    kind = parameter.annotation
    if value is None and parameter.default is None:
        return None
    if kind is parameter.empty:
        # With no annotation, only mend what YAML does to numbers such as 1e-3.
        is_number_as_text = isinstance(value, str) and type(parameter.default) is float
        return decode(float, value, path) if is_number_as_text else value
    if isinstance(kind, str):
        try:
            kind = eval(kind, vars(sys.modules[function.__module__]))
        except Exception:
            return value  # It names something imported only for type checkers.
    return decode(kind, value, path)
