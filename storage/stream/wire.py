"""The protocol of a stream: its frames, and a TCP connection that carries them.

A frame is a header of 56 bytes and a payload of up to 4 MiB. A datagram holds one frame, and may be padded. Raw
Ethernet frames have the type 0x88B5. Numbers are little-endian. In a sharded output, read "shard" for "chunk".

    At  Bytes  Field     Holds
     0      4            "TWS1"
     4      1  kind      See below
     5      1  last      1 if the payload ends its chunk or description
     6      2            Zero
     8     16  job       The job's id
    24      8  chunk     Its number, in C order over the grid of chunks
    32      8  offset    Of the payload within the chunk. Without shards, a multiple of 8
    40      8  transfer  Random, and the same throughout one sending of a chunk. Never mix two
    48      4  length    Of the payload
    52      4  checksum  CRC-32, as Ethernet and zlib have it, of the 52 bytes before and then the payload

    Kind        Payload
    1  ARRAY    Part of a JSON object of up to 64 KiB: `shape`, `dtype`, `chunks`, `shards`, `fill` (in hex),
                `compressor`, its `settings`, `zarr_format`, `keys`, `axes` and `attributes`, which is empty if they do
                not fit. It opens each connection, and among datagrams comes once a second.
    2  CHUNK    Part of a chunk. A chunk of no bytes is all fill.
    3  LIST     At the job's end, the 64-bit XXH3 of each chunk from `chunk` on, or 0 for one that is all fill.
    4  END      The 64-bit XXH3 of the whole list. Among datagrams, the list and this come three times.
    5  ACK      The 64-bit numbers of chunks to send again, usually none. In answer to END, any number asks for the
                list again.
    6  REFUSAL  Why, in UTF-8. It fails the run.

A chunk's bytes are the stored ones. With `--compressor none` they are raw values, little-endian and in C order, and a
chunk at the array's edge has its full size. Chunks come in no order, and may come twice. Those that a region or a mask
leaves out are not sent.

Over TCP a worker opens several connections, and each frame must be answered by an ACK with its job, chunk and offset,
or by a REFUSAL. A board that only takes raw chunks can ignore all datagrams but CHUNK, and over TCP answer every frame
with an empty ACK.
"""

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
from tilewright.storage.stores.disk import BytesLike

MAX_PAYLOAD_BYTES = 4 << 20
MAX_STORED_OBJECTS = 1 << 24  # The most stored objects in a streamed array, and the most chunks in one of its shards.
UINT64 = np.dtype("<u8")  # The type of the checksums and chunk numbers in payloads.
TIMEOUT_SECONDS = 30.0  # For how long a peer may be silent or away.

_MAGIC = b"TWS1"
_HEADER_FIELDS = struct.Struct("<4sBBxx16sQQQI")  # Magic, kind, last, job, chunk, offset, transfer, length.
HEADER_BYTES = _HEADER_FIELDS.size + 4  # The checksum comes last.
_SOCKET_TIMEOUT = struct.pack("ll", 0, 250_000)  # A quarter of a second, as a `struct timeval`.


class FrameKind(enum.IntEnum):
    """What a frame carries."""

    ARRAY = 1  # Part of the array's description.
    CHUNK = 2  # Part of a stored object.
    LIST = 3  # At the job's end, the checksums of consecutive stored objects.
    END = 4  # The digest of all those checksums.
    ACK = 5  # A receiver's answer, with the numbers of any stored objects to send again.
    REFUSAL = 6  # A receiver's answer, with its reason. It fails the run.


