"""Measures the table of docs/internals/performance.md. Needs the bench extra, 90 GiB in --memory-folder, and a GPU
for all but the row cpu. The row nuclei needs the public data in TILEWRIGHT_TEST_DATA.

usage: python benchmarks/throughput.py [ROW ...] [--results FILE]

By default it times both peers three times and takes the medians, with workers up and kernels compiled on both sides.
The page's figures are from runs with `--repeats 1`. Those named their rows, as in `zstd:script`, and
timed Dask only for gzip, the one layout on which it has beaten the script. charts.py draws the results, and ceilings.py
measures what bounds them.

Tilewright takes 16 GiB through Ray with its defaults, and reads each source byte once. Its time includes planning,
checksums, fsync, the ledger and the final audit. nvCOMP's decoders limit gzip and zstd planes.
Each chunk of the nuclei holds their 60 planes twice, and libzstd finds that repeat.

The peers take 4 GiB of the same data, and do not sync. The script has 12 threads, a cache of chunks and pinned
downloads. Dask has `map_overlap`, zarrs' codecs and 16 threads. Their blocks are 256^3, a shard, or a slab of planes,
and the row `tune` tries others.

Without a GPU, Dask has the best of six settings, and Cubed the better of two. Tilewright's and Dask's rates are medians
of three, and Cubed's is a single run. The page shows the middle one of five such runs.
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peers
from harness import machine, ours, peer, rate, remove
from volumes import Kind, blosc, largest_difference, microscope, open_array, stored_bytes, stored_files, volume

import tilewright as tw
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.pools.pool import Pool
from tilewright.tasks.chunkio.meter import SECTIONS

Figures = dict[str, Any]


@tw.task(halo=8)
def sharpen(tile: Any) -> Any:
    return peers.sharpen(tile, *tw.backend(tile))


GAUSSIAN = tw.ops.gaussian(sigma=2)
STEPS = {
    "gaussian": GAUSSIAN,
    "scipy": GAUSSIAN,
    "maps": tw.ops.gaussian(sigma=(0, 2, 2)),
    "narrow": tw.ops.gaussian(sigma=1),
    "wide": tw.ops.gaussian(sigma=5),
    "sharpen": sharpen,
    "median": tw.ops.median(size=5),
}
# Source, step, and the peers' block. The row "tune" tries others.
RACES = {
    **{name: (name, "gaussian", "256") for name in ("none", "blosc", "zstd", "checksum", "crc32c", "bitshuffle")},
    "task": ("zstd", "sharpen", "256"),
    "median": ("zstd", "median", "256"),
    "sigma-1": ("zstd", "narrow", "256"),
    "sigma-5": ("zstd", "wide", "256"),
    "uint8": ("uint8", "gaussian", "256"),
    "thin": ("thin", "gaussian", "256"),
    "odd": ("odd", "gaussian", "256,300,301"),
    "small": ("small", "gaussian", "256"),
    "gzip": ("gzip", "gaussian", "256"),
    "shards": ("shards", "gaussian", "512"),
    "zstd-planes": ("zstd-planes", "gaussian", "32,2048,2048"),
    "blosc-planes": ("blosc-planes", "gaussian", "64,1024,1024"),
    "nuclei": ("nuclei", "gaussian", "256"),
    "climate": ("climate", "maps", "8,721,1440"),
    "raster": ("raster", "gaussian", "4096"),
    "cpu": ("blosc", "scipy", "256"),
}
PEERS = {"script": "script", "dask": "threads"}  # The kind of each, as peers.py names it.
TOLERANCES = {
    "raster": 1e-2,
    "climate": 1e-2,
    "median": 0,
}  # Of the two sides' outputs. The others may round differently, by 1.


class Bench:
    def __init__(self, folder: Path, disk: Path, repeats: int) -> None:
        self.folder, self.disk, self.repeats = folder, disk, repeats
        self.output, self.theirs = folder / "ours.zarr", folder / "theirs.zarr"
        self._pool: Pool | None = None

    def pool(self, device: str = "gpu") -> Pool:
        """Workers that have run a job, so that they are up and their kernels compiled."""
        if self._pool is None or self._pool.gpu != (device == "gpu"):
            self.close()
            self._pool = open_pool(lambda: None, device=device)
            ours(self._pool, volume(self.folder, "blosc", 4), self.output, GAUSSIAN, repeats=1 + (device == "cpu"))
            self.free_gpu()
        return self._pool

    def free_gpu(self) -> None:
        """Has the worker hand its buffers back, as it does when a run ends. So does any job with a budget."""
        if self._pool and self._pool.gpu:
            if not (source := self.folder / "tiny.zarr").exists():
                open_array(source, Kind(blosc(), objects=(64, 64), shape=(64, 64))).write(1).result()
            ours(self._pool, source, self.folder / "tiny-copy.zarr", tw.ops.copy, repeats=1, memory=1 << 30)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def race(self, name: str, *peer_names: str) -> Figures:
        """Tilewright beside these peers, by default all that can run the job. The ratio is to the fastest."""
        kind, step, block = RACES[name]
        gib, pool = (4, self.pool("cpu")) if name == "cpu" else (16, self.pool())
        source, small = volume(self.folder, kind, gib), volume(self.folder, kind, 4)
        settings = {each: f"{PEERS[each]}:{block}" for each in peer_names or (["dask"] if name == "cpu" else PEERS)}
        seconds = peer(small, self.theirs, step, *settings.values(), "--repeats", str(self.repeats))
        rates = {each: rate(4, seconds[setting]) for each, setting in settings.items()}
        ours(pool, small, self.output, STEPS[step], repeats=1)  # It compiles this layout's kernels.
        size = stored_bytes(self.output) / stored_bytes(self.theirs)
        timed = ours(pool, source, self.output, STEPS[step], repeats=self.repeats)
        self.free_gpu()
        difference = compare(self.output, self.theirs, TOLERANCES.get(name, 1))
        read = timed.stats.totals["bytes read"] / (stored_bytes(small) * gib / 4)
        if kind not in ("none", "blosc", "zstd"):  # Other rows use these too.
            remove(source)
            remove(small)
        return {
            "ours": timed.rate(gib),
            **rates,
            "ratio": timed.rate(gib) / max(rates.values()),
            "bottleneck": timed.result.bottleneck,
            "read": read,
            "size": size,
            "difference": difference,
            "busy": {
                phase: timed.stats.totals[phase] / timed.stats.working_seconds for part in SECTIONS for phase in part
            },
            "seconds": timed.seconds,
            "peers' seconds": seconds,
        }

    def tune(self, *names: str) -> Figures:
        """The peers' GB/s at each setting."""
        found = {}
        for name in names or RACES:
            kind, step, block = RACES[name]
            lengths = [int(length) for length in block.split(",")]
            blocks = [",".join(map(str, [int(lengths[0] * factor), *lengths[1:]])) for factor in (0.5, 1, 2)]
            kinds = ["threads", "4x4"] if name == "cpu" else ["script", "threads", "4x4"]
            settings = [f"{workers}:{each}" for workers in kinds for each in blocks[kind == "shards" :]]
            seconds = peer(volume(self.folder, kind, 4), self.theirs, step, *settings)
            found[name] = {setting: round(rate(4, each), 2) for setting, each in seconds.items()}
            print(name, found[name], flush=True)
        return found

    def cold(self) -> Figures:
        """Whole commands, once each."""
        self.close()
        source, setting = volume(self.folder, "zstd", 16), f"threads:{RACES['zstd'][2]}"
        remove(self.output)
        remove(self.theirs)
        began = time.monotonic()
        words = ["run", str(source), str(self.output), "gaussian", "sigma=2"]
        subprocess.run([sys.executable, "-m", "tilewright", *words], check=True)
        middle = time.monotonic()
        (computing,) = peer(source, self.theirs, "gaussian", setting, "--cold")[setting]
        command, script = middle - began, time.monotonic() - middle
        compare(self.output, self.theirs, 1)
        return {
            "ours seconds": command,
            "dask seconds": script,
            "ratio": script / command,
            "dask": rate(16, [computing]),
        }

    def kernels(self) -> Figures:
        """GB/s on one 256^3 tile with its halo, in GPU memory."""
        import cupy as cp
        from cupyx.profiler import benchmark
        from cupyx.scipy import ndimage

        from tilewright.storage.conventions.description import ArrayDescription
        from tilewright.tasks.gpu.fusion import fuse
        from tilewright.tasks.steps.step import StepInput

        found = {}
        for name, general in (("gaussian", peers.blur), ("median", peers.median)):
            halo = peers.HALOS[name]
            tile = microscope((256 + 2 * halo,) * 3).astype(cp.uint16)
            info = ArrayDescription(tile.shape, tile.dtype, (None,) * 3, ("space",) * 3)
            (fused,) = fuse(STEPS[name].resolve(StepInput(info, {}, None)).operations)
            calls = functools.partial(fused.apply, tile, None), functools.partial(general, tile, cp, ndimage)
            difference = int(cp.abs(calls[0]().astype(int) - calls[1]()[(slice(halo, -halo),) * 3]).max())
            if difference > (name == "gaussian"):
                raise AssertionError(f"The kernels differ by {difference}.")
            a, b = (
                rate(1 / 32, list(benchmark(call, name=name, n_repeat=20, n_warmup=3).gpu_times[0])) for call in calls
            )
            found[name] = {"ours": a, "cupyx": b, "ratio": a / b}
        return found

    def copy(self) -> Figures:
        """A plain parallel copy of the uncompressed store in memory."""
        source = volume(self.folder, "none", 16)
        return {"copy": rate(16, [plain_copy(source, self.output) for _ in range(3)])}

    def on_disk(self) -> Figures:
        source, output = self.disk / "in.zarr", self.disk / "out.zarr"
        plain_copy(volume(self.folder, "none", 4), source)
        pool, timed, copies = self.pool(), [], []
        for _ in range(3):
            forget(source, output)
            timed += ours(pool, source, output, GAUSSIAN, repeats=1).seconds
            forget(source, output)
            copies.append(plain_copy(source, output))
        ratio = statistics.median(copies) / statistics.median(timed)
        return {
            "ours": rate(4, timed),
            "copy": rate(4, copies),
            "ratio": ratio,
            "seconds": timed,
            "copy seconds": copies,
        }

    def memory(self) -> Figures:
        """The most MiB that the worker held, and its GB/s, by the GiB of its budget and of the volume."""
        found, pool = {}, self.pool()
        for budget, gib in ((2, 4), (2, 16), (9, 16)):
            source = volume(self.folder, "zstd", gib)
            timed = ours(pool, source, self.output, GAUSSIAN, repeats=1, memory=budget << 30)
            held = {kind: most >> 20 for kind, most in timed.stats.memory.items()}
            found[f"{gib} in {budget}"] = held | {"ours": timed.rate(gib)}
        return found

    def cubed(self, name: str = "zstd") -> Figures:
        """GB/s with the stored chunks, and with larger ones, which it has to rechunk to."""
        kind, step, _ = RACES[name]
        found, gib = {}, 4 if name == "cpu" else 2
        for setting in ("cubed:128", "cubed:256"):
            found[setting] = rate(gib, peer(volume(self.folder, kind, gib), self.theirs, step, setting)[setting])
            print(setting, found[setting], flush=True)
        return found

    def timeline(self) -> Figures:
        timed = ours(self.pool(), volume(self.folder, "blosc", 16), self.output, GAUSSIAN, repeats=1, tracing=True)
        zero = min(span[2] for span in timed.stats.spans)
        return {
            "spans": [(a, b, round(start - zero, 4), round(end - zero, 4)) for a, b, start, end in timed.stats.spans]
        }


