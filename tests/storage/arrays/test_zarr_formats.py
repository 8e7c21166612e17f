"""Every kind of source is read right, and every kind of output is plain Zarr."""

import hashlib
import json
import sys
import tracemalloc
import warnings
import zipfile

import numcodecs
import numpy as np
import pytest
import xarray
import zarr
from support import DATA, DTYPES, GPU, assert_same, chunk_files, job_of, needs_data, noise, read, run, run_job, write
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec

import tilewright as tw
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.locations import store_at


def smooth(shape, dtype):
    """Compresses in parts and not in others, and has chunks that are all fill."""
    data = (noise(shape, "uint8") % 4 + np.arange(shape[-1]) // 9).astype(dtype)
    data[: len(data) // 3] = noise(shape, dtype)[: len(data) // 3]
    data[-len(data) // 3 :] = 0
    return data


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("compressor", ["none", "zstd", "blosc", "gzip"])
def test_every_dtype_through_every_kind_of_output_and_back(dtype, compressor, source, fresh):
    write(source, data := smooth((50, 45), dtype), (13, 23))
    odd = (5, 7) if GPU else (15, 17)  # Tiny chunks are slow, and try only the GPU's encoders.
    for layout in ({"zarr_format": 2, "chunks": odd}, {"zarr_format": 3, "shards": (32, 48), "chunks": 16}, {}):
        result = run(source, source := fresh(), tw.ops.copy, compressor=compressor, **(layout or {"shards": "none"}))
        assert_same(read(source), data)
        assert result.codecs["encode"].startswith("GPU" if GPU else "CPU")


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5000,), (2, 3, 1, 2, 3, 2, 2)])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_any_rank(shape, zarr_format, source, output):
    write(source, data := noise(shape, "int32"), 3000 if shape == (5000,) else 2, zarr_format=zarr_format)
    run(source, output, tw.ops.maximum(size=1))
    assert_same(read(output), data)
    assert tw.verify(output).state == "complete"


