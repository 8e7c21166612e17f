"""Turns result chunks into the bytes to store: the encoders' interface, and the encoders that run on the CPU."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tilewright.storage.arrays.codecs import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.target import TableTarget, Target
from tilewright.storage.stores.disk import BytesLike
from tilewright.tasks.chunkio.parallel import map_and_wait, split_for_threads
from tilewright.tasks.compute.device import Device, Row

_ENCODE_GROUP_BYTES = 1 << 20  # Small, so that the threads finish together.


class Encoder(Protocol):
    """Encodes batches of chunks. Each belongs to one lane, and holds one batch at a time."""

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""

    def encode(self, rows: Sequence[Row]) -> list[int]:
        """Encodes a batch, and returns the length of each chunk."""

    def fetch(self, start: int, stop: int) -> AbstractContextManager[BytesLike]:
        """Lends the encoded chunks from `start` to `stop`, end to end, on the host. Any thread may call it."""


class CpuEncoder:
    """Copies each chunk from the device, and encodes it on the I/O threads. It handles any layout."""

    def __init__(self, device: Device, layout: Layout) -> None:
        self._device = device
        self._codec = CpuCodec(layout)
        self._chunk_bytes = layout.chunk_bytes
        self._encoded: list[BytesLike] = []

    def cost(self, count: int) -> int:
        return count * self._chunk_bytes

    def encode(self, rows: Sequence[Row]) -> list[int]:
        def encode_row(row: Row) -> BytesLike:
            with self._device.get(row, self._chunk_bytes) as plain:
                data = self._codec.encode(plain)
                return bytes(data) if self._device.gpu else data  # The pinned buffer goes back.

        groups = split_for_threads(rows, self._device.threads, _ENCODE_GROUP_BYTES // self._chunk_bytes)
        self._encoded = []
        for encoded in map_and_wait(self._device.writers, lambda group: list(map(encode_row, group)), groups):
            self._encoded += encoded
        return [len(data) for data in self._encoded]

    @contextlib.contextmanager
    def fetch(self, start: int, stop: int) -> Iterator[BytesLike]:
        yield self._encoded[start] if stop == start + 1 else b"".join(self._encoded[start:stop])


class TableEncoder(CpuEncoder):
    """Passes on tables, which the computer has encoded already. A table's row is a list that holds its bytes."""

    def __init__(self) -> None:
        self._chunk_bytes = 1

    def encode(self, rows: Sequence[Row]) -> list[int]:
        self._encoded = [row.block[row.number] for row in rows]
        return [len(data) for data in self._encoded]


def host_encoder(device: Device, target: Target) -> Encoder:
    """A new encoder for this target that runs on the CPU."""
    return TableEncoder() if isinstance(target, TableTarget) else CpuEncoder(device, target.layout)
