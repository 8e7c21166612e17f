"""Whole batches between files and a GPU, against the same chunks read and written one by one."""

import numpy as np
import pytest
import xxhash
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, write
from support.host_relay import HostDriver, relay_writes

import tilewright as tw
from tilewright.storage.arrays.chunk_batch import native_source, usual_room
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.locations import source_at
from tilewright.storage.native import files, frames, relay
from tilewright.storage.native.chunks import new_chunks

COMPRESSORS = {
    "none": None,
    "zstd": zarr.codecs.ZstdCodec(checksum=True),
    "gzip": zarr.codecs.GzipCodec(),
    "blosc": zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle"),
}


def opened(path):
    store = source_at(path)
    return Source(store, read_metadata(store).layout)


def uploader_for(layout):
    return relay.Uploader(layout.compressor.name, layout.chunk_bytes, usual_room(layout), has_crc32c=False)


def uploaded(array, numbers, held=1, threads=2, driver=None, uploader=None):
    """The chunks' records, their walk, and the memory that they went to."""
    room = usual_room(array.layout)
    chunks, memory = new_chunks(numbers), np.zeros(len(numbers) * room, np.uint8)
    with (driver or HostDriver()).relay(held * room, threads) as way, native_source(array, chunks) as native:
        walk = (uploader or uploader_for(array.layout)).upload(way, native, chunks, memory.ctypes.data)
    return chunks, walk, memory


def assert_as_one_by_one(array, numbers, chunks, walk, memory):
    layout, streams = array.layout, iter(walk.streams)
    for place, index in enumerate(layout.chunk_indices(numbers).tolist()):
        (stored,), chunk = array.read([tuple(index)]), chunks[place]
        assert (chunk["size"], chunk["stamp"]) == (stored.version.size, stored.version.stamp)
        assert walk.frames["is_sound"][place]
        if stored.data is None:
            assert chunk["length"] == -1
            continue
        assert chunk["checksum"] == xxhash.xxh3_64_intdigest(stored.data)
        alone, buffer = new_chunks([0]), np.frombuffer(bytearray(stored.data), np.uint8)
        alone["length"] = len(buffer)
        expected = frames.walk_frames(alone, buffer, layout.compressor.name, layout.chunk_bytes)
        assert walk.frames[place] == expected.frames[0]
        for _, offset, length, *rest in expected.streams.tolist():
            owner, address, found_length, *found_rest = next(streams).tolist()
            assert (owner, found_length, found_rest) == (place, length, rest)
            assert_same(memory[address - memory.ctypes.data :][:length], buffer[offset : offset + length])
    assert next(streams, None) is None


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize(("held", "threads"), [(1, 1), (3, 4), (50, 2)])
def test_an_upload_brings_each_stream_to_its_address(compressor, held, threads, source):
    data = noise((100, 230)) % 50
    data[:32, 64:] = 0
    write(source, data, 32, compressors=COMPRESSORS[compressor])
    numbers = np.random.default_rng(held).permutation(32)[:29]
    assert_as_one_by_one(array := opened(source), numbers, *uploaded(array, numbers, held, threads))


def test_chunks_of_several_shards_go_in_one_upload(source):
    data = noise((64, 96)) % 50
    data[:8, 16:40] = data[32:, 32:64] = 0
    write(source, data, 8, shards=32)
    assert not (source / "c/1/1").exists()
    array, numbers = opened(source), np.random.default_rng(0).permutation(96)[:70]
    numbers = numbers[np.argsort(array.layout.stored_objects_of(numbers))]
    assert_as_one_by_one(array, numbers, *uploaded(array, numbers, held=4, threads=3))


