"""NetCDF files as sources, against xarray."""

import csv
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.ndimage
import xarray
import zarr
from support import assert_same, half_done, noise, read, run
from support.containers import assert_overwrite_spares

import tilewright as tw
from tilewright.storage.arrays.documents import group_attributes
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.formats import array_file
from tilewright.storage.locations import source_at

h5py = pytest.importorskip("h5py")
h5netcdf = pytest.importorskip("h5netcdf")
netcdf4 = pytest.importorskip("netCDF4")

pytestmark = [
    pytest.mark.filterwarnings("ignore::xarray.SerializationWarning"),
    pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning"),
]
WRITERS = [
    ("netcdf4", "NETCDF4"),
    ("h5netcdf", "NETCDF4"),
    ("netcdf4", "NETCDF4_CLASSIC"),
    ("netcdf4", "NETCDF3_CLASSIC"),
    ("scipy", "NETCDF3_64BIT"),
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that small files have many chunks, ragged ones too."""
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 16 << 10)


def opened(output, **options):
    """A result as xarray reads it, without Tilewright's own attributes."""
    result = xarray.open_zarr(output, chunks=None, **options).load()
    for node in (result, *result.variables.values()):
        node.attrs = {key: value for key, value in node.attrs.items() if not key.startswith("tilewright")}
    return result


def assert_copied(path, name, output, **options):
    """Copies a variable, and compares it and all that came with it with what xarray reads from the file."""
    run(path / name, output, tw.ops.copy, overwrite=True, **options)
    result, expected = opened(output), xarray.load_dataset(path, engine="netcdf4")
    xarray.testing.assert_identical(result[[name]], expected[[name]])
    for other in result.variables:
        xarray.testing.assert_identical(result[other].variable, expected[other].variable)
    return result


def random_dataset(seed, is_hdf5):
    """A dataset with the variable `v`, every kind of coordinate, and a random encoding."""
    random = np.random.default_rng(seed)
    shape = (3, 2, *map(int, random.integers(30, 60, 2)))
    calendar = ["standard", "noleap", "360_day"][seed % 3]
    days = np.arange(3) * 30.5
    dataset = xarray.Dataset(
        {
            "v": (("time", "site", "y", "x"), random.uniform(270, 300, shape), {"grid_mapping": "crs", "units": "°C"}),
            "other": (("y", "x"), noise(shape[2:], "i2"), {"coordinates": "height lon"}),
            "time_bounds": (("time", "ends"), np.stack([days, days + 1], axis=1)),
            "crs": ((), [np.int32(0), b""][seed % 2], {"grid_mapping_name": "mercator", "parallels": [1.5, 2.5]}),
            "height": ((), 2.0),
            "lon": (("y", "x"), random.uniform(0, 9, shape[2:]).astype("f4")),
        },
        {
            "time": ("time", days, {"units": "days since 2001-01-01", "calendar": calendar, "bounds": "time_bounds"}),
            "site": ["Zürich", "Rio"],
            "code": ("site", np.array([b"a", b"bcd"])),
            "run": "control",
            "y": np.arange(shape[2], dtype="f4")[::-1],
            "is_land": ("x", random.random(shape[3]) < 0.5),
        },
        {"title": "Température", "mode": "a", "levels": np.int16([1, 2]), "step": np.float32(0.1), "empty": ""},
    )
    encodings = [
        {"dtype": "f4"},
        {"dtype": "f8", "_FillValue": -9999.0},
        {"dtype": "f4", "_FillValue": None, "missing_value": np.float32(1e20)},
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767},
        {"dtype": "i1", "_Unsigned": "true", "add_offset": 100.0, "_FillValue": -1},
        {"dtype": "i4", "_FillValue": 0},
    ]
    dataset.v.data[random.random(shape) < 0.1] = np.nan
    dataset.v.encoding = encodings[seed % len(encodings)]
    if is_hdf5 and random.random() < 0.7:
        chunks = tuple(int(random.integers(1, length + 1)) for length in shape)
        dataset.v.encoding |= {"chunksizes": chunks, "zlib": random.random() < 0.7, "fletcher32": seed % 3 == 0}
    if is_hdf5 and seed % 4 < 2:
        dataset.site.encoding["dtype"] = "S1"
    dataset.encoding["unlimited_dims"] = ["time"] if random.random() < 0.6 else []
    return dataset


