"""Reads a checkpoint as docs/format.md describes it, with none of the product's code.

Released versions have written these bytes, so a change that fails here needs a new `format_version`.
"""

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
from tilewright.storage.partials import Partials
from tilewright.storage.store import Store
from tilewright.storage.tables import encode_table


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


def test_the_job_record_ledger_and_omissions(source, output):
    write(source, np.array([3, 4, 5, 0, 0, 0, 0, 0], "u1"), 1)
    run(source, output, tw.ops.minimum(size=3), region=":7")
    checkpoint = output / ".tilewright"
    job = json.loads((checkpoint / "job.json").read_text())
    parts = [job[name] for name in ("job_id", "sources", "identity", "stages")]
    assert job["fingerprint"] == xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
    assert (job["format_version"], job["sources"]) == (1, {"source": {"path": str(source), "relative": "../in.zarr"}})
    assert [(stage["folder"], stage["axes"]) for stage in job["stages"]] == [("", [[0, 1, 1]])]
    assert zarr.open_array(output).attrs["tilewright"] == {"state": "complete", "job_id": job["job_id"]}

    header = b"TWLEDG01" + bytes.fromhex(job["job_id"]) + bytes(8)
    records = b"".join(unsealed(batch, header) for batch in (checkpoint / "ledger/0").iterdir())
    hashes = [folded(0, number, *version(source / f"c/{number}")) for number in range(3)]
    digests = [sum(hashes[max(number - 1, 0) : number + 2]) % 2**64 for number in range(4)]
    stored = [(*version(path), xxh3_64_intdigest(path.read_bytes())) for path in (output / "c/0", output / "c/1")]
    objects = [*stored, (-1, 0, 0), (-1, 0, 0)]
    assert sorted(struct.iter_unpack("<qqQQQ", records)) == [(n, *objects[n], digests[n]) for n in range(4)]
    assert zlib.decompress(unsealed(checkpoint / "omitted/0", header)) == bytes([0b00000001, 0b00001110])


def test_a_table():
    data = encode_table({"size": np.array([5, 6]), "mean": np.array([0.5, 1.5])})
    assert data[:8] == b"TWTABL01"
    header, columns = numcodecs.Zstd().decode(data[8:]).split(b"\n", 1)
    assert json.loads(header) == [["size", "<i8", [2]], ["mean", "<f8", [2]]]
    assert struct.unpack("<2q2d", columns) == (5, 6, 0.5, 1.5)


def test_a_partial_result(output):
    (staging := Store.at(output).staging(".tilewright/tmp/1-a")).open()
    Partials(staging, "ab" * 16, "a tile", 77).save("a loop", 9, [np.arange(3)])
    (path,) = output.glob(".tilewright/partial/*/*")
    content = unsealed(path, b"TWPART01" + b"\xab" * 16 + struct.pack("<QQQ", 77, 9, 1))
    assert np.load(io.BytesIO(content)).tolist() == [0, 1, 2]
