"""Checks the options of a run, which arrive as typed words or as Python values."""

import contextlib
import math
import os
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from tilewright.core.errors import RefusedError, suggest
from tilewright.core.grid import Box, Shape, spell
from tilewright.storage.conventions.attributes import holds
from tilewright.storage.formats.detect import SUFFIXES
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.emit import LEAST_MTU, Stream
from tilewright.tasks.steps.step import per_axis, whole_number, whole_numbers

T = TypeVar("T")
Device = Literal["auto", "gpu", "cpu"]
Nodata = float | Literal["none"]
Location = str | os.PathLike[str]
Region = str | slice | Sequence[slice]
ShapeLike = int | Sequence[int] | str

_OTHER_FORMATS = (*SUFFIXES, ".csv", ".h5", ".hdf5", ".jpg", ".mrc", ".n5", ".nc", ".nii", ".npz", ".parquet", ".png")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def choice(option: str, value: T, allowed: Collection[Any]) -> T:
    if value is None:
        return value
    choices: dict[str, T] = {str(each): each for each in allowed}
    if str(value) not in choices:
        raise RefusedError(f"{option} cannot be {value!r}. {suggest(str(value), choices)}")
    return choices[str(value)]


def shape(option: str, value: ShapeLike | None, rank: int) -> Shape | None:
    """One number stands for every axis."""
    return None if value is None else per_axis(option, lengths(option, value), rank)


def lengths(option: str, value: ShapeLike | None) -> Shape | int | None:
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


def region(value: Region | None, whole: Shape) -> Box | None:
    """As NumPy would slice the array."""
    if value is None:
        return None
    parts: Any = [value] if isinstance(value, slice) else value
    try:
        if isinstance(value, str):
            words = (word.split(":") for word in value.strip("[] ").split(","))
            parts = [slice(*(int(end) if end.strip() else None for end in (start, stop))) for start, stop in words]
        ranges = [range(length)[part] for part, length in zip(parts, whole, strict=False)]
        if not all(isinstance(each, range) and each.step == 1 for each in ranges):
            raise ValueError
    except (ValueError, TypeError, IndexError):
        raise RefusedError(f"--region takes START:STOP for each axis, such as 0:64,:,100:200, not {value!r}.") from None
    if len(parts) > len(whole) or not all(ranges):
        raise RefusedError(f"--region {value} selects nothing of an array of {spell(whole)}.")
    ranges += map(range, whole[len(ranges) :])
    return Box(tuple(each.start for each in ranges), tuple(each.stop for each in ranges))


def nodata(value: float | str, dtype: np.dtype[Any]) -> float | None:
    if str(value).lower() == "none":
        return None
    with contextlib.suppress(ValueError, TypeError):
        number = int(value) if re.fullmatch(r"-?\d+", str(value)) else float(value)
        if holds(dtype, number):
            return number
    raise RefusedError(f"--nodata takes `none` or a value of {dtype}, the source's type, not {value!r}.")


def size(option: str, value: int | str | None) -> int | None:
    """Bytes, from such as 2GiB, 2G (the same) or 500MB."""
    if value is None:
        return None
    if not (match := _SIZE.fullmatch(str(value).strip())) or (float(match[1]) < 1 and not match[2]):
        raise RefusedError(f"{option} takes a size such as 4GiB, not {value!r}.")
    decimal = not match[3] and match[0][-1] in "bB"
    power = " kmgt".index((match[2] or " ").lower())
    return max(int(float(match[1]) * (1000 if decimal else 1024) ** power), 1)


def stream(url: str | None, rate: int | str | None, mtu: int | None) -> Stream | None:
    if url is None:
        if rate is not None or mtu is not None:
            raise RefusedError("--emit-rate and --emit-mtu are for a run with --emit.")
        return None
    address = Address.parse(url)
    if mtu is not None and address.reliable:
        raise RefusedError("--emit-mtu is for udp:// and eth://. TCP finds its own.")
    per_second = size("--emit-rate", rate.removesuffix("/s") if isinstance(rate, str) else rate)
    return Stream(address, per_second, None if mtu is None else whole_number("--emit-mtu", mtu, LEAST_MTU))


def require_zarr_name(output: Store) -> None:
    """Whoever names an output out.tif expects a TIFF."""
    stem, ending = os.path.splitext(output.split()[1])
    if ending.lower() in _OTHER_FORMATS:
        raise RefusedError(f"The output is always a Zarr store, never a {ending} file. Name it {stem}.zarr.")


def require_workers(device: str, workers: int | None) -> None:
    choice("--device", device, get_args(Device))
    if positive("--workers", workers) and not isinstance(workers, int | np.integer):
        raise RefusedError(f"--workers must be a whole number, but is {workers!r}.")


def positive(option: str, value: T) -> T:
    number = isinstance(value, int | float | np.number) and math.isfinite(value) and value > 0
    if value is not None and not number:
        raise RefusedError(f"{option} must be a number above 0, but is {value!r}.")
    return value