def save(path, data=None, **options):
    """Saves `v`, with a coordinate along each axis."""
    data = noise((20, 30)) if data is None else data
    coordinates = {name: np.arange(length) + 0.5 for name, length in zip("yx", data.shape, strict=True)}
    xarray.Dataset({"v": (("y", "x"), data)}, coordinates).to_netcdf(path, **{"engine": "netcdf4"} | options)
    return path


@pytest.mark.parametrize("seed", range(20))
def test_a_copy_is_what_xarray_reads(seed, tmp_path, output):
    engine, kind = WRITERS[seed % len(WRITERS)]
    dataset = random_dataset(seed, kind.startswith("NETCDF4"))
    if engine == "scipy":
        del dataset.attrs["mode"]  # SciPy cannot write it.
        dataset.encoding = {}  # Nor scalars beside records.
    dataset.to_netcdf(path := tmp_path / "a.nc", engine=engine, format=kind)
    result = assert_copied(path, "v", output, zarr_format=2 + seed // 10)
    assert {"time_bounds", "crs", "height", "lon", "code", "run", "is_land"} <= set(result.variables)
    assert "other" not in result


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_what_only_the_netcdf_library_writes(zarr_format, tmp_path, output):
    with netcdf4.Dataset(path := tmp_path / "a.nc", "w") as file:
        for name, length in {"time": None, "run": None, "x": 700, "letters": 4}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", ("time",))[:7] = np.arange(7)
        file.createVariable("run", str, ("run",))[0] = "first"
        file.createVariable("x", "f4", ("time",))[:2] = 1  # Named like a dimension that is not its own.
        file.createVariable("name", "S1", ("time", "letters"))[0] = np.frombuffer(b"ab\0\0", "S1")
        file.createVariable("long", "u1", ("run", "x"))[:3] = 1
        file.createVariable("short", "f4", ("time", "x"))[:2] = noise((2, 700), "f4")
        file["short"].coordinates = "name"
        file.createVariable("big", ">i2", ("time", "x"), endian="big", fill_value=-5)[:3] = noise((3, 700), "i2")
        file.createVariable("sparse", "i8", ("time", "x"), chunksizes=(2, 100))[6, 650:] = 4
        file.createVariable("never", "f8", ("x",), fill_value=1e36).missing_value = [1.0, 2.0]
        file.createVariable("rounded", "f4", ("x",), least_significant_digit=1)[:] = noise(700, "f4")
        clouds = file.createEnumType("u1", "clouds", {"clear": 0, "rain": 1})
        file.createVariable("kind", clouds, ("x",), fill_value=0)[:] = noise(700, "u1") % 2
    for name in ("long", "short", "big", "sparse", "never", "rounded", "kind"):
        assert_copied(path, name, output, zarr_format=zarr_format)


@pytest.mark.parametrize(("engine", "kind"), WRITERS[::3])
def test_a_whole_file_is_a_source(engine, kind, tmp_path, output):
    random_dataset(1, kind.startswith("NETCDF4")).to_netcdf(path := tmp_path / "a.nc", engine=engine, format=kind)
    run(path, output, tw.ops.copy)
    xarray.testing.assert_identical(opened(output), xarray.load_dataset(path))


def test_a_variable_may_be_short_along_two_dimensions(tmp_path, output):
    """NetCDF's own library garbles such a variable, so the expected values are stated."""
    with netcdf4.Dataset(path := tmp_path / "a.nc", "w") as file:
        for name in "yx":
            file.createDimension(name, None)
            file.createVariable(name, "i4", (name,))[:] = np.arange(150)
        file.createVariable("v", "u2", ("y", "x"), fill_value=9, chunksizes=(8, 8))[:20, :30] = noise((20, 30))
    run(path / "v", output, tw.ops.copy)
    assert_same(read(output / "v"), np.pad(noise((20, 30)), [(0, 130), (0, 120)], constant_values=9))


@pytest.mark.parametrize("dtype", [str, "S1"])
def test_text_may_take_several_chunks(dtype, tmp_path, output):
    dataset = xarray.Dataset({"v": ("site", noise(5001))}, {"site": [f"é{number}" for number in range(5001)]})
    dataset.to_netcdf(path := tmp_path / "a.nc", engine="netcdf4", encoding={"site": {"dtype": dtype}})
    assert len(list(source_at(path / "site").walk("c", 1))) > 1
    assert_copied(path, "v", output)


@pytest.mark.parametrize("others", [0, 1, 2])
def test_classic_records_are_padded_only_if_they_hold_several_variables(others, tmp_path, output):
    with netcdf4.Dataset(path := tmp_path / "a.nc", "w", format="NETCDF3_64BIT_OFFSET") as file:
        for name, length in {"time": None, "y": 131, "é": 133}.items():
            file.createDimension(name, length)
        for number in range(others):
            file.createVariable(["time", "flag"][number], ["i2", "i1"][number], ("time",))[:] = np.arange(5)
        file.createVariable("v", "i1", ("time", "y", "é"))[:] = noise((5, 131, 133), "i1")
    assert_copied(path, "v", output)


def test_a_coordinate_that_is_packed_to_float32_stays_aligned(tmp_path, output):
    with netcdf4.Dataset(path := save(tmp_path / "a.nc"), "a") as file:
        file["v"].coordinates = "angle"
        angle = file.createVariable("angle", "i2", ("x",), fill_value=-1)
        angle[:] = np.arange(30) - 9
        angle.setncatts({"scale_factor": np.float32(5.6e-5), "add_offset": np.float32(-0.151844), "_Unsigned": "true"})
    assert assert_copied(path, "v", output).angle.dtype == "f4"


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f8"])
def test_the_unpacked_type_is_stated_where_xarray_has_float32(dtype, tmp_path):
    single, double = np.float32(0.5), np.float64(0.5)
    pairs = [(single, single), (single, None), (None, single), (single, double), (double, double)]
    with netcdf4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 2)
        for number, pair in enumerate(pairs):
            stated = zip(("scale_factor", "add_offset"), pair, strict=True)
            file.createVariable(f"v{number}", dtype, ("x",)).setncatts({key: item for key, item in stated if item})
    for name, variable in xarray.load_dataset(path).items():
        attributes = read_metadata(source_at(path / name)).attributes
        assert attributes.get("tilewright:unpacked_dtype", "float64") == variable.dtype.name
        assert attributes.get("scale_factor") == variable.encoding.get("scale_factor")


