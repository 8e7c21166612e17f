"""Measures what the machine and its libraries allow, with none of Tilewright's code. Needs a GPU, nvCOMP and nvcc.

usage: python benchmarks/ceilings.py [files] [zstd] [label] [--results FILE]

Each figure is the best of two tries, after one to warm up.
"""

import argparse
import ctypes
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cupy as cp
import numcodecs
import numpy as np
from cupyx.scipy import ndimage
from nvidia import libnvcomp

Figures = dict[str, Any]
CHUNK_BYTES = 4 << 20
THREADS = 16


def best_of_two(measure: Callable[[], float]) -> float:
    return min([measure() for _ in range(3)][1:])


def seconds(work: Callable[[], object]) -> float:
    def measure() -> float:
        began = time.monotonic()
        work()
        cp.cuda.Device().synchronize()
        return time.monotonic() - began

    return best_of_two(measure)


def microscope(shape: tuple[int, ...]) -> Any:
    """The values of volumes.py, which imports Tilewright."""
    random = cp.random.default_rng(0)
    field = ndimage.gaussian_filter(random.standard_normal(shape, cp.float32), 4)
    light = 100 + 1500 * cp.maximum(field / field.std() - 1, 0)
    return (light + cp.sqrt(light) * random.standard_normal(shape, cp.float32)).astype(cp.uint16)


def files(memory_folder: str) -> Figures:
    """GB/s of plain_copy.cu, on 16 GiB in files of 4 MiB. As in throughput.py, the source repeats after 4 GiB."""
    count, distinct, content = 4096, 1024, os.urandom(CHUNK_BYTES)
    with tempfile.TemporaryDirectory(dir=memory_folder) as folder, tempfile.TemporaryDirectory() as build:
        program, source, output = Path(build, "plain_copy"), Path(folder, "in"), Path(folder, "out")
        subprocess.run(["nvcc", "-O2", "-o", program, Path(__file__).with_name("plain_copy.cu")], check=True)
        source.mkdir()
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lambda number: (source / str(number)).write_bytes(content), range(distinct)))
            for number in range(distinct, count):
                os.link(source / str(number % distinct), source / str(number))
            output.mkdir()

            def copy() -> float:
                taken = float(subprocess.check_output([program, folder, str(count), str(CHUNK_BYTES)]))
                list(threads.map(shutil.rmtree, list(output.iterdir())))
                return taken

            return {"GB/s": count * CHUNK_BYTES / 1e9 / best_of_two(copy)}


class NvcompOptions(ctypes.Structure):
    _fields_ = (("words", ctypes.c_int * 16),)


def nvcomp_decoding(frame: bytes, size: int, count: int) -> Figures:
    """How long nvCOMP takes over so many copies of a zstd frame at once, and the memory that it needs for that."""
    library, options, room = libnvcomp.load_library(), NvcompOptions(), ctypes.c_size_t()
    stored, decoded = cp.asarray(np.frombuffer(frame, np.uint8)), cp.empty((count, size), cp.uint8)
    n, longest, total = map(ctypes.c_size_t, (count, size, count * size))
    library.nvcompBatchedZstdDecompressGetTempSize(n, longest, options, ctypes.byref(room), total, None)
    sources, lengths, sizes = (cp.full(count, value, cp.int64) for value in (stored.data.ptr, len(frame), size))
    targets = decoded.data.ptr + size * cp.arange(count)
    produced, statuses, work = cp.zeros(count, cp.int64), cp.ones(count, cp.int32), cp.empty(room.value, cp.uint8)

    def addresses(*arrays: Any) -> list[ctypes.c_void_p]:
        return [ctypes.c_void_p(array.data.ptr) for array in arrays]

    arguments = [*addresses(sources, lengths, sizes, produced), n, *addresses(work), room, *addresses(targets)]
    taken = seconds(lambda: library.nvcompBatchedZstdDecompressAsync(*arguments, options, *addresses(statuses), None))
    if statuses.any() or decoded[-1].get().tobytes() != numcodecs.Zstd().decode(frame):
        raise AssertionError("nvCOMP did not decode the frames.")
    return {"ms": 1e3 * taken, "GB/s": count * size / 1e9 / taken, "MiB": (room.value + decoded.size) >> 20}


def zstd() -> Figures:
    """Decoding alone: nvCOMP's by the number of chunks at once, and libzstd's on all the threads."""
    codec, found = numcodecs.Zstd(0), {}
    cube = microscope((128, 256, 256))[:, :128, :128].get()
    plane = microscope((32, 2048, 2048))[16].get()
    for name, chunk, counts in (("128^3", cube, (32, 128, 512)), ("2048^2", plane, (48, 384))):
        frame = codec.encode(np.ascontiguousarray(chunk))
        found |= {f"nvCOMP, {count} of {name}": nvcomp_decoding(frame, chunk.nbytes, count) for count in counts}
    frame, rounds = codec.encode(np.ascontiguousarray(cube)), 32

    def decode_many(buffer: Any) -> None:
        for _ in range(rounds):
            codec.decode(frame, buffer)

    buffers = np.zeros((THREADS, CHUNK_BYTES), np.uint8)
    with ThreadPoolExecutor(THREADS) as threads:
        taken = seconds(lambda: list(threads.map(decode_many, buffers)))
    return found | {"libzstd": {"GB/s": rounds * buffers.size / 1e9 / taken}}


def label() -> Figures:
    """Seconds for cupyx to smooth, threshold and label 4 GiB that are on the GPU, in four parts that it never joins."""
    part = microscope((128, 2048, 2048))
    return {"seconds": 4 * seconds(lambda: ndimage.label(ndimage.gaussian_filter(part, 2, output=cp.float32) > 400))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["files", "zstd", "label"])
    parser.add_argument("--memory-folder", default="/dev/shm")
    parser.add_argument("--results", type=Path, default=Path("ceilings.json"))
    given, results = parser.parse_args(), {}
    rows: dict[str, Callable[[], Figures]] = {"files": lambda: files(given.memory_folder), "zstd": zstd, "label": label}
    for row in given.rows:
        results[row] = rows[row]()
        print(row, results[row], flush=True)
        given.results.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
