"""`--emit`: what is sent, when, and what is refused."""

import contextlib
import json
import signal
import socket
import time

import numpy as np
import pytest
import xxhash
import zarr
from support import (
    GPU,
    assert_same,
    cli,
    noise,
    read,
    run,
    snapshot,
    started,
    wait_until,
    write,
)
from support.streams import ACK, ARRAY, CHUNK, END, LIST, captured, instrument, listening, parsed, stored, tap

import tilewright as tw
from tilewright.storage.stream import wire
from tilewright.storage.stream.address import Address
from tilewright.storage.stream.emit import Emitter, StreamSettings
from tilewright.tasks.chunkio.encoding import CpuEncoder


def test_firmware_can_follow_the_documented_format(source, output):
    write(source, data := noise((4, 600)), (2, 300))
    datagrams = captured(source, output, compressor="none", emit_mtu=300)
    frames, memory = list(map(parsed, datagrams)), np.zeros((4, 1200), "u1")
    assert 300 - 8 < max(map(len, datagrams)) + 28 <= 300
    assert {frame.job.hex() for frame in frames} == {zarr.open_array(output).attrs["tilewright"]["job_id"]}
    described = b"".join({frame.offset: frame.payload for frame in frames if frame.kind == ARRAY}.values())
    assert json.loads(described).items() >= {"shape": [4, 600], "chunks": [2, 300], "dtype": "uint16"}.items()
    for frame in frames:
        if frame.kind == CHUNK:
            memory[frame.chunk, frame.offset : frame.offset + len(frame.payload)] = list(frame.payload)
            assert frame.last == (frame.offset + len(frame.payload) == 1200)
    assert_same(memory.view("<u2").reshape(2, 2, 2, 300).swapaxes(1, 2).reshape(4, 600), data)
    checksums = np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in memory], "<u8").tobytes()
    assert [frame[::6] for frame in frames[-2:]] == [(LIST, checksums), (END, xxhash.xxh3_64_digest(checksums)[::-1])]


def test_the_rate_is_not_exceeded(source, output):
    write(source, noise(30_000), 1000)
    began = time.monotonic()
    datagrams = captured(source, output, emit_rate="100kB")
    assert sum(map(len, datagrams)) / (time.monotonic() - began) < 100e3


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
def test_the_socket_is_given_the_encoders_own_buffer(scheme, source, output, monkeypatch):
    buffers, sent, sendmsg = [], [], socket.socket.sendmsg
    encoder = CpuEncoder
    if GPU:
        from tilewright.tasks.gpu.encoder import RawEncoder as encoder
    fetch = encoder.fetch

    @contextlib.contextmanager
    def noted(*arguments):
        with fetch(*arguments) as data:
            buffers.append(np.frombuffer(data, "u1"))
            yield data

    def send(self, parts, *rest):
        if parts[0][4] == CHUNK:
            sent.append(any(np.shares_memory(np.frombuffer(parts[1], "u1"), buffer) for buffer in buffers))
        return sendmsg(self, parts, *rest)

    monkeypatch.setattr(encoder, "fetch", noted)
    monkeypatch.setattr(socket.socket, "sendmsg", send)
    write(source, noise(4000), 1000)
    with instrument() if scheme == "tcp" else tap() as (url, _):
        run(source, output, tw.ops.copy, emit=url, compressor="none")
    assert sent == [True] * 4


def test_nothing_is_committed_before_its_acknowledgement(source, output, monkeypatch):
    def answer(frame):
        return None if (frame.kind, frame.chunk) == (CHUNK, 5) else frame._replace(kind=ACK, payload=b"")

    monkeypatch.setattr(wire, "TIMEOUT_SECONDS", 0.5)
    write(source, data := noise(8), 1)
    with (
        instrument(answer) as (url, before),
        pytest.raises(tw.FailedError, match=r"Cannot send to tcp.*chunks are kept"),
    ):
        run(source, output, tw.ops.copy, emit=url, tile=1)
    kept = {int(key[2:]) for key in stored(output)}
    assert kept <= {frame.chunk for frame in before if frame.kind == CHUNK}
    assert 5 not in kept
    with instrument() as (url, after):
        assert run(source, output, tw.ops.copy, emit=url).objects.reused > 0
    assert {frame.chunk for frame in before + after if frame.kind == CHUNK} == set(range(8))
    assert_same(read(output), data)


