"""Parses the values of the options that shape a job. They arrive as typed words or as Python values."""

import contextlib
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from tilewright.core.errors import MissingAxisError, RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape, count_chunks
from tilewright.core.named_axes import NamedValues, by_position, spread
from tilewright.core.validation import WHOLE_AXIS, ShapeLike, parse_choice, parse_lengths, parse_size, whole_number
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.output_layout import COMPRESSORS, derive_layout
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.formats.detect import SOURCE_SUFFIXES
from tilewright.storage.outputs.files.table_files import TABLE_SUFFIXES
from tilewright.storage.stores.store import Store
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.emit import MIN_MTU, StreamSettings
from tilewright.tasks.analysis.downsampling import DownsampleMethod
from tilewright.tasks.planning.options import Region, RunOptions

_OTHER_FORMATS = (
    *SOURCE_SUFFIXES,
    ".jpg",
    ".mrc",
    ".n5",
    ".nii",
    ".npz",
    ".png",
)


def parse_region(value: Region | None, array: ArrayDescription) -> Box | None:
    """The box that --region selects of an array, as NumPy would slice it, or by the names of axes."""
    if value is None:
        return None
    whole = array.shape
    try:
        parts = _region_parts(value)
        with _refusing_plainly():
            if isinstance(parts, Mapping):  # Without a name, "10,20" could be a slip for 10:20.
                given = {axis: _as_range(part) for axis, part in by_position("--region", parts, array.axes).items()}
            else:
                given = dict(enumerate(parts))
        ranges = [range(length)[_as_slice(given.get(axis, ":"))] for axis, length in enumerate(whole)]
        if any(each.step != 1 for each in ranges):
            raise ValueError
    except RefusedError:
        raise
    except (ValueError, TypeError):
        raise RefusedError(
            "--region takes START:STOP for each axis, such as 0:64,:,100:200, or with names z=0:64,x=100:200, "
            f"not {value!r}. Those count pixels, not coordinates. A named axis also takes one position, as in c=0."
        ) from None
    if len(given) > len(whole) or not all(ranges[axis] for axis in given):
        raise RefusedError(f"--region {value} selects nothing of an array of {format_shape(whole)}.")
    return Box(tuple(each.start for each in ranges), tuple(each.stop for each in ranges))


def _region_parts(value: Region) -> Any:
    """The ranges of a region, in order or by name, unchecked."""
    if not isinstance(value, str):
        return [value] if isinstance(value, slice) else value
    words = value.strip("[] ").split(",")
    if "=" not in value:
        return words
    return NamedValues.of((name.strip(), part) for name, part in (word.split("=") for word in words))


def _as_range(part: Any) -> Any:
    """One position as a range of length 1. Anything else is returned as it is."""
    if isinstance(part, slice | bool) or (isinstance(part, str) and ":" in part):
        return part
    position = int(part) if isinstance(part, str) else operator.index(part)
    return slice(position, position + 1 or None)


def _as_slice(part: Any) -> slice:
    """One range of a region, from a slice or from START:STOP."""
    if isinstance(part, str):
        start, stop = (int(end) if end.strip() else None for end in part.split(":"))
        return slice(start, stop)
    if not isinstance(part, slice):
        raise TypeError
    return part


def parse_shape(
    option: str, value: ShapeLike | None, array: ArrayDescription, defaults: Shape, whole: Shape | None = None
) -> Shape | None:
    """A length for each axis of an array. One number stands for every axis, and None stays None.

    An axis that is left out gets its length in `defaults`, and -1 stands for that in `whole`, by default the array's.
    """
    lengths = parse_lengths(option, value)
    if lengths is None:
        return None
    with _refusing_plainly():
        given = (lengths,) * len(defaults) if isinstance(lengths, int) else lengths
        shape = spread(option, given, array.axes, array.spatial, defaults)
    return tuple(max(full, 1) if n == WHOLE_AXIS else n for n, full in zip(shape, whole or array.shape, strict=True))


@contextlib.contextmanager
def _refusing_plainly() -> Iterator[None]:
    """Keeps an option's unknown axis from passing for a step's, for which a dataset's variable is passed over."""
    try:
        yield
    except MissingAxisError as error:
        raise RefusedError(str(error)) from None


def _in_whole_chunks(shape: Shape, chunks: Shape) -> Shape:
    """A shape, rounded up to whole chunks."""
    return Box.whole(count_chunks(shape, chunks)).scaled(chunks).shape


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
    if ending.lower() in TABLE_SUFFIXES:
        raise RefusedError(
            f"A {ending} file needs a last step with @tw.task(table=True). The result of these steps is a Zarr store. "
            f"Name it {stem}.zarr."
        )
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

    def layout(self, source: Layout, result: ArrayDescription) -> Layout:
        """The output's layout, from one that has the result's shape and the source's storage."""
        chunks = parse_shape("--chunks", self.chunks, result, source.chunks) or source.chunks
        shards: Shape | None = ()
        if str(self.shards) != "none":
            default, whole = (_in_whole_chunks(shape, chunks) for shape in (source.shards or chunks, source.shape))
            shards = parse_shape("--shards", self.shards, result, default, whole)
        return derive_layout(
            source,
            result.dtype,
            chunks=chunks,
            shards=shards,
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
