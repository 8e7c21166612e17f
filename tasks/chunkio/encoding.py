"""Turns result chunks into the bytes to store: the encoders' interface, and the encoders that run on the CPU."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import starmap
from typing import NamedTuple, Protocol

import numpy as np

from tilewright.core.digest import Integers
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.target import TableTarget, Target
from tilewright.storage.stores.disk import BytesLike
from tilewright.tasks.chunkio.parallel import map_and_wait, split_for_threads
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.compute.device import Device

_ENCODE_GROUP_BYTES = 1 << 20  # Small, so that the threads finish together.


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


class CpuEncoder:
    """Copies each chunk from the device, and encodes it on the I/O threads. It handles any layout."""

    def __init__(self, device: Device, layout: Layout) -> None:
        self._device = device
        self._codec = CpuCodec(layout)
        self._chunk_bytes = layout.chunk_bytes
        self._encoded: list[BytesLike] = []

    def cost(self, count: int) -> int:
        return count * self._chunk_bytes

    def encode(self, rows: Sequence[Rows]) -> Integers:
        def encode_row(block: Array, number: int) -> BytesLike:
            with self._device.get(block, number, self._chunk_bytes) as plain:
                data = self._codec.encode(plain)
                return bytes(data) if self._device.gpu else data  # The pinned buffer goes back.

        chunks = [(block, number) for block, numbers in rows for number in numbers.tolist()]
        runs = split_for_threads(len(chunks), self._device.threads, _ENCODE_GROUP_BYTES // self._chunk_bytes)
        self._encoded = []
        for encoded in map_and_wait(self._device.writers, lambda run: list(starmap(encode_row, chunks[run])), runs):
            self._encoded += encoded
        return np.fromiter(map(len, self._encoded), np.int64)

    @contextlib.contextmanager
    def fetch(self, start: int, stop: int) -> Iterator[BytesLike]:
        yield self._encoded[start] if stop == start + 1 else b"".join(self._encoded[start:stop])


class TableEncoder(CpuEncoder):
    """Passes on tables, which the computer has encoded already. Their block is a list of their bytes."""

    def __init__(self) -> None:
        self._chunk_bytes = 1

    def encode(self, rows: Sequence[Rows]) -> Integers:
        self._encoded = [block[number] for block, numbers in rows for number in numbers.tolist()]
        return np.fromiter(map(len, self._encoded), np.int64)


def host_encoder(device: Device, target: Target) -> Encoder:
    """A new encoder for this target that runs on the CPU."""
    return TableEncoder() if isinstance(target, TableTarget) else CpuEncoder(device, target.layout)
