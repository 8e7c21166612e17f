"""The interface of a device that can decode and encode chunks itself, as a GPU can."""

from typing import Protocol, runtime_checkable

from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.chunkio.decoding import Decoder
from tilewright.tasks.chunkio.encoding import Encoder


@runtime_checkable
class DeviceCodecs(Protocol):
    """Makes codecs that run on the device. For a layout that it cannot handle it gives None, and the CPU serves."""

    def decoder(self, layout: Layout) -> Decoder | None: ...

    def encoder(self, layout: Layout) -> Encoder | None: ...


def gpu_decodes(layout: Layout) -> bool:
    """Whether a GPU has the codec. nvCOMP neither verifies nor writes zstd's checksums."""
    name, settings = layout.compressor.name, layout.compressor.settings
    if layout.general or layout.chunk_bytes > 1 << 30:
        return False
    if name == "blosc":
        return settings.get("cname") in ("lz4", "lz4hc", "zstd")
    return name == "none" or (name == "zstd" and not settings.get("checksum"))


def gpu_encodes(layout: Layout) -> bool:
    # nvCOMP's manual limits a zstd frame to 16 MiB.
    return gpu_decodes(layout) and (layout.compressor.name != "zstd" or layout.chunk_bytes <= 16 << 20)
