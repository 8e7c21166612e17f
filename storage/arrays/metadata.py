"""Reads an array's Zarr 2 or Zarr 3 metadata."""

import contextlib
import functools
import importlib
import json
import threading
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError, refusing_unreadable, suggest_name
from tilewright.storage.arrays.chunk_keys import with_stored_separator
from tilewright.storage.arrays.documents import Document, read_document
from tilewright.storage.arrays.layout import Compressor, Layout
from tilewright.storage.stores.store import Store

AxisNames = tuple[str | None, ...]  # A name for each axis, or None where it has none.

_PLAIN_COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "bz2")  # Those that need no zarr-python to decode.
BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # Zarr 3's names for numcodecs' 0, 1 and 2.
BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_WARNINGS_LOCK = threading.Lock()  # The filters of warnings are global.
XARRAY_NAMES = "_ARRAY_DIMENSIONS"  # The attribute in which xarray names the axes of a Zarr 2 array.
_MAX_AXES = 32


@dataclass(frozen=True)
class Metadata:
    """What an array's metadata files say."""

    layout: Layout
    names: AxisNames | None  # The names of the axes, if it has any.
    attributes: Document


# An array with no elements.
EMPTY_METADATA = Metadata(Layout.plain((0,), np.dtype("u1"), (1,), b"\0"), None, {})


def read_metadata(store: Store) -> Metadata:
    """Reads the metadata of the array in a store. Refuses what is no array, or none that can be processed."""
    document = read_document(store, "zarr.json") or read_document(store, ".zarray")
    if document is None or document.get("node_type") == "group":
        raise RefusedError(_why_no_array(store))
    importlib.import_module("zarr")  # Out here, so that a broken installation is not blamed on the array.
    try:
        layout = layout_of(document)
    except Exception as error:  # zarr-python raises many kinds for metadata it cannot use.
        raise RefusedError(f"Cannot read the array {store}: {error}") from None
    if layout.zarr_format == 3:
        attributes = dict(document.get("attributes") or {})
        names = document.get("dimension_names")
    else:
        attributes = read_document(store, ".zattrs") or {}
        names = None
        if not document.get("dimension_separator"):
            with refusing_unreadable():
                layout = with_stored_separator(store, layout)
    xarray_names = attributes.pop(XARRAY_NAMES, None)
    names = names or xarray_names
    if isinstance(names, list) and len(names) == len(document["shape"]):
        return Metadata(layout, tuple(names), attributes)
    return Metadata(layout, None, attributes)


def _why_no_array(store: Store) -> str:
    """The message for a store that holds no array, with a guess at what the user meant."""
    if not store.listable:
        if store.get("zarr.json") or store.get(".zgroup"):
            return f"{store} is a Zarr group, not an array. Add the name of a member to the URL."
        return f"The server has no zarr.json or .zarray at {store}. Give the URL of an array's folder."
    if not store.exists():
        if "*" in store.root:
            return f"{store} does not exist. One array is needed here, not a glob."
        above, name = store.split()
        hint = ""
        with contextlib.suppress(OSError):
            hint = suggest_name(name, above.names())
        return f"{store} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}"
    names = store.names()
    if "zarr.json" not in names and ".zgroup" not in names:
        inner = next((name for name in sorted(names) if name.endswith(".zarr")), None)
        if not inner and any(name.lower().endswith((".nc", ".nc4")) for name in names):
            return (
                f"{store} is a folder of NetCDF files, which are not joined into one array. Process each with "
                f"'{store.path('*.nc')}' and an output such as 'out/{{name}}.zarr', or join them first, as with ncrcat."
            )
        example = f", such as {store.path(inner)}" if inner else ""
        return f"{store} is not a Zarr array: it has no zarr.json or .zarray. Give an array's folder{example}."
    listings = zip(sorted(names), store.map(store.names, sorted(names)), strict=True)
    members = [name for name, inner in listings if {"zarr.json", ".zarray", ".zgroup"} & set(inner)]
    listed = ", ".join(members[:12]) or "nothing"
    return f"{store} is a Zarr group, not an array. Add the name of a member to the path; it holds {listed}."


def open_in_memory(document: Document, objects: dict[str, bytes]) -> Any:
    """A zarr-python array with this metadata and these stored objects."""
    import zarr
    from zarr.core.buffer import cpu
    from zarr.storage import MemoryStore

    version = document["zarr_format"]
    objects = {"zarr.json" if version == 3 else ".zarray": json.dumps(document).encode(), **objects}
    store = MemoryStore({key: cpu.Buffer.from_bytes(data) for key, data in objects.items()}, read_only=True)
    return zarr.open_array(store, mode="r", zarr_format=version)


def layout_of(document: Document) -> Layout:
    """The layout that the content of a zarr.json or .zarray describes. Raises if it cannot be processed."""
    if "attributes" in document:  # They do not affect the layout, so they stay out of the cache's key.
        document = {**document, "attributes": {}}
    return _parse_cached(json.dumps(document))


