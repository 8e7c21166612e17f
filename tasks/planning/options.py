"""Checks the options of a run, which arrive as typed words or as Python values."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape
from tilewright.core.values import choice, parse_size, positive, whole_number
from tilewright.storage.conventions.nodata import holds
from tilewright.storage.formats.detect import SUFFIXES
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.emit import LEAST_MTU, Stream

T = TypeVar("T")
Device = Literal["auto", "gpu", "cpu"]
Nodata = float | Literal["none"]
Region = str | slice | Sequence[slice]

_OTHER_FORMATS = (*SUFFIXES, ".csv", ".h5", ".hdf5", ".jpg", ".mrc", ".n5", ".nc", ".nii", ".npz", ".parquet", ".png")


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
        raise RefusedError(f"--region {value} selects nothing of an array of {format_shape(whole)}.")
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


def stream(url: str | None, rate: int | str | None, mtu: int | None) -> Stream | None:
    if url is None:
        if rate is not None or mtu is not None:
            raise RefusedError("--emit-rate and --emit-mtu are for a run with --emit.")
        return None
    address = Address.parse(url)
    if mtu is not None and address.reliable:
        raise RefusedError("--emit-mtu is for udp:// and eth://. TCP finds its own.")
    per_second = parse_size("--emit-rate", rate.removesuffix("/s") if isinstance(rate, str) else rate)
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
