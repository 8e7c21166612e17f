"""Encodes chunks on the GPU, and packs them end to end for download."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from tilewright.core.digest import Integers
from tilewright.storage.arrays.codecs import frames
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.native.relay import GpuBytes
from tilewright.storage.stores.disk import BytesLike
from tilewright.tasks.chunkio.encoding import Rows
from tilewright.tasks.compute.device import Device, row_addresses
from tilewright.tasks.cuda import streams as cuda_streams
from tilewright.tasks.gpu import byte_kernels
from tilewright.tasks.gpu.lz4 import Lz4Compressor
from tilewright.tasks.gpu.lz_encoders import LzCompressor
from tilewright.tasks.gpu.scratch import Scratch
from tilewright.tasks.gpu.transfer import PinnedRing

_BLOSC_STREAM_BYTES = 64 << 10


class BatchCompressor(Protocol):
    """Compresses batches of streams on the GPU, given by their addresses and sizes."""

    def bound(self, size: int) -> int:
        """The room that `size` bytes need to be compressed into."""

    def workspace(self, count: int, longest: int) -> int:
        """The working memory for `count` streams, from the longest one's size."""

    def compress(self, sources: Integers, sizes: Integers, targets: Integers, scratch: Scratch) -> Any:
        """Queues a batch on the current stream. Returns the compressed lengths, on the GPU."""


class RawEncoder:
    """The `Encoder` of uncompressed chunks, and the base of the others, which override `cost` and `_encode`."""

    def __init__(self, device: Device, ring: PinnedRing, layout: Layout) -> None:
        self._device = device
        self._ring = ring
        self._chunk_bytes = layout.chunk_bytes
        self._scratch = Scratch()
        self._packed_addresses: list[int] = []  # Where each chunk of the batch begins, and the last ends.

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""
        return count * self._chunk_bytes

    def encode(self, rows: Sequence[Rows]) -> Integers:
        """Encodes a batch, waits for that, and returns the length of each chunk."""
        lengths = self._encode(np.concatenate([row_addresses(*each) for each in rows]))
        self._device.sync()
        return lengths

    def _encode(self, chunks: Integers) -> Integers:
        """Queues the encoding and packing of the chunks at these addresses. Returns their encoded lengths."""
        return self._pack(chunks[:, None], np.full((len(chunks), 1), self._chunk_bytes))

    def _pack(self, sources: Integers, lengths: Integers) -> Integers:
        """Joins pieces, given by address and length, end to end. Each row makes one chunk. Returns their lengths."""
        totals: Integers = lengths.sum(axis=1)
        start = self._scratch.address("packed", max(int(totals.sum()), len(totals) * self._chunk_bytes))
        byte_kernels.move(sources.ravel(), start + lengths.cumsum() - lengths.ravel(), lengths.ravel())
        self._packed_addresses = [start, *(start + totals.cumsum()).tolist()]
        return totals

    @contextlib.contextmanager
    def fetch(self, start: int, stop: int) -> Iterator[BytesLike]:
        """Lends the encoded chunks from `start` to `stop`, end to end, in pinned memory. Any thread may call it."""
        size = self._packed_addresses[stop] - self._packed_addresses[start]
        with self._ring.slot(size) as slot:
            yield slot.download(self._packed_addresses[start], size).data

    @contextlib.contextmanager
    def locate(self, start: int, count: int) -> Iterator[GpuBytes]:
        """Gives the encoded chunks from `start` on where they are, and lends a relay for `count` files."""
        longest = int(np.diff(self._packed_addresses).max(initial=self._chunk_bytes))
        with self._ring.relay(count, longest, up=False) as relay:
            yield GpuBytes(relay, self._packed_addresses[start])

    def _compress(self, codec: BatchCompressor, sources: Integers, sizes: Integers) -> tuple[Integers, Integers]:
        """Compresses streams into scratch memory, and waits for that. Returns the address and length of each."""
        pitch = codec.bound(int(sizes.max()))
        targets = self._scratch.address("streams", sources.size * pitch) + pitch * np.arange(sources.size)
        lengths = cuda_streams.download(codec.compress(sources.ravel(), sizes.ravel(), targets, self._scratch))
        self._device.sync()
        if not ((lengths > 0) & (lengths <= pitch)).all():
            raise RuntimeError("The GPU could not compress a chunk. Try --codec-device cpu.")
        return targets.reshape(sources.shape), lengths.reshape(sources.shape)


class FrameEncoder(RawEncoder):
    """Encodes each chunk as one standard frame of zstd, gzip or zlib."""

    def __init__(self, device: Device, ring: PinnedRing, layout: Layout) -> None:
        super().__init__(device, ring, layout)
        strides = [layout.dtype.itemsize * stride for stride in _neighbour_strides(layout)]
        self._codec = LzCompressor(
            layout.compressor.name, strides, checksum=bool(layout.compressor.settings.get("checksum"))
        )

    def cost(self, count: int) -> int:
        size = self._chunk_bytes
        return count * (size + self._codec.bound(size)) + self._codec.workspace(count, size)

    def _encode(self, chunks: Integers) -> Integers:
        sizes = np.full((len(chunks), 1), self._chunk_bytes)
        return self._pack(*self._compress(self._codec, chunks[:, None], sizes))


