"""A receiver makes a right copy or none, whatever frames it is given."""

import contextlib
import json
import random
import socket
import tracemalloc

import pytest
from support import (
    assert_same,
    noise,
    read,
    run,
    snapshot,
    write,
)
from support.streams import (
    ACK,
    ARRAY,
    CHUNK,
    END,
    HEADER,
    LIST,
    REFUSAL,
    Frame,
    captured,
    ended,
    endpoint,
    listening,
    parsed,
    post,
    read_frame,
    receiving,
    stored,
    taking,
)

import tilewright as tw
from tilewright._report.page import write_report
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.storage.stream import receiver as receiver_module
from tilewright.storage.stream import replica


@pytest.mark.parametrize(("shape", "dtype"), [((), "c8"), ((0, 3), "f2"), ((5,), "bool")])
def test_odd_arrays(shape, dtype, source, output, copy):
    write(source, data := noise(shape, dtype), 2)
    with taking(copy) as (receiver, give):
        give(*captured(source, output))
        assert receiver.replica.complete
    assert_same(read(copy), data)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_and_repeats_do_no_harm(seed, source, output, copy):
    write(source, data := noise((32, 48)), 16, shards=32 if seed % 2 else None)
    datagrams, shuffler = captured(source, output), random.Random(seed)
    datagrams += shuffler.sample(datagrams, 10)
    shuffler.shuffle(datagrams)
    with taking(copy) as (receiver, give):
        give(*datagrams)
        assert receiver.replica.try_complete(receiver.end_digest)
    assert_same(read(copy), data)


def test_an_older_chunk_is_never_called_complete(source, output, copy):
    array = write(source, noise(3), 1)
    older = [data for data in captured(source, output) if parsed(data).kind != END]
    array[1:] = 5, 0
    newer = captured(source, output, accept="missing-source")
    with taking(copy) as (receiver, give):
        give(*older, *(data for data in newer if parsed(data).kind in (ARRAY, END)))
        assert not receiver.replica.try_complete(receiver.end_digest)
        give(*(data for data in newer if parsed(data).kind != CHUNK))
        assert receiver.replica.missing.tolist() == [False, True, True]
        give(*newer)
        assert receiver.replica.complete
    assert_same(read(copy), array[...])


def test_damage_to_the_copy_while_it_waits_is_seen(source, output, copy):
    write(source, data := noise(4), 1)
    datagrams = captured(source, output)
    with taking(copy) as (receiver, give):
        give(*(each for each in datagrams if parsed(each).kind != END))
        (copy / "c/1").unlink()
        (copy / "c/2").write_bytes(b"spoilt")
        give(datagrams[-1])
        assert (receiver.replica.complete, receiver.replica.missing.tolist()) == (False, [False, True, True, False])
        assert "no source" in write_report(copy, copy.with_suffix(".html")).read_text()
        give(*datagrams)
        assert receiver.replica.complete
    assert_same(read(copy), data)


def test_silence_ends_a_receiver_with_a_timeout(source, output, copy):
    write(source, noise(3), 1)
    datagrams = [data for data in captured(source, output) if parsed(data).kind == ARRAY or parsed(data).chunk == 1]
    with receiving("udp://:0", copy, "--timeout", 1) as (process, url):
        post(url, datagrams)
        assert ended(process, status=75)["outputs"][0]["missing"] == ["c/0", "c/2"]


def invalid_datagrams(frames, shuffler):
    """Malformed datagrams, and sound ones that ask for what cannot be."""
    chunk = next(frame for frame in frames if frame.kind == CHUNK)
    yield from (b"", b"TWS1", bytes(chunk)[:-1], bytes(chunk)[:48] + b"\xff" * 8, shuffler.randbytes(999))
    for at in range(HEADER + 2):
        yield bytes(byte ^ 4 * (place == at) for place, byte in enumerate(bytes(chunk)))
    for kind in (0, ARRAY, CHUNK, LIST, END, ACK, REFUSAL, 255):
        for changes in ({"chunk": 2**64 - 1}, {"offset": 2**64 - 1}, {"chunk": 4}, {"job": bytes(16)}):
            yield bytes(chunk._replace(kind=kind, transfer=1, payload=b"\1" * 19, last=0, **changes))


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
def test_malformed_packets_are_counted_and_change_nothing(scheme, source, output, copy):
    write(source, data := noise(4), 1)
    frames = list(map(parsed, captured(source, output, emit_mtu=1500)))
    bad = list(invalid_datagrams(frames, random.Random(0)))
    with receiving(f"{scheme}://:0", copy) as (process, url):
        if scheme == "udp":
            post(url, [*bad, bytes(frames[0]), *bad, *map(bytes, frames)])
        else:
            for datagram in [*bad, bytes(frames[0]), *bad]:
                with socket.create_connection(endpoint(url)) as opened, contextlib.suppress(OSError):
                    opened.sendall(datagram)
                    opened.shutdown(socket.SHUT_WR)
                    opened.recv(1)
            run(source, output, tw.ops.copy, emit=url)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said) == (0, False)
    assert "times: a damaged frame" in said
    assert_same(read(copy), data)
    assert list(copy.parent.iterdir()) == [copy]


