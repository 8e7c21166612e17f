"""Reads and writes Zarr 2 and Zarr 3 metadata."""

import contextlib
import functools
import importlib
import json
import threading
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError, UnreadableError, suggest
from tilewright.storage.arrays.layout import Compressor, Layout
from tilewright.storage.stores.store import Store

Document = dict[str, Any]
Names = tuple[str | None, ...]

_COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "bz2")
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_WARNINGS = threading.Lock()  # Their filters are global.
XARRAY_NAMES = "_ARRAY_DIMENSIONS"
_MOST_BYTES = 64 << 20
_MOST_AXES = 32


@dataclass(frozen=True)
class Metadata:
    layout: Layout
    names: Names | None  # Of the axes.
    attributes: Document


# An array with no cells.
EMPTY = Metadata(Layout.plain((0,), np.dtype("u1"), (1,), b"\0"), None, {})


def read_document(store: Store, key: str) -> Document | None:
    try:
        size = 0 if store.remote else store.version(key).size  # A second request would double the wait.
        data = store.get(key) if size <= _MOST_BYTES else None
        size = max(size, len(data or b""))
        document = None if data is None or size > _MOST_BYTES else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{store.path(key)} is not valid JSON ({error}). Restore that file.") from None
    except OSError as error:
        raise UnreadableError(f"Cannot read {store.path(key)}: {error.strerror}.") from error
    if size > _MOST_BYTES:
        raise RefusedError(f"{store.path(key)} has {size:,} bytes, and the limit for metadata is {_MOST_BYTES:,}.")
    if data is not None and not isinstance(document, dict):
        raise RefusedError(f"{store.path(key)} is not a JSON object. Restore that file.")
    return document


def read_metadata(store: Store) -> Metadata:
    document = read_document(store, "zarr.json") or read_document(store, ".zarray")
    if document is None or document.get("node_type") == "group":
        raise RefusedError(_why_no_array(store))
    importlib.import_module("zarr")  # Out here, so that a broken installation is not blamed on the array.
    try:
        layout = layout_of(document)
    except Exception as error:  # zarr-python raises many kinds for metadata it cannot use.
        raise RefusedError(f"Cannot read the array {store}: {error}") from None
    if layout.zarr_format == 3:
        attributes, names = dict(document.get("attributes") or {}), document.get("dimension_names")
    else:
        attributes, names = read_document(store, ".zattrs") or {}, None
    for_xarray = attributes.pop(XARRAY_NAMES, None)
    names = names or for_xarray
    fits = isinstance(names, list) and len(names) == len(document["shape"])
    return Metadata(layout, tuple(names or ()) if fits else None, attributes)


def _why_no_array(store: Store) -> str:
    if not store.listable:
        if store.get("zarr.json") or store.get(".zgroup"):
            return f"{store} is a Zarr group, not an array. Add the name of a member to the URL."
        return f"The server has no zarr.json or .zarray at {store}. Give the URL of an array's folder."
    if not store.exists():
        if "*" in store.root:
            return f"{store} does not exist. One array is needed here, not a glob."
        (above, name), hint = store.split(), ""
        with contextlib.suppress(OSError):
            hint = suggest(name, above.names())
        return f"{store} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}"
    names = store.names()
    if "zarr.json" not in names and ".zgroup" not in names:
        inner = next((name for name in sorted(names) if name.endswith(".zarr")), None)
        example = f", such as {store.path(inner)}" if inner else ""
        return f"{store} is not a Zarr array: it has no zarr.json or .zarray. Give an array's folder{example}."
    held = zip(sorted(names), store.map(store.names, sorted(names)), strict=True)
    members = [name for name, inner in held if {"zarr.json", ".zarray", ".zgroup"} & set(inner)]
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
    return _parse(json.dumps({**document, "attributes": {}} if "attributes" in document else document))


@functools.lru_cache(64)  # A run reads the same metadata again and again, and zarr-python takes milliseconds.
def _parse(text: str) -> Layout:
    document = json.loads(text)
    if (rank := len(document.get("shape", ()))) > _MOST_AXES:
        raise ValueError(f"it has {rank} axes, and the limit is {_MOST_AXES}.")
    if '"id": "pickle"' in text:
        raise ValueError("its codec is pickle, which would run whatever code the chunks hold.")
    with _WARNINGS, warnings.catch_warnings(action="ignore"):
        array = open_in_memory(document, {})
    if array.dtype.kind not in "biufc":
        raise ValueError(f"its values are {array.dtype}, and only numbers and booleans can be processed.")
    dtype = array.dtype.newbyteorder("=")
    fill = None if array.fill_value is None else np.array(array.fill_value, dtype).tobytes()
    version = document["zarr_format"]
    parts = _parse_v3(document, dtype) if version == 3 else _parse_v2(document)
    layout = Layout(shape=tuple(array.shape), dtype=dtype, fill=fill, zarr_format=version, **parts)
    if not layout.shape:
        return replace(layout, shape=(1,), chunks=(1,), shards=layout.shards and (1,), scalar=True)
    # An empty array may have chunks of length 0.
    return replace(layout, chunks=tuple(max(c, 1) for c in layout.chunks))


