"""The layout of an output: the source's, except where the user says otherwise."""

from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape, count
from tilewright.storage.arrays.layout import Compressor, Layout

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
    """`shards=()` asks for none."""
    zarr_format = zarr_format or source.zarr_format
    chunks = chunks or source.chunks
    if shards and (zarr_format == 2 or source.scalar):
        raise RefusedError("Shards need Zarr format 3 and at least one axis. Add --zarr-format 3.")
    if shards is None and zarr_format == 3:
        shards = source.shards
    if shards and any(s % c for s, c in zip(shards, chunks, strict=True)):
        fitting = (n * c for n, c in zip(count(shards, chunks), chunks, strict=True))
        raise RefusedError(
            f"Shards of {format_shape(shards)} do not hold whole chunks of {format_shape(chunks)}. "
            f"Use --shards {format_shape(fitting)}, or --shards none."
        )
    return Layout(
        shape=source.shape,
        dtype=dtype,
        chunks=source.chunks if source.scalar else chunks,
        shards=shards or None,
        fill=_fill(source, dtype, zarr_format),
        zarr_format=zarr_format,
        compressor=_compressor(source.compressor, compressor, dtype, zarr_format),
        key_prefix="c/" if zarr_format == 3 else "",
        separator="/" if zarr_format == 3 else source.separator if source.zarr_format == 2 else ".",
        scalar=source.scalar,
    )


def _fill(source: Layout, dtype: np.dtype[Any], zarr_format: int) -> bytes | None:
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