def test_waiting_for_the_rate_uses_up_none_of_the_timeout(monkeypatch):
    hung_up = []

    def answer(frame):
        if frame.chunk == 1 and not hung_up:  # As on a connection that was idle for long.
            return hung_up.append(True)
        return frame._replace(kind=ACK, payload=b"")

    monkeypatch.setattr(wire, "TIMEOUT_SECONDS", 0.3)
    with instrument(answer) as (url, frames):
        emitter = Emitter(StreamSettings(Address.parse(url), rate=1000), lambda: None)
        for number in range(2):
            emitter.send(number, number, 0, bytes(500), last=True)
        emitter.close()
    assert [frame.chunk for frame in frames if frame.kind == CHUNK] == [0, 1]


def test_a_slow_stream_is_suspended_and_paused_in_time(source, output, copy):
    write(source, noise(400_000), 200_000)
    words = "run", source, output, "copy", "--inline", "--emit-rate", 2000, "--grace", 1, "--emit"
    with tap() as (url, datagrams), started(*words, url, "--emit-mtu", 300) as sender:
        wait_until(lambda: datagrams)
        sender.send_signal(signal.SIGTERM)
        assert sender.wait(30) == 75  # Sending the rest would take minutes.
    run(source, output, tw.ops.copy)
    with listening("tcp://:0", copy) as (_, url), started(*words, url) as sender:
        wait_until(lambda: "that the receiver lacks" in sender.stderr.readline())
        tw.pause(output)
        assert sender.wait(30) == 75


def test_a_peer_that_is_no_receiver_fails_the_run(source, output):
    write(source, noise(4), 2)
    web = instrument(lambda frame: b"HTTP/1.1 400 Bad Request" * 9)
    with web as (url, _), pytest.raises(tw.FailedError, match="its answer is no frame"):
        run(source, output, tw.ops.copy, emit=url)
    assert not stored(output)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"emit": url}, "is no address of a stream") for url in ("127.0.0.1:9", "tcp://:9", "udp://a..b:9")),
        *(
            ({"emit": url}, "is no address of a stream")
            for url in ("tcp://127.0.0.1:65536", "eth://eth0", "eth://e/1:2")
        ),
        ({"emit_rate": "1MB"}, "for a run with --emit"),
        ({"emit": "udp://127.0.0.1:9", "emit_rate": "fast"}, "--emit-rate takes a size"),
        ({"emit": "udp://127.0.0.1:9", "emit_mtu": 60}, "--emit-mtu must be a whole number"),
        ({"emit": "tcp://127.0.0.1:9", "emit_mtu": 1500}, "TCP finds its own"),
    ],
)
def test_bad_options_are_refused(options, message, source, output):
    write(source, noise(4), 2)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.ops.copy, **options)
    assert not output.exists()


def test_what_cannot_be_sent_or_received_is_refused(source, output, fresh, tmp_path, monkeypatch, closed_address):
    monkeypatch.setattr("tilewright.storage.stream.emit._PROBE_SECONDS", 0.2)
    write(source, noise(4), 2)
    write(other := fresh(), noise(4), 2)
    before = snapshot(tmp_path)
    url = f"tcp://{closed_address}"
    with pytest.raises(tw.RefusedError, match=r"Connection refused\. Start the receiver first"):
        run(source, output, tw.ops.copy, emit=url)
    with pytest.raises(tw.RefusedError, match="sends one array, and this run has 2"):
        run([source, other], tmp_path / "many/{name}.zarr", tw.ops.copy, emit=url)
    for target, message in ((output, "Address already in use"), (source, "add --overwrite")):
        done = cli("receive", url, target)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert snapshot(tmp_path) == before
