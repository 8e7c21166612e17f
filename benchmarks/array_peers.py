"""Runs a job of arrays.py with a script, xarray, Dask or Cubed, and prints the seconds of each repeat as JSON.

usage: array_peers.py SOURCE OUTPUT ROW PEER MEMORY REPEATS

OUTPUT must hold the metadata of the result. Blocks go to the GPU for `deskew` and `deconvolve`, if there is one. A mean
or a copy of data that is decoded on the host gains nothing there.
"""

import itertools
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cubed
import dask.array as da
import numpy as np
import tensorstore
import xarray
import zarr
from volumes import GPU

THREADS = len(os.sched_getaffinity(0))
BLOCK_THREADS = min(THREADS, 8)  # Each holds a block on the GPU.
ANGLE, STEP, PIXEL = 31.8, 0.4, 0.104
SHEAR = round(STEP * math.cos(math.radians(ANGLE)) / PIXEL, 9)
ITERATIONS, HALO, BLOCK = 10, 20, 128
PSF = np.exp(-sum(x**2 for x in np.ogrid[-7:8, -7:8, -7:8]) / 8).astype("float32")

if GPU:
    import cupy as xp
    from cupyx.scipy import fft, ndimage
else:
    import numpy as xp
    from scipy import fft, ndimage


def on_device(function: Callable[..., Any], block: Any, *arguments: Any) -> Any:
    if not GPU:
        return function(block, *arguments)
    with xp.cuda.Stream(non_blocking=True):
        return function(xp.asarray(block), *arguments).get()


def sheared(planes: Any, first_plane: int, rows: int) -> Any:
    matrix = xp.asarray([[1, 0, 0], [-SHEAR, 1, 0], [0, 0, 1]])
    shape = len(planes), rows, planes.shape[2]
    return ndimage.affine_transform(planes, matrix, (0, -SHEAR * first_plane, 0), shape, order=1)


def deconvolved(block: Any) -> Any:
    """Richardson-Lucy with the spectra made once, and the block padded to lengths that suit the FFT."""
    shape, own = [fft.next_fast_len(n + 7, real=True) for n in block.shape], tuple(map(slice, block.shape))
    data, estimate, kernel = (xp.zeros(shape, "float32") for _ in range(3))
    data[own], estimate[own], kernel[:15, :15, :15] = block, 1, xp.asarray(PSF / PSF.sum())
    blur = fft.rfftn(xp.roll(kernel, (-7, -7, -7), (0, 1, 2)))
    unblur = blur.conj()
    for _ in range(ITERATIONS):
        ratio = data / xp.maximum(fft.irfftn(fft.rfftn(estimate) * blur, shape), 1e-6)
        estimate *= fft.irfftn(fft.rfftn(ratio) * unblur, shape)
    return estimate[own]


def opened(path: Path, **more: Any) -> Any:
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}, "context": {"file_io_sync": False}}
    return tensorstore.open(spec, **more).result()


def each_box(shape: Any, block: Any, function: Callable[[tuple[slice, ...]], Any], threads: int) -> list[Any]:
    along = (
        [slice(at, min(at + n, length)) for at in range(0, length, n)] for length, n in zip(shape, block, strict=True)
    )
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, itertools.product(*along)))


