"""HDF5 and Imaris files as sources, against h5py."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.ndimage
import xarray
import zarr
from support import DTYPES, assert_same, half_done, noise, read, run
from support.containers import assert_overwrite_spares

import tilewright as tw
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.formats import array_file
from tilewright.storage.locations import source_at

h5py = pytest.importorskip("h5py")
hdf5plugin = pytest.importorskip("hdf5plugin")
hdf5plugin.register(force=True)  # If netCDF4 was imported first, HDF5 finds its Blosc, with which h5py cannot write.

FILTERS = {
    "none": {},
    "gzip": {"compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf"},
    "checksum": {"fletcher32": True},
    "blosc": hdf5plugin.Blosc(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "lz4": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that small files have many chunks, ragged ones too."""
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 16 << 10)


def save(path, data, name="raw", attributes=(), **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=data, **options).attrs.update(attributes)
    return path


def spoil_chunk(path, name):
    """Zeroes some bytes in the middle of a dataset's last chunk."""
    with h5py.File(path) as file:
        chunk = file[name].id.get_chunk_info(file[name].id.get_num_chunks() - 1)
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(bytes(8))


@pytest.mark.parametrize("seed", range(2 * len(DTYPES)))
def test_values_are_those_that_h5py_reads(seed, tmp_path, output):
    random = np.random.default_rng(seed)
    dtype = np.dtype(DTYPES[seed // 2])
    shape = [(9000,), (130, 170), (11, 40, 50), (3, 5, 30, 31)][random.integers(4)]
    options = {}
    if seed % 5:
        chunks = tuple(int(random.integers(length // 8 + 1, length + 1)) for length in shape)
        options = {"chunks": chunks, **list(FILTERS.values())[seed % len(FILTERS)]}
    written = tuple(slice(length // 3, None) for length in shape)
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver=["earliest", "latest"][seed % 3 == 0], userblock_size=512 * (seed % 2)) as file:
        stored_as = dtype.newbyteorder("<>"[seed % 2])
        dataset = file.create_dataset("a/b c", shape, stored_as, fillvalue=np.array(7, stored_as), **options)
        dataset[written] = noise(shape, dtype, seed)[written]
    with h5py.File(path) as file:
        expected = file["a/b c"][...].astype(dtype)
    run(path / "a/b c", output, tw.ops.copy)
    assert_same(read(output), expected)
    assert zarr.open_array(output).fill_value == expected.flat[0] == dtype.type(7)


@pytest.mark.parametrize(
    "options",
    [
        {"data": np.float32(2.5)},
        {"shape": (3, 0), "dtype": "u1"},
        {"shape": (40, 50), "dtype": "i2", "fillvalue": -3},
        {"shape": (40, 50), "dtype": "i2", "chunks": (64, 64), "maxshape": (None, None)},
        {"data": noise((40, 50)) % 100, "scaleoffset": 0},
        {"data": noise((40, 50), "u1") % 2, "dtype": h5py.enum_dtype({"no": 0, "yes": 1}, "u1")},
    ],
    ids=["scalar", "empty", "never written", "growable", "scale-offset filter", "enumeration"],
)
def test_unusual_datasets(options, tmp_path, output):
    with h5py.File(path := tmp_path / "no-suffix", "w") as file:
        expected = file.create_dataset("only", **options)[...]
    run(path, output, tw.ops.copy)
    assert_same(read(output), expected)


def test_a_dataset_is_chosen_by_name(tmp_path, output):
    save(path := tmp_path / "a.h5", data := noise((8, 9)), "group/first")
    save(path, noise(3), "second")
    with h5py.File(path, "a") as file:
        file["alias"] = h5py.SoftLink("/group/near")
        file["group/near"] = h5py.SoftLink("first")
        file["circle"] = h5py.SoftLink("circle")
    for inner, message in {
        "": r"as in .*a\.h5/group/first\. It has group/first, second\.",
        "third": r"no dataset third\. .* It has group/first, second\.",
        "second/more": "no dataset second/more",
        "group": r"group is a group\. .* It has group/first\.",
        "circle": "form a circle",
    }.items():
        with pytest.raises(tw.RefusedError, match=message):
            source_at(path / inner)
    run(path / "alias", output, tw.ops.copy)
    assert_same(read(output), data)


def test_labels_units_and_the_no_data_value_are_kept(tmp_path, output):
    data = np.stack([np.full((9, 9), 10, "f4"), np.full((9, 9), 20, "f4")])
    data[0, 4, 4] = -9999.9
    stated = {"_FillValue": np.float32([-9999.9]), "missing_value": -9999.9, "units": np.bytes_("K")}
    with h5py.File(save(path := tmp_path / "a.h5", data, attributes=stated), "a") as file:
        for dimension, label in zip(file["raw"].dims, "cyx", strict=True):
            dimension.label = label
    zarr.create_group(tmp_path / "group.zarr")
    run(path, tmp_path / "group.zarr/out", tw.ops.uniform(size=3))
    result = xarray.open_zarr(tmp_path / "group.zarr", chunks=None, consolidated=False)["out"]
    assert (result.dims, result.attrs["units"]) == (("c", "y", "x"), "K")
    np.testing.assert_allclose(result, np.where(data < 0, np.nan, data), rtol=1e-6)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"scale_factor": 0.5, "add_offset": 3, "calibrated_nt": 22}, "as in HDF4"),
        ({"scale_factor": [1, 2]}, "not one number"),
        ({"add_offset": "3"}, "not one number"),
        ({"Add_Offset": 3}, "another rule"),
        ({"_Unsigned": 1}, "true or false"),
        ({"missing_value": [1, 0.5]}, "uint16 cannot hold"),
        ({"_FillValue": -1}, "cannot hold"),
        ({"_FillValue": "none"}, "cannot hold"),
    ],
)
def test_values_whose_meaning_is_in_doubt_are_refused(stated, message, tmp_path):
    with pytest.raises(tw.RefusedError, match=rf"a\.h5.* {message}"):
        source_at(save(tmp_path / "a.h5", noise(9), attributes=stated))


def test_packing_and_every_missing_value_are_passed_on(tmp_path, output):
    scaling = {"scale_factor": np.float32([0.5]), "add_offset": np.float32(3), "_Unsigned": np.bytes_("true")}
    missing = {"_FillValue": 255, "missing_value": [1, 2]}
    path = save(tmp_path / "a.h5", data := noise(90, "i1"), attributes=scaling | missing)
    assert read_metadata(source_at(path)).attributes == {
        "scale_factor": 0.5,
        "add_offset": 3,
        "tilewright:unpacked_dtype": "float32",
        "_Unsigned": "true",
        "_FillValue": -1,
        "missing_value": [1, 2],
    }
    run(path, output, tw.ops.copy)
    assert_same(read(output), data)
    assert zarr.open_array(output).attrs["scale_factor"] == 0.5


def test_nan_may_be_the_missing_value(tmp_path, output):
    data = np.float32([10, 10, np.nan, 10, 10])
    run(save(tmp_path / "a.h5", data, attributes={"missing_value": np.nan}), output, tw.ops.uniform(size=3))
    np.testing.assert_allclose(read(output), data, rtol=1e-6)


def test_a_large_chunk_with_no_filter_is_read_in_parts(tmp_path, output):
    path = save(tmp_path / "a.h5", data := noise((1100, 1000), "f4"), chunks=(1100, 1000))
    run(path, output, tw.ops.copy, chunks=(550, 500))
    assert read_metadata(source_at(path)).layout.chunk_bytes <= array_file.CHUNK_BYTES
    assert_same(read(output), data)


def test_what_lies_in_other_files_or_is_no_number_is_refused(tmp_path):
    other = save(tmp_path / "other.h5", noise(9), "group/raw")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["link"] = h5py.ExternalLink("other.h5", "/group")
        file["soft"] = h5py.SoftLink("/link/raw")
        file.create_dataset("external", data=noise(9), external=str(tmp_path / "bytes"))
        layout = h5py.VirtualLayout((9,), "u2")
        layout[:] = h5py.VirtualSource(other, "group/raw", (9,))
        file.create_virtual_dataset("virtual", layout)
        file["text"] = "words"
        file["table"] = np.zeros(3, "i4,f4")
        file["null"] = h5py.Empty("f4")
        file.create_dataset("filter", (9,), "u1", compression=40000, allow_unknown_filter=True)
    for inner, message in {
        "link/raw": f"Give {other}/group/raw itself",
        "soft": f"Give {other}/group/raw itself",
        "external": "external storage",
        "virtual": "virtual dataset",
        "text": "holds object",
        "table": "cannot be processed",
        "null": "no shape",
        "filter": "filter 40000",
    }.items():
        with pytest.raises(tw.RefusedError, match=rf"a\.h5/{inner} .*{message}"):
            source_at(path / inner)
    with h5py.File(save(path := tmp_path / "b.h5", noise(9)), "a") as file:
        file["link"] = h5py.ExternalLink("other.h5", "/group/raw")
    with pytest.raises(tw.RefusedError, match="It has link, raw"):
        source_at(path)


def test_a_job_resumes_and_notices_an_edit(tmp_path, output):
    save(path := tmp_path / "a.h5", data := noise((256, 256)), chunks=(64, 128))
    half_done(path, output, tw.ops.copy)
    assert [run(path, output, tw.ops.copy).objects.computed for _ in range(2)] == [4, 0]
    with h5py.File(path, "a") as file:
        file["raw"][70, 3] = data[70, 3] = 5
    assert run(path, output, tw.ops.copy).objects.computed == 1
    assert_same(read(output), data)


def test_a_file_that_is_being_written_is_not_read(tmp_path):
    path = save(tmp_path / "a.h5", noise(9))
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'a', locking=True); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(tw.RefusedError, match=r"a\.h5.*open for writing"):
            source_at(path)


def test_globs_measure_and_stats(tmp_path):
    for seed, name in enumerate("ab"):
        save(tmp_path / f"{name}.h5", noise((90, 100), "u1", seed) % 4, "labels")
        save(tmp_path / f"{name}.h5", noise((90, 100), seed=seed), "image/raw")
    run(tmp_path / "*.h5/image/raw", tmp_path / "out/{name}.zarr", tw.ops.copy)
    for seed, name in enumerate("ab"):
        assert_same(read(tmp_path / f"out/{name}/image/raw.zarr"), noise((90, 100), seed=seed))
    (statistics,) = tw.stats(tmp_path / "a.h5/image/raw", inline=True).statistics
    assert statistics["mean"] == pytest.approx(noise((90, 100)).mean())
    tw.measure(tmp_path / "a.h5/labels", to=tmp_path / "table.csv", inline=True)
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [int(row["size"]) for row in rows] == np.bincount(noise(9000, "u1") % 4)[1:].tolist()


def test_overwrite_never_deletes_the_file(tmp_path, output):
    assert_overwrite_spares(save(tmp_path / "a.h5", noise(9, "u1")), "raw", output)


@pytest.mark.parametrize("kind", ["gzip", "checksum"])
def test_damage_is_named(kind, tmp_path, output):
    save(path := tmp_path / "a.h5", noise((256, 256)) % 9 + 1, chunks=(64, 128), **FILTERS[kind])
    spoil_chunk(path, "raw")
    with pytest.raises(tw.FailedError, match=r"a\.h5/raw is corrupt within \[192:256, ?128:256\]"):
        run(path / "raw", output, tw.ops.copy)
    content = path.read_bytes()
    for length in (len(content) - 1, len(content) // 2, 20, 0):
        path.write_bytes(content[:length])
        with pytest.raises(tw.RefusedError, match=r"a\.h5, which may be cut short"):
            source_at(path)


def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    path = save(tmp_path / "a.h5", noise(9))
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(tw.RefusedError, match=r"needs hdf5plugin.*\[hdf5\]"):
        source_at(path)


def set_texts(group, **texts):
    """Stores attributes as Imaris does: as arrays of C strings of one byte."""
    for name, text in texts.items():
        data = np.frombuffer(str(text).encode("latin-1"), "S1")
        group.attrs.pop(name, None)
        attribute = h5py.h5a.create(group.id, name.encode(), h5py.h5t.C_S1, h5py.h5s.create_simple(data.shape))
        attribute.write(data, h5py.h5t.C_S1)


def save_imaris(path, data, ending="", seconds=range(0, 60, 2), unit="um", **options):
    """Stores an image in the layout of Bitplane's ImarisWriter, with two resolutions and padding that is not 0."""
    with h5py.File(path, "a") as file:
        set_texts(file, ImarisDataSet="ImarisDataSet", ImarisVersion="5.5.0")
        for level, time, channel in np.ndindex(2, *data.shape[:2]):
            volume = data[time, channel, :, :: level + 1, :: level + 1]
            group = file.create_group(f"DataSet{ending}/ResolutionLevel {level}/TimePoint {time}/Channel {channel}")
            set_texts(group, **{f"ImageSize{axis}": length for axis, length in zip("ZYX", volume.shape, strict=True)})
            padded = np.pad(volume, [(0, -length % 16) for length in volume.shape], constant_values=99)
            group.create_dataset("Data", data=padded, chunks=(4, 16, 16), **options)
        z, y, x = data.shape[2:]
        extent = {
            "ExtMin0": -5,
            "ExtMax0": x / 4 - 5,
            "ExtMin1": 0,
            "ExtMax1": y / 2,
            "ExtMin2": 1,
            "ExtMax2": 3 * z + 1,
        }
        set_texts(file.create_group(f"DataSetInfo{ending}/Image"), X=x, Y=y, Z=z, Unit=unit, **extent)
        times = {f"TimePoint{time + 1}": f"2021-03-04 05:06:{seconds[time]:02}.250" for time in range(len(data))}
        set_texts(file.create_group(f"DataSetInfo{ending}/TimeInfo"), FileTimePoints=len(data), **times)
    return path


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((2, 3, 5, 40, 50), "u2", "gzip"),
        ((12, 1, 1, 20, 17), "u1", "lz4"),
        ((1, 11, 3, 16, 16), "f4", "none"),
        ((1, 1, 17, 33, 9), ">u4", "gzip"),
    ],
)
def test_imaris_is_one_cropped_array(shape, dtype, kind, tmp_path, output):
    data = noise(shape, np.dtype(dtype).newbyteorder("="))
    run(save_imaris(tmp_path / "a.ims", data.astype(dtype), **FILTERS[kind]), output, tw.ops.maximum(size=3))
    assert_same(read(output), scipy.ndimage.maximum_filter(data, (1, 1, 3, 3, 3)))
    assert zarr.open_array(output).metadata.dimension_names == tuple("tczyx")


