"""Copies an array within a bucket, through a proxy that delays every request. One CPU worker.

usage: python benchmarks/latency.py [--delays 0 50 200] [--cases NAME ...]

Needs SeaweedFS's `weed` on PATH. Everything runs on loopback.

The manual's figures are single runs, on two cores that the worker shares with the server and the proxy.
"""

import argparse
import asyncio
import contextlib
import math
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import noise, wait_until, write
from support.ports import reserved_port
from support.servers import Place, Seaweed, listens

import tilewright as tw

CASES = {  # Shape, chunks and shards, of uint16.
    "small": ((512, 512, 512), 32, None),
    "large": ((512, 1024, 1024), 128, None),
    "sharded": ((512, 1024, 1024), 64, 256),
}


def proxy(port, upstream, delay):
    async def forward(reader, writer, delay):
        """Each piece leaves `delay` after it came, so this adds latency but limits no rate."""
        pieces = asyncio.Queue()

        async def send():
            while True:
                due, data = await pieces.get()
                await asyncio.sleep(due - time.monotonic())
                if not data:
                    return writer.close()
                writer.write(data)

        sending = asyncio.create_task(send())
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                pieces.put_nowait((time.monotonic() + delay, data))
        pieces.put_nowait((0, b""))
        await sending

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", upstream, limit=1 << 20)
        await asyncio.gather(forward(reader, requests, delay), forward(answers, writer, 0))

    async def serve():
        await (await asyncio.start_server(connect, "127.0.0.1", port, limit=1 << 20, backlog=512)).serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def delayed(server, milliseconds):
    arguments = (port := reserved_port()), int(server.url.rpartition(":")[2]), milliseconds / 1000
    process = multiprocessing.get_context("spawn").Process(target=proxy, args=arguments)
    process.start()
    try:
        wait_until(lambda: listens("127.0.0.1", port))
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        yield
    finally:
        os.environ["AWS_ENDPOINT_URL"] = server.url
        process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delays", type=int, nargs="+", default=[0, 50, 200], help="In milliseconds.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for name in options.cases:
        shape, chunks, shards = CASES[name]
        with contextlib.closing(Seaweed()) as server, tempfile.TemporaryDirectory() as folder:
            os.environ.update(server.environment)
            write(folder, noise(shape), chunks, shards=shards, compressors=None)
            source = Place(f"{(bucket := server.bucket())}/in").upload(folder)
            for delay in options.delays:
                with delayed(server, delay):
                    job, rerun = (
                        tw.run(source, f"{bucket}/{delay}", tw.ops.copy, inline=True, device="cpu", quiet=True)
                        for _ in range(2)
                    )
                size = f"{job.objects.total} objects, {2 * math.prod(shape) >> 20} MiB"
                print(f"{name} ({size}), {delay} ms: {job.seconds:.1f} s; a rerun {rerun.seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
