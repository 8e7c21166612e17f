"""A GPU as a worker's device."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import cupy as cp
import numpy as np

from tilewright.core.cgroups import usable_cores
from tilewright.core.cuda_support import FIRST_CUDA13_CAPABILITY, CudaSupport
from tilewright.core.digest import Integers
from tilewright.core.errors import FailedError
from tilewright.core.grid import Box, Mask, Shape
from tilewright.storage.arrays.codecs.chunk_codec import Bytes
from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.chunkio.decoding import Decoder
from tilewright.tasks.chunkio.device_codecs import gpu_handles
from tilewright.tasks.chunkio.encoding import Encoder
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.device import Device, ResultChunks
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.cuda import streams
from tilewright.tasks.cuda.compiler import ELEMENT_TYPES, by_value, count_blocks, load_kernel
from tilewright.tasks.gpu import fusion, nvcomp
from tilewright.tasks.gpu.decoder import GpuDecoder
from tilewright.tasks.gpu.encoder import BloscEncoder, FrameEncoder, RawEncoder
from tilewright.tasks.gpu.transfer import PinnedRing, allocate_pinned

_RELAY_THREADS = 4  # For each lane. More only take turns at the cores and the driver.
# Idle blocks are freed between stages once they take this part of a worker's share. They seldom fit the next stage's
# buffers, and with those they would fill the GPU, which a model or another worker may need.
_IDLE_SHARE = 0.25
_SEGMENT = 2048  # Must equal SEGMENT in chunks.cu.
# These lanes go first, or their short kernels would wait for the encoders' long ones. Lower is more urgent.
_PRIORITIES = {"compute": -2, "load": -1}
_ENCODERS = {"none": RawEncoder, "blosc": BloscEncoder} | dict.fromkeys(("zstd", "gzip", "zlib"), FrameEncoder)


class GpuDevice(Device):
    """The first visible GPU, with a CUDA stream for each lane, and with codecs and fused kernels of its own."""

    gpu = True
    xp = cp
    load_lanes = 3
    store_lanes = 4
    shard_lanes = 8  # One thread writes a shard, while its lane waits.
    batch_bytes = 512 << 20
    max_units_in_flight = 256

    def __init__(self, share: float = 1.0) -> None:
        super().__init__(share, threads=max(4, min(usable_cores(), 16)))
        properties = cp.cuda.runtime.getDeviceProperties(0)
        self.name = properties["name"].decode()
        capability = properties["major"], properties["minor"]
        self._support = CudaSupport(capability=capability)
        if capability < FIRST_CUDA13_CAPABILITY and cp.cuda.runtime.runtimeGetVersion() >= 13000:
            raise FailedError(
                f"CUDA 13 cannot compile for the {self.name}. Uninstall CuPy and nvCOMP, "
                f"and run {self._support.install_command()}."
            )
        # This makes the context. A Stream that cannot prints a second, misleading error.
        _, self._total_bytes = cp.cuda.runtime.memGetInfo()
        self.ring = PinnedRing(relay_threads=_RELAY_THREADS)
        self._pool = cp.get_default_memory_pool()
        self._pool.free_all_blocks()
        self._callers_bytes = self._pool.total_bytes()  # With --inline, the caller's own arrays are in this pool too.
        self._streams: dict[str, Any] = {}  # By the name of their lane.

    def free_memory(self) -> int:
        free, total = cp.cuda.runtime.memGetInfo()
        return int(min(free + self._pool.free_bytes(), total * self.share))

    def limit_memory(self, limit: int | None) -> None:
        if limit or self._pool.free_bytes() > _IDLE_SHARE * self.share * self._total_bytes:
            self.release_memory()
        self._pool.set_limit(size=limit + self._callers_bytes if limit else 0)

    def release_memory(self) -> None:
        self._pool.free_all_blocks()
        if cuda := sys.modules.get("torch.cuda"):  # A model's idle blocks are of no use to CuPy.
            cuda.empty_cache()

    def close(self) -> None:
        self.limit_memory(None)
        super().close()

    def memory_held(self) -> dict[str, int]:
        on_gpu = max(self._pool.total_bytes() - self._callers_bytes, 0)
        return {**super().memory_held(), "gpu": on_gpu, "pinned": self.ring.bytes_held}

    def is_out_of_memory(self, error: BaseException) -> bool:
        # PyTorch's error, and CUDA's own, are no MemoryError.
        return super().is_out_of_memory(error) or (isinstance(error, RuntimeError) and "out of memory" in str(error))

    def is_unusable(self) -> bool:
        try:
            self.sync()
            cp.zeros(1).get()
        except (cp.cuda.runtime.CUDARuntimeError, cp.cuda.driver.CUDADriverError):
            return True
        except MemoryError:
            pass
        return False

    @contextlib.contextmanager
    def lane(self, name: str) -> Iterator[None]:
        if name not in self._streams:
            # A task may use CUDA's default stream, as PyTorch does, so its lane stays in step with that one.
            priority = _PRIORITIES.get(name.split()[0], 0)
            self._streams[name] = cp.cuda.Stream(non_blocking=name != "compute", priority=priority)
        with self._streams[name]:
            try:
                yield
            finally:  # The thread's pinned buffers must outlive its kernels.
                with contextlib.suppress(cp.cuda.runtime.CUDARuntimeError):
                    self.sync()

    def sync(self) -> None:
        streams.sync()

    def record_event(self) -> Callable[[], None]:
        return streams.mark()

    def shared_flag(self) -> tuple[Any, Array]:
        host = allocate_pinned(4, cp.cuda.runtime.hostAllocMapped).view(np.int32)
        host[0] = 0
        memory = cp.cuda.UnownedMemory(host.ctypes.data, 4, host, device_id=0)
        return host, cp.ndarray((1,), np.int32, cp.cuda.MemoryPointer(memory, 0))

    def put(self, block: Array, row: int, data: Bytes) -> None:
        with self.ring.slot(data.size) as slot:
            slot.bytes[: data.size] = data
            slot.upload(block.data.ptr + row * block.shape[1], data.size)

    def fill(self, block: Array, rows: Integers, write: Callable[[Integers], Mask]) -> Mask:
        pitch = block.shape[1]
        with self.ring.slot(len(rows) * pitch) as slot:
            written = write(slot.address + pitch * np.arange(len(rows)))
            places = np.flatnonzero(written)
            # Rows that follow each other on both sides go in one copy.
            breaks = np.flatnonzero((np.diff(places) != 1) | (np.diff(rows[places]) != 1)) + 1
            for run in np.split(places, breaks) if len(places) else ():
                slot.upload(block.data.ptr + int(rows[run[0]]) * pitch, len(run) * pitch, start=int(run[0]) * pitch)
        return written

    @contextlib.contextmanager
    def get(self, block: Array, row: int, size: int) -> Iterator[Bytes]:
        with self.ring.slot(size) as slot:
            yield slot.download(block.data.ptr + row * block.shape[1], size)

    def gather(self, addresses: Integers, layout: Layout, box: Box) -> Array:
        values = cp.empty(box.shape, layout.dtype)
        table = streams.upload_table(addresses)
        _launch_chunk_kernel("gather", layout, box, box.covering(layout.chunks).shape, values, table, values)
        return values

    def split(self, values: Array, layout: Layout, chunks: Box) -> ResultChunks:
        block = self.allocate(chunks.size, layout)
        has_data = cp.full(chunks.size, layout.fill is None, np.int32)
        region = Box.whole(chunks.shape).scaled(layout.chunks)
        _launch_chunk_kernel(
            "split", layout, region, chunks.shape, values, block, np.int64(block.shape[1]), values, has_data
        )
        return ResultChunks(chunks, block, streams.download(has_data))

    def fuse(self, operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
        """Replaces the operations that have fused kernels by those."""
        return fusion.fuse(operations)

    def decoder(self, layout: Layout) -> Decoder | None:
        """A new decoder for one lane, or None if the CPU must decode this layout."""
        return GpuDecoder(self, self.ring, layout) if self._handles(layout) and _has_codec_library(layout) else None

    def encoder(self, layout: Layout) -> Encoder | None:
        """A new encoder for one lane, or None if the CPU must encode this layout."""
        return _ENCODERS[layout.compressor.name](self, self.ring, layout) if self._handles(layout) else None

    def _handles(self, layout: Layout) -> bool:
        """Whether this GPU can decode and encode a layout's chunks."""
        return gpu_handles(layout) and (layout.compressor.name == "none" or self._support.has_codecs)


