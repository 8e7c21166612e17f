"""Times `infer` beside the bare model and MONAI, and `label` beside dask-image. Needs the bench extra.

usage: python benchmarks/analysis.py [infer] [label] [--results FILE]

label: Tilewright's times are medians of three, with its worker up. dask-image's are single runs, with blocks of 512^3,
which were four times as fast as 256^3. Both must find the same number of objects. 1 GiB is 2**29 pixels.

infer: windows of 128^3, or 64^3 without a GPU, overlap by a quarter, with Gaussian blending and an argmax. On an H200
all sides take batches of 64. The bare model takes one batch in GPU memory. MONAI has the volume and the scores in host
memory (`buffer_steps=1`), or moves the whole volume from pinned memory and its classes back, or keeps both on the GPU.
The bare model and those last two are medians of three, and the rest single runs. Tilewright takes about 0.3 s to plan,
load its first tile and store its last, so its short runs are slower.
"""

import argparse
import contextlib
import json
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import machine, ours, peer, remove
from volumes import GIB, GPU, open_array, repeated, volume

import tilewright as tw
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.pools.pool import Pool

DEVICE = "cuda" if GPU else "cpu"
WINDOW, OVERLAP = 128 if GPU else 64, 0.25
BATCHES = (1, 2, 4, 8, 16, 32, 64) if GPU else (1, 2, 4, 8)
LARGE_TILE = (4 * WINDOW, 4 * WINDOW, 8 * WINDOW)
INFER_GIB = (4, 16, 64) if GPU else (4,)
PEER_SECONDS = 120


