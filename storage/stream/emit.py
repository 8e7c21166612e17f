"""Sends a sink's stored objects, from the buffers that they are written from."""

import contextlib
import errno
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from tilewright.core.digest import Hashes
from tilewright.core.errors import RefusedError, StreamError
from tilewright.core.grid import unravel
from tilewright.core.logs import job_logger
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.stores.disk import Data
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.store import Store
from tilewright.storage.stream import wire
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.description import describe
from tilewright.storage.stream.wire import Connection, Frame, Kind

log = job_logger(__name__)

LEAST_MTU = 256
_PROBE_SECONDS = 3.0
_DESCRIBING_SECONDS = 1.0  # So that a receiver of datagrams may start late.
_BURST_SECONDS = 0.002  # What a sender may make up for after a sleep that ran over.
_REPEATS = 3  # Of the datagrams that end a stream.
_REPEAT_SECONDS = 0.1  # Between those, so that one burst of loss does not take them all.
_ROUNDS = 3
_AUDITED_PER_SECOND = 5000  # A receiver looks at each of its files before its first answer, and before its last.
_PAGE = 1 << 16  # Checksums in a LIST.


@dataclass(frozen=True)
class Stream:
    """Travels to the workers."""

    address: Address
    rate: int | None = None  # Bytes a second, for each sender.
    mtu: int | None = None
    job: bytes = bytes(16)
    description: bytes = b""
    objects: int = 0

    def of(self, job_id: str, metadata: Metadata) -> "Stream":
        return replace(self, job=bytes.fromhex(job_id), description=describe(metadata), objects=metadata.layout.total)

    def require_open(self, heed: Callable[[], None]) -> None:
        """Sends nothing. A receiver that was started a moment ago is waited for."""
        address, deadline = self.address, time.monotonic() + _PROBE_SECONDS
        while True:
            try:
                return (_connect(address) if address.reliable else address.datagram_sender(None)[0]).close()
            except OSError as error:
                refused = isinstance(error, ConnectionRefusedError)
                if not refused or time.monotonic() > deadline:
                    remedy = " Start the receiver first." * refused
                    raise RefusedError(f"Cannot send to {address}: {address.explain(error)}.{remedy}") from None
            heed()
            time.sleep(0.1)


def _connect(address: Address) -> socket.socket:
    return socket.create_connection((address.host, address.port), _PROBE_SECONDS)


