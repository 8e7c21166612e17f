"""Reads a checkpoint as it is specified, with none of the product's code.

The specification is docs/internals/checkpoint-format.md, with the docstrings of the modules that it links to.
Released versions have written these bytes, so a change that fails here needs a new `format_version`.
"""

import hashlib
import io
import json
import struct
import zlib

import numcodecs
import numpy as np
import zarr
from support import run, write
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

import tilewright as tw
from tilewright.storage.arrays.tables import encode_table
from tilewright.storage.checkpoint.partials import PartialResults
from tilewright.storage.locations import store_at
from tilewright.storage.stores.staging_factory import staging_for


def unsealed(path, header):
    data = path.read_bytes()
    assert data.startswith(header)
    assert int.from_bytes(data[-8:], "big") == xxh3_64_intdigest(data[:-8])
    return data[len(header) : -8]


def folded(*values):
    state = 0
    for value in values:
        state = (state + value + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state


def version(path):
    return path.stat().st_size, path.stat().st_mtime_ns


def test_the_job_record_ledger_omissions_and_seen_objects(source, output):
    write(source, np.array([3, 4, 5, 0, 0, 0, 0, 0], "u1"), 1)
    run(source, output, tw.ops.minimum(size=3), region=":7", accept="lost-edits")
    checkpoint = output / ".tilewright"
    job = json.loads((checkpoint / "job.json").read_text())
    assert job.pop("fingerprint") == xxh3_128_hexdigest(json.dumps(job, sort_keys=True).encode())
    assert (job["format_version"], job["sources"]) == (2, {"source": {"path": str(source), "relative": "../in.zarr"}})
    assert [(stage["folder"], stage["axes"]) for stage in job["stages"]] == [("", [[0, 1, 1]])]
    assert (job["completed"], job["ignores_ctime"], job["named_files"]) == (True, False, [])
    assert [(each["kind"], each["digest"], each["pending"]) for each in job["consents"]] == [
        ("lost-edits", None, False)
    ]
    assert zarr.open_array(output).attrs["tilewright"] == {"state": "complete", "job_id": job["job_id"]}

    def within_reach(hashes):
        return [sum(hashes[max(number - 1, 0) : number + 2]) % 2**64 for number in range(4)]

    header = b"TWLEDG02" + bytes.fromhex(job["job_id"]) + struct.pack("<3q", 0, 1, 8)
    records = b"".join(unsealed(batch, header) for batch in (checkpoint / "ledger/0").iterdir())
    chunks = list(enumerate(source / f"c/{number}" for number in range(3)))
    digests = within_reach([folded(0, number, *version(path)) for number, path in chunks])
    ctimes = within_reach([folded(0, number, path.stat().st_size, path.stat().st_ctime_ns) for number, path in chunks])
    content = within_reach([folded(0, number, xxh3_64_intdigest(path.read_bytes())) for number, path in chunks])
    stored = [(*version(path), xxh3_64_intdigest(path.read_bytes())) for path in (output / "c/0", output / "c/1")]
    objects = [*stored, (-1, 0, 0), (-1, 0, 0)]
    expected = [(n, *objects[n], digests[n], ctimes[n], content[n] + 1) for n in range(4)]
    assert sorted(struct.iter_unpack("<qqQQQQQ", records)) == expected
    assert zlib.decompress(unsealed(checkpoint / "omitted/0", header)) == bytes([0b00000001, 0b00001110])
    seen = zlib.decompress(unsealed(checkpoint / "seen", b"TWSEEN02" + bytes.fromhex(job["job_id"])))
    assert seen == b'{"source": [8]}\n' + bytes([0b11100000, 0])


def test_dependencies_and_secrets(source, output, tmp_path):
    write(source, np.ones(2, "u1"), 2)
    (file := tmp_path / "gain").write_text("2")
    run(source, output, tw.task(halo=0)(lambda tile, file, token: tile)(file=str(file), token="abc"))
    job = json.loads((output / ".tilewright/job.json").read_text())
    (step,) = job["identity"]["steps"].values()
    hashed = hashlib.scrypt(b"'abc'", salt=job["salt"].encode(), n=1 << 14, r=8, p=1, dklen=12)
    assert (step["parameters"]["token"], job["named_files"]) == ("***" + hashed.hex(), [str(file)])
    (path,) = (output / ".tilewright/dependencies").iterdir()
    assert json.loads(unsealed(path, b"TWDEPS02" + bytes.fromhex(job["job_id"]))) == {
        "values": {f"file {file}": [xxh3_128_hexdigest(b"2")]},
        "checksums": {str(file): [[*version(file), file.stat().st_ctime_ns], xxh3_128_hexdigest(b"2")]},
    }


def test_a_table():
    data = encode_table({"size": np.array([5, 6]), "mean": np.array([0.5, 1.5])})
    assert data[:8] == b"TWTABL01"
    header, columns = numcodecs.Zstd().decode(data[8:]).split(b"\n", 1)
    assert json.loads(header) == [["size", "<i8", [2]], ["mean", "<f8", [2]]]
    assert struct.unpack("<2q2d", columns) == (5, 6, 0.5, 1.5)


def test_a_partial_result(output):
    (staging := staging_for(store_at(output), ".tilewright/tmp/1-a")).open()
    PartialResults(staging, "ab" * 16, "a tile", 77, 78).save("a loop", 9, [np.arange(3)])
    (path,) = output.glob(".tilewright/partial/*/*")
    content = unsealed(path, b"TWPART02" + b"\xab" * 16 + struct.pack("<QQQ", 77, 9, 1))
    assert np.load(io.BytesIO(content)).tolist() == [0, 1, 2]
