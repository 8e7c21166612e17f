"""Turns typed words and loose Python values into the values that a parameter's annotation asks for."""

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

from tilewright.core.redaction import HIDDEN, conceal, is_secret

_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_SEQUENCES = (tuple, list, collections.abc.Sequence)
_UNANNOTATED = (inspect.Parameter.empty, Any, object)


class Secret(str):
    """Annotates a task's text parameter that is never shown or stored, and is no part of the job's identity."""

    __slots__ = ()

    def __repr__(self) -> str:
        return HIDDEN


def conceal_secrets(value: Any, name: str = "") -> None:
    """Has messages blank each `Secret` within a value, and each text that goes by a secret's name."""
    if isinstance(value, Secret) or is_secret(name, value):
        conceal(name, str(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            conceal_secrets(item, str(key))
    elif isinstance(value, tuple | list):
        for item in value:
            conceal_secrets(item, name)


def signature(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters, with postponed annotations evaluated where they can be."""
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


def _options(annotation: Any) -> tuple[Any, ...]:
    origin = typing.get_origin(annotation)
    if type(alias := origin or annotation).__name__ == "TypeAliasType":  # As NumPy's NDArray is, from 2.5 on.
        return _options(alias.__value__)
    if origin is typing.Annotated:
        return _options(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return tuple(option for part in typing.get_args(annotation) for option in _options(part))
    return (annotation,)


def parse(text: str, annotation: Any) -> Any:
    """The value of a word from the command line. Raises ValueError if it has none of the right type."""
    options = _options(annotation)
    if type(None) in options and text.lower() == "none":
        return None
    for option in sorted(options, key=lambda option: option is str):
        try:
            return _parse_as(text, option)
        except (ValueError, TypeError, KeyError, SyntaxError):
            continue
    if "," in text:
        return tuple(parse(item, annotation) for item in _items(text))
    raise ValueError(f"expected {describe(annotation)}")


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.strip("()[]").removesuffix(",").split(",")]


def _has_fixed_length(kind: Any) -> bool:
    arguments = typing.get_args(kind)
    return typing.get_origin(kind) is tuple and bool(arguments) and ... not in arguments


def _parse_as(text: str, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return {str(choice): choice for choice in arguments}[text]
    if origin is np.ndarray:
        if text.endswith(".npy"):
            return np.load(os.path.expanduser(text))
        return np.array(json.loads(text) if text.startswith("[") else _items(text), np.float64)
    if origin in _SEQUENCES:
        items = _items(text)
        kinds = arguments if _has_fixed_length(kind) else (arguments[:1] or (Any,)) * len(items)
        values = [parse(item, item_kind) for item, item_kind in zip(items, kinds, strict=True)]
        return values if origin is list else tuple(values)
    if kind is bool:
        return _TRUTHS[text.lower()]
    if kind in (int, float, complex, str, Secret, Path) or origin is np.dtype:
        return origin(text)
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return ({str(member.value): member for member in kind} | dict(kind.__members__))[text]
    if kind is type(None):
        raise ValueError(text)
    return _guess(text)


def _guess(text: str) -> Any:
    if "," in text:
        return tuple(map(_guess, _items(text)))
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def coerce(value: Any, annotation: Any) -> Any:
    """Makes a Python value what the same word would parse to, so that both name the same job."""
    options = _options(annotation)
    if isinstance(value, str | os.PathLike) and Path in options and str not in options:
        return Path(value)
    if isinstance(value, str) and Secret in options:
        return Secret(value)
    if type(value) is int and float in options and int not in options:
        return float(value)
    if type(value) in (tuple, list):
        sequences = [typing.get_args(o) for o in options if typing.get_origin(o) in _SEQUENCES]
        kinds = {kind for arguments in sequences for kind in arguments if kind is not ...}
        if len(kinds) < 2:
            kind = kinds.pop() if kinds else annotation
            return type(value)(coerce(item, kind) for item in value)
    return value


def describe(annotation: Any) -> str:
    """What may be typed, in words."""
    return " or ".join(dict.fromkeys(map(_describe_one, _options(annotation))))


def _describe_one(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return "one of " + ", ".join(kind.__members__)
    if origin in _SEQUENCES:
        many = f"{len(arguments)} values" if _has_fixed_length(kind) else "several"
        return f"{many} separated by commas"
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
