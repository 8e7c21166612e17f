"""Feeds a receiver from a socket, on threads of its own and within a fixed amount of memory."""

import contextlib
import contextvars
import math
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.storage.stream.address import Address
from tilewright.storage.stream.receiver import Receiver
from tilewright.storage.stream.wire import HEADER_BYTES, Frame, FrameConnection

_MAX_CONNECTIONS = 512  # Further connections wait for a turn.
_MAX_FRAMES_IN_MEMORY = 32  # How many frames may be read from connections at once.
_MAX_QUEUED_BYTES = 64 << 20  # Datagrams are queued, since they would be lost while a file is being synced.
_MAX_DATAGRAM_BYTES = 1 << 16
_POLL_SECONDS = 0.1
_ANSWER_GRACE_SECONDS = 1.0  # An answer is still written just after the listener closes, as the one to END must be.


class _Stopped(Exception):
    """Ends one of the listener's threads, once the listener has closed or failed."""


class Listener:
    """Listens at an address from when it is made until it is closed, and passes each frame to a receiver.

    Over TCP each connection has a thread. For datagrams, one thread reads them and another handles them.

    A malformed frame is counted and dropped. In all, a receiver holds at most 160 MiB of frames that came early, 128
    MiB that are being read or are queued, and some tens of bytes for each chunk of the array.
    """

    def __init__(self, address: Address, receiver: Receiver) -> None:
        self._receiver = receiver
        self._socket = address.open_listening_socket()
        self._socket.settimeout(_POLL_SECONDS)
        # The address with the port that was taken, since 0 asks for any.
        self.address = address if address.scheme == "eth" else replace(address, port=self._socket.getsockname()[1])
        self.failure: BaseException | None = None  # The first error of a thread, such as the store's. It ends them all.
        self._close_time = math.inf

        self._connection_threads: list[threading.Thread] = []
        self._frame_slots = threading.Semaphore(_MAX_FRAMES_IN_MEMORY)

        self._datagrams: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # The queue holds the difference of these totals. Each has one writer, so they need no lock.
        self._enqueued_bytes = 0
        self._dequeued_bytes = 0

        loops = [self._accept_connections] if address.reliable else [self._read_datagrams, self._handle_datagrams]
        self._main_threads = [self._start_thread(loop) for loop in loops]

    def close(self) -> None:
        """Stops the threads, waits for them, and closes the socket."""
        self._close_time = time.monotonic()
        for thread in self._main_threads:
            thread.join()
        for thread in self._connection_threads:  # Only now can the list no longer grow.
            thread.join()
        self._socket.close()

    def _check_stopped(self, grace_seconds: float = 0.0) -> None:
        """Raises `_Stopped` if a thread has failed, or if the listener was closed at least this long ago."""
        if time.monotonic() >= self._close_time + grace_seconds or self.failure:
            raise _Stopped

    def _start_thread(self, work: Callable[[], None]) -> threading.Thread:
        """Starts a thread whose error, if it has one, becomes the listener's failure."""

        def run() -> None:
            try:
                work()
            except _Stopped:
                pass
            except BaseException as error:
                self.failure = self.failure or error

        thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
        thread.start()
        return thread

    def _accept_connections(self) -> None:
        while True:
            self._check_stopped()
            self._connection_threads = [thread for thread in self._connection_threads if thread.is_alive()]
            if len(self._connection_threads) >= _MAX_CONNECTIONS:
                self._connection_threads[0].join(_POLL_SECONDS)
                continue
            with contextlib.suppress(OSError):  # Nobody came, or has already left.
                sock, _ = self._socket.accept()
                self._connection_threads.append(self._start_thread(partial(self._serve_connection, sock)))

    def _serve_connection(self, sock: socket.socket) -> None:
        """Answers a connection's frames one by one, until it closes or sends something that is no frame."""
        with sock:
            incoming = FrameConnection(sock, self._check_stopped)
            outgoing = FrameConnection(sock, partial(self._check_stopped, _ANSWER_GRACE_SECONDS))
            while True:
                with contextlib.ExitStack() as frame_slot:
                    try:
                        header = incoming.read_header()
                        frame_slot.enter_context(self._frame_slots)  # Only now, so that an idle connection holds none.
                        frame = incoming.read_frame(header)
                    except ValueError as error:  # There is no telling where the next frame begins.
                        self._receiver.count_ignored(error)
                        return
                    except OSError:
                        return
                    answer = self._receiver.handle(frame, reliable=True)
                    del frame  # Its payload is freed before its slot is.
                try:
                    outgoing.write(answer)
                except OSError:
                    return

    def _read_datagrams(self) -> None:
        """Moves datagrams from the socket to the queue. While the queue is full, they are dropped."""
        buffer = memoryview(bytearray(_MAX_DATAGRAM_BYTES))
        while True:
            self._check_stopped()
            with contextlib.suppress(OSError):  # Nothing came, or the interface is down for now.
                length = self._socket.recv_into(buffer)
                if self._enqueued_bytes - self._dequeued_bytes < _MAX_QUEUED_BYTES:
                    self._enqueued_bytes += length + HEADER_BYTES  # So that even an empty one counts.
                    self._datagrams.put(bytes(buffer[:length]))

    def _handle_datagrams(self) -> None:
        """Parses the queue's datagrams, and passes them to the receiver."""
        while True:
            self._check_stopped()
            try:
                datagram = memoryview(self._datagrams.get(timeout=_POLL_SECONDS))
            except queue.Empty:
                continue
            self._dequeued_bytes += len(datagram) + HEADER_BYTES
            try:
                frame = Frame.parse(datagram[:HEADER_BYTES], datagram[HEADER_BYTES:])
            except ValueError as error:
                self._receiver.count_ignored(error)
            else:
                self._receiver.handle(frame, reliable=False)
