"""Turns command-line words and loose Python values into the values that a parameter's annotation asks for."""

import collections.abc
import enum
import inspect
import json
import os
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tilewright.core.named_axes import AxisName, NamedValues, split_named
from tilewright.core.redaction import HIDDEN, is_secret, register_secret

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_SEQUENCES = (tuple, list, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)
_UNANNOTATED = (inspect.Parameter.empty, Any, object)


class Secret(str):
    """Annotates a task's text parameter that is never shown or stored, and is no part of the job's identity.

    Nor is a file that it names, so it can be rotated. Give it as a parameter, since a default is part of the code.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return HIDDEN


def conceal_secrets(value: Any, name: str = "") -> None:
    """Registers for redaction each `Secret` within a value, and each text that goes by a secret's name."""
    if isinstance(value, Secret) or is_secret(name, value):
        register_secret(name, str(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            conceal_secrets(item, str(key))
    elif isinstance(value, tuple | list):
        for item in value:
            conceal_secrets(item, name)


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters of a function or class, with postponed annotations evaluated where they can be.

    One without an annotation gets the type of its default, if that is a Path or a bool.
    """
    parameters = dict(inspect.signature(function).parameters)
    owner = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    scope = {"Path": Path, **getattr(owner, "__globals__", {})}
    for name, parameter in parameters.items():
        annotation = parameter.annotation
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, scope)
            except Exception:  # Such as a name imported for type checkers only.
                annotation = parameter.empty
        if annotation in _UNANNOTATED and isinstance(parameter.default, Path | bool):
            annotation = Path if isinstance(parameter.default, Path) else bool
        parameters[name] = parameter.replace(annotation=annotation)
    return parameters


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    """The types that an annotation allows, with unions, aliases and `Annotated` taken apart."""
    origin = typing.get_origin(annotation)
    alias = origin or annotation
    if type(alias).__name__ == "TypeAliasType":  # As NumPy's NDArray is, from 2.5 on.
        return _alternatives(alias.__value__)
    if origin is typing.Annotated:
        return _alternatives(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return tuple(alternative for part in typing.get_args(annotation) for alternative in _alternatives(part))
    return (annotation,)


def parse(text: str, annotation: Any) -> Any:
    """The value of a word from the command line. Raises ValueError if it has none of the right type."""
    alternatives = _alternatives(annotation)
    if type(None) in alternatives and text.lower() == "none":
        return None
    for alternative in sorted(alternatives, key=lambda alternative: alternative is str):  # Text last: it always fits.
        try:
            return _parse_as(text, alternative)
        except (ValueError, TypeError, KeyError, SyntaxError):
            continue
    takes_names = any((typing.get_origin(each) or each) in _MAPPINGS for each in alternatives)
    if "," in text and not takes_names:  # Several values of the annotated type, such as one for each axis.
        return tuple(parse(item, annotation) for item in _split_items(text))
    raise ValueError(f"expected {describe_annotation(annotation)}")


def _split_items(text: str) -> list[str]:
    """The items of a comma-separated list, which may be in brackets and end with a comma."""
    return [item.strip() for item in text.strip("()[]").removesuffix(",").split(",")]


def _has_fixed_length(annotation: Any) -> bool:
    """Whether an annotation is a tuple with a type for each item, such as `tuple[int, int]`."""
    arguments = typing.get_args(annotation)
    return typing.get_origin(annotation) is tuple and bool(arguments) and ... not in arguments


def _parse_as(text: str, annotation: Any) -> Any:
    """Parses a word as one type that is no union. Raises if the word does not fit it."""
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return {str(choice): choice for choice in arguments}[text]
    if origin is np.ndarray:
        if text.endswith(".npy"):
            return np.load(os.path.expanduser(text))
        return np.array(json.loads(text) if text.startswith("[") else _split_items(text), np.float64)
    if origin in _SEQUENCES:
        items = _split_items(text)
        if _has_fixed_length(annotation):
            item_types = arguments
        else:
            common_type = arguments[0] if arguments else Any
            item_types = (common_type,) * len(items)
        values = [parse(item, item_type) for item, item_type in zip(items, item_types, strict=True)]
        return values if origin is list else tuple(values)
    if origin in _MAPPINGS:
        return _parse_named(text, *(arguments or (str, Any)))
    if annotation is bool:
        return _BOOLEANS[text.lower()]
    if annotation in (int, float, complex, str, Secret, Path) or origin is np.dtype:
        return origin(text)
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        by_value = {str(member.value): member for member in annotation}
        by_name = dict(annotation.__members__)
        return (by_value | by_name)[text]
    if annotation is type(None):
        raise ValueError(text)
    return _parse_untyped(text)


def _parse_named(text: str, name_type: Any, value_type: Any) -> dict[Any, Any]:
    """Parses a word such as z:1,y:2 as a dict."""
    named = NamedValues.of((name, parse(word, value_type)) for name, word in map(split_named, _split_items(text)))
    if named.repeated and name_type == AxisName:
        return named  # The step refuses it, with the names of the array's axes.
    if named.repeated:
        raise ValueError(text)
    return {parse(name, name_type): value for name, value in named.items()}


def _parse_untyped(text: str) -> Any:
    """Parses a word as what it looks like: a tuple, a number, a bool, None, or else text."""
    if "," in text:
        return tuple(map(_parse_untyped, _split_items(text)))
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def coerce(value: Any, annotation: Any) -> Any:
    """Makes a Python value what the same word would parse to, so that both name the same job."""
    alternatives = _alternatives(annotation)
    if isinstance(value, str | os.PathLike) and Path in alternatives and str not in alternatives:
        return Path(value)
    if isinstance(value, str) and Secret in alternatives:
        return Secret(value)
    if type(value) is int and float in alternatives and int not in alternatives:
        return float(value)
    if type(value) in (tuple, list):
        sequences = [option for option in alternatives if typing.get_origin(option) in _SEQUENCES]
        item_types = {item for sequence in sequences for item in typing.get_args(sequence) if item is not ...}
        if len(item_types) < 2:  # Otherwise it is unclear which type an item should have.
            item_type = item_types.pop() if item_types else annotation
            return type(value)(coerce(item, item_type) for item in value)
    return value


def describe_annotation(annotation: Any) -> str:
    """Says in words what may be typed for a parameter with this annotation."""
    return " or ".join(dict.fromkeys(map(_describe_alternative, _alternatives(annotation))))


def _describe_alternative(annotation: Any) -> str:
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return "one of " + ", ".join(annotation.__members__)
    if origin in _SEQUENCES:
        count = f"{len(arguments)} values" if _has_fixed_length(annotation) else "several"
        return f"{count} separated by commas"
    if origin in _MAPPINGS:
        return "values by name as in y:2,x:3" if AxisName in arguments else "NAME:VALUE pairs separated by commas"
    words = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
        Secret: "secret text",
        Path: "a path",
        Callable: "in Python a callable",
        type(None): "none",
        np.dtype: "a dtype such as uint8",
        np.ndarray: "numbers separated by commas, nested [[lists]] or a .npy file",
    }
    return words.get(origin, "any value")


def map_instances(value: Any, cls: type, function: Callable[[Any], Any]) -> Any:
    """`value` with each instance of `cls` replaced by `function(instance)`, within tuples, lists and dicts too."""
    if isinstance(value, cls):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_instances(item, cls, function) for item in value)
    if type(value) is dict:
        return {key: map_instances(item, cls, function) for key, item in value.items()}
    return value
