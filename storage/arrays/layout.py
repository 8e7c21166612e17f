"""How an array's elements map to stored objects (chunks or shards), and those to keys."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Index, Shape, count_chunks


@dataclass(frozen=True)
class Compressor:
    """A compressor by its numcodecs name and settings; "none" stores values as they are."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """An array's shape and type, and how it is cut into chunks, encoded and keyed.

    An array of rank 0 appears as one of shape (1,), with `scalar` set.
    """

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    shards: Shape | None
    fill: bytes | None  # The fill value. None is Zarr 2's null: read as zero, and no chunk may be left out.
    zarr_format: int
    compressor: Compressor
    key_prefix: str  # What begins each stored object's key, such as "c/".
    separator: str  # What lies between the indices in a key.
    # Set if chunks are more than little-endian C-order values under `compressor`:
    # the metadata of a one-chunk array with the same codecs, for zarr-python to decode.
    fallback_metadata: dict[str, Any] | None = None
    index_first: bool = False  # Whether a shard's index is at its start, and not at its end.
    index_checksum: bool = True  # Whether a CRC32C follows a shard's index.
    scalar: bool = False

    @cached_property
    def stored_object_shape(self) -> Shape:
        """The shape of one stored object: a shard, or else a chunk."""
        return self.shards or self.chunks

    @cached_property
    def grid(self) -> Shape:
        """The number of stored objects along each axis. They are numbered over this grid in C order."""
        return count_chunks(self.shape, self.stored_object_shape)

    @cached_property
    def chunk_grid(self) -> Shape:
        """The number of chunks along each axis. They too are numbered in C order."""
        return count_chunks(self.shape, self.chunks)

    @cached_property
    def chunks_per_object(self) -> Shape:
        """The number of chunks along each axis of one stored object."""
        return count_chunks(self.stored_object_shape, self.chunks)

    @cached_property
    def chunk_bytes(self) -> int:
        """The size of one decoded chunk."""
        return math.prod(self.chunks) * self.dtype.itemsize

    @cached_property
    def only_adds_crc32c(self) -> bool:
        """Whether a chunk is little-endian C-order values under `compressor`, and then the CRC32C of those bytes."""
        codecs = (self.fallback_metadata or {}).get("codecs", [])
        codecs = [{"name": codec} if isinstance(codec, str) else codec for codec in codecs]
        compressors = [] if self.compressor.name == "none" else [self.compressor.name]
        if [codec["name"] for codec in codecs] != ["bytes", *compressors, "crc32c"]:
            return False
        return bool((codecs[0].get("configuration") or {}).get("endian", "little") == "little")

    @property
    def total(self) -> int:
        """The number of stored objects in the grid, present or not."""
        return math.prod(self.grid)

    @property
    def noun(self) -> str:
        """What messages call one stored object."""
        return "shard" if self.shards else "chunk"

    @cached_property
    def fill_value(self) -> Any:
        """The value of the elements of an absent chunk, as a NumPy scalar."""
        return np.frombuffer(self.fill or bytes(self.dtype.itemsize), self.dtype)[0]

    def stored_object_of(self, chunk: Index) -> Index:
        """The index of the stored object that holds a chunk."""
        if self.shards is None:
            return chunk
        return tuple(map(operator.floordiv, chunk, self.chunks_per_object))

    def chunk_indices(self, numbers: Integers) -> Integers:
        """The indices of the chunks with these numbers, along a last axis."""
        return np.stack(np.unravel_index(numbers, self.chunk_grid), axis=-1)

    def stored_objects_of(self, numbers: Integers) -> Integers:
        """The number of the stored object that holds each of the chunks with these numbers."""
        if self.shards is None:
            return numbers
        objects = self.chunk_indices(numbers) // self.chunks_per_object
        return np.asarray(np.ravel_multi_index(tuple(objects.T), self.grid))

    def chunks_in(self, index: Index) -> Box:
        """The indices of those chunks of a stored object that lie within the array."""
        return Box.single(index).scaled(self.chunks_per_object).clipped(self.chunk_grid)

    def key(self, index: Index) -> str:
        """The key of the stored object at this index."""
        if self.scalar:
            return self.key_prefix[:1] or "0"
        return self.key_prefix + self.separator.join(map(str, index))

    def number(self, key: str) -> int | None:
        """The number of the stored object that has this key, or None for any other key."""
        if self.scalar:
            return 0 if key == self.key(()) else None
        parts = key[len(self.key_prefix) :].split(self.separator)
        if len(parts) != len(self.grid) or not key.startswith(self.key_prefix):
            return None
        number = 0
        for part, length in zip(parts, self.grid, strict=True):
            if not part.isdecimal():
                return None
            position = int(part)
            if position >= length or str(position) != part:  # "01" is not the key of 1.
                return None
            number = number * length + position
        return number

    def numbering(self) -> Callable[[str], int | None]:
        """Returns a quicker `number`, for the keys of a listing, which mostly differ in their last part alone."""
        if len(self.grid) == 1:
            return self.number
        separator = self.separator
        length = self.grid[-1]
        first_in_row = lru_cache(1 << 16)(lambda row: self.number(f"{row}{separator}0"))

        def number(key: str) -> int | None:
            row, _, last = key.rpartition(separator)
            first = first_in_row(row)
            if first is None or not last.isdecimal():
                return None
            position = int(last)
            if position >= length or str(position) != last:
                return None
            return first + position

        return number

    @classmethod
    def plain(cls, shape: Shape, dtype: np.dtype[Any], chunks: Shape, fill: bytes, zarr_format: int = 3) -> "Layout":
        """A layout with no shards, no compressor, and the format's usual keys."""
        key_prefix, separator = ("c/", "/") if zarr_format == 3 else ("", ".")
        return cls(shape, dtype, chunks, None, fill, zarr_format, Compressor("none"), key_prefix, separator)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Layout":
        """An output's layout, from `describe`. It locates stored objects, but lacks the compressor's settings."""
        version = description["zarr_format"]
        return cls(
            shape=tuple(description["shape"]) or (1,),
            dtype=np.dtype(description["dtype"]),
            chunks=tuple(description["chunks"]),
            shards=tuple(description["shards"]) if description["shards"] else None,
            fill=bytes.fromhex(description["fill"]) if description["fill"] else None,
            zarr_format=version,
            compressor=Compressor(description["compressor"]),
            key_prefix="c/" if version == 3 else "",
            separator="/" if "/" in description["keys"] else ".",
            scalar=not description["shape"],
        )

    def reads_like(self, other: "Layout") -> bool:
        """Whether the same stored objects give the same values. A compressor's level, for one, may differ."""
        return self.describe() == other.describe()

    def describe(self) -> dict[str, Any]:
        """All that decides how stored bytes are read, for the job record."""
        document = self.fallback_metadata or {}
        codecs = {k: document[k] for k in ("codecs", "compressor", "filters", "order", "dtype") if k in document}
        return {
            "shape": [] if self.scalar else list(self.shape),
            "dtype": self.dtype.name,
            "chunks": list(self.chunks),
            "shards": None if self.shards is None else list(self.shards),
            "fill": None if self.fill is None else self.fill.hex(),
            "zarr_format": self.zarr_format,
            "compressor": codecs or self.compressor.name,
            "keys": self.key((0, 0)),
        }
