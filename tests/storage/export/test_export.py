"""Exported files, as tifffile and GDAL read them."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import statistics
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray
import zarr
from support import DATA, DTYPES, assert_same, cli, half_done, needs_data, noise, run, snapshot, write
from support.commands import invoke, invoke_json
from support.groups import image, plate
from support.servers import Place, Website

import tilewright as tw
from tilewright.storage.arrays.source import Source
from tilewright.storage.export import cog, file_format, spool, writer
from tilewright.storage.export.destination import Destination
from tilewright.storage.locations import store_at

tifffile = pytest.importorskip("tifffile")
rasterio = pytest.importorskip("rasterio")
pytest.importorskip("imagecodecs")

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

TRANSFORM = rasterio.Affine(30, 0, 500_000, 0, -30, 4_000_000)
PLACED = {"proj:code": "EPSG:32618", "spatial:transform": list(TRANSFORM)[:6]}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_tiles(monkeypatch):
    """Gives small arrays many tiles, blocks and levels."""
    monkeypatch.setattr(spool, "TILE_SIDE", 16)
    monkeypatch.setattr(file_format, "TILE_SIDE", 16)
    monkeypatch.setattr(writer, "BLOCK_BYTES", 8192)


def ome_levels(path):
    """Each resolution, with the axes T, C, Z, Y and X."""
    with tifffile.TiffFile(path) as tiff:
        (series,) = tiff.series
        assert series.kind == "ome" and series.get_axes(False) == "TCZYXS"
        planes = series.get_shape(False)[:3]
        return [
            level.asarray().reshape(*planes, level.keyframe.imagelength, level.keyframe.imagewidth)
            for level in series.levels
        ]


def ome_pixels(path):
    return ElementTree.fromstring(tifffile.tiffcomment(path)).find("{*}Image/{*}Pixels")


def cog_levels(path):
    """Each resolution as GDAL reads it, of a file that has the layout of a COG."""
    with tifffile.TiffFile(path) as tiff:
        starts = [page.dataoffsets[0] for page in tiff.pages]
        assert max(page.offset for page in tiff.pages) < min(starts) and starts == sorted(starts, reverse=True)
    with rasterio.open(path) as raster:
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        levels = [raster.read()]
        for level in range(len(raster.overviews(1))):
            with rasterio.open(path, overview_level=level) as overview:
                levels.append(overview.read())
    return levels


def halved(values, reduce, nodata=None):
    """The next resolution, one pixel at a time."""
    result = np.empty((*values.shape[:-2], *((length + 1) // 2 for length in values.shape[-2:])), values.dtype)
    for *plane, y, x in np.ndindex(result.shape):
        box = values[(*plane, slice(2 * y, 2 * y + 2), slice(2 * x, 2 * x + 2))].ravel().tolist()
        valid = [value for value in box if value != nodata and value == value]
        result[(*plane, y, x)] = reduce(valid) if valid else nodata
    return result


def rounded_mean(values):
    return round(sum(values) / len(values))


def mode(values):
    return min(statistics.multimode(values))


def geotiff(path, data, **profile):
    bands, height, width = data.shape
    profile = {"crs": "EPSG:32618", "transform": TRANSFORM} | profile
    with rasterio.open(path, "w", "GTiff", width, height, bands, dtype=data.dtype, **profile) as raster:
        raster.write(data)


def during_export(monkeypatch, action):
    """Has something happen once, after the source has been read and before the file is named."""

    def write_and_act(self, folder, original=writer.Exporter.write):
        written = original(self, folder)
        action()
        return written

    monkeypatch.setattr(writer.Exporter, "write", write_and_act)


@pytest.mark.parametrize("seed", range(25))
def test_any_axes_chunks_and_region_give_omes_order_at_every_level(seed, small_tiles):
    random = np.random.default_rng(seed)
    names = [str(name) for name in random.permutation([*"yx", *random.choice(list("tcz"), seed % 4, replace=False)])]
    shape = [int(random.integers(1, 70 if name in "yx" else 4)) for name in names]
    chunks = tuple(int(random.integers(length // 4, length + 2)) + 1 for length in shape)
    shards = tuple(2 * length for length in chunks) if seed % 3 == 0 else None
    write("in.zarr", data := noise(shape, seed=seed), chunks, shards=shards, dimension_names=names)
    region = tuple(slice(random.integers(n // 2 + 1), n - random.integers((n + 1) // 2)) for n in shape)
    region = region if seed % 2 else (slice(None),)

    result = tw.export("in.zarr", "out.ome.tif", region=region)

    lacking = [name for name in "tcz" if name not in names]
    expected = xarray.DataArray(data[region], dims=names).expand_dims(lacking).transpose(*"tczyx").values
    levels = ome_levels("out.ome.tif")
    assert result.export["axes"] == dict(zip("tczyx", expected.shape, strict=True))
    assert len(levels) == result.export["levels"] and max(levels[-1].shape[-2:]) <= 16
    for level in levels:
        assert_same(level, expected)
        expected = halved(expected, rounded_mean)
    assert sorted(os.listdir()) == ["in.zarr", "out.ome.tif"]


@pytest.mark.parametrize("shape", [(1, 1), (3, 1, 40), (3, 40, 1), (2, 40, 3), (2, 3, 4, 20, 2)])
def test_thin_arrays_without_names(shape, small_tiles):
    np.save("in.npy", data := noise(shape))
    tw.export("in.npy", "out.tif")
    expected = data.reshape((1,) * (5 - data.ndim) + shape)
    levels = ome_levels("out.tif")
    assert (len(levels) > 1) == (max(shape[-2:]) > 16)
    for level in levels:
        assert_same(level, expected)
        expected = halved(expected, rounded_mean)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_keeps_its_values(dtype, small_tiles):
    narrower = {"int64": "int32", "uint64": "uint32"}.get(dtype, dtype)
    write("in.zarr", (data := noise((20, 33), narrower)).astype(dtype), 8)
    tw.export("in.zarr", "out.ome.tif")
    expected = data.astype({"bool": "uint8", "float16": "float32"}.get(dtype, narrower))
    assert_same(ome_levels("out.ome.tif")[0][0, 0, 0], expected)


def test_64_bit_integers_that_ome_cannot_hold_fail_and_fit_a_geotiff():
    write("in.zarr", data := noise((9, 9), "uint64"), 4)
    with pytest.raises(tw.FailedError, match="uint32 cannot hold"):
        tw.export("in.zarr", "out.tif")
    assert os.listdir() == ["in.zarr"]
    tw.export("in.zarr", "out.tif", format="cog")
    assert_same(cog_levels("out.tif")[0][0], data)


@pytest.mark.parametrize("inner", ["", "s0"])
def test_an_image_keeps_its_pixel_sizes_channels_and_place(inner, tmp_path):
    data = image(tmp_path / "in.zarr")
    group = zarr.open_group("in.zarr")
    group.attrs["omero"] = {"channels": [{"label": "DAPI", "color": "0000FF"}, {"label": "β <&>", "color": "FF0000"}]}
    tw.export(Path("in.zarr", inner), "out.ome.tif", region="1:2,2:,3:")
    assert_same(ome_levels("out.ome.tif")[0][0, :, 0], data[1:, 2:, 3:])
    pixels = ome_pixels("out.ome.tif")
    assert [pixels.get(f"PhysicalSize{name}") for name in ("X", "XUnit", "Y", "Z")] == ["0.5", "µm", "0.5", None]
    assert [(each.get("Name"), each.get("Color")) for each in pixels.findall("{*}Channel")] == [("β <&>", "-16776961")]
    assert [pixels.find("{*}Plane").get(f"Position{name}") for name in "XY"] == ["1.5", "1.0"]
    with tifffile.TiffFile("out.ome.tif") as tiff:
        assert 42113 not in tiff.pages[0].tags  # A fill value of 0 is a dark pixel.


@pytest.mark.parametrize("pyramid", [None, True])
def test_an_ome_tiff_through_a_job_keeps_its_calibration(pyramid):
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeZ": 300.0, "PhysicalSizeZUnit": "nm", "TimeIncrement": 2.0}
    tifffile.imwrite("in.ome.tif", data := noise((2, 5, 9, 9)), metadata={"axes": "TZYX", **sizes})
    run("in.ome.tif", "out.zarr", tw.ops.copy(), pyramid=pyramid)
    tw.export("out.zarr", "out.ome.tif")
    assert_same(ome_levels("out.ome.tif")[0][:, 0], data)
    pixels = ome_pixels("out.ome.tif")
    assert {name: pixels.get(name) for name in sizes} == {name: str(value) for name, value in sizes.items()}
    assert pixels.get("PhysicalSizeY") is None


def test_labels_are_never_averaged(small_tiles):
    write("mask.zarr", noise((40, 40), "bool"), 16)
    run("mask.zarr", "labels.zarr", tw.ops.label())
    assert tw.export("labels.zarr", "labels.ome.tif").export["method"] == "mode"
    expected = zarr.open_array("labels.zarr")[...]
    write("unmarked.zarr", expected, 16)
    tw.export("unmarked.zarr", "unmarked.tif", format="cog", pyramid_method="mode")
    for ome, overview in zip(ome_levels("labels.ome.tif"), cog_levels("unmarked.tif"), strict=True):
        assert_same(ome[0, 0, 0], expected)
        assert_same(overview[0], expected)
        expected = halved(expected, mode)


def test_nan_is_left_out_of_lower_resolutions_though_it_is_not_declared(small_tiles):
    data = np.where(noise((32, 32), "bool"), np.float32(np.nan), noise((32, 32), "uint8"))
    write("in.zarr", data, 8)
    tw.export("in.zarr", "out.ome.tif")
    np.testing.assert_allclose(ome_levels("out.ome.tif")[1][0, 0, 0], halved(data, statistics.mean, np.nan), 1e-6)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_geotiff_through_a_job_is_the_same_to_gdal(zarr_format, small_tiles):
    data = np.where(noise((2, 50, 70), "bool"), np.int16(-9999), noise((2, 50, 70), "uint8"))
    geotiff("in.tif", data, nodata=-9999)
    with rasterio.open("in.tif", "r+") as raster:
        raster.scales, raster.offsets, raster.units = (0.1, 0.1), (273.15, 273.15), ("K", "K")
    run("in.tif", "out.zarr", tw.ops.copy(), zarr_format=zarr_format)

    assert tw.export("out.zarr", "out.tif", region=":,3:44,10:").export["format"] == "cog"

    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as made:
        for name in ("crs", "nodata", "scales", "offsets", "units"):
            assert getattr(made, name) == getattr(source, name)
        assert made.transform == rasterio.Affine(30, 0, 500_000 + 10 * 30, 0, -30, 4_000_000 - 3 * 30)
    expected = data[:, 3:44, 10:]
    levels = cog_levels("out.tif")
    assert len(levels) == 3
    for level in levels:
        assert_same(level, expected)
        expected = halved(expected, rounded_mean, -9999)


def test_a_rotated_raster_with_tiles_of_the_real_size():
    rotated = rasterio.Affine(24, 18, 500_000, 18, -24, 4_000_000)
    geotiff("in.tif", data := noise((1, 700, 1100), "int8"), transform=rotated)
    tw.export("in.tif", "out.tif", region=np.s_[5:, 7:])
    levels = cog_levels("out.tif")
    assert [level.shape for level in levels] == [(1, 695, 1093), (1, 348, 547), (1, 174, 274)]
    assert_same(levels[0], data[:, 5:, 7:])
    with rasterio.open("out.tif") as made:
        assert made.transform == rasterio.Affine(
            24, 18, 500_000 + 7 * 24 + 5 * 18, 18, -24, 4_000_000 + 7 * 18 - 5 * 24
        )


def test_a_crs_without_a_code_is_kept_but_one_of_bare_parameters_is_refused_until_it_is_given():
    crs = "+proj=laea +lat_0=12 +lon_0=34 +datum=WGS84 +units=m"
    geotiff("in.tif", noise((1, 9, 9)), crs=crs)
    attributes = {"geotiff_keys": {"GTModelTypeGeoKey": 1}, "spatial:transform": list(TRANSFORM)[:6]}
    write("in.zarr", noise((9, 9)), 9, attributes=attributes)
    with pytest.raises(tw.RefusedError, match=r"would be lost.*--crs"):
        tw.export("in.zarr", "out.tif")
    with pytest.raises(tw.RefusedError, match="Cannot read --crs"):
        tw.export("in.tif", "out.tif", crs="somewhere")
    tw.export("in.tif", "kept.tif")
    tw.export("in.zarr", "given.tif", crs=crs)
    for name in ("kept.tif", "given.tif"):
        with rasterio.open("in.tif") as source, rasterio.open(name) as made:
            assert (made.crs, made.transform) == (source.crs, source.transform)


def test_projjson_is_read_and_a_crs_that_no_geotiff_can_state_is_refused():
    projjson = rasterio.crs.CRS.from_epsg(3857).to_dict(projjson=True)
    write("in.zarr", noise((4, 4)), 4, attributes={"proj:projjson": projjson})
    with pytest.raises(tw.RefusedError, match="cannot state the CRS"):
        tw.export("in.zarr", "out.tif", crs="+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +datum=WGS84")
    tw.export("in.zarr", "out.tif")
    with rasterio.open("out.tif") as made:
        assert made.crs.to_epsg() == 3857


def test_a_geotiffs_alpha_mask_band_and_scales_by_band_are_kept():
    geotiff("alpha.tif", data := noise((4, 9, 9), "uint8"), photometric="RGB", alpha="YES")
    tw.export("alpha.tif", "out.tif")
    with rasterio.open("out.tif") as made:
        assert_same(made.read_masks(1), data[3])
    for name in ("mask", "scale"):
        geotiff(f"{name}.tif", data[:2])
        with rasterio.open(f"{name}.tif", "r+") as raster:
            if name == "mask":
                raster.write_mask(data[3] > 99)
            else:
                raster.scales = (1, 2)
        tw.export(f"{name}.tif", f"made_{name}.tif")
    with rasterio.open("made_mask.tif") as masked, rasterio.open("made_scale.tif") as scaled:
        assert_same(masked.read_masks(1) > 0, data[3] > 99)
        assert_same(scaled.read(), data[:2] * np.array([1.0, 2.0])[:, None, None])


def test_a_variable_is_placed_by_its_coordinates_and_not_by_a_stale_transform():
    mapping = {"crs_wkt": rasterio.crs.CRS.from_epsg(4326).to_wkt(), "GeoTransform": "0 1 0 90 0 -1"}
    coordinates = {"lon": 10.25 + np.arange(6) / 2, "lat": 49.75 - np.arange(4) / 2, "band": ["red & <é>", "nir"]}
    values = (("lon", "lat", "band"), noise((6, 4, 2), "float32"), {"grid_mapping": "crs"})
    dataset = xarray.Dataset({"v": values}, coordinates | {"crs": ((), 0, mapping)})
    dataset.to_zarr("in.zarr", zarr_format=2)
    tw.export("in.zarr/v", "out.tif", region="2:,1:")
    with rasterio.open("out.tif") as made:
        assert_same(made.read(), np.ascontiguousarray(dataset.v.values[2:, 1:].T))
        assert (made.crs.to_epsg(), made.descriptions) == (4326, ("red & <é>", "nir"))
        assert made.transform == rasterio.Affine(0.5, 0, 11, 0, -0.5, 49.5)
    dataset.assign_coords(lat=[50, 49, 45, 44]).to_zarr("uneven.zarr", zarr_format=2)
    with pytest.raises(tw.RefusedError, match=r"coordinate lat .* pixel size"):
        tw.export("uneven.zarr/v", "uneven.tif")


@pytest.mark.filterwarnings("ignore:variable .* has multiple fill values")
@pytest.mark.parametrize(
    "attributes", [{"_FillValue": -1, "missing_value": [5, 7]}, {"_FillValue": -1, "_Unsigned": "true"}]
)
def test_gdal_masks_and_unpacks_as_xarray_does(attributes):
    data = np.arange(-128, 128, dtype="int8").reshape(16, 16)
    zarr.open_group("in.zarr")
    write("in.zarr/v", data, 8, dimension_names=("y", "x"), attributes=attributes | PLACED | {"scale_factor": 0.5})
    tw.export("in.zarr/v", "out.tif")
    with rasterio.open("out.tif") as made:
        physical = (made.read(1, masked=True) * made.scales[0]).filled(np.nan)
    np.testing.assert_array_equal(physical, xarray.open_zarr("in.zarr", consolidated=False, chunks=None).v)


@needs_data
@pytest.mark.parametrize(
    ("source", "epsg"), [("gdal/landsat_v2.zarr/landsat_v2", 32618), ("gdal/shade_v3.zarr/shade_v3", 3857)]
)
def test_gdals_own_stores(source, epsg):
    tw.export(DATA / source, "out.tif")
    data = zarr.open_array(DATA / source, mode="r")[...]
    assert_same(cog_levels("out.tif")[0].reshape(data.shape), data)
    x, y = (zarr.open_array((DATA / source).with_name(name), mode="r")[-1].item() for name in "XY")
    with rasterio.open("out.tif") as made:
        assert made.crs.to_epsg() == epsg
        assert made.xy(made.height - 1, made.width - 1) == pytest.approx((x, y), abs=1e-3)
        assert made.colorinterp[0].name == ("red" if made.count == 3 else "gray")


def test_an_image_in_a_bucket_on_a_website_or_in_a_zip(tmp_path, s3):
    data = image(tmp_path / "in.zarr")
    place = Place(f"{s3.bucket()}/in.zarr").upload(tmp_path / "in.zarr")
    with contextlib.closing(Website(tmp_path)) as site:
        for source in (str(place), f"{site.url}/in.zarr", shutil.make_archive("in", "zip", "in.zarr")):
            tw.export(source, "out.ome.tif", overwrite=True)
            assert_same(tifffile.imread("out.ome.tif"), data)
            assert ome_pixels("out.ome.tif").find("{*}Channel").get("Name") == "DAPI"


def test_a_folder_of_slices_gets_no_export_among_them():
    os.mkdir("slices")
    for z, plane in enumerate(data := noise((3, 9, 9))):
        tifffile.imwrite(f"slices/z{z}.tif", plane)
    with pytest.raises(tw.RefusedError, match="source"):
        tw.export("slices", "slices/z0.tif", overwrite=True)
    tw.export("slices", "out.tif")
    assert_same(tifffile.imread("out.tif"), data)


def test_refusals_write_nothing(tmp_path):
    write("in.zarr", noise((2, 2, 4, 4)), 4, dimension_names=("position", "z", "y", "x"))
    write("line.zarr", noise(4), 4)
    plate(tmp_path / "plate.zarr")
    for words, message in [
        ("in.zarr out.tif", "position and z of"),
        ("in.zarr out.tif --format cog", "GeoTIFF's bands"),
        ("in.zarr out.ome.tif --format cog", "named as an OME-TIFF"),
        ("in.zarr out.ome.tif --crs EPSG:4326", "--crs is for a GeoTIFF"),
        ("in.zarr out.png", "in .ome.tif or .tif"),
        ("in.zarr out.tif --format png", "--format cannot be"),
        ("in.zarr out.tif --region 5:6", "selects nothing"),
        ("in.zarr in.zarr/out.tif --region 0:1", "inside the source"),
        ("line.zarr out.tif", "fewer than two axes"),
        ("plate.zarr out.tif", "A/1/0, B/2/0"),
        ("absent.zarr out.tif", "absent.zarr"),
    ]:
        refusal = invoke_json("export", *words.split(), status=2)
        assert refusal["state"] == "refused" and message in refusal["error"]
    assert sorted(os.listdir()) == ["in.zarr", "line.zarr", "plate.zarr"]


def test_only_overwrite_replaces_a_file_and_never_the_source_or_its_origin(tmp_path):
    tifffile.imwrite("in.tif", data := noise((9, 9)))
    run("in.tif", "out.zarr", tw.ops.copy())
    os.symlink("in.tif", "link.tif")
    for name in ("old.tif", "old.tif.aux.xml"):
        Path(name).write_text("old")
    before = snapshot(tmp_path)
    with pytest.raises(tw.RefusedError, match="--overwrite"):
        tw.export("in.tif", "old.tif")
    for source, file in [("in.tif", "in.tif"), ("in.tif/0", "in.tif"), ("in.tif", "link.tif"), ("out.zarr", "in.tif")]:
        with pytest.raises(tw.RefusedError, match="source"):
            tw.export(source, file, overwrite=True)
    assert snapshot(tmp_path) == before
    tw.export("in.tif", "old.tif", overwrite=True)
    assert_same(tifffile.imread("old.tif"), data)
    assert not os.path.exists("old.tif.aux.xml")


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_meanwhile_is_kept(has_links, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no hard links")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    write("in.zarr", data := noise((9, 9)), 4)
    tw.export("in.zarr", "first.tif")
    assert_same(tifffile.imread("first.tif"), data)
    during_export(monkeypatch, lambda: Path("out.tif").write_text("theirs"))
    with pytest.raises(tw.FailedError, match="something else"):
        tw.export("in.zarr", "out.tif")
    assert Path("out.tif").read_text() == "theirs"


def test_an_unfinished_output_and_one_that_lacks_chunks_are_refused():
    data = noise((16, 16))
    data[8:, 8:] = 0
    write("in.zarr", noise((16, 16)), 8)
    half_done("in.zarr", "half.zarr", tw.ops.copy())
    with pytest.raises(tw.RefusedError, match="unfinished output"):
        tw.export("half.zarr", "out.tif")
    write("in.zarr", data, 8)
    run("in.zarr", "out.zarr", tw.ops.copy())
    assert tw.export("out.zarr", "sparse.tif").absent == 1
    assert_same(tifffile.imread("sparse.tif"), data)
    os.unlink("out.zarr/c/0/1")
    with pytest.raises(tw.RefusedError, match=r"lacks 1 chunk .*c/0/1"):
        tw.export("out.zarr", "out.tif")
    tw.export("out.zarr", "out.tif", region="8:")
    run("in.zarr", "part.zarr", tw.ops.copy(), region="0:8")
    assert tw.export("part.zarr", "part.tif").absent == 2


def test_a_corrupt_chunk_fails_by_name():
    write("in.zarr", noise((16, 16)), 8)
    Path("in.zarr/c/1/0").write_bytes(b"rubbish")
    assert "in.zarr/c/1/0 is corrupt" in invoke("export", "in.zarr", "out.tif", status=1).stderr
    assert os.listdir() == ["in.zarr"]


@pytest.mark.parametrize("region", [None, "0:8,0:8"])
@pytest.mark.parametrize("change", ["value", "removal", "attribute"])
def test_a_source_that_changes_fails_and_leaves_the_old_file(change, region, monkeypatch):
    array = write("in.zarr", noise((40, 40)), 8)
    Path("out.tif").write_text("old")
    actions = {
        "value": lambda: array.__setitem__((0, 0), 7),
        "removal": lambda: os.unlink("in.zarr/c/0/0"),
        "attribute": lambda: array.attrs.update(scale_factor=2),
    }
    during_export(monkeypatch, actions[change])
    with pytest.raises(tw.FailedError, match="changed during the export"):
        tw.export("in.zarr", "out.tif", region=region, overwrite=True)
    assert Path("out.tif").read_text() == "old" and len(os.listdir()) == 2


def test_a_source_that_is_away_for_a_moment_is_not_taken_for_fill(monkeypatch):
    def read_while_away(source, chunks, original=Source.read):
        os.rename("in.zarr", "away.zarr")
        try:
            return original(source, chunks)
        finally:
            os.rename("away.zarr", "in.zarr")

    write("in.zarr", noise((8, 8)), 8)
    monkeypatch.setattr(Source, "read", read_while_away)
    with pytest.raises(tw.FailedError, match="changed during the export"):
        tw.export("in.zarr", "out.tif")


def test_ctrl_c_ends_gdal_and_leaves_nothing(monkeypatch):
    def start_and_interrupt(*arguments, original=cog.subprocess.Popen, **options):
        processes.append(original(*arguments, **options))
        signal.raise_signal(signal.SIGINT)
        return processes[0]

    processes = []
    write("in.zarr", noise((8, 8)), 8, attributes=PLACED)
    monkeypatch.setattr(cog.subprocess, "Popen", start_and_interrupt)
    assert invoke_json("export", "in.zarr", "out.tif", status=75)["state"] == "suspended"
    assert processes[0].returncode == -signal.SIGKILL and os.listdir() == ["in.zarr"]


def test_the_scratch_folder_of_a_killed_export_goes_and_that_of_a_live_one_stays():
    write("in.zarr", noise((8, 8)), 8)
    with Destination(store_at("out.tif"), overwrite=False).scratch_folder() as live:
        os.mkdir(killed := f"{live}-killed")
        Path(killed, "lock").touch()
        tw.export("in.zarr", "out.tif")
        assert os.path.exists(live) and not os.path.exists(killed)


def test_a_write_that_fails_within_gdal_fails_the_export(monkeypatch):
    def start_limited(*arguments, original=cog.subprocess.Popen, **options):
        process = original(*arguments, **options)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        return process

    write("in.zarr", noise((600, 600)), 300)
    limit = int(0.99 * tw.export("in.zarr", "whole.tif", format="cog").export["bytes"])
    monkeypatch.setattr(cog.subprocess, "Popen", start_limited)
    with pytest.raises(tw.FailedError, match="GDAL"):
        tw.export("in.zarr", "out.tif", format="cog")
    assert sorted(os.listdir()) == ["in.zarr", "whole.tif"]


def test_memory_follows_the_block_and_each_chunk_is_read_once(monkeypatch):
    def counting(source, chunks, original=Source.read):
        read.extend(chunks)
        return original(source, chunks)

    read = []
    write("in.zarr", np.broadcast_to(np.uint8(1), (32, 2048, 1024)), (8, 256, 256))
    monkeypatch.setattr(Source, "read", counting)
    monkeypatch.setattr(writer, "BLOCK_BYTES", 2 << 20)
    monkeypatch.setattr(writer, "_MAX_THREADS", 1)
    tracemalloc.start()
    try:
        tw.export("in.zarr", "out.ome.tif")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20 and len(read) == len(set(read)) == 128


def test_the_command():
    write("in.zarr", noise((8, 8)), 8)
    done = cli("export", "in.zarr", "new/out.tif")
    assert (done.returncode, done.stdout) == (0, "") and "read: 0/1 tiles" in done.stderr and "Wrote" in done.stderr
    assert invoke("export", "in.zarr", "quiet.tif", "--quiet").output == ""
    result = invoke_json("export", "in.zarr", "json.tif")
    assert result["objects"]["done"] == 1 and result["export"]["bytes"] == os.path.getsize("json.tif")
