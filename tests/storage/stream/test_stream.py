"""`--emit` and `receive` together, over TCP and UDP on loopback."""

import pytest
import zarr
from support import (
    assert_same,
    cli,
    noise,
    read,
    recorded,
    run,
    run_accepting,
    started,
    wait_until,
    write,
)
from support.streams import CHUNK, captured, ended, listening, parsed, post, receiving, stored

import tilewright as tw

SLOW = """
import os, time
import tilewright as tw

@tw.task(halo=0)
def dawdle(tile, *, hurry: str):
    time.sleep(0 if os.path.exists(hurry) else 0.1)
    return tile
"""


def kill_a_sender(source, output, url, tile):
    """Returns the command that resumes it. That is slow until there is a file named "hurry" beside the source."""
    (steps := source.with_name("slow.py")).write_text(SLOW)
    words = "run", source, output, f"{steps}:dawdle", f"hurry={steps.parent}/hurry", "--emit", url, "--tile", tile
    with started(*words, "--inline"):
        wait_until(lambda: recorded(output) > 3)
    return words


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("tcp", {"shards": 8}), ("tcp", {"zarr_format": 2}), ("udp", {"compressor": "none"}), ("udp", {"shards": 8})],
    ids=str,
)
def test_the_copy_is_the_output(scheme, layout, source, output, copy):
    data = noise((9, 14, 20))
    data[:8, :8] = 0
    data[:4, 8:12] = 1  # These come out empty, and those before are never computed.
    write(source, data, 4, dimension_names="zyx", attributes={"crs": "somewhere"})
    with receiving(f"{scheme}://:0", copy) as (process, url):
        assert url.startswith(f"{scheme}://127.0.0.1:")
        run(source, output, tw.ops.threshold(level=9), emit=url, emit_rate="500kB/s", **layout)
        result = ended(process)
    assert (result["state"], result["outputs"][0]["missing"]) == ("complete", [])
    assert_same(read(copy), (data > 9).astype("u1"))
    assert stored(copy) == stored(output)
    assert zarr.open_array(copy).metadata == zarr.open_array(output).metadata
    assert tw.verify(copy).state == "complete"


def test_chunks_longer_than_a_frame_and_only_the_full_resolution(source, output, copy):
    write(source, data := noise((2200, 2100)), (2200, 2000))
    with listening("tcp://localhost:0", copy) as (receiver, url):
        run(source, output, tw.ops.copy, emit=url, pyramid=1, compressor="none")
    assert receiver.replica.complete
    assert_same(read(copy), data)


@pytest.mark.ray
def test_tcp_survives_a_kill_of_each_end(source, output, copy, tmp_path):
    write(source, data := noise((40, 40)), 2, shards=4)
    with receiving("tcp://:0", copy) as (first, url):
        words = kill_a_sender(source, output, url, tile=4)
        with started(*words, "--workers", 2) as sender:
            before = recorded(output)
            wait_until(lambda: recorded(output) > before + 3)
            first.kill()
            first.wait()
            assert zarr.open_array(copy).attrs["tilewright"]["state"] == "incomplete"
            with receiving(url, copy) as (second, _):
                (tmp_path / "hurry").touch()
                assert ended(second)["objects"]["reused"] > before
            assert sender.wait(60) == 0
    assert_same(read(copy), data)
    assert tw.verify(copy).state == "complete"


def test_udp_survives_a_kill_of_the_sender(source, output, copy, tmp_path):
    write(source, data := noise(40), 1)
    with receiving("udp://:0", copy) as (process, url):
        words = kill_a_sender(source, output, url, tile=1)
        (tmp_path / "hurry").touch()
        assert cli(*words, "--inline").returncode == 0
        ended(process)
    assert_same(read(copy), data)


def test_tcp_brings_a_copy_up_to_date(source, output, copy):
    array = write(source, noise((8, 8)), 2)
    run(source, output, tw.ops.copy)

    def arrived():
        with listening("tcp://:0", copy) as (receiver, url):
            run_accepting(source, output, tw.ops.copy, emit=url)
        assert receiver.replica.complete
        assert_same(read(copy), array[...])
        return receiver.replica.arrived.sum()

    assert arrived() == 16
    array[:2, :3] = 0
    (copy / "c/3/3").write_bytes(b"spoilt")
    (copy / "c/3/2").unlink()
    assert arrived() == 4
    assert tw.verify(copy).state == "complete"


def test_losses_are_named_and_tcp_fills_them_in(source, output, copy):
    write(source, data := noise((48, 48)), 16)
    frames = list(map(parsed, captured(source, output)))
    lost = [f for f in frames if f.kind == CHUNK and (f.chunk, f.offset == 0, f.last) in ((1, True, 0), (7, False, 1))]
    arriving = [bytes(frame) for frame in frames[::-1] if frame not in lost]
    with receiving("udp://:0", copy) as (process, url):
        post(url, arriving)
        result = ended(process, status=1)
    assert result["outputs"][0]["missing"] == ["c/0/1", "c/2/1"]
    assert "Missing 2 of 9 chunks: c/0/1, c/2/1" in result["error"]
    assert (tw.status(copy).state, zarr.open_array(copy).attrs["tilewright"]["state"]) == ("failed", "incomplete")
    with receiving("tcp://:0", copy) as (process, url):
        run(source, output, tw.ops.copy, emit=url)
        assert ended(process)["objects"] == {"total": 9, "done": 9, "computed": 2, "reused": 7, "failed": 0}
    assert_same(read(copy), data)


def test_hundreds_of_shards_may_be_unfinished_at_once(source, output, copy):
    write(source, data := noise((2, 300)), (1, 300))
    with receiving("tcp://:0", copy) as (process, url):
        run(source, output, tw.ops.copy, chunks=1, shards=(2, 1), tile=(1, 300), emit=url)
        ended(process)
    assert_same(read(copy), data)
