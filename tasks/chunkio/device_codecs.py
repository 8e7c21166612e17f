"""The interface of a device that can decode and encode chunks itself, as a GPU can."""

from typing import Protocol, runtime_checkable

from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.chunkio.decoding import Decoder
from tilewright.tasks.chunkio.encoding import Encoder

_MAX_CHUNK_BYTES = 1 << 30
# A GPU decodes each frame of these codecs serially, and so many times as slowly as a core does.
_FRAMES_PER_CORE = {"zstd": 7, "gzip": 12, "zlib": 12}
_LONG_FRAME_BYTES = 1 << 20  # Shorter chunks cost the CPU more to upload, one by one, than to decode.


@runtime_checkable
class DeviceCodecs(Protocol):
    """Makes codecs that run on the device. For a layout that it cannot handle it gives None, and the CPU serves."""

    def decoder(self, layout: Layout) -> Decoder | None:
        """A new decoder for one lane."""

    def encoder(self, layout: Layout) -> Encoder | None:
        """A new encoder for one lane."""


def _has_long_frames(layout: Layout) -> bool:
    """Whether each chunk is one large frame, which a GPU decodes serially."""
    return layout.compressor.name in _FRAMES_PER_CORE and layout.chunk_bytes >= _LONG_FRAME_BYTES


def least_chunks_at_once(layout: Layout, cores: int) -> int:
    """How many chunks a GPU must decode at once to keep up with so many cores."""
    return cores * _FRAMES_PER_CORE[layout.compressor.name] if _has_long_frames(layout) else 0


def lane_factor(layout: Layout) -> int:
    """How many times the usual lanes a GPU's decoder should have. With long frames, each mostly waits for nvCOMP."""
    return 2 if _has_long_frames(layout) else 1


def batch_factor(layout: Layout) -> int:
    """How many times the usual size a GPU's batch should have. Deflate takes as long over 256 chunks as over 128."""
    return 2 if layout.compressor.name in ("gzip", "zlib") else 1


def gpu_handles(layout: Layout) -> bool:
    """Whether a GPU can decode and encode this layout's chunks. No output has a CRC32C, which it only reads."""
    name = layout.compressor.name
    if (layout.fallback_metadata and not layout.only_adds_crc32c) or layout.chunk_bytes > _MAX_CHUNK_BYTES:
        return False
    if name == "blosc":
        return layout.compressor.settings.get("cname") in ("lz4", "lz4hc", "zstd")
    return name in ("none", "zstd", "gzip", "zlib")
