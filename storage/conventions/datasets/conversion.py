"""Puts an array of any type in the other Zarr format, a chunk at a time."""

import threading
from dataclasses import replace
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Index, count_chunks
from tilewright.storage.arrays.documents import Document, dump_json
from tilewright.storage.arrays.metadata import XARRAY_NAMES, layout_of, read_metadata
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.arrays.output_layout import derive_layout
from tilewright.storage.conventions.attributes import inherit_metadata
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.raw_array import RawArray

_FIRST_BYTES = 1 << 20  # So much is converted at once, so that a damaged coordinate is found before any write.


def convert_format(array: RawArray, zarr_format: int) -> RawArray:
    """An array in the other Zarr format. Its chunks are uncompressed, which every reader takes."""
    converter = _Converter(array, zarr_format)
    size = 0
    for key in converter.indices:
        size += len(converter.read_chunk(key))
        if size > _FIRST_BYTES:
            break
    return RawArray.from_files(array.store, converter.documents, converter.read_chunk)


class _Converter:
    """Two zarr-python arrays in memory, one in each format, which hold only the chunk that passes between them."""

    def __init__(self, array: RawArray, zarr_format: int) -> None:
        import zarr
        from zarr.core.buffer import cpu

        self._array = array
        self._buffer = cpu.Buffer.from_bytes
        self._lock = threading.Lock()
        self._held: str | None = None  # The key of the source's chunk or shard that is in memory.
        source_format = array.document["zarr_format"]
        document_key = "zarr.json" if source_format == 3 else ".zarray"
        self._source_files: dict[str, Any] = {document_key: self._buffer(dump_json(array.document))}
        self._source: Any = zarr.open_array(self._source_files, mode="r+", zarr_format=source_format)

        self._target_files: dict[str, Any] = {}
        attributes = {key: value for key, value in array.attributes.items() if key != XARRAY_NAMES}
        if self._source.dtype.kind in "biufc":
            files = _numeric_metadata(array, attributes, zarr_format)
            self._target_files |= {key: self._buffer(data) for key, data in files.items()}
            target = zarr.open_array(self._target_files, mode="r+")
        else:  # Dates or text, whose metadata only zarr-python can write.
            target = zarr.create_array(
                self._target_files,
                shape=self._source.shape,
                chunks=self._source.chunks,
                dtype=self._source.metadata.dtype,
                compressors=None,
                fill_value=None,
                zarr_format=2 if zarr_format == 2 else 3,
                attributes=attributes | {XARRAY_NAMES: array.dimensions} if zarr_format == 2 else attributes,
                dimension_names=array.dimensions if zarr_format == 3 else None,
            )
        self._target: Any = target.with_config({"write_empty_chunks": True})
        self.documents = {key: data.to_bytes() for key, data in self._target_files.items()}
        grid = count_chunks(target.shape, tuple(max(length, 1) for length in target.chunks))
        self.indices = {target.metadata.encode_chunk_key(index): index for index in Box.whole(grid).indices()}

    def read_chunk(self, key: str) -> bytes:
        """The stored bytes of one chunk in the new format."""
        box = Box.single(self.indices[key]).scaled(self._target.chunks).clipped(self._target.shape)
        with self._lock:
            self._hold(box.start)
            try:
                self._target[(*box.slices(), ...)] = self._source[(*box.slices(), ...)]
            except Exception as error:  # zarr-python raises many kinds.
                path = self._array.store.path(self._held or "")
                raise RefusedError(f"Cannot read {path} ({error}). Restore it.") from None
            data: bytes = self._target_files.pop(key).to_bytes()
        return data

    def _hold(self, start: Index) -> None:
        """Reads the source's chunk or shard that has this element, in place of the one before."""
        lengths = self._source.shards or self._source.chunks
        key = self._source.metadata.encode_chunk_key(tuple(at // n for at, n in zip(start, lengths, strict=True)))
        if key != self._held:
            data = self._array.read_chunk(key)
            self._source_files.pop(self._held or "", None)
            if data is not None:
                self._source_files[key] = self._buffer(data)
            self._held = key


def _numeric_metadata(array: RawArray, attributes: Document, zarr_format: int) -> dict[str, bytes]:
    """A numeric array's metadata files in the other format, as the output of a `copy` would have them."""
    source = replace(read_metadata(array.store), names=tuple(array.dimensions), attributes=attributes)
    if array.chunk_reader:  # It is a part of what its store holds.
        source = replace(source, layout=layout_of(array.document))
    layout = derive_layout(source.layout, source.layout.dtype, shards=(), compressor="none", zarr_format=zarr_format)
    rank = len(layout.shape)
    description = ArrayDescription(layout.shape, layout.dtype, (None,) * rank, ("space",) * rank, is_variable=True)
    return encode_metadata(inherit_metadata(source, layout, description))
