"""Makes the Zarr 2 or Zarr 3 metadata files of an output."""

from typing import Any

import numpy as np

from tilewright.storage.arrays.documents import dump_json
from tilewright.storage.arrays.metadata import BLOSC_SHUFFLES, BYTES_CODEC, XARRAY_NAMES, Metadata


def encode_metadata(metadata: Metadata) -> dict[str, bytes]:
    """The metadata files of an output, by key. The one that makes it an array comes last."""
    return _zarr2_files(metadata) if metadata.layout.zarr_format == 2 else _zarr3_files(metadata)


def _zarr2_files(metadata: Metadata) -> dict[str, bytes]:
    layout = metadata.layout
    attributes = dict(metadata.attributes)
    if metadata.names is not None and None not in metadata.names:
        attributes[XARRAY_NAMES] = list(metadata.names)
    compressor = layout.compressor
    array = {
        "zarr_format": 2,
        "shape": [] if layout.scalar else list(layout.shape),
        "chunks": [] if layout.scalar else list(layout.chunks),
        "dtype": layout.dtype.str,
        "fill_value": None if layout.fill is None else _json_number(layout.fill_value),
        "order": "C",
        "filters": None,
        "compressor": None if compressor.name == "none" else {"id": compressor.name, **compressor.settings},
        "dimension_separator": layout.separator,
    }
    return {".zattrs": dump_json(attributes), ".zarray": dump_json(array)}


def _zarr3_files(metadata: Metadata) -> dict[str, bytes]:
    layout = metadata.layout
    chunks = [] if layout.scalar else list(layout.chunks)
    name, settings = layout.compressor.name, layout.compressor.settings
    if name == "blosc":
        settings = {**settings, "shuffle": BLOSC_SHUFFLES[settings["shuffle"]], "typesize": layout.dtype.itemsize}
    elif name == "zstd":
        settings = {"checksum": False, **settings}
    codecs: list[Any] = [BYTES_CODEC]
    if name != "none":
        codecs.append({"name": name, "configuration": settings})
    if layout.shards:
        index = {"index_codecs": [BYTES_CODEC, {"name": "crc32c"}], "index_location": "end"}
        sharding = {"chunk_shape": chunks, "codecs": codecs, **index}
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        chunks = list(layout.shards)  # To Zarr 3, a shard is a chunk of the array's grid.
    array = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [] if layout.scalar else list(layout.shape),
        "data_type": layout.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": layout.separator}},
        "fill_value": None if layout.fill is None else _json_number(layout.fill_value),
        "codecs": codecs,
        "attributes": dict(metadata.attributes),
    }
    if metadata.names:
        array["dimension_names"] = list(metadata.names)
    return {"zarr.json": dump_json(array)}


def _json_number(value: Any) -> Any:
    """A NumPy scalar as Zarr's metadata spells a fill value."""
    if value.dtype.kind == "c":
        return [_json_number(value.real), _json_number(value.imag)]
    if np.isfinite(value):
        return value.item()
    if np.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"
