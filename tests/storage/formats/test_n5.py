"""N5 datasets as sources, against tensorstore and against blocks that are written as the specification says."""

import csv
import gzip
import json
import shutil
import struct
import sys

import numpy as np
import pytest
import scipy.ndimage
import zarr
from support import assert_same, half_done, noise, read, run, run_accepting, snapshot

import tilewright as tw
from tilewright.storage.locations import source_at

tensorstore = pytest.importorskip("tensorstore")

DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"]
COMPRESSIONS = [
    {"type": "raw"},
    {"type": "gzip"},
    {"type": "gzip", "useZlib": True},
    {"type": "bzip2"},
    {"type": "xz", "preset": 0},
    {"type": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1},
    {"type": "zstd"},
]


def save(path, data, blocks, compression=COMPRESSIONS[1], **attributes):
    """Stores an array with tensorstore, which leaves out blocks of zeros. Returns it in NumPy's order of axes."""
    metadata = {"dimensions": data.shape[::-1], "blockSize": blocks[::-1], "dataType": data.dtype.name}
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": str(path)}, "context": {"file_io_sync": False}}
    array = tensorstore.open({**spec, "metadata": {**metadata, "compression": compression, **attributes}}, create=True)
    array.result().T[...] = data
    return array.result().T


def restate(path, **attributes):
    file = path / "attributes.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | attributes))


