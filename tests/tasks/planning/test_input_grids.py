"""Further inputs, masks and measured images lie on the source's grid."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import zarr
from support import DATA, assert_same, needs_data, noise, read, run, write

import tilewright as tw
from tilewright.storage.formats.reading import Reading
from tilewright.tasks.planning.array_pairs import array_pairs
from tilewright.tasks.planning.options import with_defaults
from tilewright.tasks.planning.planner import Planner

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
LAT, LON = 50 - np.arange(12) / 12, 190 + np.arange(12) / 12
UTM = [10, 0, 500000, 0, -10, 4100000]
ROTATED = [8, 6, 500000, 6, -8, 4100000]
VALUES = noise((12, 12), "uint8")


@tw.task(halo=0)
def add(tile, more):
    return tile + more


@pytest.fixture
def dataset(fresh):
    """Writes a variable with xarray, from its coordinates in order."""
    xarray = pytest.importorskip("xarray")

    def make(encoding=None, **coordinates):
        shape = [len(each[0] if isinstance(each, tuple) else each) for each in coordinates.values()]
        stated = {name: (name, *each) if isinstance(each, tuple) else each for name, each in coordinates.items()}
        made = xarray.Dataset({"v": (list(coordinates), np.ones(shape, "uint8"))}, stated)
        made.to_zarr(path := fresh(), encoding=encoding)
        return path / "v"

    return make


@pytest.fixture
def array(fresh):
    def make(names=("y", "x"), shape=(12, 12), **attributes):
        write(path := fresh(), np.ones(shape, "uint8"), 4, dimension_names=names, attributes=attributes)
        return path

    return make


@pytest.fixture
def image(fresh):
    def make(scale, translation=0, unit="micrometer", side=12):
        axes = [{"name": name, "type": "space"} | ({"unit": unit} if unit else {}) for name in "yx"]
        placed = [{"type": "scale", "scale": [scale] * 2}, {"type": "translation", "translation": [translation] * 2}]
        multiscale = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": placed}]}
        zarr.create_group(path := fresh(), attributes={"ome": {"version": "0.5", "multiscales": [multiscale]}})
        write(path / "0", np.ones((side, side), "uint8"), 4, dimension_names=["y", "x"])
        return path

    return make


@pytest.fixture
def geotiff(tmp_path):
    rasterio = pytest.importorskip("rasterio")

    def make(name, crs="EPSG:32633", transform=UTM):
        place = {"crs": crs, "transform": rasterio.Affine(*transform)}
        with rasterio.open(tmp_path / name, "w", "GTiff", 12, 12, 1, dtype="uint8", **place) as file:
            file.write(VALUES, 1)
        return tmp_path / name

    return make


@pytest.fixture
def differs(fresh):
    """Plans a job with an input or a mask. Returns why that is refused as off the grid, or else nothing."""

    def plan(source, more=None, mask=None, before=()):
        steps, inputs = ([*before, add], {"more": more}) if more else ([tw.ops.copy], {})
        try:
            Planner(steps, with_defaults({})).plan(*array_pairs(source, fresh()), inputs, mask)
        except tw.RefusedError as error:
            if "is not on the grid of the source" not in str(error):
                raise
            return str(error)
        return ""

    return plan


def test_coordinates(dataset, differs):
    source = dataset(lat=LAT, lon=LON)
    assert "Reverse it along lat" in differs(source, dataset(lat=LAT[::-1], lon=LON))
    assert "Its lon runs from 190.01" in differs(source, dataset(lat=LAT, lon=LON + 0.01))
    assert "differs in between" in differs(source, dataset(lat=LAT, lon=LON + 0.03 * (np.arange(12) == 5)))
    assert "Its y runs" in differs(source, dataset(y=LAT + 1, x=LON))
    assert "Transpose" in differs(source, dataset(longitude=LON, latitude=LAT))
    assert not differs(source, dataset(latitude=LAT.astype("f4"), longitude=LON.astype("f4")))
    assert not differs(source, dataset(lat=LAT.round(3), lon=LON - 360))
    packed = {"lat": {"dtype": "int32", "scale_factor": 1e-4, "add_offset": 40.0, "_FillValue": -9}}
    assert not differs(source, dataset(packed, lat=LAT.round(4), lon=LON))


def test_units_and_rounding_of_coordinates(dataset, differs):
    y, x = 4100000 - 0.3 * np.arange(12), 500000 + 0.3 * np.arange(12)
    source = dataset(y=(y, {"units": "m"}), x=(x, {"units": "metre"}))
    assert not differs(source, dataset(y=y.astype("f4"), x=x.astype("f4")))
    assert not differs(source, dataset(y=(y / 1000, {"units": "km"}), x=x))
    assert differs(source, dataset(y=(y, {"units": "km"}), x=x))
    assert differs(source, dataset(y=y + 0.3, x=x))


def test_times_levels_members_and_bands(dataset, differs):
    days = np.arange("2020-01-01", "2020-01-04", dtype="M8[D]").astype("M8[ns]")
    source = dataset(time=days, lat=LAT)
    assert not differs(source, dataset({"time": {"units": "hours since 1900-01-01 06:00"}}, time=days, lat=LAT))
    assert "Its time runs" in differs(source, dataset(time=days + np.timedelta64(1, "D"), lat=LAT))
    assert not differs(dataset(time=days[:1], lat=LAT), dataset(time=days[1:2], lat=LAT))
    assert not differs(dataset(band=[1, 2], y=LAT), dataset(band=[3, 4], y=LAT))
    source = dataset(level=([850, 500], {"units": "hPa"}), lat=LAT, lon=LON)
    assert not differs(source, dataset(level=([85000, 50000], {"units": "Pa"}), lat=LAT, lon=LON))
    assert "Reverse it along level" in differs(source, dataset(level=[500, 850], lat=LAT, lon=LON))
    members = np.array(["a", "b"], object)
    assert "Reverse" in differs(dataset(member=members, lat=LAT), dataset(member=members[::-1], lat=LAT))


def test_a_curvilinear_grid(fresh, differs):
    xarray = pytest.importorskip("xarray")
    lon, lat = np.meshgrid(LON, LAT)
    grid = xarray.Dataset({"v": (("j", "i"), VALUES)}, {"lat": (("j", "i"), lat + lon / 9), "lon": (("j", "i"), lon)})
    source, same, flipped = fresh(), fresh(), fresh()
    grid.to_zarr(source, encoding={"lat": {"chunks": (5, 5)}})
    grid.assign_coords(lat=grid.lat.astype("f4")).to_zarr(same)
    grid.isel(j=slice(None, None, -1)).to_zarr(flipped)
    assert not differs(source / "v", same / "v")
    assert "latitude and longitude run" in differs(source / "v", flipped / "v")


def test_the_order_of_axes_and_arrays_that_state_nothing(array, dataset, differs):
    assert "Its axes are x, y, and the source's are y, x" in differs(array(), array(("x", "y")))
    assert "Transpose" in differs(array(), mask=array(("x", "y")))
    assert not differs(array(("dim_0", "dim_1")), array(("dim_1", "dim_0")))
    assert not differs(dataset(lat=LAT, lon=LON), array(None))


def test_transforms(array, dataset, differs):
    source = array(**{"spatial:transform": UTM})
    assert not differs(source, array(GeoTransform="500000 10 0 4100000 0 -10"))
    assert not differs(source, dataset(y=4099995 - 10.0 * np.arange(12), x=500005 + 10.0 * np.arange(12)))
    assert differs(source, dataset(y=4100000 - 10.0 * np.arange(12), x=500000 + 10.0 * np.arange(12)))
    assert "Its x runs from 500015" in differs(source, array(GeoTransform="500010 10 0 4100000 0 -10"))
    rotated = array(**{"spatial:transform": ROTATED})
    assert "Its transform is (8, 6, 500000, 6, -8, 4100000)" in differs(source, rotated)
    assert "rotated" in differs(rotated, dataset(y=LAT, x=LON))
    assert not differs(rotated, array(GeoTransform="500000 8 6 4100000 6 -8"))
    assert not differs(rotated, mask=array(shape=(6, 6), GeoTransform="500000 16 12 4100000 12 -16"))


def test_control_points(array, differs):
    here, there = ({"points": [{"row": 0, "col": 0, "x": x, "y": 5}]} for x in (1, 2))
    assert not differs(array(gcps=here), array(gcps=here))
    assert "control point" in differs(array(gcps=here), array(gcps=there))


@pytest.mark.parametrize("code", [4326, 32633, 3857, 5070, 27700, 2263])
def test_every_spelling_of_a_crs_is_the_same(array, fresh, differs, code):
    crs = pytest.importorskip("pyproj").CRS.from_epsg(code)
    source, other = array(**{"proj:code": f"EPSG:{code}"}), array(**{"proj:epsg": 32634})
    spellings = [
        array(_CRS={"url": f"http://www.opengis.net/def/crs/EPSG/0/{code}"}),
        array(_CRS={"projjson": crs.to_json_dict()}),
        *(array(crs_wkt=crs.to_wkt(version)) for version in ("WKT2_2019", "WKT1_GDAL", "WKT1_ESRI")),
    ]
    with pytest.warns(UserWarning, match="lose important"):
        spellings.append(array(crs=crs.to_proj4()))
    if code != 3857:  # CF cannot state that one.
        parameters = {key: value for key, value in crs.to_cf().items() if key != "crs_wkt"}
        for keeps_names in (True, False):
            stated = {k: v for k, v in parameters.items() if keeps_names or "name" not in k or k.startswith("grid")}
            zarr.create_group(path := fresh())
            zarr.create_array(path / "map", shape=(), dtype="i4", attributes=stated)
            write(path / "v", VALUES, 4, dimension_names=["y", "x"], attributes={"grid_mapping": "map"})
            spellings.append(path / "v")
    assert [differs(source, each) for each in spellings] == [""] * len(spellings)
    assert all("the source's is EPSG:32634" in differs(other, each) for each in spellings)


def test_systems_that_are_alike(array, differs, monkeypatch):
    pytest.importorskip("pyproj")
    assert not differs(array(crs="EPSG:4326"), array(crs="OGC:CRS84"))
    assert not differs(array(crs="EPSG:32633"), array(crs="EPSG:32633+5773"))
    assert differs(array(crs="EPSG:4326"), array(crs="EPSG:4267"))
    assert differs(array(crs="EPSG:32633"), array(crs="EPSG:32733"))
    assert differs(array(crs="+proj=laea +lat_0=52 +lon_0=10"), array(crs="+proj=laea +lat_0=52 +lon_0=10.01"))
    with pytest.raises(tw.RefusedError, match=r"Cannot read the CRS of .*'nowhere'"):
        differs(array(crs="EPSG:4326"), array(crs="nowhere"))
    monkeypatch.setitem(sys.modules, "pyproj", None)
    assert not differs(array(crs="EPSG:4326"), array(**{"proj:epsg": 4326}))
    with pytest.raises(tw.RefusedError, match="needs pyproj"):
        differs(array(crs="EPSG:4326"), array(crs="OGC:CRS84"))


@pytest.mark.parametrize("transform", [UTM, ROTATED])
def test_a_geotiff_and_its_outputs_are_on_one_grid(geotiff, fresh, differs, transform):
    source = geotiff("a.tif", transform=transform)
    run(source, copy := fresh(), tw.ops.copy())
    run(source, small := fresh(), tw.ops.downsample(factor=5))
    run(source, levels := fresh(), tw.ops.copy(), pyramid=1)
    copy, small = copy / "band_data", small / "band_data"
    run(source, total := fresh(), add, inputs={"more": copy}, mask=small)
    assert_same(read(total / "band_data"), VALUES + VALUES)
    assert not differs(copy, source)
    assert not differs(source, levels, mask=levels / "1")
    assert not differs(source, small, before=[tw.ops.downsample(factor=5)])
    assert differs(geotiff("b.tif", transform=np.add(transform, [0, 0, 50, 0, 0, 0])), mask=small)


def test_rioxarrays_copy_is_on_the_geotiffs_grid(geotiff, fresh, differs):
    rioxarray = pytest.importorskip("rioxarray")
    source = geotiff("a.tif")
    with rioxarray.open_rasterio(source) as raster:
        raster.squeeze(drop=True).to_dataset(name="v").to_zarr(copy := fresh())
    assert not differs(source, copy / "v")
    assert "EPSG:32634" in differs(geotiff("b.tif", "EPSG:32634"), copy / "v")


def test_measure_refuses_zones_in_another_crs(geotiff, array, tmp_path):
    pytest.importorskip("pyproj")
    image, table = geotiff("image.tif"), tmp_path / "zones.csv"
    with pytest.raises(tw.RefusedError, match=r"image.tif.*Its CRS is EPSG:32633 .* EPSG:32634.*Reproject"):
        tw.measure(geotiff("far.tif", "EPSG:32634"), image, to=table, inline=True)
    with pytest.raises(tw.RefusedError, match="Transpose"):
        tw.measure(array(), array(("c", "x", "y"), (2, 12, 12)), to=table, inline=True)
    assert not list(tmp_path.glob("zones*"))
    tw.measure(geotiff("near.tif"), image, to=table, inline=True)
    assert table.exists()


def test_scales_translations_and_pixel_sizes(image, array, differs):
    def sized(size, unit):
        return array(pixel_size=dict.fromkeys("yx", size), pixel_size_units=dict.fromkeys("yx", unit))

    source = image(0.65, 100)
    assert not differs(source, image(650, 100000, "nanometer"))
    assert not differs(source, image(1, unit=None))
    assert not differs(source, sized(0.00065, "mm"))
    assert "its pixels are 0.5 micrometer, and the source's are 0.65" in differs(source, image(0.5, 100))
    assert "its translation is 101" in differs(source, image(0.65, 101))
    assert differs(source, sized(0.65, "nm"))
    assert differs(sized(0.65, "µm"), sized(0.325, "µm"))
    assert differs(image(1, unit=None), image(1, 5, unit=None))
    for translation in (100, 100.975):  # Writers of pyramids differ in that.
        assert not differs(source, mask=image(2.6, translation, side=3))
    assert differs(source, mask=image(2.6, 103, side=3))
    assert differs(source, mask=image(0.65, 100, side=3))


def test_a_coarse_mask_covers_the_same_extent(dataset, differs):
    source = dataset(time=[0, 1], lat=LAT, lon=LON)
    assert not differs(source, mask=dataset(lat=LAT.reshape(3, 4).mean(axis=1), lon=LON))
    for step in range(2, 12):
        assert not differs(source, mask=dataset(lat=LAT[::step], lon=LON[::step]))
    assert "Reverse" in differs(source, mask=dataset(lat=LAT[::-3], lon=LON))
    assert differs(source, mask=dataset(lat=LAT[:6], lon=LON[:6]))
    assert differs(source, mask=dataset(lat=LAT[::2], lon=LON[::2] + 1 / 6))


def test_a_mask_spans_the_axes_that_it_names(source, fresh, output):
    write(source, np.ones((2, 2, 4, 4), "uint8"), (1, 1, 4, 4), dimension_names=["time", "level", "lat", "lon"])
    values = np.zeros((2, 4, 4), "uint8")
    values[1] = 1
    write(mask := fresh(), values, 4, dimension_names=["time", "lat", "lon"])
    run(source, output, tw.ops.copy(), mask=mask)
    assert read(output)[..., 0, 0].tolist() == [[0, 0], [1, 1]]


def test_a_damaged_coordinate_is_refused_by_name(dataset, differs):
    more = dataset(lat=LAT, lon=LON)
    (more.parent / "lat/c/0").write_bytes(b"damaged")
    with pytest.raises(tw.RefusedError, match=r"Cannot read the coordinate .*lat: "):
        differs(dataset(lat=LAT, lon=LON), more)


def test_a_job_of_format_1_compares_no_grids(array, output):
    (pair,), other = array_pairs(array(), output), array(("x", "y"))
    planner = Planner([add], with_defaults({}))
    with pytest.raises(tw.RefusedError, match="Transpose"):
        planner.plan(pair, {"more": other})
    planner.plan(replace(pair, reading=Reading(format_1=True)), {"more": other}, other)


@needs_data
@pytest.mark.parametrize("name", ["byte.tif", "goes.tif", "test_esri_wkt.tif", "float_nan.tif"])
def test_a_public_raster_and_its_coarse_copy(name, fresh, differs):
    pytest.importorskip("rasterio")
    run(source := DATA / "rasterio" / name, small := fresh(), tw.ops.downsample(factor=3))
    assert not differs(source, mask=small / "band_data" if (small / "band_data").exists() else small)
