"""Uploads stored bytes and decodes them on the GPU: uncompressed, zstd, gzip, zlib, and Blosc.

nvCOMP's behaviour on a corrupt frame is undefined, so each frame's structure is walked on the host first, and each
status and size is checked after. nvCOMP verifies no checksum, so kernels of ours do that for zstd, gzip and zlib. The
host verifies a trailing crc32c, which no output has. A suspect chunk goes to the CPU's codec, which decodes it or names
its fault. So does a gzip chunk with a file name in its header, or with several members.

A Deflate stream cannot be walked. Its guards are gzip's stated size, the checksum after decoding, and the replacement
of a worker that crashes, whose tiles are then decoded on the CPU.
"""

from typing import NamedTuple

import numpy as np

from tilewright.core.digest import Integers
from tilewright.storage.arrays.chunk_batch import ChunkBatch, native_source, settle_versions, usual_room
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source
from tilewright.storage.native import frames
from tilewright.storage.native.chunks import new_chunks
from tilewright.storage.native.relay import Uploader
from tilewright.tasks.chunkio import decoding
from tilewright.tasks.chunkio.cache import ChunkCache
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.chunkio.parallel import map_and_wait
from tilewright.tasks.compute.device import Device, row_addresses
from tilewright.tasks.cuda.streams import download, upload_table
from tilewright.tasks.gpu import byte_kernels
from tilewright.tasks.gpu.lz_encoders import content_checksums
from tilewright.tasks.gpu.nvcomp import DEFLATE, LZ4, ZSTD
from tilewright.tasks.gpu.scratch import Scratch
from tilewright.tasks.gpu.transfer import PinnedRing


class _Uploaded(NamedTuple):
    """Chunks whose stored bytes are on the GPU."""

    slots: Integers
    walk: frames.Walk  # Its streams' offsets are addresses on the GPU.
    too_large: Integers  # The slots of further chunks, for which there was no room.

    @classmethod
    def joined(cls, groups: list["_Uploaded"]) -> "_Uploaded":
        """Several groups as one."""
        before = 0
        for group in groups:
            group.walk.streams["chunk"] += before
            before += len(group.slots)
        slots, walks, too_large = zip(*groups, strict=True)
        walk = frames.Walk(*map(np.concatenate, zip(*walks, strict=True)))
        return cls(np.concatenate(slots), walk, np.concatenate(too_large))


