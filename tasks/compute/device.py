"""Where a worker computes. This is the CPU; `gpu.device` overrides what differs on a GPU."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import psutil

from tilewright.core.grid import Box, count
from tilewright.core.memory import available_memory
from tilewright.storage.arrays.codecs import Bytes
from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.compute.arrays import Array

# The budget that tiles are planned for, on a GPU and not. A GPU worker then divides what its card has free.
DEFAULT_MEMORY = {True: 24 << 30, False: 2 << 30}
USABLE_SHARE = 0.6  # Of a worker's free memory, for its budget. A task's own needs are unknown.


class Row(NamedTuple):
    """Room for one decoded chunk: a row of a two-dimensional block of bytes on the device."""

    block: Array
    number: int


class Device:
    gpu = False
    xp: Any = np
    name = "CPU"
    load_lanes = 1
    store_lanes = 1
    shard_lanes = 1  # With one, a shard's chunks are always stored in the same order.
    batch_bytes = 8 << 20
    most_in_flight = 16  # Units.

    def __init__(self, share: float = 1.0, threads: int = 4) -> None:
        """`share` is this worker's part of the device."""
        self.share, self.threads = share, threads
        self.built: WeakValueDictionary[str, Any] = WeakValueDictionary()  # Tasks, while a stage holds them.
        self._process = psutil.Process()
        self.readers = ThreadPoolExecutor(threads, "read")
        self.writers = ThreadPoolExecutor(threads, "write")

    def close(self) -> None:
        self.readers.shutdown(wait=False)
        self.writers.shutdown(wait=False)
        self.release_memory()

    def free_memory(self) -> int:
        return int(available_memory() * self.share)

    def limit_memory(self, limit: int | None) -> None:
        """Makes allocations beyond `limit` raise MemoryError, where that can be done."""

    def release_memory(self) -> None:
        """Hands unused blocks back."""

    def memory_held(self) -> dict[str, int]:
        """Bytes, by kind."""
        return {"resident": self._process.memory_info().rss}

    def out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError)

    def poisoned(self) -> bool:
        """Whether an error has left the device unusable for this process."""
        return False

    @contextlib.contextmanager
    def lane(self, name: str) -> Iterator[None]:
        """Queues this thread's work on the stream of that name.

        Its work must be waited for before it hands an array to another lane or lets go of one from another.
        """
        yield

    def sync(self) -> None:
        """Waits for this thread's lane."""

    def mark(self) -> Callable[[], None]:
        """A wait for what this thread's lane has been given so far. It must be called, on any thread."""
        return lambda: None

    def shared_flag(self) -> tuple[Any, Array]:
        """One int32, as the host sees it and as a kernel does."""
        flag = np.zeros(1, np.int32)
        return flag, flag

    def allocate(self, rows: int, layout: Layout) -> Array:
        return self.xp.empty((rows, -(-layout.chunk_bytes // 16) * 16), np.uint8)

    def put(self, row: Row, data: Bytes) -> None:
        row.block[row.number, : data.size] = data

    @contextlib.contextmanager
    def get(self, row: Row, size: int) -> Iterator[Bytes]:
        yield row.block[row.number, :size]

    def gather(self, rows: Sequence[Row | None], layout: Layout, box: Box) -> Array:
        """Assembles a box from the chunks that cover it, in C order. None is a chunk of fill."""
        values = np.empty(box.shape, layout.dtype)
        for index, row in zip(box.covering(layout.chunks).indices(), rows, strict=True):
            chunk = Box.cell(index).scaled(layout.chunks)
            part = chunk.overlap(box)
            values[part.slices(box)] = _chunk(row, layout)[part.slices(chunk)] if row else layout.fill_value
        return values

    def split(self, values: Array, layout: Layout) -> Iterable[Row | None]:
        """Cuts values into chunks, in C order, padded with fill. None is a chunk of nothing else.

        Wait for the lane before going through them.
        """
        whole, grid = Box.whole(values.shape), Box.whole(count(values.shape, layout.chunks))
        block = self.allocate(grid.size, layout)
        bits = np.dtype(f"u{min(layout.dtype.itemsize, 8)}")  # So that -0.0 is not 0.0, and NaN is itself.
        fill = np.array([layout.fill_value]).view(bits)
        rows: list[Row | None] = []
        for number, part in enumerate(whole.tiles(layout.chunks)):
            row = Row(block, number)
            chunk = _chunk(row, layout)
            if part.shape != layout.chunks:
                chunk[...] = layout.fill_value
            chunk[part.slices(part)] = values[part.slices()]
            words = chunk.reshape(-1).view(bits).reshape(-1, len(fill))
            rows.append(row if layout.fill is None or (words != fill).any() else None)
        return rows


def _chunk(row: Row, layout: Layout) -> Array:
    return row.block[row.number, : layout.chunk_bytes].view(layout.dtype).reshape(layout.chunks)
