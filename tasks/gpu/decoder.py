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
from tilewright.tasks.chunkio.cache import Entry
from tilewright.tasks.chunkio.meter import Meter
from tilewright.tasks.chunkio.parallel import each
from tilewright.tasks.compute.device import Device
from tilewright.tasks.cuda.streams import receive
from tilewright.tasks.gpu import byte_kernels
from tilewright.tasks.gpu.nvcomp import LZ4, ZSTD, Codec
from tilewright.tasks.gpu.scratch import Scratch
from tilewright.tasks.gpu.transfer import Ring


class _Frame(NamedTuple):
    """An uploaded chunk, as streams that decode apart."""

    entry: Entry
    address: int
    streams: list[int]  # Four numbers each, as `frames.blosc_streams` gives them.
    codec: Codec | None
    shuffle: tuple[int, int, int] | None  # Type size, block size, and 1 for bits.


class GpuDecoder:
    def __init__(self, device: Device, ring: Ring, layout: Layout) -> None:
        self._device, self._ring = device, ring
        self._kind = layout.compressor.name
        self._inner = layout.compressor.settings.get("cname")
        self._size = size = layout.chunk_bytes
        self._room = (size + size // 64 + 1024) // 16 * 16  # A chunk stored larger goes to the CPU.
        self._scratch = Scratch()

    def cost(self, count: int) -> int:
        size = self._size
        if self._kind == "none":
            return count * self._room
        if self._kind == "zstd":
            return count * self._room + ZSTD.workspace(count, size, count * size, "Decompress")
        codec, stream = ZSTD if self._inner == "zstd" else LZ4, min(size, 128 << 10)
        workspace = codec.workspace(count * -(-size // stream), stream, count * size, "Decompress")
        return count * (self._room + size) + workspace

    def load(self, source: Source, entries: Sequence[Entry], meter: Meter) -> list[Entry]:
        left: list[Entry] = []
        with meter.phase("read"):
            at, portions = self._scratch.address("stored", len(entries) * self._room), []
            for group in decoding.groups(source, entries, self._device.threads):
                portions.append((group, at))
                at += len(group) * self._room
            found = each(self._device.readers, lambda portion: self._upload(source, *portion, meter, left), portions)
        if uploaded := [frame for group in found for frame in group]:
            with meter.phase("decode"):
                left += self._decode(uploaded)
        return left

    def _upload(
        self, source: Source, entries: Sequence[Entry], to: int, meter: Meter, left: list[Entry]
    ) -> list[_Frame]:
        room, used, uploaded = len(entries) * self._room, 0, []
        with self._ring.slot(room) as slot:
            for entry, data in decoding.read(source, entries, meter, slot.bytes[:room].data):
                try:
                    offset = slot.offset(data)
                    uploaded.append(self._inspect(entry, data, to + offset))
                    used = max(used, offset + len(data))
                except ValueError:
                    left.append(entry)
            slot.upload(to, used)
        return uploaded

    def _inspect(self, entry: Entry, data: memoryview, address: int) -> _Frame:
        size = self._size
        if self._kind == "blosc":
            header, streams = frames.blosc_streams(data, size)
            shuffled = header.flags & frames.BYTE_SHUFFLE and header.typesize > 1
            bits = not shuffled and header.flags & frames.BIT_SHUFFLE
            shuffle = (header.typesize, header.blocksize, int(bool(bits))) if shuffled or bits else None
            return _Frame(entry, address, streams, ZSTD if header.codec == frames.BLOSC_ZSTD else LZ4, shuffle)
        if self._kind == "zstd":
            frames.check_zstd(data, size)
        elif len(data) != size:
            raise ValueError("the chunk has the wrong size")
        return _Frame(entry, address, [0, len(data), 0, size], ZSTD if self._kind == "zstd" else None, None)

    def _decode(self, uploaded: list[_Frame]) -> list[Entry]:
        """Returns the entries that did not come out whole."""
        targets = np.array([byte_kernels.address(frame.entry.row) for frame in uploaded])
        shuffles = []
        if shuffled := [(i, frame.shuffle) for i, frame in enumerate(uploaded) if frame.shuffle]:
            pitch = -(-self._size // 16) * 16
            planes = self._scratch.address("planes", len(uploaded) * pitch)
            for i, how in shuffled:
                shuffles.append((planes + i * pitch, targets[i], *how))
                targets[i] = planes + i * pitch

        owners = np.repeat(np.arange(len(uploaded)), [len(frame.streams) // 4 for frame in uploaded])
        numbers = itertools.chain.from_iterable(frame.streams for frame in uploaded)
        streams: Integers = np.fromiter(numbers, np.int64, 4 * len(owners)).reshape(-1, 4)
        streams[:, 0] += np.array([frame.address for frame in uploaded])[owners]
        streams[:, 2] += targets[owners]
        # A zstd frame may happen to be as long as its content. In Blosc that length means "stored".
        stored = (streams[:, 1] == streams[:, 3]) & (self._kind != "zstd")
        byte_kernels.move(streams[stored, 0], streams[stored, 2], streams[stored, 3])
        outcomes = []
        for codec in (ZSTD, LZ4):
            mine = ~stored & np.array([frame.codec is codec for frame in uploaded])[owners]
            if mine.any():
                outcomes.append((owners[mine], receive(codec.decompress(streams[mine], self._scratch))))
        if shuffles:
            byte_kernels.shuffle("unshuffle", shuffles, self._size)
        self._device.sync()
        broken = {i for chunks, whole in outcomes for i in chunks[~whole].tolist()}
        return [uploaded[i].entry for i in broken]