SOURCES = {
    "v2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "v2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "v2 bz2": {"zarr_format": 2, "compressors": numcodecs.BZ2()},
    "v2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "v2 Fortran, delta": {"zarr_format": 2, "order": "F", "filters": [numcodecs.Delta("u2")]},
    "v2 null fill": {"zarr_format": 2, "fill_value": None},
    "v2 automatic shuffle": {"zarr_format": 2, "compressors": numcodecs.Blosc("zlib", shuffle=-1)},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2 keys": {"chunk_key_encoding": {"name": "v2"}},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": [TransposeCodec(order=(1, 0))]},
    "checksums": {"compressors": [ZstdCodec(checksum=True), Crc32cCodec()]},
    "zstd checksum": {"compressors": ZstdCodec(checksum=True)},
    "fill 7": {"fill_value": 7},
    "gzip shards": {"shards": (16, 24), "compressors": GzipCodec()},
    "index first": {"shards": {"shape": (16, 16), "index_location": "start"}},
    "bare index": {"serializer": ShardingCodec(chunk_shape=(4, 4), index_codecs=[BytesCodec()]), "compressors": None},
    "compressed shards": {"serializer": ShardingCodec(chunk_shape=(4, 4)), "compressors": GzipCodec()},
}


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed` codec")
@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_source(kind, source, output):
    data = smooth((30, 21), "uint16")
    data[:8, :8] = 7
    with warnings.catch_warnings(action="ignore"):
        write(source, data, 8, **SOURCES[kind])
    run(source, output, tw.ops.copy)
    assert_same(read(output), data)
    assert run(source, output, tw.ops.copy).objects.computed == 0


@pytest.mark.parametrize("cname", ["lz4", "lz4hc", "zstd"])
@pytest.mark.parametrize("shuffle", ["noshuffle", "shuffle", "bitshuffle"])
def test_blosc_frames_of_every_type_size_block_size_and_split(cname, shuffle, source, fresh):
    cases = [(t, b, 5) for t in (1, 2, 3, 4, 8, 16, 17, 32) for b in (0, 256, 1000)] + [(2, 70001, 9), (2, 0, 0)]
    length = 300_007
    data = np.stack([smooth((length,), "uint16")] * len(cases))
    write(source, data[:, :0].reshape(len(cases), 0), (1, length), compressors=BloscCodec(cname=cname, shuffle=shuffle))
    zarr.open_array(source).resize(data.shape)
    flag = ["noshuffle", "shuffle", "bitshuffle"].index(shuffle)
    for row, (typesize, blocksize, level) in enumerate(cases):
        (source / "c" / str(row)).mkdir(parents=True)
        frame = numcodecs.Blosc(cname, level, flag, blocksize, typesize).encode(data[row].tobytes())
        (source / "c" / str(row) / "0").write_bytes(frame)
    for_its_encoder = [(3, 1 << 16), (len(cases), 50_001)] if GPU else []
    for chunks in ((1, length), *for_its_encoder):
        _, tally = run_job(job_of(source, output := fresh(), tw.ops.copy, chunks=chunks))
        assert_same(read(output), data)
        assert tally.totals["chunks left to the CPU"] == 0


def test_the_output_takes_the_sources_format_chunks_shards_and_compressor(source, output):
    codec = BloscCodec(cname="zstd", clevel=2, shuffle="bitshuffle")
    extras = {"dimension_names": ["y", "x"], "attributes": {"units": "K"}, "fill_value": 9}
    before = write(source, noise((20, 20)), 4, shards=8, compressors=codec, **extras)
    run(source, output, tw.ops.median(size=3))
    after = zarr.open_array(output)
    for name in ("shape", "chunks", "shards", "compressors", "fill_value"):
        assert getattr(after, name) == getattr(before, name)
    assert (after.metadata.dimension_names, after.attrs["units"]) == (("y", "x"), "K")


def test_attributes_that_a_step_may_make_untrue_are_not_copied(source, output):
    write(source, noise((4, 4)), 2, attributes={"units": "K"})
    run(source, output, tw.ops.threshold(level=5))
    assert list(zarr.open_array(output).attrs) == ["tilewright"]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_reads_an_output_within_a_group(zarr_format, tmp_path):
    group = tmp_path / "data.zarr"
    data = noise((6, 8), "float32")
    xarray.Dataset({"a": (("y", "x"), data)}).to_zarr(group, zarr_format=zarr_format, consolidated=False)
    run(group / "a", group / "b", tw.ops.copy, chunks=4)
    with warnings.catch_warnings(action="error"):
        opened = xarray.open_zarr(group, consolidated=False, chunks=None)
        assert opened["b"].dims == ("y", "x")
        assert_same(opened["b"].values, data)


@pytest.mark.parametrize("before", [2, 3])
@pytest.mark.parametrize("after", [2, 3])
@pytest.mark.parametrize("step", [tw.ops.copy, tw.ops.cast("float64"), tw.ops.threshold(0.5)], ids=repr)
def test_xarray_takes_the_same_cells_for_missing(before, after, step, tmp_path):
    gaps, whole = ("x", [1, np.nan, 0, 3]), ("x", [1, 0, 0, 3])
    packing = {"packed": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -9999}}
    original = xarray.Dataset({"packed": gaps, "floats": gaps, "whole": whole})
    original.to_zarr(tmp_path / "in", zarr_format=before, encoding=packing, consolidated=False)
    zarr.open_group(tmp_path / "out", zarr_format=after)
    for name in original:
        run(tmp_path / "in" / name, tmp_path / "out" / name, step, zarr_format=after, chunks=1)
    for name, result in xarray.open_zarr(tmp_path / "out", consolidated=False, chunks=None).items():
        np.testing.assert_array_equal(result, original[name] > 0.5 if "threshold" in repr(step) else original[name])


@pytest.mark.parametrize(("fill", "other"), [(0.0, -0.0), (np.nan, 0.0)])
def test_only_chunks_with_the_fills_very_bits_are_left_out(fill, other, source, output):
    data = np.array([fill, fill, other, other, fill], "f4")
    write(source, data, 2, fill_value=fill, config={"write_empty_chunks": True})
    run(source, output, tw.ops.copy)
    assert list(chunk_files(output)) == ["c/1"]
    assert_same(read(output), data)


def test_a_null_fill_leaves_no_chunk_out(source, output):
    write(source, np.zeros(4, "u1"), 2, zarr_format=2, fill_value=None)
    run(source, output, tw.ops.copy)
    assert sorted(chunk_files(output)) == ["0", "1"]


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / "my données.zarr", data := noise(5), 2)
    spellings = ["~/my données.zarr/", (tmp_path / "my données.zarr").as_uri(), "~/my données.zarr/zarr.json"]
    computed = [run(path, "~/new folder/out.zarr", tw.ops.copy).objects.computed for path in spellings]
    assert computed == [3, 0, 0]
    assert_same(read(tmp_path / "new folder" / "out.zarr"), data)


def test_an_open_array_stands_for_its_path(tmp_path, output):
    array = zarr.open_group(tmp_path / "group").create_array("a/b", data=(data := noise(5)), chunks=(2,))
    run(array, output, tw.ops.copy)
    assert_same(read(output), data)
    assert run(tmp_path / "group/a/b", output, tw.ops.copy).objects.computed == 0
    with pytest.raises(tw.RefusedError, match="cannot reach an array in a MemoryStore"):
        run(zarr.array(data), tmp_path / "other", tw.ops.copy)


def zip_up(folder, path, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder.parent))
    return path / folder.name


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("shards", [None, 16])
def test_a_zip_is_read_in_place_and_an_edit_recomputes_its_part(method, shards, source, output, tmp_path):
    array = write(source, data := smooth((30, 21), "uint16"), 8, shards=shards)
    run(zip_up(source, tmp_path / "a.zip", method), output, tw.ops.copy)
    assert_same(read(output), data)
    array[0, 0] = data[0, 0] = 5
    assert run(zip_up(source, tmp_path / "a.zip", method), output, tw.ops.copy).objects.computed == 1
    assert_same(read(output), data)
    with zarr.storage.ZipStore(tmp_path / "a.zip") as store:
        assert run(zarr.open_array(store, path=source.name, mode="r"), output, tw.ops.copy).objects.computed == 0


def test_a_damaged_zip_is_named(source, output, tmp_path):
    write(source, data := noise(64), 32, compressors=None)
    inside, archive = zip_up(source, tmp_path / "a.zip"), tmp_path / "a.zip"
    with pytest.raises(tw.RefusedError, match=r"Did you mean 'in\.zarr'"):
        run(archive / "inn.zarr", output, tw.ops.copy)
    archive.write_bytes(archive.read_bytes().replace(data[:4].tobytes(), bytes(8)))
    with pytest.raises(tw.FailedError, match="Bad CRC"):
        run(inside, output, tw.ops.copy)
    archive.write_bytes(archive.read_bytes()[:-40])
    with pytest.raises(tw.RefusedError, match=r"a\.zip.*: the zip is cut short"):
        run(inside, output, tw.ops.copy)


def declare(path, **fields):
    path.mkdir()
    plain = {"shape": [64], "chunks": [64], "dtype": "<u2", "compressor": None, "filters": None, "order": "C"}
    (path / ".zarray").write_text(json.dumps({"zarr_format": 2, "fill_value": 0, **plain, **fields}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "<U4", "fill_value": ""}, "its values are <U4"),
        ({"compressor": {"id": "squash"}}, "squash"),
        ({"filters": [{"id": "pickle"}]}, "its codec is pickle"),
        ({"shape": [1] * 33, "chunks": [1] * 33}, "33 axes, and the limit is 32"),
        ({"shape": [1 << 40], "chunks": [1 << 30]}, "2,147,483,648 bytes in a chunk"),
        ({"shape": [1 << 40] * 2, "chunks": [1, 1]}, "chunks, and the limit is 268,435,456"),
    ],
)
def test_what_cannot_be_processed_is_refused_by_name(fields, message, source, output):
    declare(source, **fields)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.ops.copy)
    assert not output.exists()


def test_the_highest_rank_works(source, output):
    write(source, data := noise((3, *[1] * 30, 3)), (2, *[1] * 30, 2))
    run(source, output, tw.ops.copy)
    assert_same(read(output), data)


def test_oversized_metadata_and_chunks_are_not_read(source, output, tmp_path):
    declare(source)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(source / ".zarray", ".zarray")
        archive.writestr("0", bytes(20 << 20))
    with pytest.raises(tw.FailedError, match="it has 20971520 bytes for values that take 128"):
        run(tmp_path / "a.zip", tmp_path / "other", tw.ops.copy)
    with open(source / ".zattrs", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(tw.RefusedError, match="limit for metadata"):
        run(source, output, tw.ops.copy)


def unsized_zstd(blocks, length):
    """A frame of runs of 7 that does not state its size."""
    headers = ((length << 3 | 2 | (block == blocks - 1)).to_bytes(3, "little") for block in range(blocks))
    return b"\x28\xb5\x2f\xfd\x00\x38" + b"".join(header + b"\7" for header in headers)


@pytest.mark.parametrize("name", ["gzip", "zlib", "bz2", "lzma", "zstd", "unsized zstd", "zstd frames", "lz4", "blosc"])
def test_a_chunk_that_inflates_takes_little_memory(name, fresh):
    codec = numcodecs.get_codec({"id": "zstd" if "zstd" in name else name, **({"preset": 0} if name == "lzma" else {})})
    good = unsized_zstd(4, 32) if name == "unsized zstd" else codec.encode(b"\7" * 128)
    if name in ("lz4", "blosc", "zstd"):
        bomb = codec.encode(np.zeros(96 << 20, "u1"))
    else:
        bomb = unsized_zstd(8192, 1 << 17) if name == "unsized zstd" else good + codec.encode(bytes(1 << 20)) * 1024
    settings = {key: value for key, value in codec.get_config().items() if key != "id"}
    declare(plain := fresh(), compressor=codec.get_config())
    declare(filtered := fresh(), filters=[codec.get_config()])
    write(chained := fresh(), np.zeros(64, "u2"), 64, serializer=BytesCodec(endian="big"))
    document = json.loads((chained / "zarr.json").read_text())
    document["codecs"][1] = {"name": f"numcodecs.{codec.codec_id}", "configuration": settings}
    (chained / "zarr.json").write_text(json.dumps(document))
    for path in (plain, filtered, chained):
        decoder = CpuCodec(read_metadata(store_at(path)).layout)
        assert decoder.decode(good).tobytes() == b"\7" * 128
        tracemalloc.start()
        try:
            with pytest.raises((ValueError, RuntimeError), match=r"it holds|too small"):
                decoder.decode(bomb)
            assert tracemalloc.get_traced_memory()[1] < 48 << 20
        finally:
            tracemalloc.stop()


@needs_data
@pytest.mark.parametrize(("folder", "least"), [(DATA, 121), (DATA / "more", 58)], ids=["first", "more"])
def test_public_arrays_keep_their_values_or_are_refused_by_name(folder, least, fresh):
    checked = 0
    for number, (name, facts) in enumerate(json.loads((folder / "expected.json").read_text()).items()):
        archive, zipped, inside = name.partition(".zip/")
        repeats_a_folder = zipped and number % 4 and folder == DATA
        if "zarr-python" not in facts.get("read_by", ()) or repeats_a_folder:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                store = zarr.storage.ZipStore(folder / f"{archive}.zip") if zipped else folder / name
                array = zarr.open_array(store, path=inside, mode="r")
                dtype = array[(*[slice(1)] * array.ndim, ...)].dtype  # One cell will do, and two arrays have 500 MB.
        except Exception:  # An older zarr-python lacks some codecs.
            continue
        if dtype.kind in "biufc":
            zarr.open_group(group := fresh())  # Within a group, a variable gives just its array.
            run(folder / name, output := group / "array", tw.ops.copy, quiet=True)
            # The lower levels of the two large arrays have the same codecs, and do go through both readers.
            values = read(output) if array.nbytes < 100e6 else zarr.open_array(output)[...]
            assert hashlib.sha256(np.ascontiguousarray(values)).hexdigest() == facts["sha256"], name
            checked += 1
        else:
            with pytest.raises(tw.RefusedError, match="only numbers and booleans"):
                run(folder / name, fresh(), tw.ops.copy)
    assert checked >= least


def test_a_broken_installation_is_not_blamed_on_the_array(source, monkeypatch):
    write(source, noise(4), 2)
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError):
        read_metadata(store_at(source))