@functools.lru_cache(64)  # A run reads the same metadata again and again, and zarr-python takes milliseconds.
def _parse_cached(text: str) -> Layout:
    document = json.loads(text)
    rank = len(document.get("shape", ()))
    if rank > _MAX_AXES:
        raise ValueError(f"it has {rank} axes, and the limit is {_MAX_AXES}.")
    if '"id": "pickle"' in text:
        raise ValueError("its codec is pickle, which would run whatever code the chunks hold.")
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
        array = open_in_memory(document, {})
    if array.dtype.kind not in "biufc":
        raise ValueError(f"its values are {array.dtype}, and only numbers and booleans can be processed.")
    dtype = array.dtype.newbyteorder("=")
    fill = None if array.fill_value is None else np.array(array.fill_value, dtype).tobytes()
    version = document["zarr_format"]
    fields = _parse_v3(document, dtype) if version == 3 else _parse_v2(document)
    layout = Layout(shape=tuple(array.shape), dtype=dtype, fill=fill, zarr_format=version, **fields)
    if not layout.shape:
        return replace(layout, shape=(1,), chunks=(1,), shards=(1,) if layout.shards else None, scalar=True)
    # An empty array may have chunks of length 0.
    return replace(layout, chunks=tuple(max(length, 1) for length in layout.chunks))


def _parse_v2(document: Document) -> dict[str, Any]:
    """The fields of a `Layout` that Zarr 2 spells in its own way."""
    settings = dict(document.get("compressor") or {"id": "none"})
    name = settings.pop("id")
    plain = (
        name in (*_PLAIN_COMPRESSORS, "none")
        and not document.get("filters")
        and document.get("order", "C") == "C"
        and not document["dtype"].startswith(">")
    )
    return {
        "chunks": tuple(document["chunks"]),
        "shards": None,
        "compressor": Compressor(name, settings),
        "key_prefix": "",
        "separator": document.get("dimension_separator") or ".",
        "fallback_metadata": None if plain else {**document, "shape": document["chunks"], "dimension_separator": "."},
    }


def _parse_v3(document: Document, dtype: np.dtype[Any]) -> dict[str, Any]:
    """The fields of a `Layout` that Zarr 3 spells in its own way."""
    grid, grid_settings = _name_and_settings(document["chunk_grid"])
    if grid != "regular":
        raise ValueError(f"its chunk grid is {grid}, and only a regular one can be processed.")
    encoding, key_settings = _name_and_settings(document["chunk_key_encoding"])
    separator = key_settings.get("separator", "/" if encoding == "default" else ".")
    fields = {
        "chunks": tuple(grid_settings["chunk_shape"]),
        "shards": None,
        "key_prefix": "c" + separator if encoding == "default" else "",
        "separator": separator,
    }
    codecs = document["codecs"]
    name, sharding = _name_and_settings(codecs[0])
    if len(codecs) == 1 and name == "sharding_indexed" and fields["chunks"]:
        # Shards are read in part only if their index has the usual codecs. Otherwise each counts as one chunk.
        index = [_name_and_settings(codec) for codec in sharding["index_codecs"]]
        if index[0] == _name_and_settings(BYTES_CODEC) and [name for name, _ in index[1:]] in ([], ["crc32c"]):
            codecs = sharding["codecs"]
            fields.update(
                shards=fields["chunks"],
                chunks=tuple(sharding["chunk_shape"]),
                index_first=sharding.get("index_location") == "start",
                index_checksum=len(index) == 2,
            )
    chain = [_name_and_settings(codec) for codec in codecs]
    name, settings = next((codec for codec in chain if codec[0] in _PLAIN_COMPRESSORS), ("none", {}))
    if name == "blosc":
        settings = {**settings, "shuffle": BLOSC_SHUFFLES.index(settings.get("shuffle", "noshuffle"))}
    codec_names = [codec_name for codec_name, _ in chain]
    plain_names = ["bytes"] if name == "none" else ["bytes", name]
    plain = codec_names == plain_names and (dtype.itemsize == 1 or chain[0][1].get("endian", "little") == "little")
    if not plain:
        fields["fallback_metadata"] = {
            **{key: document[key] for key in ("zarr_format", "node_type", "data_type", "fill_value")},
            "shape": fields["chunks"],
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": fields["chunks"]}},
            "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "."}},
            "codecs": codecs,
        }
        if name == "none" and set(codec_names) - {"bytes", "transpose", "crc32c"}:
            name = "other"
    return {**fields, "compressor": Compressor(name, settings)}


def _name_and_settings(entry: str | Document) -> tuple[str, Document]:
    """The name and configuration of a Zarr 3 codec, grid or key encoding, which may be given by name alone."""
    if isinstance(entry, str):
        return entry, {}
    return entry["name"], entry.get("configuration") or {}
