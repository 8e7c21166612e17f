"""The sending end of a stream. It sends an output's stored objects from the buffers that they are written from.

On a GPU those are the pinned buffers that results are downloaded to, so Python makes no copy. The address is no part of
the job, so it may change from run to run.
"""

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
from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.store import Store
from tilewright.storage.stream import wire
from tilewright.storage.stream.address import Address, DatagramSender
from tilewright.storage.stream.description import encode_description
from tilewright.storage.stream.wire import Frame, FrameConnection, FrameKind

log = job_logger(__name__)

MIN_MTU = 256
_PROBE_SECONDS = 3.0  # How long to wait for a TCP connection, and for a receiver that is still starting.
_DESCRIPTION_INTERVAL_SECONDS = 1.0  # The description is repeated so that a receiver of datagrams may start late.
_CANCEL_CHECK_SECONDS = 0.2
_BURST_SECONDS = 0.002  # What a sender may make up for after a sleep that ran over.
_DATAGRAM_END_ROUNDS = 3  # How many times the datagrams that end a stream are sent.
_TCP_END_ROUNDS = 3  # How many times a receiver over TCP may ask for what it lacks.
_ROUND_INTERVAL_SECONDS = 0.1  # The pause between rounds, so that one burst of loss does not take them all.
_AUDITED_PER_SECOND = 5000  # A receiver looks at each of its files before its first answer, and before its last.
_MAX_CHECKSUMS_PER_LIST = 1 << 16
_RESEND_THREADS = 8


@dataclass(frozen=True)
class StreamSettings:
    """Where and how to send a job's output. The driver passes it on to the workers."""

    address: Address
    rate: int | None = None  # The most bytes a second, for each sender.
    mtu: int | None = None  # A limit on datagrams, if it is to be lower than the route's.

    # These describe the job, once there is one.
    job: bytes = bytes(16)  # The job's id.
    description: bytes = b""  # The payload of ARRAY frames.
    stored_object_count: int = 0

    def for_job(self, job_id: str, metadata: Metadata) -> "StreamSettings":
        """These settings for one job, whose output has this metadata."""
        return replace(
            self,
            job=bytes.fromhex(job_id),
            description=encode_description(metadata),
            stored_object_count=metadata.layout.total,
        )

    def require_reachable(self, check_cancelled: Callable[[], None]) -> None:
        """Refuses an address that cannot be sent to. It sends nothing, and waits for a receiver that is starting."""
        address = self.address
        deadline = time.monotonic() + _PROBE_SECONDS
        while True:
            try:
                sock = _connect(address) if address.reliable else address.open_datagram_sender(None).sock
                sock.close()
                return
            except OSError as error:
                message = f"Cannot send to {address}: {address.explain(error)}."
                if not isinstance(error, ConnectionRefusedError):
                    raise RefusedError(message) from None
                if time.monotonic() > deadline:
                    raise RefusedError(f"{message} Start the receiver first.") from None
            check_cancelled()
            time.sleep(0.1)


def _connect(address: Address) -> socket.socket:
    return socket.create_connection((address.host, address.port), _PROBE_SECONDS)


