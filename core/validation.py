"""Checks the values that users give, as typed words or as Python objects. Each check names what it refuses."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from tilewright.core.errors import RefusedError, suggest_name
from tilewright.core.grid import Shape

T = TypeVar("T")
Real = int | float | np.integer | np.floating
ShapeLike = int | Sequence[int] | str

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


def parse_shape(option: str, value: ShapeLike | None, rank: int) -> Shape | None:
    """A length for each axis. One number stands for every axis, and None stays None."""
    return None if value is None else per_axis(option, parse_lengths(option, value), rank)


def parse_lengths(option: str, value: ShapeLike | None) -> Shape | int | None:
    """One length or several, from numbers or from text such as "64,256,256" or "64x256". None stays None."""
    if value is None:
        return None
    numbers: Any = value
    if isinstance(value, str):
        try:
            numbers = [int(word) for word in re.split(r"[,x ]+", value.strip("()[], "))]
        except ValueError:
            raise RefusedError(f"{option} takes whole numbers such as 64,256,256, not {value!r}.") from None
        numbers = numbers[0] if len(numbers) == 1 else numbers
    if isinstance(numbers, tuple | list) or np.ndim(numbers):
        return whole_numbers(option, tuple(numbers), least=1)
    return whole_number(option, numbers, least=1)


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
