"""The native group calls do what Python's calls do, in the same order."""

import ctypes
import os
import re
import resource
import shutil
import subprocess

import google_crc32c
import numpy as np
import pytest
import xxhash
from support import COMMAND, ROOT, assert_same, chunk_files, cli, job_of, lines, noise, read, run, write

import tilewright as tw
from tilewright.storage.arrays.chunk_batch import read_batch
from tilewright.storage.arrays.listing.objects import scan
from tilewright.storage.arrays.local_keys import local_keys
from tilewright.storage.native import files
from tilewright.storage.native.chunks import new_chunks

PIECE = 1 << 19  # As in files.c.


def outcome(array, numbers, buffer=None):
    """What reading a batch gives for each chunk: its bytes, version and checksum, or its kind of error."""
    batch = read_batch(array, np.array(numbers), buffer)
    contents, noted = dict(batch.contents()), batch.chunks[["size", "stamp", "checksum"]].tolist()
    return [
        type(batch.errors[at]) if at in batch.errors else (bytes(contents[at]) if at in contents else None, *noted[at])
        for at in range(len(numbers))
    ]


def one_by_one(array, numbers):
    """The same through the store, with Python's own XXH3."""
    outcomes = array.read_each([[tuple(index)] for index in array.layout.chunk_indices(np.array(numbers)).tolist()])
    return [
        type(each)
        if isinstance(each, Exception)
        else (None if each[0].data is None else bytes(each[0].data), *each[0].version[:2], array.checksum(each[0]))
        for each in outcomes
    ]


@pytest.mark.parametrize("room", [0, 100, 1000, 10_000])
def test_reads_match_pythons(room, tmp_path, output):
    write(source := tmp_path / "é in.zarr", noise((8, 50)) % 50, (1, 50))
    shutil.rmtree(source / "c/1")
    (source / "c/2/0").write_bytes(b"")
    (source / "c/3/0").write_bytes(os.urandom(2001))
    (source / "c/4/0").unlink()
    (source / "c/4/0").mkdir()
    os.utime(source / "c/5/0", ns=(-5, -5))
    array = job_of(source, output, tw.ops.copy).stages[0].inputs["source"]
    buffer = np.zeros(room, "u1")
    assert outcome(array, range(8), buffer) == one_by_one(array, range(8))
    if room == 10_000:
        files.read_files(local_keys(array.store, array.layout), chunks := new_chunks(range(8)), buffer)
        assert chunks["served"].tolist() == [i != 4 for i in range(8)]


@pytest.mark.parametrize("room", [0, 100, 10_000])
def test_reads_of_shards_match_pythons(room, source, output):
    data = noise((20, 8)) % 50
    data[:2, :4] = data[4:8] = 0
    write(source, data, (2, 4), shards=(4, 8))
    (source / "c/2/0").write_bytes((source / "c/2/0").read_bytes()[:-1])
    (source / "c/3/0").write_bytes((source / "c/3/0").read_bytes()[-68:])  # Its index points past its end.
    array = job_of(source, output, tw.ops.copy).stages[0].inputs["source"]
    numbers = [*range(12), 15, *range(19, 15, -1), 1]
    assert outcome(array, numbers, np.zeros(room, "u1")) == one_by_one(array, numbers)


def test_checksums_of_every_length_are_xxh3s(source, output):
    lengths = [*range(1, 300), *range(1020, 1030), 1088, 2048, 2049, 70_001]
    lengths += [PIECE - 1, PIECE, PIECE + 1, PIECE + 1024, 2 * PIECE + 1025]
    write(source, np.ones(len(lengths), "u1"), 1)
    for number, length in enumerate(lengths):
        (source / "c" / str(number)).write_bytes(noise(length, "uint8", number).tobytes())
    array = job_of(source, output, tw.ops.copy).stages[0].inputs["source"]
    files.read_files(
        local_keys(array.store, array.layout), chunks := new_chunks(range(len(lengths))), np.empty(1 << 22, "u1")
    )
    assert chunks["checksum"].tolist() == [row[-1] for row in one_by_one(array, range(len(lengths)))]


def test_checksums_are_the_same_without_special_instructions(tmp_path):
    built, options = tmp_path / "plain.so", ["-shared", "-fPIC", "-D__builtin_cpu_supports(name)=0"]
    subprocess.run(["cc", *options, "-o", built, ROOT / "storage/native/checksums.c"], check=True)
    library = ctypes.CDLL(str(built))
    library.tw_xxh3.restype, library.tw_crc32c.restype = ctypes.c_uint64, ctypes.c_uint32
    for length in (241, 1024, 1025, 2048, 70_001):
        data = noise(length, "uint8").tobytes()
        assert library.tw_xxh3(data, ctypes.c_size_t(length)) == xxhash.xxh3_64_intdigest(data)
        assert library.tw_crc32c(data, ctypes.c_size_t(length)) == google_crc32c.value(data)


