"""The frames of a stream, as docs/streaming.md sets them out, and a TCP connection that carries them."""

import enum
import socket
import struct
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from tilewright.core.digest import Hashes
from tilewright.storage.stores.disk import Data

MOST_PAYLOAD = 4 << 20
MOST_OBJECTS = 1 << 24
NUMBERS = np.dtype("<u8")
PATIENCE = 30.0  # Seconds for which a peer may be silent or away.

_MAGIC = b"TWS1"
_FIELDS = struct.Struct("<4sBBxx16sQQQI")
HEADER = _FIELDS.size + 4  # The checksum comes last.


class Kind(enum.IntEnum):
    ARRAY = 1
    CHUNK = 2
    LIST = 3
    END = 4
    ACK = 5
    REFUSAL = 6


class Frame(NamedTuple):
    kind: Kind
    job: bytes
    payload: Data = b""
    chunk: int = 0
    offset: int = 0
    transfer: int = 0
    last: bool = True

    def header(self) -> bytes:
        place = self.chunk, self.offset, self.transfer, len(self.payload)
        fields = _FIELDS.pack(_MAGIC, self.kind, self.last, self.job, *place)
        return fields + zlib.crc32(self.payload, zlib.crc32(fields)).to_bytes(4, "little")

    @classmethod
    def parse(cls, header: Data, rest: Data) -> "Frame":
        """Raises ValueError for anything but a sound frame. Bytes after its payload are padding."""
        payload = rest[: (length := payload_length(header))]
        _, kind, last, job, chunk, offset, transfer, _ = _FIELDS.unpack_from(header)
        checksum = zlib.crc32(payload, zlib.crc32(header[: _FIELDS.size]))
        if len(payload) != length or checksum != int.from_bytes(header[_FIELDS.size :], "little"):
            raise ValueError("a damaged frame")
        if not min(Kind) <= kind <= max(Kind):
            raise ValueError("a frame of an unknown kind")
        return cls(Kind(kind), job, payload, chunk, offset, transfer, bool(last))

    @property
    def numbers(self) -> Hashes:
        return np.frombuffer(self.payload, NUMBERS, len(self.payload) // NUMBERS.itemsize)


def payload_length(header: Data) -> int:
    if len(header) != HEADER or header[:4] != _MAGIC or (length := _FIELDS.unpack_from(header)[-1]) > MOST_PAYLOAD:
        raise ValueError("no frame of Tilewright's")
    return int(length)


def list_digest(checksums: Hashes) -> bytes:
    """The payload of END."""
    return xxhash.xxh3_64_intdigest(checksums.astype(NUMBERS, copy=False).data).to_bytes(8, "little")


class Connection:
    """`heed` is called while it waits, and may raise."""

    def __init__(self, opened: socket.socket, heed: Callable[[], None], patience: float = PATIENCE) -> None:
        self._socket, self._heed, self._patience, self.close = opened, heed, patience, opened.close
        # With the kernel's timeouts a whole frame moves in one call. With Python's it would take many.
        opened.settimeout(None)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            opened.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, 250_000))
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def write(self, frame: Frame) -> None:
        header, payload = memoryview(frame.header()), memoryview(frame.payload)
        self._move(
            HEADER + len(payload), lambda at: self._socket.sendmsg([header[at:], payload[max(at - HEADER, 0) :]])
        )

    def read_header(self) -> Data:
        return self._read(HEADER)

    def read_frame(self, header: Data) -> Frame:
        return Frame.parse(header, self._read(payload_length(header)))

    def _read(self, length: int) -> memoryview:
        buffer = np.empty(length, np.uint8).data
        self._move(length, lambda at: self._socket.recv_into(buffer[at:], 0, socket.MSG_WAITALL))
        return buffer

    def _move(self, length: int, some: Callable[[int], int]) -> None:
        at, deadline = 0, time.monotonic() + self._patience
        while at < length:
            self._heed()
            try:
                if not (moved := some(at)):
                    raise ConnectionError("it closed the connection")
                at, deadline = at + moved, time.monotonic() + self._patience
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError("it does not answer") from None
