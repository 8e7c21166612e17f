"""Runs the same job with a script, Dask, dask-image or Cubed, and prints the seconds of each repeat as JSON.

usage: peers.py SOURCE OUTPUT STEP SETTING [SETTING ...] [--repeats N] [--cold]

A setting is script:BLOCK, cubed:BLOCK, or for Dask threads:BLOCK or PROCESSESxTHREADS:BLOCK. A block is one length for
all axes, or one for each, as in 4x4:256 or script:64,1024,1024.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import json
import os
import shutil
import time
from ast import literal_eval
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

SCRIPT_THREADS = 12


def blur(x: Any, xp: Any, ndimage: Any, sigma: Any = 2) -> Any:
    result = ndimage.gaussian_filter(x.astype(xp.float32, copy=False), sigma)
    return result if x.dtype.kind == "f" else xp.rint(result).astype(x.dtype)


def sharpen(x: Any, xp: Any, ndimage: Any) -> Any:
    values = x.astype(xp.float32)
    return xp.rint(xp.clip(2 * values - ndimage.gaussian_filter(values, 2), 0, 65535)).astype(x.dtype)


def median(x: Any, xp: Any, ndimage: Any) -> Any:
    return ndimage.median_filter(x, 5)


STEPS = {"gaussian": blur, "maps": functools.partial(blur, sigma=(0, 2, 2)), "sharpen": sharpen, "median": median}
STEPS |= {"narrow": functools.partial(blur, sigma=1), "wide": functools.partial(blur, sigma=5)}
HALOS: dict[str, Any] = {"gaussian": 8, "maps": (0, 8, 8), "sharpen": 8, "median": 2, "scipy": 8, "label": 0}
HALOS |= {"narrow": 4, "wide": 20}


def apply(block: Any, step: str) -> Any:
    if step == "scipy":
        from scipy import ndimage

        return blur(block, np, ndimage)
    import cupy as cp
    from cupyx.scipy import ndimage

    return STEPS[step](cp.asarray(block), cp, ndimage).get()


def script(source: Path, output: Path, step: str, block: Any, part: bool) -> None:
    """What a user could write: threads of tensorstore and CuPy, with a cache of chunks and pinned downloads."""
    import cupy as cp
    import cupyx
    import tensorstore
    from cupyx.scipy import ndimage

    def opened(path: Path, **more: Any) -> Any:
        return tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}, **more}).result()

    x = opened(source, context={"cache_pool": {"total_bytes_limit": 8 << 30}}, recheck_cached_data=False)
    y = opened(output, context={"file_io_sync": False})
    lengths, halo = np.broadcast_to(block, x.ndim), np.broadcast_to(HALOS[step], x.ndim)

    def one(corner: tuple[int, ...]) -> None:
        start = np.array(corner)
        stop = np.minimum(start + lengths, x.shape)
        low, high = np.maximum(start - halo, 0), np.minimum(stop + halo, x.shape)
        with cp.cuda.Stream(non_blocking=True):
            result = STEPS[step](cp.asarray(x[tuple(map(slice, low, high))].read().result()), cp, ndimage)
            result = cp.ascontiguousarray(result[tuple(map(slice, start - low, stop - low))])
            host = result.get(out=cupyx.empty_pinned(result.shape, result.dtype))
        y[tuple(map(slice, start, stop))].write(host, can_reference_source_data_indefinitely=True).result()

    corners = list(itertools.product(*map(range, [0] * x.ndim, x.shape, lengths)))
    if part:  # Or each thread would compile the kernels for itself.
        one(corners[0])
    with ThreadPoolExecutor(SCRIPT_THREADS) as threads:
        list(threads.map(one, corners[:SCRIPT_THREADS] if part else corners))


@contextlib.contextmanager
def workers(kind: str) -> Iterator[None]:
    if "x" not in kind:
        yield
        return
    from distributed import Client

    processes, threads = map(int, kind.split("x"))
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with Client(n_workers=processes, threads_per_worker=threads, **options):
        yield


def once(source: Path, output: Path, step: str, kind: str, block: Any, part: bool = False) -> float:
    import zarr

    # Before the clock starts.
    modules = {"script": "tensorstore", "cubed": "cubed"}
    importlib.import_module("dask_image.ndmeasure" if step == "label" else modules.get(kind, "dask.array"))
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    shutil.copy(source / "zarr.json", output)
    began, halo = time.perf_counter(), HALOS[step]
    if kind == "script":
        script(source, output, step, block, part)
    elif step == "label":
        import dask.array as da
        from dask_image import ndmeasure

        mask = zarr.open_array(source, mode="r")
        labels = ndmeasure.label(da.from_zarr(mask, chunks=block))[0]
        like = {"shape": mask.shape, "chunks": mask.chunks, "compressors": mask.compressors}
        da.store(labels, zarr.create_array(output, dtype=labels.dtype, overwrite=True, **like), lock=False)
    elif kind == "cubed":
        import cubed

        spec = cubed.Spec(work_dir=f"{output}-cubed", allowed_mem="2GB", executor_name="threads")
        x = cubed.from_array(zarr.open_array(source, mode="r"), chunks=block, spec=spec)
        core = (slice(halo, -halo),) * x.ndim
        overlap = {"dtype": x.dtype, "chunks": x.chunks, "depth": halo, "boundary": 0, "trim": False}
        cubed.to_zarr(cubed.map_overlap(lambda b: apply(b, step)[core], x, **overlap), zarr.open_array(output))
    else:
        import dask.array as da

        x = da.from_zarr(zarr.open_array(source, mode="r"), chunks=block)
        x = x[tuple(slice(n // 2) for n in x.shape)] if part else x
        y = x.map_overlap(apply, step=step, depth=halo, boundary="none", meta=np.empty((0,) * x.ndim, x.dtype))
        da.store(y, zarr.open_array(output), lock=False)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("step", choices=HALOS)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cold", action="store_true", help="no warm-up")
    given = parser.parse_args()
    os.environ["ZARR_CODEC_PIPELINE__PATH"] = "zarrs.ZarrsCodecPipeline"  # Dask's processes inherit it.
    seconds = {}
    for kind in dict.fromkeys(setting.split(":")[0] for setting in given.settings):
        blocks = [setting.split(":")[1] for setting in given.settings if setting.startswith(f"{kind}:")]
        with workers(kind):
            job = given.source, given.output, given.step
            if not given.cold:
                once(*job, kind.replace("cubed", "threads"), literal_eval(blocks[0]), part=True)
            for block in blocks:
                seconds[f"{kind}:{block}"] = [once(*job, kind, literal_eval(block)) for _ in range(given.repeats)]
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
