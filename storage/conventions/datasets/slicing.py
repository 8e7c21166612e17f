"""Cuts a coordinate of any type in memory, and keeps its type and its encoding."""

from collections.abc import Collection, Mapping
from typing import Any

from tilewright.storage.arrays.documents import Document, dump_json
from tilewright.storage.arrays.metadata import XARRAY_NAMES
from tilewright.storage.conventions.attributes import is_statistic
from tilewright.storage.conventions.raw_array import RawArray


class SlicedArray(RawArray):
    """A part of a stored array, as one chunk in memory."""


def as_slice(indices: range) -> slice:
    """The slice that takes these indices, none of which is negative."""
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)


def slice_array(array: RawArray, kept: Mapping[str | None, range], dropped: Collection[str | None]) -> SlicedArray:
    """These indices of an array's dimensions, by name. The `dropped` ones have one index each, and go."""
    import zarr
    from zarr.core.buffer import cpu

    index = tuple(as_slice(kept[name]) if name in kept else slice(None) for name in array.dimensions)
    names = [name for name in array.dimensions if name not in dropped]
    values = array.load()[...][index]
    values = values.reshape([n for name, n in zip(array.dimensions, values.shape, strict=True) if name in names])

    document = _one_chunk(array.document, list(values.shape), names)
    key = "zarr.json" if document["zarr_format"] == 3 else ".zarray"
    files: dict[str, Any] = {key: cpu.Buffer.from_bytes(dump_json(document))}
    zarr.open_array(files, mode="r+").with_config({"write_empty_chunks": True})[...] = values
    chunks = {name: data.to_bytes() for name, data in files.items() if name != key}
    attributes = {
        name: names if name == XARRAY_NAMES else value
        for name, value in array.attributes.items()
        if name.startswith("flag_") or not is_statistic(name)
    }
    return SlicedArray(array.store, document, attributes, chunks.get)


def _one_chunk(document: Document, shape: list[int], names: list[str]) -> Document:
    """An array's metadata for another shape, all in one chunk. Codecs that depend on the axes go."""
    chunks = [max(length, 1) for length in shape]
    if document["zarr_format"] == 2:
        return document | {"shape": shape, "chunks": chunks}
    codecs = document["codecs"]
    while sharding := next((codec for codec in codecs if _name_of(codec) == "sharding_indexed"), None):
        codecs = sharding["configuration"]["codecs"]
    return document | {
        "shape": shape,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "codecs": [codec for codec in codecs if _name_of(codec) != "transpose"],
        "dimension_names": names,
    }


def _name_of(codec: Any) -> Any:
    return codec["name"] if isinstance(codec, dict) else codec