@pytest.mark.parametrize("seed", range(12))
def test_a_raw_file_gives_the_chunks_that_its_reader_does(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 12, random.integers(1, 5)).tolist())
    chunks = tuple(int(random.choice([random.integers(1, length + 1), length])) for length in shape)
    monkeypatch.setattr("tilewright.storage.formats.npy.choose_chunks", lambda *_: chunks)
    np.save(path := tmp_path / "a.npy", noise(shape, ["uint8", "int16", "float64"][seed % 3], seed))
    array = opened(path)
    numbers = random.permutation(array.layout.total)[:40]
    assert_as_one_by_one(array, numbers, *uploaded(array, numbers, held=2))


@pytest.mark.parametrize("values", [np.asfortranarray(noise((5, 7))), noise((5, 7)).astype(">u2")], ids=["F", "big"])
def test_a_file_in_another_order_is_left_to_its_reader(values, tmp_path):
    np.save(path := tmp_path / "a.npy", values)
    with native_source(opened(path), new_chunks([0])) as native:
        assert native is None


def test_a_batch_with_any_error_is_declined(source):
    write(source, noise((8, 8)), 2, compressors=None)
    array, numbers = opened(source), np.arange(16)
    assert uploaded(array, numbers, driver=HostDriver(failing=5))[1] is None
    (source / "c/1/1").write_bytes(b"short")
    assert uploaded(array, numbers)[1].frames["is_sound"].tolist() == [number != 5 for number in numbers]
    (source / "c/1/1").write_bytes(bytes(1 << 20))
    assert uploaded(array, numbers)[1] is None


def test_an_uploader_learns_how_many_streams_a_chunk_has(source):
    blosc = zarr.codecs.BloscCodec(cname="zstd", blocksize=256)
    write(source, noise((64, 128)) % 3, 64, compressors=blosc)
    array, numbers = opened(source), np.arange(2)
    uploader = uploader_for(array.layout)
    assert uploaded(array, numbers, uploader=uploader)[1] is None
    assert_as_one_by_one(array, numbers, *uploaded(array, numbers, uploader=uploader))


@pytest.mark.parametrize("seed", range(8))
def test_a_download_commits_each_chunks_own_bytes(seed, tmp_path):
    random, root = np.random.default_rng(seed), tmp_path / "store"
    lengths, gaps = random.integers(1, 100, 40), random.choice([0, 0, 0, 500], 40)
    memory = noise(int((lengths + gaps).sum()), "uint8", seed)
    chunks = new_chunks(np.arange(40))
    chunks["offset"] = offsets = (lengths + gaps).cumsum() - lengths
    chunks["length"] = np.where(random.random(40) < 0.2, -1, lengths)
    staged = [root / name / "token" for name in "xyz"[: 1 + seed % 3]]
    for path in staged:
        path.parent.mkdir(parents=True)
    (root / "c").mkdir()
    for number in range(0, 40, 2):
        (root / f"c/{number}").write_bytes(b"old")
    with HostDriver().relay(int(random.integers(100, 900)), len(staged)) as way:
        data = relay.GpuBytes(way, memory.ctypes.data)
        relay.download_files(files.Keys.of(str(root), "c/", "/", (40,)), chunks, data, list(map(str, staged)))
    assert chunks["served"].all()
    stored = np.flatnonzero(chunks["length"] >= 0)
    expected = {str(n): memory[offsets[n] :][: lengths[n]].tobytes() for n in stored}
    assert {path.name: path.read_bytes() for path in root.glob("*/*")} == expected
    assert chunks["checksum"][stored].tolist() == list(map(xxhash.xxh3_64_intdigest, expected.values()))


@pytest.mark.parametrize("failing", [None, 2])
def test_a_job_is_written_through_the_relay(failing, source, output, monkeypatch):
    data = noise((40, 60))
    data[10:30, :25] = 0
    write(source, data, 4)
    relay_writes(monkeypatch, driver := HostDriver(failing))
    run(source, output, tw.ops.minimum(3), device="cpu", tile=(8, 12))
    assert len(driver.copies) > 2
    assert_same(read(output), ndimage.minimum_filter(data, 3))
    assert tw.verify(output).state == "complete"
