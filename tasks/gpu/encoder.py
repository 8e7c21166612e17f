"""Encodes chunks on the GPU, and packs them end to end for download."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from tilewright.core.digest import Integers
from tilewright.storage.arrays import frames
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.stores.disk import Data
from tilewright.tasks.compute.device import Device, Row
from tilewright.tasks.cuda import streams as lane
from tilewright.tasks.gpu import byte_kernels
from tilewright.tasks.gpu.lz4 import Lz4Compressor
from tilewright.tasks.gpu.nvcomp import ZSTD
from tilewright.tasks.gpu.scratch import Scratch
from tilewright.tasks.gpu.transfer import Ring

_BLOSC_STREAM = 64 << 10


class Compressor(Protocol):
    def bound(self, size: int) -> int:
        """The room that `size` bytes need to be compressed into."""

    def workspace(self, count: int, longest: int, total: int) -> int:
        """The working memory for a batch."""

    def compress(self, sources: Integers, sizes: Integers, targets: Integers, scratch: Scratch) -> Any:
        """Queues a batch on the current stream. Returns the compressed lengths, with 0 for a failure."""


class RawEncoder:
    fewest = 1

    def __init__(self, device: Device, ring: Ring, layout: Layout) -> None:
        self._device, self._ring = device, ring
        self._size = layout.chunk_bytes
        self._scratch = Scratch()
        self._packed: list[int] = []  # Where each chunk of the batch begins, and the last ends.

    def cost(self, count: int) -> int:
        return count * self._size

    def encode(self, rows: Sequence[Row]) -> list[int]:
        lengths = self._encode(np.array([byte_kernels.address(row) for row in rows]))
        self._device.sync()
        return list(lengths.tolist())

    def _encode(self, chunks: Integers) -> Integers:
        return self._pack(chunks[:, None], np.full((len(chunks), 1), self._size))

    def _pack(self, sources: Integers, lengths: Integers) -> Integers:
        """Joins pieces, of which each row makes one chunk. Returns the chunks' lengths."""
        totals: Integers = lengths.sum(axis=1)
        start = self._scratch.address("packed", max(int(totals.sum()), len(totals) * self._size))
        byte_kernels.move(sources.ravel(), start + lengths.cumsum() - lengths.ravel(), lengths.ravel())
        self._packed = [start, *(start + totals.cumsum()).tolist()]
        return totals

    @contextlib.contextmanager
    def fetch(self, start: int, stop: int) -> Iterator[Data]:
        size = self._packed[stop] - self._packed[start]
        with self._ring.slot(size) as slot:
            yield slot.download(self._packed[start], size).data

    def _compress(self, codec: Compressor, sources: Integers, sizes: Integers) -> tuple[Integers, Integers]:
        """Returns the address and the length of each compressed stream."""
        pitch = codec.bound(int(sizes.max()))
        targets = self._scratch.address("streams", sources.size * pitch) + pitch * np.arange(sources.size)
        lengths = lane.receive(codec.compress(sources.ravel(), sizes.ravel(), targets, self._scratch))
        self._device.sync()
        if not ((lengths > 0) & (lengths <= pitch)).all():
            raise RuntimeError("The GPU could not compress a chunk. Try --codec-device cpu.")
        return targets.reshape(sources.shape), lengths.reshape(sources.shape)


class ZstdEncoder(RawEncoder):
    """One standard frame for each chunk."""

    fewest = 24  # nvCOMP takes longer over one frame than a core does.

    def cost(self, count: int) -> int:
        size = self._size
        return count * (size + ZSTD.bound(size)) + ZSTD.workspace(count, size, count * size)

    def _encode(self, chunks: Integers) -> Integers:
        return self._pack(*self._compress(ZSTD, chunks[:, None], np.full((len(chunks), 1), self._size)))


class BloscEncoder(RawEncoder):
    """Frames as c-blosc 1 writes them: a header, the blocks' offsets, and each stream after its length."""

    def __init__(self, device: Device, ring: Ring, layout: Layout) -> None:
        super().__init__(device, ring, layout)
        settings, size, typesize = layout.compressor.settings, layout.chunk_bytes, layout.dtype.itemsize
        self._codec: Compressor = ZSTD if settings["cname"] == "zstd" else Lz4Compressor()
        shuffle = {1: frames.BYTE_SHUFFLE if typesize > 1 else 0, 2: frames.BIT_SHUFFLE}.get(settings["shuffle"], 0)
        blocksize = min(size, _BLOSC_STREAM * typesize)
        # nvCOMP wants its input aligned, and readers split only blocks of 128 items or more.
        split = shuffle == frames.BYTE_SHUFFLE and blocksize // typesize >= 128 and blocksize // typesize % 4 == 0
        inner = frames.BLOSC_ZSTD if self._codec is ZSTD else frames.BLOSC_LZ4
        self._header = frames.BloscHeader(inner << 5 | shuffle | (0 if split else frames.UNSPLIT), typesize, blocksize)
        self._shuffle = (typesize, blocksize, int(shuffle == frames.BIT_SHUFFLE)) if shuffle else None
        splits, (full, rest) = self._header.splits, divmod(size, blocksize)
        self._sizes = np.array([blocksize // splits] * (full * splits) + [rest] * bool(rest))
        self._pitch = -(-size // 16) * 16

    def cost(self, count: int) -> int:
        streams, longest = count * len(self._sizes), int(self._sizes.max())
        workspace = self._codec.workspace(streams, longest, count * self._size)
        return 2 * count * self._pitch + streams * self._codec.bound(longest) + workspace

    def _encode(self, chunks: Integers) -> Integers:
        count = len(chunks)
        if self._shuffle:
            planes = self._scratch.address("planes", count * self._pitch) + self._pitch * np.arange(count)
            byte_kernels.shuffle(
                "shuffle", np.column_stack([chunks, planes, np.tile(self._shuffle, (count, 1))]), self._size
            )
            chunks = planes
        plain = chunks[:, None] + (self._sizes.cumsum() - self._sizes)
        sizes = np.broadcast_to(self._sizes, plain.shape)
        streams, lengths = self._compress(self._codec, plain, sizes)
        stored = lengths >= sizes
        streams, lengths = np.where(stored, plain, streams), np.where(stored, sizes, lengths)

        # For each chunk, as 32-bit words: its header, its blocks' offsets, and its streams' lengths.
        header, splits = self._header, self._header.splits
        lead = 4 + len(self._sizes[::splits])
        ends = 4 * lead + (4 + lengths).cumsum(axis=1)
        words = np.empty((count, lead + len(self._sizes)), "<u4")
        words[:, :3] = 2 | 1 << 8 | header.flags << 16 | header.typesize << 24, self._size, header.blocksize
        words[:, 3] = ends[:, -1]
        words[:, 4:lead] = (ends - lengths - 4)[:, ::splits]
        words[:, lead:] = lengths
        uploaded = lane.send(words)
        rows = uploaded.data.ptr + words.strides[0] * np.arange(count)[:, None]

        sources, spans = (np.empty((count, 1 + 2 * len(self._sizes)), np.int64) for _ in range(2))
        sources[:, :1], spans[:, :1] = rows, 4 * lead
        sources[:, 1::2], spans[:, 1::2] = rows + 4 * np.arange(lead, words.shape[1]), 4
        sources[:, 2::2], spans[:, 2::2] = streams, lengths
        return self._pack(sources, spans)
