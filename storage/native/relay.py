"""Moves a whole batch of stored chunks between local files and a GPU in one call.

Each of the call's threads passes a few chunks at a time through a small pinned buffer, which stays in the processor's
cache. The library does not link to CUDA: it is given the driver's functions.
"""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.storage.native import frames
from tilewright.storage.native.chunks import Chunks, call, library
from tilewright.storage.native.files import Keys, NativeSource

_DRIVER_FUNCTIONS = (
    *("cuCtxSetCurrent", "cuMemcpyAsync"),
    *("cuEventCreate", "cuEventRecord", "cuEventSynchronize", "cuEventDestroy_v2"),
)


class Link(ctypes.Structure):
    """The way to one CUDA stream. It must match Link in relay.c."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in (*_DRIVER_FUNCTIONS, "context", "stream"))

    @classmethod
    def of(cls, driver: Any, context: int, stream: int) -> "Link":
        """`driver` is CUDA's driver library, and the others are its handles."""
        functions = (ctypes.cast(driver[name], ctypes.c_void_p) for name in _DRIVER_FUNCTIONS)
        return cls(*functions, context, stream)

    def copy(self, target: int, source: int, size: int) -> int:
        """Copies between pinned memory and the GPU, and waits for that. Returns the driver's status."""
        return call("copy", ctypes.byref(self), target, source, size)


class Relay(ctypes.Structure):
    """A link, and a pinned buffer for each thread. It must match Relay in relay.c."""

    _fields_ = (
        ("link", ctypes.POINTER(Link)),
        ("buffers", ctypes.c_void_p),
        ("buffer_bytes", ctypes.c_int64),
        ("threads", ctypes.c_int64),
    )


class GpuBytes(NamedTuple):
    """Bytes on a GPU, and a relay from there."""

    relay: Relay
    address: int


class Uploader:
    """Uploads batches of one array's chunks, and checks their structure on the way as `frames.walk_frames` does."""

    def __init__(self, compressor: str, size: int, room: int, *, has_crc32c: bool) -> None:
        """Each chunk holds `size` bytes, and gets `room` bytes on the GPU."""
        self._settings = room, frames.CHUNK_CODECS[compressor], has_crc32c, size
        self._stream_room = frames.usual_streams(size)  # For each chunk. It grows to the most that one has had.

    def upload(self, relay: Relay, source: NativeSource, chunks: Chunks, address: int) -> frames.Walk | None:
        """Fills in the chunks' records, and returns streams whose offsets are addresses. None unless all are served."""
        found, counts = np.zeros(len(chunks), frames.FRAME), np.zeros(len(chunks), np.int64)
        streams = np.empty(len(chunks) * self._stream_room, frames.STREAM)
        reading = library()[f"tw_{source.read_function}"], ctypes.byref(source), chunks, len(chunks), address
        call("upload_chunks", ctypes.byref(relay), *reading, *self._settings, found, streams, counts, self._stream_room)
        self._stream_room = int(counts.max(initial=self._stream_room))
        return frames.Walk(found, streams[: counts.sum()]) if chunks["served"].all() else None


def download_files(keys: Keys, chunks: Chunks, data: GpuBytes, staged: Sequence[str]) -> None:
    """Does as `files.commit_files` with bytes on a GPU. Each thread has a path in `staged`, in a folder of its own."""
    folders = (ctypes.c_char_p * len(staged))(*(os.fsencode(os.path.dirname(path)) for path in staged))
    token = os.fsencode(os.path.basename(staged[0]))
    relay, address = data
    call("download_files", ctypes.byref(relay), ctypes.byref(keys), chunks, len(chunks), address, folders, token)
