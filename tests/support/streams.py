"""Frames as storage/stream/wire.py specifies them, written apart from the product's, and senders and receivers."""

import contextlib
import json
import socket
import struct
import threading
import time
import zlib
from typing import NamedTuple

import tilewright as tw
from support import chunk_files, run, started
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.storage.stream import wire
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.listener import Listener
from tilewright.storage.stream.receiver import Receiver

ARRAY, CHUNK, LIST, END, ACK, REFUSAL = range(1, 7)
HEADER = 56


class Frame(NamedTuple):
    kind: int
    last: int
    job: bytes
    chunk: int
    offset: int
    transfer: int
    payload: bytes

    def __bytes__(self):
        fields = b"TWS1" + struct.pack("<BBxx16sQQQI", *self[:6], len(self.payload))
        return fields + struct.pack("<I", zlib.crc32(fields + self.payload)) + self.payload


def parsed(data):
    frame = Frame(*struct.unpack_from("<BBxx16sQQQ", data, 4), data[HEADER:])
    assert bytes(frame) == data
    return frame


def read_frame(file):
    header = file.read(HEADER)
    return parsed(header + file.read(struct.unpack_from("<I", header, 48)[0])) if header else None


@contextlib.contextmanager
def serving(opened, work):
    """Calls `work` on a thread until the socket has nothing more, and the block has ended."""
    ended = threading.Event()

    def loop():
        while True:
            final = ended.is_set()
            try:
                work()
            except TimeoutError:
                if final:
                    return

    with opened:
        opened.settimeout(0.05)
        (thread := threading.Thread(target=loop)).start()
        try:
            yield opened.getsockname()[1]
        finally:
            ended.set()
            thread.join()


@contextlib.contextmanager
def instrument(answer=lambda frame: frame._replace(kind=ACK, payload=b"")):
    """A receiver over TCP that keeps every frame. `answer` may return None to hang up."""
    frames, server = [], socket.create_server(("127.0.0.1", 0))

    def talk(connection):
        with connection, connection.makefile("rb") as file, contextlib.suppress(OSError):
            while (frame := read_frame(file)) and (reply := answer(frame)):
                frames.append(frame)
                connection.sendall(bytes(reply))

    with serving(server, lambda: threading.Thread(target=talk, args=server.accept()[:1], daemon=True).start()) as port:
        yield f"tcp://127.0.0.1:{port}", frames


@contextlib.contextmanager
def tap():
    """Keeps every datagram."""
    datagrams, opened = [], socket.socket(type=socket.SOCK_DGRAM)
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    opened.bind(("127.0.0.1", 0))
    with serving(opened, lambda: datagrams.append(opened.recv(1 << 16))) as port:
        yield f"udp://127.0.0.1:{port}", datagrams


@contextlib.contextmanager
def receiving(url, output, *options, **how):
    """The command, once it listens, and its address."""
    with started("receive", url, output, "--json", *options, **how) as process:
        line = process.stderr.readline()
        assert line.startswith("Listening at "), line
        yield process, line.split()[-1]


def ended(process, status=0):
    printed, said = process.communicate(timeout=60)
    assert process.returncode == status, said
    return json.loads(printed)


def stored(folder):
    return {key: value[0] for key, value in chunk_files(folder).items()}


def endpoint(url):
    return "127.0.0.1", int(url.rpartition(":")[2])


def post(url, datagrams):
    with socket.socket(type=socket.SOCK_DGRAM) as opened:
        for number, datagram in enumerate(datagrams):
            opened.sendto(datagram, endpoint(url))
            time.sleep(0.01 * (number % 20 == 0))


def captured(source, output, step=tw.ops.copy, **options):
    """The datagrams of a run."""
    with tap() as (url, datagrams):
        run(source, output, step, emit=url, **{"emit_mtu": 400, "emit_rate": "1MB", **options})
    return datagrams


@contextlib.contextmanager
def taking(path, overwrite=False):
    """A receiver with no socket, and a function that gives it datagrams."""
    store = store_at(path)
    receiver = Receiver(store, overwrite, lambda: Lease(store, RunStatus(), lambda: None), lambda: None)

    def give(*datagrams):
        for data in datagrams:
            receiver.handle(wire.Frame.parse(data[:HEADER], data[HEADER:]), reliable=False)

    try:
        yield receiver, give
    finally:
        if receiver.replica:
            receiver.replica.close("interrupted", None)


@contextlib.contextmanager
def listening(url, path):
    """A receiver in this process, and its address. It starts at once, unlike the command."""
    address = Address.parse(url, listening=True)
    with taking(path) as (receiver, _), contextlib.closing(Listener(address, receiver)) as listener:
        yield receiver, str(listener.address)
    assert listener.failure is None
