"""Where a worker computes. This is the CPU; `gpu.device` overrides what differs on a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import psutil
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Mask
from tilewright.core.memory import available_memory
from tilewright.storage.arrays.codecs.chunk_codec import Bytes
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.native import boxes
from tilewright.tasks.compute.arrays import Array, on_gpu

DEFAULT_GPU_MEMORY = 24 << 30
DEFAULT_CPU_MEMORY = 2 << 30
USABLE_SHARE = 0.6  # The part of a worker's free memory that its budget may take. A task's own needs are unknown.
_BUDGET_PER_THREAD = 128 << 20  # On a CPU, each I/O pool gets a thread for so much of --memory.
_BATCH_BYTES_PER_THREAD = 4 << 20
_MAX_CPU_THREADS = 4


def default_memory(*, gpu: bool) -> int:
    """The budget that tiles are planned for without --memory. A GPU worker then divides what its card has free."""
    return DEFAULT_GPU_MEMORY if gpu else DEFAULT_CPU_MEMORY


class ResultChunks(NamedTuple):
    """A result cut into chunks, each in a row of a block. They hold only once its lane has been waited for."""

    chunks: Box  # In the grid of chunks. The rows follow its C order.
    block: Array
    has_data: NDArray[Any]  # For each chunk, whether it is to be stored. One that is not is all fill.


def row_addresses(block: Array, rows: Integers) -> Integers:
    """Where these rows of a block begin, in the memory of its device."""
    start: int = block.data.ptr if on_gpu(block) else block.ctypes.data
    addresses: Integers = start + rows * block.shape[1]
    return addresses


class Device:
    """A worker's processor, with its memory and its pools of I/O threads. This base class is the CPU.

    A lane is a thread of the worker's pipeline with its own CUDA stream. Work that it gives a GPU is queued on that
    stream, and is only known to be done once the lane has been waited for. On the CPU a lane is just a thread.
    """

    gpu = False
    xp: Any = np  # The array module: NumPy or CuPy.
    name = "CPU"
    load_lanes = 1  # The lanes that read and decode chunks, with most codecs.
    store_lanes = 1  # The most lanes that encode and write chunks.
    # The same for an output with shards. With one lane, a shard's chunks are always stored in the same order.
    shard_lanes = 1
    # The size to aim for in a batch of chunks that is decoded or encoded at once.
    batch_bytes = _MAX_CPU_THREADS * _BATCH_BYTES_PER_THREAD
    max_units_in_flight = 16  # The most units that a worker holds at once.

    def __init__(self, share: float = 1.0, threads: int = _MAX_CPU_THREADS) -> None:
        """`share` is this worker's part of the device, and `threads` the size of each I/O pool."""
        self.share = share
        # Unpacked tasks by their tokens, for as long as a stage holds them.
        self.opened_tasks: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._process = psutil.Process()
        self._open_pools(threads)

    def _open_pools(self, threads: int) -> None:
        self.threads = threads
        self.readers = ThreadPoolExecutor(threads, "read")
        self.writers = ThreadPoolExecutor(threads, "write")

    def _close_pools(self) -> None:
        self.readers.shutdown(wait=False)
        self.writers.shutdown(wait=False)

    def close(self) -> None:
        """Shuts the I/O threads down, and releases unused memory."""
        self._close_pools()
        self.release_memory()

    def free_memory(self) -> int:
        """The bytes of the device's memory that this worker could use now."""
        return int(available_memory() * self.share)

    def limit_memory(self, limit: int | None) -> None:
        """Holds the worker to `limit` as far as the device can. Call it between pipelines.

        A GPU raises MemoryError beyond it. On a CPU, glibc keeps for each thread about the most that the thread has
        held at once, which the budget's buffers do not count. So a small limit gets fewer threads and smaller batches.
        """
        threads = min(max(limit // _BUDGET_PER_THREAD, 1), _MAX_CPU_THREADS) if limit else _MAX_CPU_THREADS
        self.batch_bytes = threads * _BATCH_BYTES_PER_THREAD
        if threads != self.threads:
            self._close_pools()
            self._open_pools(threads)

    def release_memory(self) -> None:
        """Hands the memory pool's unused blocks back to the device."""

    def memory_held(self) -> dict[str, int]:
        """The bytes that this worker holds, by kind of memory."""
        return {"resident": self._process.memory_info().rss}

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether an error says that the device has run out of memory."""
        return isinstance(error, MemoryError)

    def is_unusable(self) -> bool:
        """Whether an error has left the device unusable for this process."""
        return False

    @contextlib.contextmanager
    def lane(self, name: str) -> Iterator[None]:
        """Makes this thread the lane of that name, so that its work is queued on that lane's CUDA stream.

        Its work must be waited for before it hands an array to another lane or lets go of one from another.
        """
        yield

    def sync(self) -> None:
        """Waits until all the work of this thread's lane is done."""

    def record_event(self) -> Callable[[], None]:
        """Returns a function that waits for the work that this thread's lane has been given so far.

        That function must be called, on any thread.
        """
        return lambda: None

    def shared_flag(self) -> tuple[Any, Array]:
        """Allocates one int32 that the host and kernels share. Returns the host's view of it, and a kernel's."""
        flag = np.zeros(1, np.int32)
        return flag, flag

    def allocate(self, rows: int, layout: Layout) -> Array:
        """A block with room for so many decoded chunks. Each row's length is a multiple of 16 bytes."""
        return self.xp.empty((rows, -(-layout.chunk_bytes // 16) * 16), np.uint8)

    def put(self, block: Array, row: int, data: Bytes) -> None:
        """Copies bytes from the host into a row of a block."""
        block[row, : data.size] = data

    def fill(self, block: Array, rows: Integers, write: Callable[[Integers], Mask]) -> Mask:
        """Fills rows of a block through `write`, which gets a host address for each and returns which it wrote."""
        return write(row_addresses(block, rows))

    @contextlib.contextmanager
    def get(self, block: Array, row: int, size: int) -> Iterator[Bytes]:
        """Gives a row's first `size` bytes on the host. They hold only within the `with` block."""
        yield block[row, :size]

    def gather(self, addresses: Integers, layout: Layout, box: Box) -> Array:
        """Assembles a box from the rows of the chunks that cover it, in C order. The address 0 stands for all fill."""
        return boxes.gather(addresses, layout.chunks, layout.fill_value, box)

    def split(self, values: Array, layout: Layout, chunks: Box) -> ResultChunks:
        """Cuts the values of these chunks into rows, padded with fill."""
        block = self.allocate(chunks.size, layout)
        has_data = boxes.split(values, row_addresses(block, np.arange(chunks.size)), layout.chunks, layout.fill_value)
        return ResultChunks(chunks, block, has_data | (layout.fill is None))
