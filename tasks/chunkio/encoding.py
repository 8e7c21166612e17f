"""Turns result chunks into the bytes to store: the encoders' interface, and the encoders that run on the CPU."""

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from tilewright.core.digest import Integers
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.target import TableTarget, Target
from tilewright.storage.native.relay import GpuBytes
from tilewright.storage.stores.disk import BytesLike
from tilewright.tasks.chunkio.parallel import map_and_wait, split_for_threads
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.device import Device, row_addresses

_ENCODE_GROUP_BYTES = 4 << 20  # Small beside a batch, so that the threads finish together.


class Rows(NamedTuple):
    """Some rows of a block on the device, each of which holds a chunk."""

    block: Array
    numbers: Integers


class Encoder(Protocol):
    """Encodes batches of chunks. Each belongs to one lane, and holds one batch at a time."""

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""

    def encode(self, rows: Sequence[Rows]) -> Integers:
        """Encodes a batch, and returns the length of each chunk."""

    def fetch(self, start: int, stop: int) -> AbstractContextManager[BytesLike]:
        """Lends the encoded chunks from `start` to `stop`, end to end, on the host. Any thread may call it."""


@runtime_checkable
class GpuEncoder(Encoder, Protocol):
    """An encoder whose batch stays on a GPU, from where the native library can commit all of it at once."""

    def locate(self, start: int, count: int) -> AbstractContextManager[GpuBytes]:
        """Gives the encoded chunks from `start` on where they are, and lends a relay for `count` files."""


class CpuEncoder:
    """Encodes any layout on the I/O threads. From a GPU it copies each chunk first."""

    def __init__(self, device: Device, layout: Layout) -> None:
        self._device = device
        self._codec = CpuCodec(layout)
        self._chunk_bytes = layout.chunk_bytes
        self._hold([], [])

    def cost(self, count: int) -> int:
        return count * self._chunk_bytes

    def encode(self, rows: Sequence[Rows]) -> Integers:
        self._hold([], [])
        count = sum(len(numbers) for _, numbers in rows)
        most = min(_ENCODE_GROUP_BYTES // self._chunk_bytes, -(-count // self._device.threads))
        groups = [
            Rows(block, numbers[run]) for block, numbers in rows for run in split_for_threads(len(numbers), 1, most)
        ]
        encoded = map_and_wait(self._device.writers, self._encode_group, groups)
        return self._hold([piece for pieces, _ in encoded for piece in pieces], [lengths for _, lengths in encoded])

    def _encode_group(self, rows: Rows) -> tuple[list[BytesLike], ArrayLike]:
        """Encodes some rows. Returns their bytes, in one piece or in one for each, and the length of each."""
        if not self._device.gpu and (batch := self._codec.encode_batch(row_addresses(*rows))):
            return [batch[0].data], batch[1]
        pieces = [self._encode_row(rows.block, number) for number in rows.numbers.tolist()]
        return pieces, list(map(len, pieces))

    def _encode_row(self, block: Array, number: int) -> BytesLike:
        with self._device.get(block, number, self._chunk_bytes) as plain:
            data = self._codec.encode(plain)
            return bytes(data) if self._device.gpu else data  # The pinned buffer goes back.

    def _hold(self, pieces: list[BytesLike], lengths: list[ArrayLike]) -> Integers:
        """Keeps a batch, whose chunks lie end to end in the pieces. Returns the groups' lengths as one array."""
        joined: Integers = np.concatenate([np.zeros(0, np.int64), *lengths])
        self._pieces = pieces
        self._piece_starts = [0, *accumulate(map(len, pieces))]
        self._chunk_starts = np.concatenate([[0], joined.cumsum()])
        return joined

    @contextlib.contextmanager
    def fetch(self, start: int, stop: int) -> Iterator[BytesLike]:
        begin, end, starts = int(self._chunk_starts[start]), int(self._chunk_starts[stop]), self._piece_starts
        parts = [
            memoryview(self._pieces[piece])[max(begin - starts[piece], 0) : end - starts[piece]]
            for piece in range(bisect_right(starts, begin) - 1, bisect_left(starts, end))
        ]
        yield parts[0] if len(parts) == 1 else b"".join(parts)


class TableEncoder(CpuEncoder):
    """Passes on tables, which the computer has encoded already. Their block is a list of their bytes."""

    def __init__(self) -> None:
        self._chunk_bytes = 1

    def encode(self, rows: Sequence[Rows]) -> Integers:
        tables = [block[number] for block, numbers in rows for number in numbers.tolist()]
        return self._hold(tables, [np.fromiter(map(len, tables), np.int64)])


def host_encoder(device: Device, target: Target) -> Encoder:
    """A new encoder for this target that runs on the CPU."""
    return TableEncoder() if isinstance(target, TableTarget) else CpuEncoder(device, target.layout)