@pytest.mark.parametrize(
    ("stated", "sizes", "units"),
    [
        ({}, [2, 3, 0.5, 0.25], ["s", "µm", "µm", "µm"]),
        ({"unit": "µm", "seconds": [0, 1, 9]}, [3, 0.5, 0.25], ["µm"] * 3),
        ({"unit": "nm", "seconds": [0, 0, 0]}, [3, 0.5, 0.25], ["nm"] * 3),
        ({"unit": "unknown", "seconds": [0, 0, 0]}, [], []),
    ],
)
def test_imaris_keeps_its_pixel_size(stated, sizes, units, tmp_path, output):
    run(save_imaris(tmp_path / "a.ims", noise((3, 1, 2, 9, 7)), **stated), output, tw.ops.copy)
    for name, values in (("pixel_size", sizes), ("pixel_size_units", units)):
        assert zarr.open_array(output).attrs.get(name, {}) == dict(zip("xyzt", values[::-1], strict=False))


def test_imaris_becomes_an_ome_zarr_image(tmp_path, output):
    run(save_imaris(tmp_path / "a.ims", noise((2, 2, 4, 20, 20))), output, tw.ops.copy, pyramid=1)
    (multiscale,) = zarr.open_group(output).attrs["ome"]["multiscales"]
    assert multiscale["datasets"][0]["coordinateTransformations"][0]["scale"] == [2, 1, 3, 0.5, 0.25]
    assert [axis.get("unit") for axis in multiscale["axes"]] == ["second", None, *["micrometer"] * 3]