class Emitter:
    """For any threads. Over TCP a call returns once the receiver has acknowledged all that it sent."""

    def __init__(self, stream: Stream, interrupt: Callable[[], None]) -> None:
        """`interrupt` is called a few times a second while it sends or waits, and may raise."""
        self._stream, self._address, self._interrupt = stream, stream.address, interrupt
        self._lock, self._describing = threading.Lock(), threading.Lock()
        self._idle: list[Connection] = []
        self._socket: socket.socket | None = None
        self._room = wire.MOST_PAYLOAD
        self._described = self._due = self._heeded = 0.0
        self._failure: str | None = None

    def send(self, number: int, transfer: int, offset: int, data: Data, *, last: bool) -> None:
        """A part of one stored object. `transfer` is a number for this attempt at it. No data at all means fill."""
        for frame in self._split(Frame(Kind.CHUNK, self._stream.job, data, number, offset, transfer, last)):
            if len(self._deliver(frame)):
                raise OSError(
                    errno.EIO,
                    f"The receiver at {self._address} gave up on an unfinished chunk. "
                    "It was restarted, or it has too many open: raise its limit on files, or use a smaller --tile",
                )

    def conclude(self, store: Store, layout: Layout, checksums: Hashes) -> None:
        """Says what the whole array holds, and sends from the store whatever a receiver over TCP then asks for."""
        self._open()
        job, page = self._stream.job, min(self._room // wire.NUMBERS.itemsize, _PAGE)
        sent = 0
        for again in range(_ROUNDS if self._address.reliable else _REPEATS):
            time.sleep(_REPEAT_SECONDS * bool(again))
            self._described = 0.0
            for first in range(0, len(checksums), page):
                listed = checksums[first : first + page].astype(wire.NUMBERS).tobytes()
                wanted = self._deliver(Frame(Kind.LIST, job, listed, first))
                if len(wanted) and not sent:
                    log.info(f"Sending the {layout.noun}s that the receiver lacks, from the output.")
                sent += len(wanted)
                with ThreadPoolExecutor(8) as threads:
                    list(threads.map(partial(self._resend, store, layout), wanted[wanted < layout.total].tolist()))
            if not len(self._deliver(Frame(Kind.END, job, wire.list_digest(checksums)))) and self._address.reliable:
                return
        if self._address.reliable:
            raise self._failed(
                "it still lacks chunks that it was sent again. Check the output with `tilewright verify`"
            )

    def _resend(self, store: Store, layout: Layout, number: int) -> None:
        def attempt() -> None:
            transfer, step = secrets.randbits(64), wire.MOST_PAYLOAD
            if (reader := store.open(layout.key(unravel(number, layout.grid)), (0, step))) is None:
                return self.send(number, transfer, 0, b"", last=True)
            with reader:
                for at, piece in reader.pieces(step):
                    self.send(number, transfer, at, piece, last=at + step >= reader.version.size)

        retrying(attempt)

    def close(self) -> None:
        for opened in filter(None, [*self._idle, self._socket]):
            opened.close()

    def _open(self) -> None:
        with self._lock:
            if not (self._address.reliable or self._socket):
                try:
                    self._socket, self._destination, room = self._address.datagram_sender(self._stream.mtu)
                except OSError as error:
                    raise self._failed(self._address.explain(error)) from None
                self._room = (room - wire.HEADER) // 8 * 8  # No value straddles two frames.

    def _split(self, whole: Frame) -> Iterator[Frame]:
        self._open()
        data, room = memoryview(whole.payload), self._room
        for at in range(0, max(len(data), 1), room):
            last = whole.last and at + room >= len(data)
            yield whole._replace(payload=data[at : at + room], offset=whole.offset + at, last=last)

    def _description(self) -> Iterator[Frame]:
        return self._split(Frame(Kind.ARRAY, self._stream.job, self._stream.description))

    def _deliver(self, frame: Frame) -> Hashes:
        """Returns the objects that the receiver asks for."""
        self._pace(frame)
        deadline = time.monotonic() + wire.PATIENCE
        while not self._failure:  # Once one thread has given up, so do all.
            self._heed()
            try:
                return (self._exchange(frame) if self._address.reliable else self._post(frame)).numbers
            except StreamError:
                raise
            except ValueError as error:
                raise self._failed(f"its answer is {error}") from None
            except OSError as error:
                if time.monotonic() > deadline:
                    raise self._failed(self._address.explain(error)) from None
            time.sleep(0.05)
        raise StreamError(self._failure)

    def _heed(self) -> None:
        if time.monotonic() - self._heeded > 0.2:
            self._interrupt()
            self._heeded = time.monotonic()

    def _pace(self, frame: Frame) -> None:
        if rate := self._stream.rate:
            with self._lock:
                start = max(self._due, time.monotonic() - _BURST_SECONDS)
                self._due = start + (wire.HEADER + len(frame.payload)) / rate
            while (wait := start - time.monotonic()) > 0:
                time.sleep(min(wait, 0.25))
                self._heed()

    def _post(self, frame: Frame) -> Frame:
        assert self._socket
        if frame.kind != Kind.ARRAY:
            with self._describing:  # No thread's chunk goes before it.
                if time.monotonic() - self._described > _DESCRIBING_SECONDS:
                    for part in self._description():
                        self._deliver(part)
                    self._described = time.monotonic()
        self._socket.sendmsg([frame.header(), frame.payload], [], 0, self._destination)
        return Frame(Kind.ACK, frame.job)

    def _exchange(self, frame: Frame) -> Frame:
        patience = wire.PATIENCE + self._stream.objects / _AUDITED_PER_SECOND
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        connection = idle or Connection(_connect(self._address), self._heed, patience)
        with contextlib.ExitStack() as failing:
            failing.callback(connection.close)
            for each in [frame] if idle else [*self._description(), frame]:
                connection.write(each)
                answer = connection.read_frame(connection.read_header())
                if answer.kind == Kind.REFUSAL:
                    reason = bytes(answer.payload[:1000]).decode(errors="replace")
                    raise self._failed("it says: " + "".join(filter(str.isprintable, reason)).rstrip("."))
                if (answer.kind, answer.job, answer.chunk, answer.offset) != (
                    Kind.ACK,
                    each.job,
                    each.chunk,
                    each.offset,
                ):
                    raise ValueError("not the acknowledgement of what was sent")
            failing.pop_all()
        self._idle.append(connection)
        return answer

    def _failed(self, cause: str) -> StreamError:
        self._failure = f"Cannot send to {self._address}: {cause}."
        return StreamError(self._failure)
