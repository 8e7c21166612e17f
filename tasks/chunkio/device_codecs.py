"""The interface of a device that can decode and encode chunks itself, as a GPU can."""

from typing import Protocol, runtime_checkable

from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.chunkio.decoding import Decoder
from tilewright.tasks.chunkio.encoding import Encoder

_MAX_CHUNK_BYTES = 1 << 30
_MAX_ZSTD_FRAME_BYTES = 16 << 20  # The limit for encoding, from nvCOMP's manual.


@runtime_checkable
class DeviceCodecs(Protocol):
    """Makes codecs that run on the device. For a layout that it cannot handle it gives None, and the CPU serves."""

    def decoder(self, layout: Layout) -> Decoder | None:
        """A new decoder for one lane."""

    def encoder(self, layout: Layout) -> Encoder | None:
        """A new encoder for one lane."""


def gpu_decodes(layout: Layout) -> bool:
    """Whether a GPU can decode this layout's chunks. nvCOMP neither verifies nor writes zstd's checksums."""
    name = layout.compressor.name
    settings = layout.compressor.settings
    if layout.fallback_metadata or layout.chunk_bytes > _MAX_CHUNK_BYTES:
        return False
    if name == "blosc":
        return settings.get("cname") in ("lz4", "lz4hc", "zstd")
    return name == "none" or (name == "zstd" and not settings.get("checksum"))


def gpu_encodes(layout: Layout) -> bool:
    """Whether a GPU can encode this layout's chunks."""
    return gpu_decodes(layout) and (layout.compressor.name != "zstd" or layout.chunk_bytes <= _MAX_ZSTD_FRAME_BYTES)
