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
from tilewright.storage.stream.wire import HEADER, Connection, Frame

_MOST_CONNECTIONS = 512  # Others wait for a turn.
_MOST_FRAMES = 32  # Being read from connections at once.
_QUEUED_BYTES = 64 << 20  # Of datagrams, which would be lost while a file is being synced.
_POLL_SECONDS = 0.1


class _Closing(Exception):
    pass


class Listener:
    def __init__(self, address: Address, receiver: Receiver) -> None:
        self._receiver, self._socket = receiver, address.listener()
        self._socket.settimeout(_POLL_SECONDS)
        self.address = address if address.scheme == "eth" else replace(address, port=self._socket.getsockname()[1])
        self.failure: BaseException | None = None  # Of the store, which ends all.
        self._closed = math.inf  # When.
        self._threads: list[threading.Thread] = []
        self._frames = threading.Semaphore(_MOST_FRAMES)
        self._datagrams: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued = self._taken = 0  # Bytes. Each has one writer.
        self._main = [self._spawn(work) for work in ([self._accept] if address.reliable else [self._read, self._apply])]

    def close(self) -> None:
        self._closed = time.monotonic()
        for threads in (self._main, self._threads):
            for thread in threads:
                thread.join()
        self._socket.close()

    def _heed(self, grace: float = 0.0) -> None:
        if time.monotonic() >= self._closed + grace or self.failure:
            raise _Closing

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except _Closing:
                pass
            except BaseException as error:
                self.failure = self.failure or error

        thread = threading.Thread(target=contextvars.copy_context().run, args=[guarded], daemon=True)
        thread.start()
        return thread

    def _accept(self) -> None:
        while True:
            self._heed()
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) >= _MOST_CONNECTIONS:
                self._threads[0].join(_POLL_SECONDS)
                continue
            with contextlib.suppress(OSError):  # Nobody came, or has already left.
                self._threads.append(self._spawn(partial(self._serve, self._socket.accept()[0])))

    def _serve(self, opened: socket.socket) -> None:
        with opened:
            # An answer is still written just after the listener closes, as the one to END must be.
            reading, writing = Connection(opened, self._heed), Connection(opened, partial(self._heed, 1.0))
            while True:
                with contextlib.ExitStack() as turn:
                    try:
                        header = reading.read_header()
                        turn.enter_context(self._frames)
                        frame = reading.read_frame(header)
                    except ValueError as error:  # There is no telling where the next frame begins.
                        return self._receiver.ignore(error)
                    except OSError:
                        return
                    answer = self._receiver.take(frame, reliable=True)
                    del frame
                try:
                    writing.write(answer)
                except OSError:
                    return

    def _read(self) -> None:
        buffer = memoryview(bytearray(1 << 16))
        while True:
            self._heed()
            with contextlib.suppress(OSError):  # Nothing came, or the interface is down for now.
                length = self._socket.recv_into(buffer)
                if self._queued - self._taken < _QUEUED_BYTES:
                    self._queued += length + HEADER
                    self._datagrams.put(bytes(buffer[:length]))

    def _apply(self) -> None:
        while True:
            self._heed()
            try:
                data = memoryview(self._datagrams.get(timeout=_POLL_SECONDS))
                self._taken += len(data) + HEADER
                frame = Frame.parse(data[:HEADER], data[HEADER:])
            except queue.Empty:
                continue
            except ValueError as error:
                self._receiver.ignore(error)
            else:
                self._receiver.take(frame, reliable=False)