class Frame(NamedTuple):
    """One message of a stream."""

    kind: FrameKind
    job: bytes  # The job's id.
    payload: BytesLike = b""
    chunk: int = 0  # The number of the stored object, or in a LIST that of the first.
    offset: int = 0  # The payload's offset within the stored object or the description.
    transfer: int = 0  # A random number that is the same throughout one sending of a stored object.
    last: bool = True  # Whether the payload ends its stored object or description.

    def header(self) -> bytes:
        """The bytes that go before the payload. They end with a CRC-32 of the fields and the payload."""
        fields = _HEADER_FIELDS.pack(
            _MAGIC, self.kind, self.last, self.job, self.chunk, self.offset, self.transfer, len(self.payload)
        )
        return fields + zlib.crc32(self.payload, zlib.crc32(fields)).to_bytes(4, "little")

    @classmethod
    def parse(cls, header: BytesLike, body: BytesLike) -> "Frame":
        """The frame with this header. Raises ValueError unless it is valid. Bytes after its payload are padding."""
        length = payload_length(header)
        payload = body[:length]
        _, kind, last, job, chunk, offset, transfer, _ = _HEADER_FIELDS.unpack_from(header)
        checksum = zlib.crc32(payload, zlib.crc32(header[: _HEADER_FIELDS.size]))
        if len(payload) != length or checksum != int.from_bytes(header[_HEADER_FIELDS.size :], "little"):
            raise ValueError("a damaged frame")
        if not min(FrameKind) <= kind <= max(FrameKind):
            raise ValueError("a frame of an unknown kind")
        return cls(FrameKind(kind), job, payload, chunk, offset, transfer, bool(last))

    @property
    def numbers(self) -> Hashes:
        """The payload as 64-bit integers: checksums in a LIST, and the numbers of stored objects in an ACK."""
        return np.frombuffer(self.payload, UINT64, len(self.payload) // UINT64.itemsize)


def payload_length(header: BytesLike) -> int:
    """The length of the payload that follows a header. Raises ValueError if it is not a frame's header."""
    if len(header) == HEADER_BYTES and header[:4] == _MAGIC:
        length: int = _HEADER_FIELDS.unpack_from(header)[-1]
        if length <= MAX_PAYLOAD_BYTES:
            return length
    raise ValueError("no frame of Tilewright's")


def list_digest(checksums: Hashes) -> bytes:
    """The digest of all an array's checksums, which is the payload of END."""
    return xxhash.xxh3_64_intdigest(checksums.astype(UINT64, copy=False).data).to_bytes(8, "little")


class FrameConnection:
    """Reads and writes whole frames on a connected TCP socket."""

    def __init__(
        self, sock: socket.socket, check_cancelled: Callable[[], None], timeout: float = TIMEOUT_SECONDS
    ) -> None:
        """`check_cancelled` is called while it waits, and may raise. It waits `timeout` seconds for any progress."""
        self._socket = sock
        self._check_cancelled = check_cancelled
        self._timeout = timeout
        # With the kernel's timeouts a whole frame moves in one call. With Python's it would take many.
        sock.settimeout(None)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            sock.setsockopt(socket.SOL_SOCKET, option, _SOCKET_TIMEOUT)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def write(self, frame: Frame) -> None:
        """Sends a frame, without copying its payload."""
        header = memoryview(frame.header())
        payload = memoryview(frame.payload)

        def send_from(position: int) -> int:
            return self._socket.sendmsg([header[position:], payload[max(position - HEADER_BYTES, 0) :]])

        self._transfer_all(HEADER_BYTES + len(payload), send_from)

    def read_header(self) -> BytesLike:
        """Waits for the next frame's header. Call `read_frame` next."""
        return self._read(HEADER_BYTES)

    def read_frame(self, header: BytesLike) -> Frame:
        """Reads the rest of the frame that this header begins. Raises ValueError unless it is valid."""
        return Frame.parse(header, self._read(payload_length(header)))

    def close(self) -> None:
        """Closes the socket."""
        self._socket.close()

    def _read(self, length: int) -> memoryview:
        buffer = np.empty(length, np.uint8).data
        self._transfer_all(length, lambda position: self._socket.recv_into(buffer[position:], 0, socket.MSG_WAITALL))
        return buffer

    def _transfer_all(self, length: int, transfer_from: Callable[[int], int]) -> None:
        """Sends or receives `length` bytes. `transfer_from` moves some from a position on, and says how many."""
        position = 0
        deadline = time.monotonic() + self._timeout
        while position < length:
            self._check_cancelled()
            try:
                moved = transfer_from(position)
            except BlockingIOError:  # The kernel's timeout has passed.
                if time.monotonic() > deadline:
                    raise TimeoutError("it does not answer") from None
                continue
            if not moved:
                raise ConnectionError("it closed the connection")
            position += moved
            deadline = time.monotonic() + self._timeout
