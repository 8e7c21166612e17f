"""The benchmarks' sources: noisy data made on the GPU and encoded by tensorstore, on the CPU.

Without a GPU, each has a sixteenth of its stated size.
"""

import functools
import importlib
import json
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

import tilewright as tw
from tilewright.cluster.pools.hardware import gpu_count
from tilewright.tasks.compute.arrays import to_host

GPU = gpu_count() > 0
SIDE = 2048 if GPU else 512
GIB = 256 * SIDE**2

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
BLOSC = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 2, "blocksize": 0}
CODECS: dict[str, list[Any]] = {
    "none": [BYTES],
    "zstd": [BYTES, {"name": "zstd", "configuration": {"level": 0, "checksum": False}}],
    "blosc": [BYTES, {"name": "blosc", "configuration": BLOSC}],
}
SHARDED = [{"name": "sharding_indexed", "configuration": {"chunk_shape": [64] * 3, "codecs": CODECS["zstd"]}}]


@dataclass(frozen=True)
class Kind:
    """An array of 4 GiB."""

    codecs: list[Any]
    objects: tuple[int, ...] = (128, 128, 128)
    shape: tuple[int, ...] = (512, SIDE, SIDE)
    dtype: str = "uint16"


KINDS = {
    **{name: Kind(codecs) for name, codecs in CODECS.items()},
    "shards": Kind(SHARDED, objects=(512, 512, 512)),
    "raster": Kind(CODECS["zstd"], objects=(512, 512), shape=(16 * SIDE,) * 2, dtype="float32"),
}


def backend() -> tuple[Any, Any]:
    return tw.backend(importlib.import_module("cupy" if GPU else "numpy").zeros(0))


def free_memory() -> None:
    if GPU:
        backend()[0].get_default_memory_pool().free_all_blocks()


def microscope(shape: tuple[int, ...], seed: int = 0) -> Any:
    """Bright blobs on a dim background, with shot noise, as float32 on the device."""
    xp, ndimage = backend()
    random = xp.random.default_rng(seed)
    field = ndimage.gaussian_filter(random.standard_normal(shape, xp.float32), 4)
    light = 100 + 1500 * xp.maximum(field / field.std() - 1, 0)
    return light + xp.sqrt(light) * random.standard_normal(shape, xp.float32)


@functools.lru_cache(1)
def _values(shape: tuple[int, ...], dtype: str) -> Any:
    slab = (shape[0] // 4, *shape[1:])
    values = np.concatenate([to_host(microscope(slab, seed).astype(dtype)) for seed in range(4)])
    free_memory()
    return values


def open_array(path: Path, like: Kind | None = None) -> Any:
    spec: dict[str, Any] = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    if like:
        grid = {"name": "regular", "configuration": {"chunk_shape": like.objects}}
        spec["metadata"] = {"shape": like.shape, "data_type": like.dtype, "chunk_grid": grid, "codecs": like.codecs}
    return tensorstore.open(spec, create=like is not None).result()


def volume(folder: Path, name: str, gib: int) -> Path:
    kind, path = KINDS[name], folder / f"{name}-{gib}.zarr"
    if path.exists():
        return path
    if gib == 4:
        values = _values(kind.shape, kind.dtype)
        open_array(path, kind).write(values, can_reference_source_data_indefinitely=True).result()
        return path
    return repeated(volume(folder, name, 4), path, gib / 4)


def repeated(base: Path, path: Path, times: float) -> Path:
    """Repeats, or cuts, an array's stored objects along the first axis, as hard links."""
    layers = len(os.listdir(base / "c"))
    for layer in range(int(layers * times)):
        shutil.copytree(base / "c" / str(layer % layers), path / "c" / str(layer), copy_function=os.link)
    metadata = json.loads((base / "zarr.json").read_text())
    metadata["shape"][0] = int(metadata["shape"][0] * times)
    (path / "zarr.json").write_text(json.dumps(metadata))
    return path


def stored_files(path: Path) -> list[Path]:
    return [file for file in (path / "c").rglob("*") if file.is_file()]


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in stored_files(path))


def largest_difference(ours: Path, theirs: Path) -> float:
    """Over the first 4 GiB, which the rest repeats, less the last cells, whose neighbours differ in a longer array."""
    xp, arrays = backend()[0], (open_array(ours), open_array(theirs))
    planes = 4 * GIB // math.prod(arrays[1].shape[1:]) // arrays[1].dtype.numpy_dtype.itemsize
    length, step, largest = planes - 8, planes // 4, 0.0
    for start in range(0, length, step):
        reads = [array[start : min(start + step, length)].read() for array in arrays]
        a, b = (xp.asarray(read.result()).astype(np.float32) for read in reads)
        largest = float(np.maximum(largest, float(xp.abs(a - b).max())))
    del a, b
    free_memory()
    return largest