def test_a_variable_in_a_group_has_the_coordinates_of_other_groups(tmp_path, output):
    with netcdf4.Dataset(path := save(tmp_path / "a.nc"), "a") as file:
        file.createDimension("ends", 2)
        file.createVariable("y_bounds", "f4", ("y", "ends"))[:] = noise((20, 2), "f4")
        file["y"].bounds = "y_bounds"
        file.createVariable("crs", "i4").code = 4326
        file.createVariable("navigation/lat", "f4", ("y", "x"))[:] = latitude = noise((20, 30), "f4")
        file.createVariable("a/b/w", "u2", ("y", "x"))[:] = noise((20, 30))
        file.createVariable("a/b/z", "u2", ("y", "x"))[:] = noise((20, 30))
        file["a/b/z"].setncatts({"coordinates": "../../navigation/lat", "grid_mapping": "/crs: x y"})
        file.createGroup("own").createDimension("x", 30)
        file.createVariable("own/w", "u2", ("y", "x"))[:] = 1
    run(path / "a/b/w", output, tw.ops.copy)
    with xarray.open_datatree(path) as tree:
        xarray.testing.assert_identical(opened(output).w.drop_vars("lat"), tree["a/b"].to_dataset().w)
    run(path / "a/b/z", output, tw.ops.copy, overwrite=True)
    result = opened(output, decode_coords="all")
    assert set(result.coords) == {"y", "x", "y_bounds", "lat", "crs"}
    assert_same(result.lat.values, latitude)
    run(path / "own/w", output, tw.ops.copy, overwrite=True)
    assert set(opened(output).coords) == {"y"}  # The root's x is another dimension.