def infer(pool: Pool, folder: Path) -> dict[str, Any]:
    """Windows a second. All sides take the batch that suits the bare model best, and half precision on a GPU."""
    import torch
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import UNet

    def seconds(call: Callable[[], Any], repeats: int = 3) -> float:
        times = []
        for _ in range(repeats):
            began = time.monotonic()
            with torch.no_grad(), torch.autocast(DEVICE, torch.float16, enabled=GPU):
                call()
            if GPU:
                torch.cuda.synchronize()
            times.append(time.monotonic() - began)
        return statistics.median(times)

    def bare(batch: int) -> float:
        windows = torch.randn(batch, 1, *(WINDOW,) * 3, device=DEVICE)
        return 64 / seconds(lambda: all(model(windows) is not None for _ in range(64 // batch)))

    def classes(data: Any, **options: Any) -> Any:
        scores = sliding_window_inference(data, WINDOW, batch, model, OVERLAP, "gaussian", sw_device=DEVICE, **options)
        return scores[0, 1] > scores[0, 0]

    def monai() -> dict[str, float]:
        """By where the volume and its scores are. It leaves its classes in `expected`."""
        stored = torch.from_numpy(open_array(source).read().result())[None, None]
        data = stored.float()
        buffered = {"buffer_steps": 1, "buffer_dim": 0} if GPU else {}
        times = {"on the host": seconds(lambda: expected.copy_(classes(data, **buffered)), repeats=1)}
        if GPU:
            stored, data = stored.pin_memory(), data.cuda()
            times["moved whole to the GPU and back"] = seconds(lambda: expected.copy_(classes(stored.cuda().float())))
            times["kept on the GPU"] = seconds(lambda: classes(data))
        return {place: windows_in(source) / taken for place, taken in times.items()}

    torch.manual_seed(0)
    model = UNet(3, 1, 2, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2).eval()
    source, output = volume(folder, "blosc", 4), folder / "classes.zarr"
    expected = torch.empty(open_array(source).shape, dtype=torch.bool, pin_memory=GPU)
    model.to(DEVICE)
    best, batch = max((bare(batch), batch) for batch in BATCHES)
    found = {"batch": batch, "bare": best, "monai": monai()}
    print(found, flush=True)
    torch.cuda.empty_cache()

    step = tw.ops.infer(
        model.cpu(), window=WINDOW, overlap=OVERLAP, activation="argmax", half=GPU, batch=batch, channels=2
    )
    for name, tile in (("large tiles", LARGE_TILE), ("default tiles", None)):
        ours(pool, source, output, step, repeats=1, tile=tile)
        if (agreement := float((open_array(output).read().result() == expected.numpy()).mean())) < 0.995:
            raise AssertionError(f"Only {agreement:.2%} of the cells have MONAI's class.")
        found[name] = {"agreement": agreement}
        for gib in INFER_GIB:
            path = volume(folder, "blosc", gib)
            speed = windows_in(path) / ours(pool, path, output, step, repeats=1, tile=tile).seconds[0]
            found[name][f"{gib * GIB / 2**30:g} GiB"] = {"ours": speed, "of bare": speed / best}
        print(name, found[name], flush=True)
    return found


def windows_in(source: Path) -> int:
    return math.prod(math.ceil((n - WINDOW) / (WINDOW * (1 - OVERLAP))) + 1 for n in open_array(source).shape)


def label(pool: Pool, folder: Path) -> dict[str, Any]:
    """Seconds, from a stored mask to stored labels, by the size of the uint16 volume that the mask was made of."""
    mask, output, theirs = folder / "mask.zarr", folder / "labels.zarr", folder / "theirs.zarr"
    ours(pool, volume(folder, "blosc", 4), output, tw.ops.gaussian(2), repeats=1)
    ours(pool, output, mask, tw.ops.threshold(level=400), repeats=1)
    masks = {gib: repeated(mask, folder / f"mask-{gib}.zarr", gib / 4) for gib in (1, 2, 4, 8, 16)}
    ours(pool, masks[1], output, tw.ops.label, repeats=1)
    rows: dict[int, dict[str, Any]] = {}
    for gib, source in masks.items():
        rows[gib] = {"ours": statistics.median(ours(pool, source, output, tw.ops.label).seconds)}
        rows[gib]["objects"] = highest_label(output)
        print(gib, rows[gib], flush=True)
    remove(output)

    def dask(gib: int, *settings: str) -> tuple[float, str]:
        times = peer(masks[gib], theirs, "label", *settings, "--cold", timeout=(PEER_SECONDS + 5) * len(settings))
        (seconds,), best = min((seconds, setting) for setting, seconds in times.items())
        if (objects := highest_label(theirs)) != rows[gib]["objects"]:
            raise AssertionError(f"dask-image finds {objects} objects, not {rows[gib]['objects']}.")
        rows[gib] |= {"dask-image": seconds, "setting": best, "ratio": seconds / rows[gib]["ours"]}
        print(gib, rows[gib], times, flush=True)
        return seconds, best

    # Its time grows at least as the volume does, so this goes straight to the largest that it could finish.
    seconds, best = dask(1, "threads:256", "threads:512")
    for gib in (gib for gib in (16, 8, 4, 2) if seconds * gib < PEER_SECONDS):
        with contextlib.suppress(subprocess.TimeoutExpired):
            dask(gib, best)
            break
    return {f"{gib * GIB / 2**30:g} GiB": row for gib, row in rows.items()}


def highest_label(path: Path) -> int:
    """Both sides number objects from the start of the array, by cells or by blocks, so it is at the end."""
    array = open_array(path)
    ends = array[array.shape[0] - 32 :], array[tuple(slice(max(n - 512, 0), n) for n in array.shape)]
    return max(int(end.read().result().max()) for end in ends)


def main() -> None:
    rows = {"infer": infer, "label": label}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(rows))
    parser.add_argument("--memory-folder", default="/dev/shm")
    parser.add_argument("--results", type=Path, default=Path("analysis.json"))
    given, results = parser.parse_args(), machine()
    with tempfile.TemporaryDirectory(dir=given.memory_folder) as folder:
        for row in given.rows:
            with contextlib.closing(open_pool(lambda: None)) as pool:
                results[row] = rows[row](pool, Path(folder))
            print(row, results[row], flush=True)
            given.results.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
