"""Turns result chunks into the bytes to store."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tilewright.storage.arrays.codecs import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.target import TableTarget, Target
from tilewright.storage.stores.disk import Data
from tilewright.tasks.chunkio.parallel import each, grouped
from tilewright.tasks.compute.device import Device, Row

_PORTION_BYTES = 1 << 20  # Small, so that the threads finish together.


class Encoder(Protocol):
    """Belongs to one lane, and holds one batch at a time."""

    fewest: int  # Chunks at once. With fewer, the CPU's codec is quicker.

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""

    def encode(self, rows: Sequence[Row]) -> list[int]:
        """Encodes a batch, and returns the length of each chunk."""

    def fetch(self, start: int, stop: int) -> AbstractContextManager[Data]:
        """These chunks of the batch, end to end, on the host. For any thread."""


class CpuEncoder:
    fewest = 1

    def __init__(self, device: Device, layout: Layout) -> None:
        self._device = device
        self._codec = CpuCodec(layout)
        self._chunk_bytes = layout.chunk_bytes
        self._encoded: list[Data] = []

    def cost(self, count: int) -> int:
        return count * self._chunk_bytes

    def encode(self, rows: Sequence[Row]) -> list[int]:
        def one(row: Row) -> Data:
            with self._device.get(row, self._chunk_bytes) as plain:
                data = self._codec.encode(plain)
                return bytes(data) if self._device.gpu else data  # The pinned buffer goes back.

        portions = grouped(rows, self._device.threads, _PORTION_BYTES // self._chunk_bytes)
        self._encoded = []
        for portion in each(self._device.writers, lambda some: list(map(one, some)), portions):
            self._encoded += portion
        return [len(data) for data in self._encoded]

    @contextlib.contextmanager
    def fetch(self, start: int, stop: int) -> Iterator[Data]:
        yield self._encoded[start] if stop == start + 1 else b"".join(self._encoded[start:stop])


class TableEncoder(CpuEncoder):
    """A table's row is a list that holds its encoded bytes."""

    def __init__(self) -> None:
        self._chunk_bytes = 1

    def encode(self, rows: Sequence[Row]) -> list[int]:
        self._encoded = [row.block[row.number] for row in rows]
        return [len(data) for data in self._encoded]


def host_encoder(device: Device, target: Target) -> Encoder:
    """The encoder for a target that runs on the CPU."""
    return TableEncoder() if isinstance(target, TableTarget) else CpuEncoder(device, target.layout)
