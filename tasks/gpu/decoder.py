"""Uploads stored bytes and decodes them on the GPU: uncompressed, zstd, and Blosc with LZ4 or zstd."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.digest import Integers
from tilewright.storage.arrays import frames
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source
from tilewright.tasks.chunkio import decoding
from tilewright.tasks.chunkio.cache import CacheEntry
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.chunkio.parallel import map_and_wait
from tilewright.tasks.compute.device import Device
from tilewright.tasks.cuda.streams import download, upload_table
from tilewright.tasks.gpu import byte_kernels
from tilewright.tasks.gpu.nvcomp import LZ4, ZSTD, Codec
from tilewright.tasks.gpu.scratch import Scratch
from tilewright.tasks.gpu.transfer import PinnedRing
from tilewright.tasks.gpu.zstd import content_checksums


class _UploadedChunk(NamedTuple):
    """A chunk whose stored bytes are on the GPU, as streams that can be decompressed independently."""

    entry: CacheEntry
    address: int  # Where its stored bytes lie on the GPU.
    streams: list[int]  # Four numbers each, as `frames.blosc_streams` gives them.
    codec: Codec | None  # None if the layout is uncompressed.
    shuffle: tuple[int, int, int] | None  # Blosc's type size, block size, and 1 for bits or 0 for bytes.
    checksum: int | None = None  # What a zstd frame states of its content. nvCOMP would not verify it.


class GpuDecoder:
    """A `Decoder` that uploads stored bytes as they are. It leaves any chunk that it doubts to the CPU."""

    def __init__(self, device: Device, ring: PinnedRing, layout: Layout) -> None:
        self._device = device
        self._ring = ring
        self._compressor = layout.compressor.name
        self._has_crc32c = layout.only_adds_crc32c
        self._blosc_codec = layout.compressor.settings.get("cname")
        self._chunk_bytes = size = layout.chunk_bytes
        self._max_stored_bytes = (size + size // 64 + 1024) // 16 * 16  # A chunk stored larger goes to the CPU.
        self._scratch = Scratch()

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""
        size = self._chunk_bytes
        if self._compressor == "none":
            return count * self._max_stored_bytes
        if self._compressor == "zstd":
            return count * self._max_stored_bytes + ZSTD.workspace(count, size, count * size)
        codec = ZSTD if self._blosc_codec == "zstd" else LZ4
        stream_bytes = min(size, 128 << 10)
        workspace = codec.workspace(count * -(-size // stream_bytes), stream_bytes, count * size)
        return count * (self._max_stored_bytes + size) + workspace

    def load(self, source: Source, entries: Sequence[CacheEntry], meter: Meter) -> list[CacheEntry]:
        """Fills in the entries, and returns those that it leaves to the CPU's codecs."""
        declined: list[CacheEntry] = []
        with meter.phase("read"):
            address = self._scratch.address("stored", len(entries) * self._max_stored_bytes)
            groups = []  # Each with the address that it is uploaded to.
            for group in decoding.group_for_threads(source, entries, self._device.threads):
                groups.append((group, address))
                address += len(group) * self._max_stored_bytes
            uploaded_groups = map_and_wait(
                self._device.readers, lambda placed_group: self._upload(source, *placed_group, meter, declined), groups
            )
        if uploaded := [chunk for group in uploaded_groups for chunk in group]:
            with meter.phase("decode"):
                declined += self._decode(uploaded)
        return declined

    def _upload(
        self, source: Source, entries: Sequence[CacheEntry], address: int, meter: Meter, declined: list[CacheEntry]
    ) -> list[_UploadedChunk]:
        """Reads a group of chunks into pinned memory and uploads them. Adds those unfit for the GPU to `declined`."""
        room = len(entries) * self._max_stored_bytes
        used = 0
        uploaded = []
        with self._ring.slot(room) as slot:
            for entry, data in decoding.read_chunks(source, entries, meter, slot.bytes[:room].data):
                try:
                    offset = slot.offset(data)
                    uploaded.append(self._inspect(entry, data, address + offset))
                    used = max(used, offset + len(data))
                except ValueError:
                    declined.append(entry)
            slot.upload(address, used)
        return uploaded

    def _inspect(self, entry: CacheEntry, data: memoryview, address: int) -> _UploadedChunk:
        """Checks a chunk's structure on the host, and finds its streams. Raises ValueError if it is not for the GPU."""
        size = self._chunk_bytes
        if self._has_crc32c:
            data = frames.without_crc32c(data)
        if self._compressor == "blosc":
            header, streams = frames.blosc_streams(data, size)
            byte_shuffled = header.flags & frames.BYTE_SHUFFLE and header.typesize > 1
            bit_shuffled = not byte_shuffled and header.flags & frames.BIT_SHUFFLE
            shuffle = None
            if byte_shuffled or bit_shuffled:
                shuffle = (header.typesize, header.blocksize, 1 if bit_shuffled else 0)
            return _UploadedChunk(entry, address, streams, ZSTD if header.codec == frames.BLOSC_ZSTD else LZ4, shuffle)
        if self._compressor == "zstd":
            data, checksum = frames.take_zstd_checksum(data)
            frames.check_zstd(data, size)
            return _UploadedChunk(entry, address, [0, len(data), 0, size], ZSTD, None, checksum)
        if len(data) != size:
            raise ValueError("the chunk has the wrong size")
        return _UploadedChunk(entry, address, [0, size, 0, size], None, None)

    def _decode(self, uploaded: list[_UploadedChunk]) -> list[CacheEntry]:
        """Decodes chunks into their rows, and waits for that. Returns the entries that did not come out whole."""
        targets = np.array([byte_kernels.row_address(chunk.entry.row) for chunk in uploaded])
        # A shuffled chunk is decompressed into scratch memory, and unshuffled from there into its row of the cache.
        shuffles = []
        if shuffled := [(i, chunk.shuffle) for i, chunk in enumerate(uploaded) if chunk.shuffle]:
            pitch = -(-self._chunk_bytes // 16) * 16
            planes = self._scratch.address("planes", len(uploaded) * pitch)
            for i, shuffle in shuffled:
                shuffles.append((planes + i * pitch, targets[i], *shuffle))
                targets[i] = planes + i * pitch

        # A row for each stream: its source's address and length, then its target's. `owners` gives each one's chunk.
        owners = np.repeat(np.arange(len(uploaded)), [len(chunk.streams) // 4 for chunk in uploaded])
        numbers = itertools.chain.from_iterable(chunk.streams for chunk in uploaded)
        streams: Integers = np.fromiter(numbers, np.int64, 4 * len(owners)).reshape(-1, 4)
        streams[:, 0] += np.array([chunk.address for chunk in uploaded])[owners]
        streams[:, 2] += targets[owners]
        # A zstd frame may happen to be as long as its content. In Blosc that length means "not compressed".
        uncompressed = (streams[:, 1] == streams[:, 3]) & (self._compressor != "zstd")
        byte_kernels.move(streams[uncompressed, 0], streams[uncompressed, 2], streams[uncompressed, 3])
        outcomes = []
        for codec in (ZSTD, LZ4):
            of_codec = ~uncompressed & np.array([chunk.codec is codec for chunk in uploaded])[owners]
            if of_codec.any():
                outcomes.append((owners[of_codec], download(codec.decompress(streams[of_codec], self._scratch))))
        if shuffles:
            byte_kernels.shuffle("unshuffle", shuffles, self._chunk_bytes)
        if stated := {i: chunk.checksum for i, chunk in enumerate(uploaded) if chunk.checksum is not None}:
            checked = np.array(list(stated))
            found = content_checksums(targets[checked], np.full(len(checked), self._chunk_bytes))
            outcomes.append((checked, download(found == upload_table(list(stated.values())))))
        self._device.sync()
        failed = {i for stream_owners, succeeded in outcomes for i in stream_owners[~succeeded].tolist()}
        return [uploaded[i].entry for i in failed]
