"""Times `copy --emit tcp://` of uncompressed chunks beside plain sockets, to a receiver on loopback that discards all.

usage: python benchmarks/streaming.py [FOLDER]

It copies 8 GiB in memory. `--emit` also writes the store, and has a connection for each writing thread. One plain
socket sends from one buffer. Each rate is the median of three.
"""

import contextlib
import multiprocessing
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

from harness import machine, ours, rate
from volumes import GIB, volume

import tilewright as tw
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.emit import StreamSettings
from tilewright.storage.stream.wire import HEADER_BYTES, MAX_PAYLOAD_BYTES, Frame, FrameKind, payload_length

SIZE = 8  # GiB.


def discard(pipe: Connection) -> None:
    """In a process of its own. Answers each message on the pipe with the bytes that it has had since the last."""
    server, counts = socket.create_server(("127.0.0.1", 0)), list[int]()

    def serve(opened: socket.socket) -> None:
        buffer = memoryview(bytearray(MAX_PAYLOAD_BYTES))
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with opened:
            if opened.recv(1, socket.MSG_PEEK) == b"\0":  # A plain sender.
                while length := opened.recv_into(buffer, 0, socket.MSG_WAITALL):
                    counts.append(length)
            while header := opened.recv(HEADER_BYTES, socket.MSG_WAITALL):
                counts.append(opened.recv_into(buffer[: payload_length(header)], 0, socket.MSG_WAITALL))
                chunk, offset = (int.from_bytes(header[at : at + 8], "little") for at in (24, 32))
                opened.sendall(Frame(FrameKind.ACK, header[8:24], b"", chunk, offset).header())

    def accept() -> None:
        while True:
            threading.Thread(target=serve, args=server.accept()[:1], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    pipe.send(server.getsockname()[1])
    while pipe.recv():
        pipe.send(sum(counts))
        counts.clear()


def plain(port: int, sockets: int) -> float:
    """Seconds to send as many bytes from one buffer."""

    def send(_: int) -> None:
        with socket.create_connection(("127.0.0.1", port)) as opened:
            for _ in range(SIZE * GIB // MAX_PAYLOAD_BYTES // sockets):
                opened.sendall(buffer)
            opened.shutdown(socket.SHUT_WR)
            opened.recv(1)

    buffer, began = b"\0" * MAX_PAYLOAD_BYTES, time.monotonic()
    with ThreadPoolExecutor(sockets) as threads:
        list(threads.map(send, range(sockets)))
    return time.monotonic() - began


def main(place: str = "/dev/shm") -> None:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=discard, args=(theirs,), daemon=True).start()
    port = pipe.recv()
    with tempfile.TemporaryDirectory(dir=place) as folder, contextlib.closing(open_pool(lambda: None)) as pool:
        job = pool, volume(Path(folder), "none", SIZE), Path(folder, "out.zarr"), tw.ops.copy
        ours(*job, repeats=1)
        found = {"without --emit": ours(*job).rate(SIZE)}
        found["with --emit"] = ours(*job, stream=StreamSettings(Address("tcp", "127.0.0.1", port))).rate(SIZE)
        pipe.send(True)
        if (arrived := pipe.recv()) < 3 * SIZE * GIB:
            raise AssertionError(f"Only {arrived:,} bytes arrived.")
    for name, sockets in (("one plain socket", 1), ("eight plain sockets", 8)):
        found[name] = rate(SIZE, [plain(port, sockets) for _ in range(3)])
    pipe.send(False)
    print(machine())
    for name, speed in found.items():
        print(f"{name}: {speed:.2f} GB/s, {speed / found['one plain socket']:.0%} of one plain socket")


if __name__ == "__main__":
    main(*sys.argv[1:])
