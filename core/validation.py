"""Checks the values that users give, as typed words or as Python objects. Each check names what it refuses."""

import copy
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tilewright.core.errors import RefusedError, suggest_name
from tilewright.core.grid import Shape
from tilewright.core.named_axes import NamedValues, is_per_axis, split_named

T = TypeVar("T")
Real = int | float | np.integer | np.floating
ShapeLike = int | Sequence[int] | Mapping[str, int] | str
Lengths = int | Shape | Mapping[str, int]  # One for all axes, several in order, or by name.

WHOLE_AXIS = -1  # As a length.

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?", re.IGNORECASE)


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """A value for each axis, from a sequence of that length or from one value for all."""
    values = tuple(value) if isinstance(value, tuple | list) or np.ndim(value) else (value,) * rank
    if len(values) != rank:
        raise RefusedError(f"{name} has {len(values)} values, but the array has {rank} axes. Give one, or {rank}.")
    return values


def whole_number(name: str, value: Any, least: int) -> int:
    """The value as an int. Refuses all but a whole number of `least` or more."""
    if not isinstance(value, Real) or not least <= value < 2**62 or value % 1:
        raise RefusedError(f"{name} must be a whole number, {least} or more, but is {value!r}.")
    return int(value)


def whole_numbers(name: str, values: tuple[Any, ...], least: int) -> Shape:
    """Applies `whole_number` to each value."""
    return tuple(whole_number(name, value, least) for value in values)


def parse_choice(option: str, value: T, allowed: Collection[Any]) -> T:
    """The allowed value that is spelled like this one. None stays None."""
    if value is None:
        return value
    choices: dict[str, T] = {str(candidate): candidate for candidate in allowed}
    if str(value) not in choices:
        raise RefusedError(f"{option} cannot be {value!r}. {suggest_name(str(value), choices)}")
    return choices[str(value)]


def parse_lengths(option: str, value: ShapeLike | None) -> Lengths | None:
    """Lengths from numbers, a dict, or text such as "64,256,256", "64x256" or "time:-1,lat:32". None stays None."""
    if value is None:
        return None
    numbers: Any = _split_lengths(option, value) if isinstance(value, str) else value

    def length(number: Any) -> int:
        is_whole_axis = isinstance(number, Real) and number == WHOLE_AXIS
        return WHOLE_AXIS if is_whole_axis else whole_number(option, number, least=1)

    if isinstance(numbers, Mapping):
        named = copy.copy(numbers) if isinstance(numbers, NamedValues) else NamedValues(numbers)
        named.update({name: length(number) for name, number in numbers.items()})
        return named
    return tuple(map(length, numbers)) if is_per_axis(numbers) else length(numbers)


def _split_lengths(option: str, text: str) -> Lengths:
    """The numbers in an option's text, unchecked."""
    inner = text.strip("()[], ")
    try:
        if ":" in inner or "=" in inner:
            return NamedValues.of((name, int(word)) for name, word in map(split_named, inner.split(",")))
        numbers = tuple(int(word) for word in re.split(r"[,x ]+", inner))
    except ValueError:
        raise RefusedError(
            f"{option} takes whole numbers such as 64,256,256, or with names time:-1,lat:32, not {text!r}."
        ) from None
    return numbers[0] if len(numbers) == 1 else numbers


def parse_size(option: str, value: int | str | None) -> int | None:
    """A number of bytes, from such as 2GiB, 2G (the same) or 500MB. None stays None."""
    if value is None:
        return None
    match = _SIZE.fullmatch(str(value).strip())
    if not match or (float(match["number"]) < 1 and not match["prefix"]):
        raise RefusedError(f"{option} takes a size such as 4GiB, not {value!r}.")
    decimal = not match["binary"] and match[0][-1] in "bB"
    base = 1000 if decimal else 1024
    power = "kmgt".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    return max(int(float(match["number"]) * base**power), 1)


def require_positive(option: str, value: T) -> T:
    """Returns the value, but refuses all except None and a finite number above 0."""
    is_positive = isinstance(value, int | float | np.number) and math.isfinite(value) and value > 0
    if value is not None and not is_positive:
        raise RefusedError(f"{option} must be a number above 0, but is {value!r}.")
    return value