class BloscEncoder(RawEncoder):
    """Encodes chunks as c-blosc 1 does: a header, the blocks' offsets, and each stream after its length."""

    def __init__(self, device: Device, ring: PinnedRing, layout: Layout) -> None:
        super().__init__(device, ring, layout)
        settings = layout.compressor.settings
        size = layout.chunk_bytes
        typesize = layout.dtype.itemsize
        # The header's flag for the layout's setting. Single bytes need no byte shuffle.
        shuffle = {1: frames.BYTE_SHUFFLE if typesize > 1 else 0, 2: frames.BIT_SHUFFLE}.get(settings["shuffle"], 0)
        is_zstd = settings["cname"] == "zstd"
        pixel_bits = {frames.BYTE_SHUFFLE: 8, frames.BIT_SHUFFLE: 1}.get(shuffle, 8 * typesize)  # In one stream.
        strides = [max(pixel_bits * stride // 8, 1) for stride in _neighbour_strides(layout)]
        self._codec: BatchCompressor = LzCompressor("zstd", strides) if is_zstd else Lz4Compressor()
        blocksize = min(size, _BLOSC_STREAM_BYTES * typesize)
        # nvCOMP wants its input aligned, and readers split only blocks of 128 items or more.
        split = shuffle == frames.BYTE_SHUFFLE and blocksize // typesize >= 128 and blocksize // typesize % 4 == 0
        codec_id = frames.BLOSC_ZSTD if is_zstd else frames.BLOSC_LZ4
        self._header = frames.BloscHeader(
            codec_id << 5 | shuffle | (0 if split else frames.UNSPLIT), typesize, blocksize
        )
        self._shuffle = (typesize, blocksize, int(shuffle == frames.BIT_SHUFFLE)) if shuffle else None
        splits = self._header.splits
        full_blocks, rest = divmod(size, blocksize)
        # Each full block has `splits` streams. A last, short block is one stream.
        self._stream_sizes = np.array([blocksize // splits] * (full_blocks * splits) + ([rest] if rest else []))
        self._pitch = -(-size // 16) * 16  # From one shuffled chunk to the next.

    def cost(self, count: int) -> int:
        streams = count * len(self._stream_sizes)
        longest = int(self._stream_sizes.max())
        workspace = self._codec.workspace(streams, longest)
        return 2 * count * self._pitch + streams * self._codec.bound(longest) + workspace

    def _encode(self, chunks: Integers) -> Integers:
        count = len(chunks)
        if self._shuffle:
            planes = self._scratch.address("planes", count * self._pitch) + self._pitch * np.arange(count)
            byte_kernels.shuffle(
                "shuffle", np.column_stack([chunks, planes, np.tile(self._shuffle, (count, 1))]), self._chunk_bytes
            )
            chunks = planes
        # From here on, arrays have a row for each chunk and a column for each of its streams.
        plain = chunks[:, None] + (self._stream_sizes.cumsum() - self._stream_sizes)
        sizes = np.broadcast_to(self._stream_sizes, plain.shape)
        streams, lengths = self._compress(self._codec, plain, sizes)
        incompressible = lengths >= sizes  # Blosc stores these as they are.
        streams = np.where(incompressible, plain, streams)
        lengths = np.where(incompressible, sizes, lengths)

        # For each chunk, as 32-bit words: its header, its blocks' offsets, and its streams' lengths.
        header = self._header
        splits = header.splits
        lead_words = 4 + len(self._stream_sizes[::splits])  # The header's four, and one for each block.
        ends = 4 * lead_words + (4 + lengths).cumsum(axis=1)  # Where each stream ends in its frame.
        words = np.empty((count, lead_words + len(self._stream_sizes)), "<u4")
        # The header: two versions, the flags and the type size, then the sizes of the content, a block and the frame.
        words[:, :3] = 2 | 1 << 8 | header.flags << 16 | header.typesize << 24, self._chunk_bytes, header.blocksize
        words[:, 3] = ends[:, -1]
        words[:, 4:lead_words] = (ends - lengths - 4)[:, ::splits]
        words[:, lead_words:] = lengths
        uploaded = cuda_streams.upload(words)
        word_addresses = uploaded.data.ptr + words.strides[0] * np.arange(count)[:, None]

        # A frame's pieces: the header with the offsets, and then each stream's length and its bytes in turn.
        pieces, piece_lengths = (np.empty((count, 1 + 2 * len(self._stream_sizes)), np.int64) for _ in range(2))
        pieces[:, :1], piece_lengths[:, :1] = word_addresses, 4 * lead_words
        pieces[:, 1::2], piece_lengths[:, 1::2] = word_addresses + 4 * np.arange(lead_words, words.shape[1]), 4
        pieces[:, 2::2], piece_lengths[:, 2::2] = streams, lengths
        return self._pack(pieces, piece_lengths)


def _neighbour_strides(layout: Layout) -> list[int]:
    """How many pixels back a pixel's neighbour lies along each axis of a chunk, nearest first."""
    lengths = [length for length in reversed(layout.chunks) if length > 1]
    return [math.prod(lengths[:axis]) for axis in range(len(lengths))]
