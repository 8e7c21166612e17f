"""The interface of a device that can decode and encode chunks itself, as a GPU can."""

from typing import Protocol, runtime_checkable

from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.chunkio.decoding import Decoder
from tilewright.tasks.chunkio.encoding import Encoder

_MAX_CHUNK_BYTES = 1 << 30


@runtime_checkable
class DeviceCodecs(Protocol):
    """Makes codecs that run on the device. For a layout that it cannot handle it gives None, and the CPU serves."""

    def decoder(self, layout: Layout) -> Decoder | None:
        """A new decoder for one lane."""

    def encoder(self, layout: Layout) -> Encoder | None:
        """A new encoder for one lane."""


def gpu_handles(layout: Layout) -> bool:
    """Whether a GPU can decode and encode this layout's chunks. No output has a CRC32C, which it only reads."""
    name = layout.compressor.name
    if (layout.fallback_metadata and not layout.only_adds_crc32c) or layout.chunk_bytes > _MAX_CHUNK_BYTES:
        return False
    if name == "blosc":
        return layout.compressor.settings.get("cname") in ("lz4", "lz4hc", "zstd")
    return name in ("none", "zstd", "gzip", "zlib")
