"""The layout of an output: the source's, except where the user says otherwise."""

from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape, count_chunks
from tilewright.storage.arrays.layout import Compressor, Layout

# The compressors that an output may have, with their default settings.
COMPRESSORS: dict[str, dict[str, Any]] = {
    "zstd": {"level": 0},
    "blosc": {"cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0},
    "gzip": {"level": 5},
    "none": {},
}


def derive_layout(
    source: Layout,
    dtype: np.dtype[Any],
    *,
    chunks: Shape | None = None,
    shards: Shape | None = None,
    compressor: str | None = None,
    zarr_format: int | None = None,
) -> Layout:
    """An output's layout, which takes from the source whatever is not given. `shards=()` asks for no shards."""
    zarr_format = zarr_format or source.zarr_format
    chunks = chunks or source.chunks
    if shards and (zarr_format == 2 or source.scalar):
        raise RefusedError("Shards need Zarr format 3 and at least one axis. Add --zarr-format 3.")
    if shards is None and zarr_format == 3:
        shards = source.shards
    if shards and any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
        fitting = (n * chunk for n, chunk in zip(count_chunks(shards, chunks), chunks, strict=True))
        raise RefusedError(
            f"Shards of {format_shape(shards)} do not hold whole chunks of {format_shape(chunks)}. "
            f"Use --shards {format_shape(fitting)}, or --shards none."
        )
    if zarr_format == 3:
        separator = "/"
    elif source.zarr_format == 2:
        separator = source.separator
    else:
        separator = "."
    return Layout(
        shape=source.shape,
        dtype=dtype,
        chunks=source.chunks if source.scalar else chunks,
        shards=shards or None,
        fill=_fill(source, dtype, zarr_format),
        zarr_format=zarr_format,
        compressor=_compressor(source.compressor, compressor, dtype, zarr_format),
        key_prefix="c/" if zarr_format == 3 else "",
        separator=separator,
        scalar=source.scalar,
    )


def _fill(source: Layout, dtype: np.dtype[Any], zarr_format: int) -> bytes | None:
    """An output's fill value: the source's if the new type can hold it, and otherwise zero."""
    if source.fill is None and zarr_format == 2:
        return None
    if not (np.can_cast(source.dtype, dtype) or dtype.kind == source.dtype.kind == "f"):
        return bytes(dtype.itemsize)
    with np.errstate(over="ignore"):
        value = np.array([source.fill_value]).astype(dtype)
    if dtype.kind in "fc":  # Metadata spells one NaN only.
        parts = value.view(value.real.dtype)
        parts[np.isnan(parts)] = np.nan
    return value.tobytes()


def _compressor(source: Compressor, wanted: str | None, dtype: np.dtype[Any], zarr_format: int) -> Compressor:
    """An output's compressor: the wanted one or else the source's, with the source's settings where they apply."""
    name = wanted or source.name
    if name in ("zlib", "bz2") and zarr_format == 2:
        return source
    if name == "zlib":
        return Compressor("gzip", {"level": max(source.settings.get("level", 1), 0)})
    if name not in COMPRESSORS:  # Not every reader has it.
        name = "zstd"
    settings = dict(COMPRESSORS[name])
    if name == source.name:
        settings |= {key: source.settings[key] for key in settings if key in source.settings}
        if source.settings.get("checksum") and zarr_format == 3:
            settings["checksum"] = True
    if name == "blosc" and settings["shuffle"] not in (0, 1, 2):  # numcodecs' automatic choice, or GDAL's words.
        settings["shuffle"] = 2 if settings["shuffle"] == -1 and dtype.itemsize == 1 else 1
    return Compressor(name, settings)
