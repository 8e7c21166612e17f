"""Parses the values of the options that shape a job. They arrive as typed words or as Python values."""

import contextlib
import os
import re
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape
from tilewright.core.validation import ShapeLike, parse_choice, parse_shape, parse_size, whole_number
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.output_layout import COMPRESSORS, derive_layout
from tilewright.storage.conventions.nodata import can_represent
from tilewright.storage.formats.detect import SOURCE_SUFFIXES
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.emit import MIN_MTU, StreamSettings
from tilewright.tasks.analysis.downsampling import DownsampleMethod
from tilewright.tasks.compute.arrays import DType
from tilewright.tasks.planning.options import Region, RunOptions

_OTHER_FORMATS = (
    *SOURCE_SUFFIXES,
    ".csv",
    ".jpg",
    ".mrc",
    ".n5",
    ".nii",
    ".npz",
    ".parquet",
    ".png",
)


def parse_region(value: Region | None, whole: Shape) -> Box | None:
    """The box that --region selects of an array, as NumPy would slice it."""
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


def parse_nodata(value: float | str, dtype: np.dtype[Any]) -> float | None:
    """The no-data value that --nodata gives an array of this dtype."""
    if str(value).lower() == "none":
        return None
    with contextlib.suppress(ValueError, TypeError):
        number = int(value) if re.fullmatch(r"-?\d+", str(value)) else float(value)
        if can_represent(dtype, number):
            return number
    raise RefusedError(f"--nodata takes `none` or a value of {dtype}, the source's type, not {value!r}.")


def parse_stream(url: str | None, rate: int | str | None, mtu: int | None) -> StreamSettings | None:
    """The stream that --emit, --emit-rate and --emit-mtu ask for, if any."""
    if url is None:
        if rate is not None or mtu is not None:
            raise RefusedError("--emit-rate and --emit-mtu are for a run with --emit.")
        return None
    address = Address.parse(url)
    if mtu is not None and address.reliable:
        raise RefusedError("--emit-mtu is for udp:// and eth://. TCP finds its own.")
    per_second = parse_size("--emit-rate", rate.removesuffix("/s") if isinstance(rate, str) else rate)
    return StreamSettings(address, per_second, None if mtu is None else whole_number("--emit-mtu", mtu, MIN_MTU))


def require_zarr_name(output: Store) -> None:
    """Refuses an output named like another format, since whoever writes out.tif expects a TIFF."""
    stem, ending = os.path.splitext(output.split()[1])
    if ending.lower() in _OTHER_FORMATS:
        raise RefusedError(f"The output is always a Zarr store, never a {ending} file. Name it {stem}.zarr.")


@dataclass(frozen=True)
class Format:
    """How the user wants the output stored. None keeps the source's."""

    chunks: ShapeLike | None = None
    shards: ShapeLike | None = None
    compressor: str | None = None
    zarr_format: int | None = None

    @classmethod
    def of(cls, options: RunOptions) -> "Format":
        """What a run's options ask for."""
        return cls(options["chunks"], options["shards"], options["compressor"], options["zarr_format"])

    def layout(self, source: Layout, dtype: DType) -> Layout:
        """The output's layout, from one that has its shape and the source's storage."""
        rank = len(source.shape)
        return derive_layout(
            source,
            dtype,
            chunks=parse_shape("--chunks", self.chunks, rank),
            shards=() if str(self.shards) == "none" else parse_shape("--shards", self.shards, rank),
            compressor=parse_choice("--compressor", self.compressor, COMPRESSORS),
            zarr_format=parse_choice("--zarr-format", self.zarr_format, (2, 3)),
        )


@dataclass(frozen=True)
class Pyramid:
    """What --pyramid and --pyramid-method ask for."""

    levels: int | None  # Below the full resolution. None is as many as it takes to fit a chunk.
    method: DownsampleMethod | None

    @classmethod
    def parse(cls, levels: bool | int | str | None, method: DownsampleMethod | None) -> "Pyramid | None":
        """Checks the two options. Returns None if no pyramid is asked for."""
        if levels is None or levels is False:
            if method:
                raise RefusedError("--pyramid-method is for a run with --pyramid.")
            return None
        levels = int(levels) if isinstance(levels, str) and levels.isdecimal() else levels
        count = None if levels is True or levels == "auto" else whole_number("--pyramid", levels, least=1)
        return cls(count, parse_choice("--pyramid-method", method, get_args(DownsampleMethod)))