def test_files_of_several_pieces_are_written_whole_and_have_their_xxh3s(tmp_path):
    lengths = np.array([0, 1, 1024, 1025, PIECE - 1, PIECE, PIECE + 1, PIECE + 1024, 2 * PIECE + 1025])
    data, chunks = noise(int(lengths.sum()), "uint8"), new_chunks(range(len(lengths)))
    chunks["offset"], chunks["length"] = lengths.cumsum() - lengths, lengths
    files.commit_files(files.Keys.of(str(tmp_path), "c/", "/", lengths.shape), chunks, data, str(tmp_path / "staged"))
    expected = [part.tobytes() for part in np.split(data, lengths.cumsum()[:-1])]
    assert [(tmp_path / "c" / str(number)).read_bytes() for number in range(len(lengths))] == expected
    assert chunks["checksum"].tolist() == [xxhash.xxh3_64_intdigest(part) for part in expected]


@pytest.mark.parametrize("shape", [(30,), (3, 12), (2, 3, 11)], ids=str)
@pytest.mark.parametrize("encoding", [("default", "/"), ("default", "."), ("v2", "/"), ("v2", ".")], ids=str)
def test_listings_match_pythons(encoding, shape, source, output):
    write(source, noise(shape) % 3, 1, chunk_key_encoding={"name": encoding[0], "separator": encoding[1]})
    array = job_of(source, output, tw.ops.copy).stages[0].inputs["source"]
    store, layout = array.store, array.layout
    versions = {number: store.version(layout.key(index)) for number, index in enumerate(np.ndindex(shape))}
    stem = layout.key((0,) * len(shape))[:-1]
    for name in ("00", "01", "1x", "-1", str(shape[-1]), "9" * 30):  # None of these is a chunk's.
        (source / f"{stem}{name}").write_bytes(b"")
    assert dict(scan(store, layout, lambda: None)) == {
        n: version for n, version in versions.items() if version.size > 0
    }


def test_commits_match_pythons(source, output, fresh, request):
    data = noise((40, 40))
    data[:8, 4:20] = 0
    write(source, data, 4)
    run(source, output, tw.ops.copy)
    request.getfixturevalue("python_io")
    run(source, plain := fresh(), tw.ops.copy)
    ours, expected = ({key: value[0] for key, value in chunk_files(each).items()} for each in (output, plain))
    assert ours == expected
    assert tw.verify(output).state == "complete"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_each_chunk_is_synced_before_it_is_placed_and_its_folder_before_it_is_recorded(source, output, tmp_path):
    write(source, noise((4, 16)), 2)
    trace = ["strace", "-f", "-y", "--seccomp-bpf", "-o", tmp_path / "trace", "-e", "write,fsync,/^(rename|link)"]
    subprocess.run([*trace, *COMMAND, "run", source, output, "copy", "--tile", "4,16", "--inline"], check=True)
    calls = [
        (found[1], re.findall(rf"{output}/([^\">]*)", line))
        for line in lines(tmp_path / "trace")
        if (found := re.match(r"\d+ +(write|fsync|rename|link)", line))
    ]
    placed = {
        paths[1]: (at, paths[0]) for at, (name, paths) in enumerate(calls) if name in ("link", "rename") and paths
    }
    (recorded,) = (at for key, (at, _) in placed.items() if "/ledger/" in key)
    for key in chunk_files(output):
        at, staged = placed[key]
        assert [name for name, paths in calls[:at] if paths == [staged]] == ["write", "fsync"]
        assert ("fsync", [os.path.dirname(key)]) in calls[at:recorded]


def test_a_short_write_is_named_and_leaves_no_chunk(source, output):
    write(source, data := noise((256, 256)), 128, compressors=None)
    run(source, output.with_name("warm.zarr"), tw.ops.copy)  # A GPU's kernels are cached in files too.

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    # Python would keep bytecode that the limit had cut short, and every later process would fail to import it.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    done = cli("run", source, output, "copy", "--inline", preexec_fn=limited, env=environment)
    assert (done.returncode, "Raise the file size limit" in done.stderr) == (1, True)
    assert not chunk_files(output)
    run(source, output, tw.ops.copy)
    assert_same(read(output), data)