def _parse_v2(document: Document) -> dict[str, Any]:
    settings = dict(document.get("compressor") or {"id": "none"})
    name = settings.pop("id")
    plain = (
        name in (*_COMPRESSORS, "none")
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
        "general": None if plain else {**document, "shape": document["chunks"], "dimension_separator": "."},
    }


def _parse_v3(document: Document, dtype: np.dtype[Any]) -> dict[str, Any]:
    grid, grid_settings = _named(document["chunk_grid"])
    if grid != "regular":
        raise ValueError(f"its chunk grid is {grid}, and only a regular one can be processed.")
    encoding, key_settings = _named(document["chunk_key_encoding"])
    separator = key_settings.get("separator", "/" if encoding == "default" else ".")
    parts = {
        "chunks": tuple(grid_settings["chunk_shape"]),
        "shards": None,
        "key_prefix": "c" + separator if encoding == "default" else "",
        "separator": separator,
    }
    codecs = document["codecs"]
    name, sharding = _named(codecs[0])
    if len(codecs) == 1 and name == "sharding_indexed" and parts["chunks"]:
        index = [_named(codec) for codec in sharding["index_codecs"]]
        if index[0] == _named(_BYTES) and [name for name, _ in index[1:]] in ([], ["crc32c"]):
            codecs = sharding["codecs"]
            parts.update(
                shards=parts["chunks"],
                chunks=tuple(sharding["chunk_shape"]),
                index_first=sharding.get("index_location") == "start",
                index_checksum=len(index) == 2,
            )
    chain = [_named(codec) for codec in codecs]
    name, settings = next((codec for codec in chain if codec[0] in _COMPRESSORS), ("none", {}))
    if name == "blosc":
        settings = {**settings, "shuffle": _SHUFFLES.index(settings.get("shuffle", "noshuffle"))}
    plain = [name for name, _ in chain] == ["bytes", name][: 1 if name == "none" else 2]
    if not (plain and (dtype.itemsize == 1 or chain[0][1].get("endian", "little") == "little")):
        parts["general"] = {
            **{key: document[key] for key in ("zarr_format", "node_type", "data_type", "fill_value")},
            "shape": parts["chunks"],
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": parts["chunks"]}},
            "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "."}},
            "codecs": codecs,
        }
        if name == "none" and {name for name, _ in chain} - {"bytes", "transpose", "crc32c"}:
            name = "other"
    return {**parts, "compressor": Compressor(name, settings)}


def _named(entry: str | Document) -> tuple[str, Document]:
    return (entry, {}) if isinstance(entry, str) else (entry["name"], entry.get("configuration") or {})


def documents(metadata: Metadata) -> dict[str, bytes]:
    """The metadata files of an output, by key. The one that makes it an array comes last."""
    layout, attributes = metadata.layout, dict(metadata.attributes)
    names = None if metadata.names is None else list(metadata.names)
    shape, chunks = ([], []) if layout.scalar else (list(layout.shape), list(layout.chunks))
    name, settings = layout.compressor.name, layout.compressor.settings
    fill = None if layout.fill is None else _json_number(layout.fill_value)
    if layout.zarr_format == 2:
        if names is not None and None not in names:
            attributes[XARRAY_NAMES] = names
        array = {
            "zarr_format": 2,
            "shape": shape,
            "chunks": chunks,
            "dtype": layout.dtype.str,
            "fill_value": fill,
            "order": "C",
            "filters": None,
            "compressor": None if name == "none" else {"id": name, **settings},
            "dimension_separator": layout.separator,
        }
        return {".zattrs": dump(attributes), ".zarray": dump(array)}
    if name == "blosc":
        settings = {**settings, "shuffle": _SHUFFLES[settings["shuffle"]], "typesize": layout.dtype.itemsize}
    elif name == "zstd":
        settings = {"checksum": False, **settings}
    codecs: list[Any] = [_BYTES] if name == "none" else [_BYTES, {"name": name, "configuration": settings}]
    if layout.shards:
        index = {"index_codecs": [_BYTES, {"name": "crc32c"}], "index_location": "end"}
        sharding = {"chunk_shape": chunks, "codecs": codecs, **index}
        codecs, chunks = [{"name": "sharding_indexed", "configuration": sharding}], list(layout.shards)
    array = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": layout.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": layout.separator}},
        "fill_value": fill,
        "codecs": codecs,
        "attributes": attributes,
        **({"dimension_names": names} if names else {}),
    }
    return {"zarr.json": dump(array)}


def dump(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode()


def _json_number(value: Any) -> Any:
    if value.dtype.kind == "c":
        return [_json_number(value.real), _json_number(value.imag)]
    if np.isfinite(value):
        return value.item()
    return "NaN" if np.isnan(value) else "Infinity" if value > 0 else "-Infinity"