def test_one_of_several_imaris_images_is_chosen_by_number(tmp_path, output):
    save_imaris(path := tmp_path / "a.ims", noise((1, 1, 2, 3, 4)))
    save_imaris(path, data := noise((1, 2, 3, 4, 5), seed=1), ending="1")
    with pytest.raises(tw.RefusedError, match=r"a\.ims/0\. It has 2"):
        source_at(path)
    run(path / "1", output, tw.ops.copy)
    assert_same(read(output), data)


def link_out(level):
    del level["TimePoint 1/Channel 1/Data"]
    level["TimePoint 1/Channel 1/Data"] = h5py.ExternalLink("other.ims", "/Data")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda level: level.pop("TimePoint 1"), "TimePoint 1 is missing"),
        (lambda level: level.pop("TimePoint 2"), "TimePoint 2 is missing"),
        (lambda level: level.pop("TimePoint 0/Channel 1"), "TimePoint 0/Channel 1/Data is missing"),
        (lambda level: set_texts(level["TimePoint 1/Channel 0"], ImageSizeX=8), "is 2,9,8 uint16, but the first is"),
        (lambda level: set_texts(level["TimePoint 0/Channel 0"], ImageSizeX=17), "holds 16,16,16 of an image of"),
        (lambda level: set_texts(level["TimePoint 0/Channel 0"], ImageSizeX="?"), "does not state the size"),
        (lambda level: level.file.pop("DataSet"), "has no Imaris image"),
        (link_out, "a link to another file"),
    ],
)
def test_an_imaris_file_that_is_not_whole_is_refused(damage, message, tmp_path):
    with h5py.File(path := save_imaris(tmp_path / "a.ims", noise((3, 2, 2, 9, 7))), "a") as file:
        damage(file["DataSet/ResolutionLevel 0"])
    with pytest.raises(tw.RefusedError, match=rf"a\.ims.*{message}"):
        source_at(path)