def test_the_file_is_a_group(tmp_path):
    with netcdf4.Dataset(path := save(tmp_path / "a.nc"), "a") as file:
        file.title = "Sea"
        file.createVariable("inner/w", "u2", ("x",))
    store = source_at(path)
    assert group_attributes(store) == {"title": "Sea"}
    assert store.names() == ["inner", "v", "x", "y", "zarr.json"]
    assert store.names("inner") == ["w", "x", "zarr.json"]
    assert store.child("inner/w") == source_at(path / "inner/w")
    assert store.child("v").split() == (store, "v")
    assert store.get("x/c/0") == (np.arange(30) + 0.5).tobytes()
    assert not store.child("absent").exists()
    with pytest.raises(tw.RefusedError, match=r"a\.nc has no variable inner/u/t\. Choose from inner/w, inner/x\."):
        source_at(path / "inner/u/t")


@pytest.mark.parametrize("name", ["a.h5", "a.NC4", "plain"])
@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_is_recognised_by_its_content(name, kind, tmp_path, output):
    path = save(tmp_path / name, noise((20, 30), "i2"), format=kind)
    if kind == "NETCDF4":
        with h5py.File(path, "a") as file:
            del file.attrs["_NCProperties"]  # As before NetCDF 4.4.1.
    assert "x" in assert_copied(path, "v", output).coords


def test_plain_hdf5_that_is_named_nc_has_the_dimensions_that_xarray_gives_it(tmp_path, output):
    with h5py.File(path := tmp_path / "a.nc", "w") as file:
        file["v"] = noise((5, 5, 6))
    assert_copied(path, "v", output)


@pytest.mark.parametrize("layout", ["contiguous", "one chunk", "short", "classic"])
def test_a_large_variable_is_read_a_piece_at_a_time(layout, tmp_path):
    data = noise((2000, 1500), "i2")
    kind = "NETCDF3_CLASSIC" if layout == "classic" else "NETCDF4"
    with netcdf4.Dataset(path := tmp_path / "a.nc", "w", format=kind) as file:
        file.createDimension("y", None if layout == "short" else 2000)
        file.createDimension("x", 1500)
        file.createVariable("v", "i2", ("y", "x"), chunksizes=data.shape if layout == "one chunk" else None)[:] = data
        if layout == "short":
            file.createVariable("y", "i4", ("y",))[:] = np.arange(2100)
    store = source_at(path / "v")
    last = max(key for key, _ in store.walk("c", 2))
    tracemalloc.start()
    try:
        assert len(store.get(last)) <= array_file.CHUNK_BYTES
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 10
    finally:
        tracemalloc.stop()