def compare(output: Path, theirs: Path, tolerance: float) -> float:
    if not (difference := largest_difference(output, theirs)) <= tolerance:
        raise AssertionError(f"The outputs differ by {difference}.")
    return difference


def plain_copy(source: Path, output: Path) -> float:
    """Seconds for 16 threads to copy and sync each file."""

    def one(file: Path) -> None:
        target = output / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(shutil.copyfile(file, target), "rb") as copied:
            os.fsync(copied.fileno())

    remove(output)
    began = time.monotonic()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(one, [source / "zarr.json", *stored_files(source)]))
    return time.monotonic() - began


def forget(source: Path, output: Path) -> None:
    """Deletes the output, and drops the source from the page cache."""
    remove(output)
    os.sync()
    for path in stored_files(source):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    gpu_races = [name for name in RACES if name != "cpu"]
    rows = ["kernels", *gpu_races, "timeline", "memory", "on_disk", "copy", "cold", "cpu", "cubed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", default=rows, help=f"of {', '.join(rows)}; or ROW:PEER, tune, tune:ROW or cubed:ROW"
    )
    parser.add_argument("--memory-folder", default="/dev/shm")
    parser.add_argument("--disk-folder", default="/var/tmp")
    parser.add_argument("--repeats", type=int, default=3, help="of each side of a race")
    parser.add_argument("--results", type=Path, default=Path("results.json"))
    given = parser.parse_args()
    results, failed = machine(), False
    with contextlib.ExitStack() as stack:
        folders = (tempfile.TemporaryDirectory(dir=each) for each in (given.memory_folder, given.disk_folder))
        bench = Bench(*(Path(stack.enter_context(folder)) for folder in folders), given.repeats)
        stack.callback(bench.close)
        for row in given.rows:
            name, *arguments = row.split(":")
            began = time.monotonic()
            try:
                bench.free_gpu()
                results[row] = bench.race(name, *arguments) if name in RACES else getattr(bench, name)(*arguments)
            except Exception:
                traceback.print_exc()
                failed = True
                continue
            shown = json.loads(json.dumps(results[row]), parse_float=lambda text: round(float(text), 2))
            print(f"{row} [{time.monotonic() - began:.0f} s]: {str(shown)[:700]}", flush=True)
            given.results.write_text(json.dumps(results))
    sys.exit(failed)


if __name__ == "__main__":
    main()