@pytest.mark.parametrize("seed", range(14))
def test_values_are_those_that_tensorstore_reads(seed, tmp_path, output):
    shape = [(900,), (50, 70), (11, 20, 30), (3, 5, 10, 11)][seed % 4]
    blocks = tuple(int(np.random.default_rng(seed).integers(length // 3, length + 3)) for length in shape)
    data = noise(shape, DTYPES[seed % len(DTYPES)], seed)
    data[: shape[0] * 2 // 3] = 0
    array = save(path := tmp_path / "a.n5/raw", data, blocks, COMPRESSIONS[seed % len(COMPRESSIONS)])
    run(path, output, tw.ops.copy)
    assert_same(read(output), array.read().result())
    assert_same(read(output), data)


def test_axes_are_reversed_and_edge_blocks_may_be_short(tmp_path, output):
    """Java writes the blocks at an edge no larger than the array, and tensorstore writes them whole."""
    data = noise((5, 7))
    (path := tmp_path / "raw").mkdir()
    layout = {"dimensions": [7, 5], "blockSize": [4, 3], "dataType": "uint16", "compression": {"type": "gzip"}}
    place = {"axes": ["x", "y"], "resolution": [0.5, 40], "units": ["um", "nm"]}
    (path / "attributes.json").write_text(json.dumps(layout | place))
    for x, y in np.ndindex(2, 2):
        block = data[3 * y : 3 * y + 3, 4 * x : 4 * x + 4]
        header = struct.pack(">HHII", 0, 2, *block.shape[::-1])
        (path / str(x)).mkdir(exist_ok=True)
        (path / f"{x}/{y}").write_bytes(header + gzip.compress(block.astype(">u2").tobytes()))
    for stray in ("0/2", "0/01", "0/0.__lock"):
        (path / stray).touch()
    run(path, output, tw.ops.copy)
    assert_same(read(output), data)
    result = zarr.open_array(output)
    assert (result.chunks, result.metadata.dimension_names) == ((3, 4), ("y", "x"))
    assert result.attrs["pixel_size"] == {"y": 40, "x": 0.5}
    assert result.attrs["pixel_size_units"] == {"y": "nm", "x": "µm"}


def test_a_job_resumes_and_follows_each_block(tmp_path, output):
    data = noise((40, 60))
    array = save(path := tmp_path / "a.n5", data, (10, 30))
    half_done(path, output, tw.ops.copy)
    assert [run(path, output, tw.ops.copy).objects.computed for _ in range(2)] == [4, 0]
    before = dict(source_at(path).walk("c", 2))
    array[12, 3] = data[12, 3] = 5
    assert [key for key, version in source_at(path).walk("c", 2) if version != before[key]] == ["c/1/0"]
    assert run(path, output, tw.ops.copy).objects.computed == 1
    assert_same(read(output), data)

    (path / "1/2").rename(tmp_path / "block")
    with pytest.raises(tw.RefusedError, match="--accept"):
        run(path, output, tw.ops.copy)
    run_accepting(path, output, tw.ops.copy)
    assert_same(read(output), array.read().result())
    (tmp_path / "block").rename(path / "1/2")
    run(path, output, tw.ops.copy)
    assert_same(read(output), data)

    restate(path, dataType="int16")
    run(path, output, tw.ops.copy, overwrite=True)
    assert_same(read(output), data.view("int16"))


def test_a_block_that_is_lost_does_not_pass_for_zeros(tmp_path, output):
    save(path := tmp_path / "a.n5", noise((8, 8)), (4, 4))
    reader = source_at(path).open("c/0/1")
    (path / "1/0").unlink()
    with pytest.raises(tw.FailedError, match=r"a\.n5/1/0"):
        reader.read(0, 32)
    (path / "1/0").symlink_to(tmp_path / "never-fetched")
    with pytest.raises(tw.FailedError, match="a link to something that is missing"):
        run(path, output, tw.ops.copy)


@pytest.mark.parametrize("compression", COMPRESSIONS, ids=lambda compression: compression["type"])
def test_a_damaged_block_is_named(compression, tmp_path):
    save(path := tmp_path / "a.n5", noise((40, 60)) % 9, (20, 30), compression)
    content = (path / "1/0").read_bytes()
    damaged = [content[:-3], b"", bytes(len(content))]
    if compression["type"] in ("gzip", "bzip2", "xz"):  # These have checksums.
        damaged.append(content[:200] + bytes(8) + content[208:])
    for block in damaged:
        (path / "1/0").write_bytes(block)
        with pytest.raises(tw.FailedError, match=r"a\.n5 is corrupt within \[0:20, ?30:60\].*a\.n5/1/0[^\[]*Restore"):
            source_at(path).get("c/0/1")


def test_what_cannot_be_read_is_refused_by_name(tmp_path, monkeypatch):
    save(path := tmp_path / "a.n5/group/raw", noise((8, 8)), (4, 4))
    with pytest.raises(tw.RefusedError, match=r"as in .*a\.n5/group/raw\. It has group/raw\."):
        source_at(tmp_path / "a.n5")
    text = (path / "attributes.json").read_text()
    for stated, message in [
        ({"compression": {"type": "lz4"}}, "compressed with lz4"),
        ({"isLabelMultiset": True}, "several labels"),
        ({"scale_factor": [2, 3]}, "not one number"),
        ({"dataType": "string"}, "string"),
        ({"blockSize": [4]}, "blockSize"),
    ]:
        restate(path, **stated)
        with pytest.raises(tw.RefusedError, match=f"group/raw.*{message}"):
            source_at(path)
        (path / "attributes.json").write_text(text)
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(tw.RefusedError, match=r"needs tensorstore.*\[n5\]"):
        source_at(path)
    (path / "attributes.json").write_text(text[:30])
    with pytest.raises(tw.RefusedError, match=r"cut short or corrupt: .*attributes\.json is not JSON"):
        source_at(path)
    (path / "attributes.json").unlink()
    with pytest.raises(tw.RefusedError, match="raw is neither a Zarr array nor an N5 dataset"):
        source_at(path)


def test_packing_and_every_missing_value_are_passed_on(tmp_path, output):
    save(path := tmp_path / "a.n5", data := noise((20, 30)), (8, 8))
    restate(path, **(stated := {"scale_factor": 0.5, "add_offset": 3, "_FillValue": 9, "missing_value": [1, 2]}))
    run(path, output, tw.ops.copy)
    assert_same(read(output), data)
    assert {name: zarr.open_array(output).attrs[name] for name in stated} == stated


def test_globs_measure_and_stats(tmp_path):
    for seed, name in enumerate("ab"):
        data = noise((20, 30), "u1", seed) % 4
        data[:10] = 0
        save(tmp_path / f"{name}.n5/s0", data, (10, 10))
    run(tmp_path / "*.n5/s0", tmp_path / "out/{name}.zarr", tw.ops.copy)
    assert_same(read(tmp_path / "out/b/s0.zarr"), data)
    (statistics,) = tw.stats(tmp_path / "b.n5/s0", inline=True).statistics
    assert statistics["mean"] == pytest.approx(data.mean())
    tw.measure(tmp_path / "b.n5/s0", to=tmp_path / "table.csv", inline=True)
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [int(row["size"]) for row in rows] == np.bincount(data.ravel())[1:].tolist()


def test_overwrite_never_deletes_a_dataset(tmp_path, output):
    save(path := tmp_path / "data/raw", noise((8, 8)), (4, 4))
    shutil.copytree(path, other := tmp_path / "data/other")
    run(path, output, tw.ops.copy)
    before = snapshot(path.parent)
    for source, target in [(path, path), (path, path.parent), (path, path / "0"), (path, other), (output, path)]:
        with pytest.raises(tw.RefusedError):
            run(source, target, tw.ops.maximum(size=3), overwrite=True)
    assert snapshot(path.parent) == before


@pytest.mark.ray
def test_ray_workers_read_n5_and_hdf5(tmp_path):
    h5py, hdf5plugin = pytest.importorskip("h5py"), pytest.importorskip("hdf5plugin")
    save(tmp_path / "a.n5", data := noise((1, 1, 8, 40, 50)), (1, 1, 4, 16, 16))
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("raw", data=data, **hdf5plugin.Zstd())
    with h5py.File(tmp_path / "c.ims", "w") as file:
        group = file.create_group("DataSet/ResolutionLevel 0/TimePoint 0/Channel 0")
        group.create_dataset("Data", data=data[0, 0], **hdf5plugin.LZ4())
        group.attrs.update(ImageSizeZ="8", ImageSizeY="40", ImageSizeX="50")
    sources = [tmp_path / name for name in ("a.n5", "b.h5", "c.ims")]
    tw.run(sources, tmp_path / "out/{name}.zarr", tw.ops.maximum(size=(1, 1, 3, 3, 3)), workers=2)
    for name in "abc":
        assert_same(read(tmp_path / f"out/{name}.zarr"), scipy.ndimage.maximum_filter(data, (1, 1, 3, 3, 3)))