def test_a_job_resumes_and_notices_edits_of_values_and_coordinates(tmp_path, output):
    path = save(tmp_path / "a.nc", noise((256, 256)), encoding={"v": {"chunksizes": (64, 128)}})
    zarr.create_group(group := tmp_path / "group.zarr")
    half_done(path / "v", group / "v", tw.ops.copy)
    assert [run(path / "v", group / "v", tw.ops.copy).objects.computed for _ in range(2)] == [4, 0]
    run(path / "v", output, tw.ops.copy)
    with netcdf4.Dataset(path, "a") as file:
        file["v"][70, 3] = 5
        file["x"][0] = -8
    assert run(path / "v", output, tw.ops.copy).objects.computed == 1
    xarray.testing.assert_identical(opened(output), xarray.load_dataset(path))


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("unlimited", [[], ["y"]])
def test_a_file_that_is_cut_short_is_refused(kind, unlimited, tmp_path):
    content = save(path := tmp_path / "a.nc", noise((20, 30), "f4"), format=kind, unlimited_dims=unlimited).read_bytes()
    for length in (len(content) - 1, len(content) // 2, *range(0, 200, 13)):
        path.write_bytes(content[:length])
        with pytest.raises(tw.RefusedError, match=r"a\.nc, which may be cut short"):
            source_at(path / "v")


def test_a_classic_file_whose_variables_overlap_is_refused(tmp_path):
    with netcdf4.Dataset(path := tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", None)
        file.createVariable("scalar", "i4")[...] = 1
        file.createVariable("v", "i4", ("time",))[:] = [2, 3]
    content = path.read_bytes()
    offset, within_records = ((len(content) - back).to_bytes(4) for back in (12, 4))
    path.write_bytes(content.replace(offset, within_records))
    with pytest.raises(tw.RefusedError, match=r"a\.nc.* scalar overlap"):
        source_at(path / "v")


@pytest.mark.parametrize("name", ["v", "x"])
def test_a_damaged_chunk_is_named(name, tmp_path, output):
    path = save(tmp_path / "a.nc", encoding={name: {"zlib": True}})
    with h5py.File(path) as file:
        chunk = file[name].id.get_chunk_info(0)
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(b"\xff" * 8)
    with pytest.raises(tw.TilewrightError, match=rf"a\.nc/{name} is corrupt"):
        run(path / "v", output, tw.ops.copy)


def test_what_would_be_read_wrongly_is_refused(tmp_path, output):
    with netcdf4.Dataset(path := save(tmp_path / "a.nc"), "a") as file:
        file.createVariable("modis", "i2", ("x",)).setncatts({"scale_factor": 2, "add_offset": 5, "calibrated_nt": 22})
        file.createVariable("scales", "i2", ("x",)).scale_factor = [1.0, 2.0]
        file.createVariable("spelt", "i2", ("x",)).setncattr("missing_value", "-999")
        file.createVariable("ragged", file.createVLType("i4", "list"), ("x",))
        file.createVariable("words", str, ("x",))
        group = file.createGroup("inner")
        group.createDimension("x", 40)
        group.createVariable("shadowed", "i2", (file.dimensions["x"],))
    for name, message in {
        "modis": "as in HDF4",
        "scales": "not one number",
        "spelt": "as text",
        "ragged": "cannot be processed",
        "words": "only numbers",
        "inner/shadowed": "a name of its own",
    }.items():
        with pytest.raises(tw.RefusedError, match=rf"a\.nc/{name}\b.* {message}"):
            run(path / name, output, tw.ops.copy)
    run(path / "v", output, tw.ops.copy)
    netcdf4.Dataset(path := tmp_path / "b.nc", "w", format="NETCDF3_64BIT_DATA").close()
    with pytest.raises(tw.RefusedError, match=r"b\.nc has the CDF-5 format.*nccopy -k nc4"):
        source_at(path)


def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    path = save(tmp_path / "a.nc")
    monkeypatch.setitem(sys.modules, "h5netcdf", None)
    with pytest.raises(tw.RefusedError, match=r"needs h5netcdf.*\[netcdf\]"):
        source_at(path / "v")


def test_overwrite_never_deletes_the_file(tmp_path, output):
    assert_overwrite_spares(save(tmp_path / "a.nc", noise((9, 9), "u1")), "v", output)


def add(tile, other):
    return tile + other


def test_globs_inputs_stats_and_measure(tmp_path, output):
    first, second = (noise((90, 100), "u1", seed) % 4 for seed in range(2))
    save(tmp_path / "a.nc", first)
    save(tmp_path / "b.nc", second)
    run(tmp_path / "*.nc/v", tmp_path / "out/{name}.zarr", tw.ops.copy)
    for name in "ab":
        xarray.testing.assert_identical(
            opened(tmp_path / f"out/{name}/v.zarr"), xarray.load_dataset(tmp_path / f"{name}.nc")
        )
    run(tmp_path / "a.nc/v", output, tw.task(halo=0)(add), inputs={"other": tmp_path / "b.nc/v"})
    assert_same(read(output / "v"), first + second)
    (statistics,) = tw.stats(tmp_path / "a.nc/v", inline=True).statistics
    assert statistics["mean"] == pytest.approx(first.mean())
    tw.measure(tmp_path / "a.nc/v", to=tmp_path / "table.csv", inline=True)
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [int(row["size"]) for row in rows] == np.bincount(first.ravel())[1:].tolist()


def test_export_takes_the_grid_and_the_crs(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    with netcdf4.Dataset(path := save(tmp_path / "a.nc"), "a") as file:
        file["y"][:] = file["y"][::-1]
        file["v"].grid_mapping = "crs"
        file.createVariable("crs", "S1").crs_wkt = rasterio.CRS.from_epsg(32633).to_wkt()
    tw.export(path / "v", tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as exported:
        assert (exported.crs.to_epsg(), tuple(exported.bounds)) == (32633, (0, 0, 30, 20))
        assert_same(exported.read(1), noise((20, 30)))


@pytest.mark.ray
def test_ray_workers_read_netcdf(tmp_path, output):
    path = save(tmp_path / "a.nc", data := noise((90, 100)), encoding={"v": {"zlib": True, "chunksizes": (32, 32)}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(array_file, "CHUNK_BYTES", 4 << 20)  # As the workers have it.
        tw.run(path / "v", output, tw.ops.maximum(size=3), workers=1)
    assert_same(opened(output).v.values, scipy.ndimage.maximum_filter(data, 3))


def test_records_and_lists_are_left_out_of_a_whole_file_by_name(tmp_path, output, said):
    with netcdf4.Dataset(path := save(tmp_path / "a.nc"), "a") as file:
        file.createVariable("other", "f4", file["v"].dimensions)[:] = 3
        file.createVariable("ragged", file.createVLType("i4", "list"), ("x",))
        file.createVariable("records", file.createCompoundType(np.dtype("f4,i4"), "pair"), ("x",))
    run(path, output, tw.ops.maximum(3))
    assert "Zarr has no type for records or lists: ragged, records." in "\n".join(said)
    assert (xarray.open_zarr(output, chunks=None)["other"] == 3).all()


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_job_outlives_a_record_that_is_appended_to_a_short_file(file_format, tmp_path, output):
    path, maps = tmp_path / "days.nc", noise((6, 20, 25), "i2")
    with netcdf4.Dataset(path, "w", format=file_format) as file:
        for name, length in {"time": None, "lat": 20, "lon": 25}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", ("time",))
        file.createVariable("sst", "i2", ("time", "lat", "lon"))
    for days in (1, 5, 6):
        with netcdf4.Dataset(path, "a") as file:
            file["time"][:days], file["sst"][:days] = np.arange(days), maps[:days]
        result = run(path / "sst", output, tw.ops.copy, chunks={"time": 1})
        run(path, tmp_path / "whole.zarr", tw.ops.copy)
        for each in (output, tmp_path / "whole.zarr"):
            xarray.testing.assert_identical(opened(each), xarray.load_dataset(path))
    assert result.objects.total == 6


def test_a_folder_of_files_is_refused_with_what_to_do(tmp_path, output):
    (folder := tmp_path / "days").mkdir()
    xarray.Dataset({"v": ("x", [1.0])}).to_netcdf(folder / "first.nc")
    with pytest.raises(tw.RefusedError, match=r"folder of NetCDF files.*days/\*\.nc"):
        run(folder, output, tw.ops.copy)