@pytest.mark.parametrize(
    "changes",
    [
        {"shape": [2**40, 2**40]},
        {"shape": [-4, 4]},
        {"shape": [4.0, 4]},
        {"shape": [1] * 40, "chunks": [1] * 40},
        {"chunks": [0, 2]},
        {"chunks": [2]},
        {"chunks": [2**20, 2**20]},
        {"shards": [3, 3]},
        {"shards": [2**30, 2**30]},
        {"dtype": "O"},
        {"dtype": "(99999999999,)f8"},
        {"fill": "00"},
        {"zarr_format": 9},
        {"compressor": "pickle", "zarr_format": 2},
        {"settings": {"id": "pickle"}, "zarr_format": 2},
        {"settings": 7},
        {"axes": [1, 2, 3]},
        {"axes": [1, 2, 3], "zarr_format": 2},
        {"attributes": json.loads('{"a":' * 200 + "1" + "}" * 200)},
        {"attributes": None},
    ],
    ids=lambda changes: str(changes)[:40],
)
def test_an_unsound_description_writes_nothing(changes, copy):
    facts = {"shape": [4, 4], "chunks": [2, 2], "shards": None, "dtype": "uint16", "fill": "0000", "zarr_format": 3}
    facts |= {"compressor": "zstd", "settings": {"level": 0}, "keys": "../../x", "axes": None, "attributes": {}}
    with taking(copy) as (receiver, give):
        give(bytes(Frame(ARRAY, 1, bytes(16), 0, 0, 0, json.dumps(facts | changes).encode())))
        assert (receiver.replica, copy.parent.exists(), receiver.ignored.total()) == (None, False, 1)
        give(bytes(Frame(ARRAY, 1, bytes(16), 0, 0, 0, json.dumps(facts).encode())))
        give(bytes(Frame(CHUNK, 1, bytes(16), 3, 0, 0, b"x")))
    assert (list(stored(copy)), list(copy.parent.iterdir())) == (["c/1/1"], [copy])


def test_frames_that_never_make_a_chunk_take_bounded_memory_and_files(source, output, copy, monkeypatch):
    for module in (replica, receiver_module):
        monkeypatch.setattr(module, "_MAX_EARLY_BYTES", 1 << 20)
    monkeypatch.setattr(replica, "_max_open_transfers", lambda: 256)
    write(source, data := noise(60_000), 30_000)
    datagrams = captured(source, output, emit_mtu=9000)
    flood = Frame(CHUNK, 0, parsed(datagrams[0]).job, 0, 1, 0, bytes(20_000))
    with taking(copy) as (receiver, give):
        tracemalloc.start()
        for described in ([], datagrams[:1]):
            give(*described)
            for number in range(400):  # Each kind alone would pass the limits below.
                early, begun = flood._replace(transfer=number), flood._replace(transfer=number << 32, offset=0)
                give(bytes(flood), bytes(early), bytes(begun))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 << 20
        assert len(snapshot(copy / ".tilewright/tmp")) <= 257
        give(*datagrams)
        assert receiver.replica.complete
    assert_same(read(copy), data)


def test_a_receiver_keeps_to_one_job_and_replaces_nothing_unasked(source, output, copy, fresh):
    write(source, data := noise(4), 2)
    with taking(copy) as (_, give):
        give(*captured(source, fresh(), tw.ops.threshold(level=0)))
    before = snapshot(copy)
    with listening("tcp://:0", copy) as (_, url), pytest.raises(tw.FailedError, match=r"it says: .* a different job"):
        run(source, output, tw.ops.copy, emit=url)
    assert snapshot(copy) == before
    with receiving("tcp://:0", copy, "--overwrite") as (process, url):
        run(source, output, tw.ops.copy, emit=url)
        ended(process)
    assert_same(read(copy), data)


def test_a_receiver_does_not_overwrite_a_live_group(source, output, copy):
    write(source, noise((4, 4)), 4)
    run(source, copy, tw.ops.copy, pyramid=1)
    live = Lease(store_at(copy / "0"), RunStatus(), lambda: None)
    with taking(copy, overwrite=True) as (_, give), pytest.raises(tw.SuspendedError, match="held by another run"):
        give(*captured(source, output))
    live.release("complete")
    assert tw.verify(copy).state == "complete"


def test_a_part_of_a_chunk_whose_start_was_lost_is_asked_for_again(source, output, copy):
    write(source, noise(4), 2)
    described = parsed(captured(source, output, emit_mtu=1500)[0])
    with listening("tcp://:0", copy) as (_, url), socket.create_connection(endpoint(url)) as opened:
        opened.sendall(bytes(described) + bytes(Frame(CHUNK, 1, described.job, 1, 2, 7, b"ab")))
        with opened.makefile("rb") as file:
            assert [read_frame(file)[::6] for _ in range(2)] == [(ACK, b""), (ACK, (1).to_bytes(8, "little"))]
