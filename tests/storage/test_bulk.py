"""The native group calls do what Python's calls do, in the same order."""

import os
import re
import resource
import shutil
import subprocess

import numpy as np
import pytest
from support import COMMAND, assert_same, chunk_files, cli, job_of, lines, noise, read, run, write

import tilewright as tw
from tilewright.storage import bulk
from tilewright.tasks.chunkio import decoding
from tilewright.tasks.chunkio.cache import CacheEntry
from tilewright.tasks.chunkio.meter import Meter

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def test_the_library_is_built():
    assert bulk.library()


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

    def outcome(buffer):
        entries = [CacheEntry((i, 0), None) for i in range(8)]
        found = {entry.chunk: bytes(data) for entry, data in decoding.read_chunks(array, entries, Meter(), buffer)}
        return found, [(entry.version[:2], entry.checksum, entry.present, type(entry.error)) for entry in entries]

    buffer = np.zeros(room, "u1").data
    assert outcome(buffer) == outcome(None)
    if room == 10_000:
        served = [stored is not None for stored in bulk.read(array, [(i, 0) for i in range(8)], buffer)]
        assert served == [i != 4 for i in range(8)]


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
    trace = ["strace", "-f", "-y", "--seccomp-bpf", "-o", tmp_path / "trace", "-e", "write,fsync,/^rename"]
    subprocess.run([*trace, *COMMAND, "run", source, output, "copy", "--tile", "4,16", "--inline"], check=True)
    calls = [
        (found[1], re.findall(rf"{output}/([^\">]*)", line))
        for line in lines(tmp_path / "trace")
        if (found := re.match(r"\d+ +(write|fsync|rename)", line))
    ]
    placed = {paths[1]: (at, paths[0]) for at, (name, paths) in enumerate(calls) if name == "rename" and paths}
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