def script(row: str, source: Path, output: Path, memory: int) -> None:
    """What a user could write with tensorstore and threads. `memory` is for all the threads together."""
    x, y = opened(source), opened(output)
    chunks = y.chunk_layout.write_chunk.shape

    def sum_of(box: tuple[slice, ...]) -> Any:
        total = np.zeros((2, *y.shape))
        for start in range(box[0].start, box[0].stop, 4):
            maps = x[start : min(start + 4, box[0].stop)].read().result()
            total[0] += np.nansum(maps, 0, "float64")
            total[1] += (maps == maps).sum(0)
        return total

    def shear(box: tuple[slice, ...]) -> None:
        y[box[0], :, box[2]] = on_device(sheared, x[box].read().result(), box[0].start, y.shape[1])

    def sharpen(box: tuple[slice, ...]) -> None:
        wide = tuple(slice(max(s.start - HALO, 0), min(s.stop + HALO, n)) for s, n in zip(box, x.shape, strict=True))
        own = tuple(slice(s.start - w.start, s.stop - w.start) for s, w in zip(box, wide, strict=True))
        y[box] = on_device(lambda block: deconvolved(block)[own], x[wide].read().result())

    if row == "mean":
        total, count = sum(each_box(x.shape[:1], [-(-x.shape[0] // THREADS)], sum_of, THREADS))
        y[...] = (total / count).astype("float32")
    elif row == "rechunk":  # Two passes, each in the largest blocks that fit.
        elements = memory // THREADS // 3 // 4
        maps = max(elements // math.prod(x.shape[1:]), 1)
        columns = min(max(elements // math.prod(chunks), 1) * chunks[2], x.shape[2])
        layout = tensorstore.ChunkLayout(write_chunk_shape=(maps, chunks[1], columns))
        like = {"dtype": x.dtype, "shape": x.shape, "codec": x.codec, "chunk_layout": layout}
        between = opened(output.with_name("between.zarr"), create=True, delete_existing=True, **like)
        each_box(
            x.shape, (maps, *x.shape[1:]), lambda box: between[box].write(x[box].read().result()).result(), THREADS
        )
        block = x.shape[0], chunks[1], columns
        each_box(x.shape, block, lambda box: y[box].write(between[box].read().result()).result(), THREADS)
        shutil.rmtree(output.with_name("between.zarr"))
    elif row == "deskew":
        each_box(x.shape, (chunks[0], x.shape[1], chunks[2]), shear, BLOCK_THREADS)
    else:
        each_box(x.shape, (BLOCK,) * 3, sharpen, BLOCK_THREADS)


def with_dask(row: str, source: Path, output: Path, memory: int) -> None:
    stored, result = zarr.open_array(source, mode="r"), zarr.open_array(output)
    if row == "mean":
        maps = da.from_zarr(stored, chunks=(16, -1, -1))
        computed = xarray.DataArray(maps, dims=["time", "y", "x"]).mean("time").data
    elif row == "deskew":
        planes = da.from_zarr(stored, chunks=(result.chunks[0], -1, result.chunks[2]))

        def shear(block: Any, block_id: tuple[int, ...]) -> Any:
            return on_device(sheared, block, block_id[0] * result.chunks[0], result.shape[1])

        chunks = planes.chunks[0], result.shape[1:2], planes.chunks[2]
        computed = planes.map_blocks(shear, chunks=chunks, meta=np.empty((0, 0, 0), stored.dtype))
    else:
        overlap = {"depth": HALO, "boundary": "none", "meta": np.empty((0, 0, 0), "float32")}
        computed = da.from_zarr(stored, chunks=BLOCK).map_overlap(lambda b: on_device(deconvolved, b), **overlap)
    da.store(computed, result, lock=False, num_workers=THREADS if row == "mean" else BLOCK_THREADS)


def with_cubed(row: str, source: Path, output: Path, memory: int) -> None:
    result, work = zarr.open_array(output), output.with_name("cubed")
    spec = cubed.Spec(work_dir=str(work), allowed_mem=memory // THREADS, executor_name="threads")
    cubed.to_zarr(cubed.from_array(zarr.open_array(source, mode="r"), spec=spec).rechunk(result.chunks), result)
    shutil.rmtree(work, ignore_errors=True)


def main(source: str, output: str, row: str, peer: str, memory: str, repeats: str) -> None:
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    seconds = []
    warm_ups = int(row in ("deskew", "deconvolve"))  # These compile kernels.
    for _ in range(warm_ups + int(repeats)):
        shutil.rmtree(Path(output, "c"), ignore_errors=True)
        began = time.perf_counter()
        {"script": script, "dask": with_dask, "cubed": with_cubed}[peer](row, Path(source), Path(output), int(memory))
        seconds.append(time.perf_counter() - began)
    print(json.dumps(seconds[warm_ups:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