def test_a_damaged_imaris_file_is_named(tmp_path, output):
    path = save_imaris(tmp_path / "a.ims", noise((1, 2, 16, 32, 32)) % 9, **FILTERS["gzip"])
    spoil_chunk(path, "DataSet/ResolutionLevel 0/TimePoint 0/Channel 1/Data")
    with pytest.raises(tw.FailedError, match=r"a\.ims is corrupt within \[0:1, ?1:2"):
        run(path, output, tw.ops.copy)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(tw.RefusedError, match=r"a\.ims, which may be cut short"):
        source_at(path)


@pytest.mark.parametrize(("stated", "names"), [("GFP", ["GFP", ""]), ("(name not specified)", None)])
def test_imaris_keeps_the_names_of_its_channels(stated, names, tmp_path, output):
    with h5py.File(path := save_imaris(tmp_path / "a.ims", noise((3, 2, 2, 9, 7))), "a") as file:
        file.require_group("DataSetInfo/Channel 0").attrs["Name"] = np.frombuffer(stated.encode(), "S1")
    run(path, output, tw.ops.copy)
    assert zarr.open_array(output).attrs.get("channel_names") == names


def test_the_axes_of_ilastik_and_the_sizes_of_fiji(tmp_path):
    data, path = noise((4, 6, 8, 2)), tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["classes"], file["raw"] = data, data[..., 0]
        file["classes"].attrs["axistags"] = json.dumps({"axes": [{"key": key, "resolution": 0} for key in "zyxc"]})
        file["raw"].attrs["element_size_um"] = np.array([2, 0.1, 0.3], "float32")
    run(path / "classes", image := tmp_path / "classes.ome.zarr", tw.ops.maximum(size=3))
    assert_same(read(image / "0"), scipy.ndimage.maximum_filter(data, (3, 3, 3, 1)).transpose(3, 0, 1, 2))
    run(path / "raw", plain := tmp_path / "raw.zarr", tw.ops.copy)
    assert zarr.open_array(plain).attrs["pixel_size"] == {"z": 2, "y": 0.1, "x": 0.3}
