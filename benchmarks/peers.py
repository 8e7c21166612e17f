"""Runs the same job with Dask, dask-image or Cubed, and prints the seconds of each repeat as JSON.

usage: peers.py SOURCE OUTPUT STEP SETTING [SETTING ...] [--repeats N] [--cold]

A setting is threads:BLOCK, PROCESSESxTHREADS:BLOCK or cubed:BLOCK, such as 4x4:256.
"""

import argparse
import contextlib
import importlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def blur(x: Any, xp: Any, ndimage: Any) -> Any:
    result = ndimage.gaussian_filter(x.astype(xp.float32, copy=False), 2)
    return result if x.dtype.kind == "f" else xp.rint(result).astype(x.dtype)


def sharpen(x: Any, xp: Any, ndimage: Any) -> Any:
    values = x.astype(xp.float32)
    return xp.rint(xp.clip(2 * values - ndimage.gaussian_filter(values, 2), 0, 65535)).astype(x.dtype)


def median(x: Any, xp: Any, ndimage: Any) -> Any:
    return ndimage.median_filter(x, 5)


HALOS = {"gaussian": 8, "sharpen": 8, "median": 2, "scipy": 8, "label": 0}


def apply(block: Any, step: str) -> Any:
    if step == "scipy":
        from scipy import ndimage

        return blur(block, np, ndimage)
    import cupy as cp
    from cupyx.scipy import ndimage

    return {"gaussian": blur, "sharpen": sharpen, "median": median}[step](cp.asarray(block), cp, ndimage).get()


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


def once(source: Path, output: Path, step: str, kind: str, block: int, part: bool = False) -> float:
    import zarr

    # Before the clock starts.
    importlib.import_module("dask_image.ndmeasure" if step == "label" else "cubed" if kind == "cubed" else "dask.array")
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    shutil.copy(source / "zarr.json", output)
    began, halo = time.perf_counter(), HALOS[step]
    if step == "label":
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
        blocks = [int(setting.split(":")[1]) for setting in given.settings if setting.startswith(f"{kind}:")]
        with workers(kind):
            job = given.source, given.output, given.step
            if not given.cold:
                once(*job, kind.replace("cubed", "threads"), blocks[0], part=True)
            for block in blocks:
                seconds[f"{kind}:{block}"] = [once(*job, kind, block) for _ in range(given.repeats)]
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