def _has_codec_library(layout: Layout) -> bool:
    """Whether nvCOMP is installed, or decoding this layout does not need it."""
    return layout.compressor.name == "none" or nvcomp.library() is not None


def _chunks_prelude(rank: int, element_bytes: int) -> str:
    """The definitions that chunks.cu needs."""
    return f"constexpr int RANK = {rank};\n{ELEMENT_TYPES[element_bytes]}"


def _launch_chunk_kernel(
    name: str, layout: Layout, region: Box, chunk_grid: Shape, dense: Array, *arguments: Any
) -> None:
    """Queues "gather" or "split" of chunks.cu, to copy between `dense` and the chunks that cover `region`.

    `arguments` are those of the kernel that follow its region and its lines.
    """
    offsets = [start % chunk for start, chunk in zip(region.start, layout.chunks, strict=True)]
    # A row for each axis, with the fields of Axis in chunks.cu.
    axes = np.array([region.shape, offsets, layout.chunks, chunk_grid, dense.shape, dense.strides]).T
    element_bytes = layout.dtype.itemsize
    fill = np.frombuffer((layout.fill or bytes(element_bytes)) * (16 // element_bytes), np.int64)
    # Where rows are contiguous and every edge falls on a multiple of 16 bytes, that many move as one element.
    in_elements = [0, 1, 2, 4]  # The fields that count elements: length, offset, chunk and extent.
    edges = [*axes[-1, in_elements] * element_bytes, *dense.strides[:-1], dense.data.ptr]
    if dense.strides[-1] == element_bytes and not any(edge % 16 for edge in edges):
        axes[-1, in_elements] //= 16 // element_bytes
        axes[-1, -1] = element_bytes = 16
    settings = by_value(np.concatenate([fill, axes.ravel()]))  # Region in chunks.cu.
    length = int(axes[-1, 0])
    lines = math.prod(region.shape[:-1]) * count_blocks(length, _SEGMENT)
    # Each thread's set-up takes several divisions, so it should then have a good many elements.
    width = 32 if length >= 256 else 8 if length >= 32 else 1
    launch = load_kernel("chunks.cu", name, _chunks_prelude(len(chunk_grid), element_bytes))
    launch((count_blocks(lines, 256 // width),), (width, 256 // width), (settings, np.int64(lines), *arguments))
