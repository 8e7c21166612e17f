"""Presents a NumPy, CuPy or xarray array as the Zarr array that it would be if it were saved. Nothing is copied."""

import contextlib
import math
import os
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_first_few
from tilewright.core.grid import Box, unravel
from tilewright.storage.arrays.documents import Document, dump_json
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import AxisNames, Metadata
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.conventions.attributes import json_safe
from tilewright.storage.formats.array_file import choose_chunks
from tilewright.storage.formats.netcdf.reader import json_attributes
from tilewright.storage.stores.memory import MemoryFolder, MemoryStore
from tilewright.storage.stores.store import Store

_NUMERIC_KINDS = "biufc"


@dataclass(frozen=True, eq=False)
class HeldArray:
    """An array that can be sliced, as the folder of a `MemoryStore`. Of a lazy one, only what is read is loaded."""

    values: Any
    metadata: Metadata

    def read(self, box: Box) -> Any:
        """A copy of the values within a box. It is on the GPU if the array is."""
        layout = self.metadata.layout
        part = self.values[... if layout.scalar else box.slices()]
        if hasattr(part, "dims"):  # What xarray wraps may be CuPy's.
            part = part.compute().data
        if hasattr(part, "__cuda_array_interface__"):
            return part.astype(layout.dtype, order="C").reshape(box.shape)
        if isinstance(part, np.ma.MaskedArray) and layout.dtype.kind == "f":
            part = part.filled(math.nan)
        return np.array(part, layout.dtype, order="C").reshape(box.shape)

    def get(self, key: str, /) -> bytes | None:
        """Its `zarr.json`, or one of its chunks."""
        layout = self.metadata.layout
        if (number := layout.number(key)) is None:
            return encode_metadata(self.metadata).get(key)
        box = Box.single(unravel(number, layout.grid)).scaled(layout.chunks).clipped(layout.shape)
        chunk = np.zeros(layout.chunks, layout.dtype)
        values = self.read(box)
        chunk[box.slices(box)] = values if isinstance(values, np.ndarray) else values.get()
        return chunk.tobytes()


def held_array(store: Store) -> HeldArray | None:
    """The array at a store, if it is one in memory."""
    folder = store.folders.get(store.root) if isinstance(store, MemoryStore) else None
    return folder if isinstance(folder, HeldArray) else None


def is_in_memory(source: Any) -> bool:
    """Whether a source is an array or a dataset that no path leads to."""
    if zarr := sys.modules.get("zarr"):
        if isinstance(source, zarr.Group):
            return False
        if isinstance(source, zarr.Array):
            return not isinstance(source.store, zarr.storage.LocalStore | zarr.storage.ZipStore)
    is_array = hasattr(source, "__array__") or hasattr(source, "__cuda_array_interface__")
    return is_array and not isinstance(source, str | os.PathLike)


def memory_store(array: Any, name: str) -> MemoryStore:
    """The store of an array in memory. `name` is what messages call it."""
    root = f"({name} in memory)"
    if hasattr(array, "data_vars"):
        names = list(array.data_vars)
        if len(names) != 1:
            listed = format_first_few(list(map(str, names)), len(names))
            raise RefusedError(f"The {name} is a dataset of {len(names):,} variables. Give one of them: {listed}.")
        array = array[names[0]]
    if hasattr(array, "coords"):
        return _variable_store(array, root)
    if not isinstance(getattr(array, "dtype", None), np.dtype):
        raise RefusedError(f"The {name} is a {type(array).__name__}. Convert it to a NumPy or CuPy array.")
    fill: float = 0
    if isinstance(array, np.ma.MaskedArray):
        if array.dtype.kind == "f":
            fill = math.nan
        elif np.ma.is_masked(array):
            raise RefusedError(f"The {name} has a mask, which would be lost. Give .filled(VALUE), with nodata=VALUE.")
    elif getattr(array, "fill_value", None) is not None:  # As zarr-python's arrays have.
        fill = array.fill_value
    axes = getattr(getattr(array, "metadata", None), "dimension_names", None)
    return MemoryStore(root, {root: _held(array, root, axes, dict(getattr(array, "attrs", {})), fill)})


def _held(values: Any, root: str, axes: AxisNames | None, attributes: Document, fill: float) -> HeldArray:
    """An array with its Zarr metadata. Refuses a type that is neither a number nor a boolean."""
    if not isinstance(values.dtype, np.dtype) or values.dtype.kind not in _NUMERIC_KINDS:
        raise RefusedError(f"{root} holds {values.dtype}, and only numbers and booleans can be processed.")
    dtype, shape = values.dtype.newbyteorder("="), tuple(values.shape) or (1,)
    chunks = choose_chunks(shape, (1,) * len(shape), dtype.itemsize, list(map(str, axes or ())))
    layout = replace(Layout.plain(shape, dtype, chunks, np.array(fill, dtype).tobytes()), scalar=not values.shape)
    return HeldArray(values, Metadata(layout, axes, _as_json(attributes)))


def _as_json(attributes: Document) -> Document:
    return json_safe(json_attributes({str(key): value for key, value in attributes.items()}))


def _variable_store(array: Any, group: str) -> MemoryStore:
    """An xarray DataArray in a group with its coordinates, which tell what its axes are."""

    def held(variable: Any, root: str, attributes: Document) -> HeldArray:
        fill = math.nan if variable.dtype.kind == "f" else 0  # To xarray, NaN is missing.
        return _held(variable, root, tuple(map(str, variable.dims)), attributes, fill)

    folders: dict[str, MemoryFolder] = {group: {"zarr.json": dump_json({"zarr_format": 3, "node_type": "group"})}}
    for name, coordinate in array.coords.variables.items():
        root = f"{group}/{name}"
        if coordinate.dtype.kind in _NUMERIC_KINDS:
            folders[root] = held(coordinate, root, coordinate.attrs)
        elif coordinate.ndim <= 1:
            folders[root] = _saved_by_xarray(coordinate)

    attributes = dict(array.attrs)
    if others := [str(name) for name in array.coords if name not in array.dims]:
        attributes["coordinates"] = " ".join(others)
    if "grid_mapping" in array.encoding:
        attributes["grid_mapping"] = array.encoding["grid_mapping"]
    root = f"{group}/values"
    while root in folders:
        root += "_"
    folders[root] = held(array.variable, root, attributes)
    return MemoryStore(root, folders)


def _saved_by_xarray(coordinate: Any) -> dict[str, bytes]:
    """The files of a coordinate of dates or text. There are none for one that xarray cannot save."""
    from zarr.storage import MemoryStore as ZarrMemoryStore

    files: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, TypeError, NotImplementedError):
        dataset = sys.modules["xarray"].Dataset({"a": (coordinate.dims, coordinate.values, _as_json(coordinate.attrs))})
        dataset.to_zarr(ZarrMemoryStore(files), zarr_format=3, consolidated=False)
    return {key.removeprefix("a/"): data.to_bytes() for key, data in files.items() if key.startswith("a/")}
