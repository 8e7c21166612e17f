"""A NetCDF variable of text as a Zarr 3 array. It can be copied with a result, though no step can process it."""

import numpy as np

from tilewright.core.grid import Box, Index, count_chunks
from tilewright.storage.arrays.documents import Document
from tilewright.storage.formats.array_file import choose_chunks
from tilewright.storage.formats.netcdf.header import NetcdfVariable
from tilewright.storage.formats.netcdf.reader import descriptive_attributes

_STRING_BYTES = 64  # A guess at the memory that a string of no fixed length takes.


class TextArray:
    """The metadata and the chunks of an array of strings, or of bytes of a fixed length."""

    def __init__(self, variable: NetcdfVariable) -> None:
        self._variable = variable
        self._is_bytes = variable.dtype.kind == "S"
        itemsize = variable.dtype.itemsize if self._is_bytes else _STRING_BYTES
        self._chunks = choose_chunks(variable.shape, variable.read_unit, itemsize)

    def document(self) -> Document:
        """The content of its `zarr.json`."""
        variable = self._variable
        bytes_type = {"name": "null_terminated_bytes", "configuration": {"length_bytes": variable.dtype.itemsize}}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(variable.shape),
            "data_type": bytes_type if self._is_bytes else "string",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self._chunks)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": "",
            "codecs": [{"name": "bytes"} if self._is_bytes else {"name": "vlen-utf8", "configuration": {}}],
            "attributes": descriptive_attributes(variable),
            "dimension_names": list(variable.dimensions),
        }

    def chunk_indices(self) -> dict[str, Index]:
        """The index of each chunk, by its key."""
        grid = count_chunks(self._variable.shape, self._chunks)
        return {"/".join(["c", *map(str, index)]): index for index in np.ndindex(grid)}

    def read_chunk(self, index: Index) -> bytes:
        """A chunk's bytes as Zarr would store them."""
        from numcodecs import VLenUTF8

        box = Box.single(index).scaled(self._chunks).clipped(self._variable.shape)
        chunk = self._variable.read(box)
        if box.shape != self._chunks:
            values, chunk = chunk, np.full(self._chunks, "", chunk.dtype)
            chunk[Box.whole(box.shape).slices()] = values
        return chunk.tobytes() if self._is_bytes else bytes(VLenUTF8().encode(chunk.reshape(-1)))
