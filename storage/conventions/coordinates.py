"""Makes the coordinate arrays of an output dataset: copied, moved to a new grid, or put in another Zarr format."""

import functools
import warnings
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.storage.arrays.documents import Document, dump_json
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import XARRAY_NAMES, Metadata, read_metadata
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.arrays.output_layout import derive_layout
from tilewright.storage.arrays.regrid import without_grid
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, inherit_metadata, is_statistic, json_safe
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.raw_array import RawArray

# The attributes of a coordinate that do not carry over to new values.
_STALE_AFTER_RESAMPLING = ("bounds", "climatology", "_FillValue", "missing_value", "resolution", XARRAY_NAMES)


class Resampling(NamedTuple):
    """How a job rescales one dimension."""

    scale: Fraction  # Elements of the result for each of the source.
    length: int  # The dimension's length in the result.


# For each dimension that a job changes, by name: how it is rescaled, or None if it is gone or new.
DimensionChanges = dict[str | None, Resampling | None]


class ArrayFiles(NamedTuple):
    """A small Zarr array in memory. Both parts are keyed by paths within the array."""

    documents: dict[str, bytes]  # Its metadata files.
    chunks: dict[str, bytes]


def build_coordinate(name: str, values: NDArray[np.float64], attributes: Document, zarr_format: int) -> ArrayFiles:
    """A coordinate along the dimension `name`, as one uncompressed chunk."""
    layout = Layout.plain(values.shape, values.dtype, values.shape, np.float64(np.nan).tobytes(), zarr_format)
    return ArrayFiles(encode_metadata(Metadata(layout, (name,), attributes)), {layout.key((0,)): values.tobytes()})


def regrid_coordinate(array: RawArray, changes: DimensionChanges) -> RawArray | None:
    """A coordinate on the result's grid, or None if it cannot be moved there.

    Of those along a changed dimension, only one that has one axis, and strictly rises or falls, can be moved.
    """
    own_changes = [changes[name] for name in array.dimensions if name in changes]
    if not own_changes:
        if any(changes.values()):  # It may be a grid mapping, whose transform is the old grid's.
            return replace(array, attributes=without_grid(array.attributes))
        return array
    resampling = own_changes[0]
    if len(array.dimensions) > 1 or resampling is None:
        return None
    with warnings.catch_warnings(action="ignore"):
        values = array.load()[...]
    resampled = _resample(values, resampling)
    if resampled is None:
        return None
    attributes = {
        key: value
        for key, value in array.attributes.items()
        if key not in _STALE_AFTER_RESAMPLING and not is_statistic(key)
    }
    files = build_coordinate(array.dimensions[0], resampled, attributes, array.document["zarr_format"])
    return RawArray.from_files(array.store, files.documents | files.chunks)


def _resample(values: NDArray[Any], resampling: Resampling) -> NDArray[np.float64] | None:
    """Interpolates a coordinate linearly at the new pixels' centres. None unless it is numeric and monotonic."""
    if values.dtype.kind not in "iuf" or len(values) < 2:
        return None
    values = values.astype(np.float64)
    steps = np.diff(values)
    if not ((steps > 0).all() or (steps < 0).all()):
        return None
    centres = (np.arange(resampling.length) + 0.5) / float(resampling.scale) - 0.5  # As indices into the source.
    below = centres.astype(int).clip(0, len(steps) - 1)  # Beyond either end, the nearest step carries on.
    resampled: NDArray[np.float64] = values[below] + steps[below] * (centres - below)
    return resampled


def add_coordinate(contents: GroupContents, name: str, array: RawArray, zarr_format: int) -> None:
    """Adds a copy of an array to an output group. If the format stays, its chunks are read only when needed."""
    attributes = json_safe({key: value for key, value in array.attributes.items() if key != TILEWRIGHT_ATTRIBUTE})
    if array.document["zarr_format"] != zarr_format:
        files = _convert_format(array, attributes, zarr_format)
        contents.add_array(name, files.documents, files.chunks)
        return
    if zarr_format == 3:
        contents.documents[f"{name}/zarr.json"] = dump_json(array.document | {"attributes": attributes})
    else:
        contents.documents[f"{name}/.zattrs"] = dump_json(attributes)
        contents.documents[f"{name}/.zarray"] = dump_json(array.document)
    for key in array.chunk_keys():
        contents.chunks[f"{name}/{key}"] = functools.partial(array.read_chunk, key)


def _convert_format(array: RawArray, attributes: Document, zarr_format: int) -> ArrayFiles:
    """An array in the other Zarr format. Its chunks are uncompressed, which every reader takes."""
    import zarr
    from zarr.core.buffer import cpu

    source = array.load()
    attributes = {key: value for key, value in attributes.items() if key != XARRAY_NAMES}
    if array.files_in_memory:  # `regrid_coordinate` made it.
        return build_coordinate(array.dimensions[0], source[...], attributes, zarr_format)
    memory_store: dict[str, Any] = {}
    if source.dtype.kind in "biufc":
        for key, data in encode_metadata(_converted_metadata(array, zarr_format)).items():
            memory_store[key] = cpu.Buffer.from_bytes(data)
        target = zarr.open_array(memory_store, mode="r+")
    else:  # Dates or text, whose metadata only zarr-python can write.
        if zarr_format == 2:
            attributes[XARRAY_NAMES] = array.dimensions
        target = zarr.create_array(
            memory_store,
            shape=source.shape,
            chunks=source.chunks,
            dtype=source.metadata.dtype,
            compressors=None,
            fill_value=None,
            zarr_format=2 if zarr_format == 2 else 3,
            attributes=attributes,
            dimension_names=array.dimensions if zarr_format == 3 else None,
        )
    metadata_files = {key: data.to_bytes() for key, data in memory_store.items()}
    target.with_config({"write_empty_chunks": True})[...] = source[...]
    chunks = {key: data.to_bytes() for key, data in memory_store.items() if key not in metadata_files}
    return ArrayFiles(metadata_files, chunks)


def _converted_metadata(array: RawArray, zarr_format: int) -> Metadata:
    """A numeric array's metadata in the other format, as the output of a `copy` would have it."""
    source = replace(read_metadata(array.store), names=tuple(array.dimensions))
    layout = derive_layout(source.layout, source.layout.dtype, shards=(), compressor="none", zarr_format=zarr_format)
    rank = len(layout.shape)
    return inherit_metadata(
        source, layout, ArrayDescription(layout.shape, layout.dtype, (None,) * rank, ("space",) * rank)
    )