class Emitter:
    """Sends one process's part of a stream. It is safe to share between threads.

    Over TCP, a call returns once the receiver has acknowledged all that it sent.
    """

    def __init__(self, stream: StreamSettings, check_cancelled: Callable[[], None]) -> None:
        """`check_cancelled` is called a few times a second while it sends or waits, and may raise."""
        self._stream = stream
        self._address = stream.address
        self._check_cancelled = check_cancelled
        self._lock = threading.Lock()
        self._description_lock = threading.Lock()
        self._idle_connections: list[FrameConnection] = []
        self._datagram_sender: DatagramSender | None = None
        self._max_payload = wire.MAX_PAYLOAD_BYTES  # For datagrams it is lowered once their socket is open.
        self._failure: str | None = None  # Why sending was given up.

        # Times on the monotonic clock.
        self._last_description_time = 0.0
        self._last_cancel_check_time = 0.0
        self._next_send_time = 0.0  # When the limit on the rate allows the next frame.

    def send(self, number: int, transfer: int, offset: int, data: BytesLike, *, last: bool) -> None:
        """Sends a part of one stored object. `transfer` is a number for this attempt at it.

        A stored object with no data at all is all fill.
        """
        for frame in self._split(Frame(FrameKind.CHUNK, self._stream.job, data, number, offset, transfer, last)):
            requested = self._deliver(frame)
            if len(requested):
                raise OSError(
                    errno.EIO,
                    f"The receiver at {self._address} gave up on an unfinished chunk. "
                    "It was restarted, or it has too many open: raise its limit on files, or use a smaller --tile",
                )

    def finish(self, store: Store, layout: Layout, checksums: Hashes) -> None:
        """Ends the stream with the checksums of all the array's stored objects.

        Whatever a receiver over TCP then asks for is sent from the store.
        """
        self._open_datagram_sender()
        reliable = self._address.reliable
        list_length = min(self._max_payload // wire.UINT64.itemsize, _MAX_CHECKSUMS_PER_LIST)
        has_logged = False
        for round_number in range(_TCP_END_ROUNDS if reliable else _DATAGRAM_END_ROUNDS):
            if round_number:
                time.sleep(_ROUND_INTERVAL_SECONDS)
            self._last_description_time = 0.0  # So that each round of datagrams begins with the description.
            for first in range(0, len(checksums), list_length):
                payload = checksums[first : first + list_length].astype(wire.UINT64).tobytes()
                requested = self._deliver(Frame(FrameKind.LIST, self._stream.job, payload, first))
                if len(requested) and not has_logged:
                    log.info(f"Sending the {layout.noun}s that the receiver lacks, from the output.")
                    has_logged = True
                numbers = requested[requested < layout.total].tolist()
                with ThreadPoolExecutor(_RESEND_THREADS) as threads:
                    list(threads.map(partial(self._resend, store, layout), numbers))
            requested = self._deliver(Frame(FrameKind.END, self._stream.job, wire.list_digest(checksums)))
            if reliable and not len(requested):
                return
        if reliable:
            raise self._give_up(
                "it still lacks chunks that it was sent again. Check the output with `tilewright verify`"
            )

    def close(self) -> None:
        """Closes its sockets."""
        for connection in list(self._idle_connections):
            connection.close()
        if self._datagram_sender is not None:
            self._datagram_sender.sock.close()

    def _resend(self, store: Store, layout: Layout, number: int) -> None:
        """Sends one stored object from the store."""

        def attempt() -> None:
            transfer = secrets.randbits(64)
            piece_bytes = wire.MAX_PAYLOAD_BYTES
            reader = store.open(layout.key(unravel(number, layout.grid)), (0, piece_bytes))
            if reader is None:
                self.send(number, transfer, 0, b"", last=True)
                return
            with reader:
                for offset, piece in reader.pieces(piece_bytes):
                    self.send(number, transfer, offset, piece, last=offset + piece_bytes >= reader.version.size)

        retrying(attempt)

    def _open_datagram_sender(self) -> None:
        """Opens the socket for datagrams, if the stream needs one and has none yet. That sets the payloads' size."""
        with self._lock:
            if self._address.reliable or self._datagram_sender is not None:
                return
            try:
                self._datagram_sender = self._address.open_datagram_sender(self._stream.mtu)
            except OSError as error:
                raise self._give_up(self._address.explain(error)) from None
            payload_bytes = self._datagram_sender.max_datagram_bytes - wire.HEADER_BYTES
            self._max_payload = payload_bytes // 8 * 8  # No value straddles two frames.

    def _split(self, whole: Frame) -> Iterator[Frame]:
        """Cuts a frame into frames that are small enough to send. There is always at least one."""
        self._open_datagram_sender()
        data = memoryview(whole.payload)
        step = self._max_payload
        for start in range(0, max(len(data), 1), step):
            last = whole.last and start + step >= len(data)
            yield whole._replace(payload=data[start : start + step], offset=whole.offset + start, last=last)

    def _description_frames(self) -> Iterator[Frame]:
        return self._split(Frame(FrameKind.ARRAY, self._stream.job, self._stream.description))

    def _deliver(self, frame: Frame) -> Hashes:
        """Sends a frame, trying again until the timeout. Returns the numbers of the stored objects asked for."""
        self._wait_for_rate(frame)
        deadline = time.monotonic() + wire.TIMEOUT_SECONDS
        while not self._failure:  # Once one thread has given up, so do all.
            self._poll_cancelled()
            try:
                answer = self._send_over_tcp(frame) if self._address.reliable else self._send_datagram(frame)
                return answer.numbers
            except StreamError:
                raise
            except ValueError as error:
                raise self._give_up(f"its answer is {error}") from None
            except OSError as error:
                if time.monotonic() > deadline:
                    raise self._give_up(self._address.explain(error)) from None
            time.sleep(0.05)
        raise StreamError(self._failure)

    def _poll_cancelled(self) -> None:
        """Calls `check_cancelled`, unless that was done a moment ago."""
        if time.monotonic() - self._last_cancel_check_time > _CANCEL_CHECK_SECONDS:
            self._check_cancelled()
            self._last_cancel_check_time = time.monotonic()

    def _wait_for_rate(self, frame: Frame) -> None:
        """Reserves the time that a frame takes at the stream's rate, and sleeps until that time begins.

        The frame's headers count too.
        """
        rate = self._stream.rate
        if not rate:
            return
        with self._lock:
            start = max(self._next_send_time, time.monotonic() - _BURST_SECONDS)
            self._next_send_time = start + (wire.HEADER_BYTES + len(frame.payload)) / rate
        while (wait := start - time.monotonic()) > 0:
            time.sleep(min(wait, 0.25))
            self._poll_cancelled()

    def _send_datagram(self, frame: Frame) -> Frame:
        """Sends a frame, after the description if that is due. No answer comes, so it returns an empty ACK."""
        sender = self._datagram_sender
        assert sender is not None
        if frame.kind != FrameKind.ARRAY:
            with self._description_lock:  # No thread's chunk goes before the description.
                if time.monotonic() - self._last_description_time > _DESCRIPTION_INTERVAL_SECONDS:
                    for part in self._description_frames():
                        self._deliver(part)
                    self._last_description_time = time.monotonic()
        sender.sock.sendmsg([frame.header(), frame.payload], [], 0, sender.destination)
        return Frame(FrameKind.ACK, frame.job)

    def _send_over_tcp(self, frame: Frame) -> Frame:
        """Sends a frame on an idle connection or a new one, and returns its ACK. A connection that fails is closed."""
        with self._lock:
            connection = self._idle_connections.pop() if self._idle_connections else None
        is_new = connection is None
        if connection is None:
            timeout = wire.TIMEOUT_SECONDS + self._stream.stored_object_count / _AUDITED_PER_SECOND
            connection = FrameConnection(_connect(self._address), self._poll_cancelled, timeout)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            if is_new:
                for part in self._description_frames():
                    self._exchange(connection, part)
            answer = self._exchange(connection, frame)
            on_failure.pop_all()
        self._idle_connections.append(connection)
        return answer

    def _exchange(self, connection: FrameConnection, frame: Frame) -> Frame:
        """Writes a frame and reads the answer, which must be its ACK."""
        connection.write(frame)
        answer = connection.read_frame(connection.read_header())
        if answer.kind == FrameKind.REFUSAL:
            reason = bytes(answer.payload[:1000]).decode(errors="replace")
            raise self._give_up("it says: " + "".join(filter(str.isprintable, reason)).rstrip("."))
        is_for_this_frame = (answer.job, answer.chunk, answer.offset) == (frame.job, frame.chunk, frame.offset)
        if answer.kind != FrameKind.ACK or not is_for_this_frame:
            raise ValueError("not the acknowledgement of what was sent")
        return answer

    def _give_up(self, cause: str) -> StreamError:
        """Notes a failure for all threads, and returns the error to raise."""
        self._failure = f"Cannot send to {self._address}: {cause}."
        return StreamError(self._failure)