class GpuDecoder:
    """A `Decoder` that uploads stored bytes as they are. It leaves any chunk that it doubts to the CPU."""

    def __init__(self, device: Device, ring: PinnedRing, layout: Layout) -> None:
        self._device = device
        self._ring = ring
        self._layout = layout
        self._chunk_bytes = layout.chunk_bytes
        self._room = usual_room(layout)
        self._scratch = Scratch()
        self._uploader = Uploader(
            layout.compressor.name, self._chunk_bytes, self._room, has_crc32c=layout.only_adds_crc32c
        )

    def cost(self, count: int) -> int:
        """The bytes of buffers that a batch of this many chunks takes."""
        size, compressor = self._chunk_bytes, self._layout.compressor
        if compressor.name == "none":
            return count * self._room
        if compressor.name != "blosc":
            return count * self._room + (ZSTD if compressor.name == "zstd" else DEFLATE).workspace(
                count, size, count * size
            )
        codec = ZSTD if compressor.settings.get("cname") == "zstd" else LZ4
        stream_bytes = min(size, 128 << 10)
        workspace = codec.workspace(count * -(-size // stream_bytes), stream_bytes, count * size)
        return count * (self._room + size) + workspace

    def load(self, source: Source, cache: ChunkCache, slots: Integers, meter: Meter) -> Integers:
        """Fills these slots of the cache, and returns those that it leaves to the CPU's codecs."""
        with meter.phase("read"):
            address = self._scratch.address("stored", len(slots) * self._room)
            arguments = source, cache, slots, address, meter
            uploaded = self._upload_at_once(*arguments) or self._upload_in_groups(*arguments)
        with meter.phase("decode"):
            is_whole = self._decode(uploaded.walk, row_addresses(cache.block, uploaded.slots))
        return np.concatenate([uploaded.slots[~is_whole], uploaded.too_large])

    def _upload_at_once(
        self, source: Source, cache: ChunkCache, slots: Integers, address: int, meter: Meter
    ) -> _Uploaded | None:
        """Uploads a batch in one native call. None if the source is not for that, or a chunk meets any error."""
        slots = decoding.in_order_of_shards(source, cache, slots)
        chunks = new_chunks(cache.chunks["number"][slots])
        with native_source(source, chunks) as native:
            if not native:
                return None
            with self._ring.relay(len(slots), self._room, up=True) as relay:
                walk = self._uploader.upload(relay, native, chunks, address)
        if walk is None:
            return None
        settle_versions(source, chunks)
        decoding.note_batch(ChunkBatch(chunks, np.zeros(0, np.uint8)), cache, slots, meter)
        return _Uploaded(slots, walk, slots[:0])

    def _upload_in_groups(
        self, source: Source, cache: ChunkCache, slots: Integers, address: int, meter: Meter
    ) -> _Uploaded:
        """Uploads a batch from any store, on the I/O threads."""
        groups = []  # Each with the address that it is uploaded to.
        for group in decoding.group_for_threads(source, cache, slots, self._device.threads):
            groups.append((group, address))
            address += len(group) * self._room
        threads = self._device.readers
        return _Uploaded.joined(map_and_wait(threads, lambda at: self._upload(source, cache, *at, meter), groups))

    def _upload(self, source: Source, cache: ChunkCache, slots: Integers, address: int, meter: Meter) -> _Uploaded:
        """Reads a group of chunks into pinned memory, checks their structure, and uploads them."""
        room, layout = len(slots) * self._room, self._layout
        with self._ring.slot(room) as pinned:
            batch = decoding.read_slots(source, cache, slots, meter, pinned.bytes[:room])
            places = batch.buffered
            walk = frames.walk_frames(
                batch.chunks.take(places),
                batch.buffer,
                layout.compressor.name,
                self._chunk_bytes,
                has_crc32c=layout.only_adds_crc32c,
            )
            pinned.upload(address, batch.used)
        walk.streams["offset"] += address
        return _Uploaded(slots[places], walk, slots[list(batch.elsewhere)])

    def _decode(self, walk: frames.Walk, rows: Integers) -> np.ndarray:
        """Decodes the sound chunks into the rows at these addresses, and waits. Returns which came out whole."""
        found, streams = walk
        # A shuffled chunk is decompressed into scratch memory, and unshuffled from there into its row of the cache.
        targets = rows.copy()
        shuffled = np.flatnonzero(found["typesize"])
        if len(shuffled):
            pitch = -(-self._chunk_bytes // 16) * 16
            targets[shuffled] = self._scratch.address("planes", len(rows) * pitch) + pitch * shuffled

        owners = streams["chunk"]
        table = np.stack([streams["offset"], streams["length"], targets[owners] + streams["start"], streams["size"]], 1)
        sources, _, copies, sizes = table[streams["codec"] == frames.COPIED].T
        byte_kernels.move(sources, copies, sizes)
        outcomes = []  # The chunks that were checked, and for each check whether it passed.
        for number, codec in ((frames.ZSTD, ZSTD), (frames.LZ4, LZ4), (frames.DEFLATE, DEFLATE)):
            if (of_codec := streams["codec"] == number).any():
                outcomes.append((owners[of_codec], download(codec.decompress(table[of_codec], self._scratch))))
        if len(shuffled):
            shuffles = [targets, rows, found["typesize"], found["blocksize"], found["bits"]]
            byte_kernels.shuffle("unshuffle", np.stack(shuffles, 1)[shuffled], self._chunk_bytes)
        if len(checked := np.flatnonzero(found["checksum"] >= 0)):
            checksums = content_checksums(
                self._layout.compressor.name, rows[checked], np.full(len(checked), self._chunk_bytes)
            )
            outcomes.append((checked, download(checksums == upload_table(found["checksum"][checked]))))
        self._device.sync()

        is_whole: np.ndarray = found["is_sound"] != 0
        for chunks, passed in outcomes:
            is_whole[chunks[~passed]] = False
        return is_whole
