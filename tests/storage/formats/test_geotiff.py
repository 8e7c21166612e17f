"""GeoTIFFs as sources, compared with what GDAL reads."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from support import DATA, assert_same, needs_data, noise, read, run
from support.rasters import SINUSOIDAL, TILED, TRANSFORM, assert_means_the_same, gaps, geotiff, physical

import tilewright as tw
from tilewright.core.grid import Box
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.formats import array_file
from tilewright.storage.formats.geotiff.reader import GeoTiff
from tilewright.storage.formats.reading import DEFAULT_READING, Reading
from tilewright.storage.locations import source_at
from tilewright.tasks.planning.array_pairs import array_pairs

rasterio = pytest.importorskip("rasterio")
tifffile = pytest.importorskip("tifffile")

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

SHAPE = (70, 90)
PAM = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'
PLACE_TAGS = [
    (33550, "d", 3, (10, 10, 0)),
    (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)),
]


@pytest.fixture(autouse=True)
def small_chunks_in_own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 8 << 10)
    monkeypatch.chdir(tmp_path)


def presented(source, reading=DEFAULT_READING):
    """The values and the metadata of the array that a source stands for."""
    store = source_at(source, reading)
    metadata = read_metadata(store)
    layout = metadata.layout
    values = np.empty(layout.shape, layout.dtype)
    for index in Box.whole(layout.grid).indices():
        whole = Box.single(index).scaled(layout.chunks)
        chunk = np.frombuffer(store.get(layout.key(index)), layout.dtype).reshape(layout.chunks)
        values[whole.clipped(layout.shape).slices()] = chunk[whole.clipped(layout.shape).slices(whole)]
    return values, metadata


def random_geotiff(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    dtype = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")[seed % 8]
    missing = ("none", "nodata", "mask", "msk", "both")[seed % 5]
    data = noise((bands := pick(1, 2, 3, 5), *SHAPE), dtype, seed)
    options = {
        "compress": pick("none", "lzw", "deflate", "zstd", "packbits", "lzma", "lerc"),
        "interleave": pick("pixel", "band"),
        "endianness": pick("little", "big"),
        "bigtiff": pick("no", "yes"),
        "crs": pick("EPSG:32618", "EPSG:4326", "ESRI:54009", SINUSOIDAL, None),
        "transform": TRANSFORM
        * pick(*[rasterio.Affine.identity()] * 2, rasterio.Affine.rotation(20), rasterio.Affine.scale(1, -1)),
        "tags": {"AREA_OR_POINT": pick("Area", "Point")},
        **pick(TILED, {"blockysize": 7}, {"blockysize": 70}),
        **pick({}, {}, {"sparse_ok": True, "window": ((0, 30), (0, 90))}),
    }
    if options["compress"] in ("lzw", "deflate", "zstd"):
        options["predictor"] = pick(1, 2)
    if missing in ("nodata", "both"):
        options["nodata"] = pick(0, 7, np.nan) if "float" in dtype else pick(0, 7)
        data[~gaps(data.shape, seed)] = options["nodata"]
    if missing in ("mask", "msk", "both"):
        options |= {"mask": gaps(SHAPE), "internal": missing != "msk"}
    scales = pick([1] * bands, [0.25] * bands, list(random.uniform(0.1, 2, bands)))
    return geotiff("in.tif", data, set={"scales": scales, "offsets": [pick(0, -3)] * bands}, **options)


@pytest.mark.parametrize("seed", range(24))
def test_a_copy_and_its_export_mean_what_the_file_does(seed):
    random_geotiff(seed)
    run("in.tif", "out.zarr", tw.ops.copy, zarr_format=2 + seed % 2)
    assert_means_the_same("out.zarr", "in.tif")
    with rasterio.open("in.tif") as source:
        raw = presented("in.tif", Reading(stored_values=True))[0]
        assert_same(raw.reshape(source.count, *SHAPE), source.read())
        if seed % 7 == 2:  # Each export starts a process.
            tw.export("out.zarr", "out.tif")
            np.testing.assert_allclose(physical("out.tif"), physical("in.tif"), rtol=1e-12)
            with rasterio.open("out.tif") as made:
                assert made.crs == source.crs and made.transform.almost_equals(source.transform)


@pytest.mark.parametrize(
    ("bands", "dtype", "options"),
    [
        (3, "uint8", {"compress": "jpeg", "photometric": "ycbcr", "mask": gaps(SHAPE), **TILED}),
        (3, "uint8", {"compress": "webp", **TILED}),
        (4, "uint8", {"photometric": "rgb", "alpha": "yes"}),
        (2, "uint16", {"alpha": "yes", "interleave": "band"}),
        (4, "uint8", {"photometric": "rgb", "alpha": "yes", "nodata": 1}),
        (3, "uint8", {"tags": {"NODATA_VALUES": "1 0 1"}}),
        (1, "uint8", {"nbits": 1}),
        (3, "uint16", {"nbits": 12}),
        (1, "float32", {"nbits": 16}),
        (1, "uint8", {"photometric": "miniswhite"}),
        (1, "uint8", {"nodata": 0.5}),
        (1, "int64", {"mask": gaps(SHAPE)}),
        (1, "complex64", {"dtype": "complex_int16"}),
        (1, "complex64", {"nodata": 0}),
    ],
)
def test_unusual_encodings(bands, dtype, options):
    data = noise((bands, *SHAPE), "bool").astype(dtype)
    geotiff("in.tif", data * 200 if "compress" in options else data, **options)
    run("in.tif", "out.zarr", tw.ops.copy)
    assert_means_the_same("out.zarr", "in.tif")


@needs_data
@pytest.mark.parametrize("name", sorted(path.name for path in DATA.glob("rasterio/*.tif")))
def test_public_geotiffs(name, monkeypatch):
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 1 << 20)
    run(path := DATA / "rasterio" / name, "out.zarr", tw.ops.copy, zarr_format=2)
    assert_means_the_same("out.zarr", path)
    with rasterio.open(path) as source, rasterio.open("out.zarr") as made:
        assert made.crs == source.crs and made.transform.almost_equals(source.transform)


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        ("f4", "-3.4028235e+38", np.finfo("f4").min),
        ("f4", "-3.40282e+38", np.finfo("f4").min),
        ("f4", "-9999", np.nextafter(np.float32(-9999), np.float32(0))),
        ("f4", "1.#QNAN", np.nan),
        ("f8", "-1.#INF", -np.inf),
        ("u8", str(2**64 - 1), 2**64 - 1),
        ("i8", str(2**63 - 2), 2**63 - 2),
    ],
)
@pytest.mark.parametrize("place", [PLACE_TAGS, []])
def test_no_data_is_masked_however_it_is_spelled(dtype, text, value, place):
    data = np.full((4, 4), 10, dtype)
    data[1, 1] = value
    tifffile.imwrite("in.tif", data, extratags=[(42113, "s", 0, text), *place])
    assert np.isnan(physical("in.tif")).sum() == 1
    (statistics,) = tw.stats("in.tif", inline=True).to_dict()["statistics"]
    assert (statistics["missing"], statistics["mean"]) == (1, 10)


def test_a_filter_leaves_masked_pixels_out_and_nodata_cannot_unmask_them():
    valid = gaps(SHAPE)
    geotiff("in.tif", np.where(valid, 200, 0).astype("uint8")[None], mask=valid)
    run("in.tif", "out.zarr", tw.ops.uniform(size=3))
    assert_same(read("out.zarr/band_data"), np.where(valid, 200, -32768).astype("int16"))
    with pytest.raises(tw.RefusedError, match="those of a mask"):
        run("in.tif", "other.zarr", tw.ops.copy, nodata="none")


def test_masked_integers_that_float64_would_round_fail():
    geotiff("in.tif", np.full((1, *SHAPE), 2**53 + 1, "uint64"), mask=gaps(SHAPE))
    with pytest.raises(tw.FailedError, match=r"in\.tif has a mask.*--stored-values"):
        run("in.tif", "out.zarr", tw.ops.copy)


@pytest.mark.parametrize("crs", ["EPSG:32618", SINUSOIDAL])
@pytest.mark.parametrize("turn", [0, 20])
def test_a_downsampled_raster_keeps_its_place_through_two_jobs(crs, turn):
    pytest.importorskip("rioxarray")
    geotiff("in.tif", noise((2, 64, 96)), crs=crs, transform=(transform := TRANSFORM * rasterio.Affine.rotation(turn)))
    run("in.tif", "half.zarr", tw.ops.downsample(factor=(1, 2, 4)), zarr_format=2)
    run("half.zarr/band_data", "quarter.zarr", tw.ops.downsample(factor=(1, 2, 2)))
    for name, scale in (("half.zarr", (4, 2)), ("quarter.zarr", (8, 4))):
        expected = transform * rasterio.Affine.scale(*scale)
        raster = xarray.open_zarr(name, chunks=None).band_data.rio
        assert raster.crs == rasterio.crs.CRS.from_user_input(crs) and raster.transform().almost_equals(expected)
        with rasterio.open(name) as made:
            assert made.crs == raster.crs and (turn or made.transform.almost_equals(expected))


def test_control_points_and_rpcs_follow_a_change_of_grid():
    pytest.importorskip("rioxarray")
    points = [rasterio.control.GroundControlPoint(row, col, col / 9, row / 7) for row in (0, 64) for col in (8, 96)]
    linear = {"line_num_coeff": [0, 0, -1] + [0] * 17, "samp_num_coeff": [0, 1] + [0] * 18}
    linear |= {"line_den_coeff": [1] + [0] * 19, "samp_den_coeff": [1] + [0] * 19}
    for name, middle in {"height": 0, "lat": 45, "long": 12, "line": 32, "samp": 48}.items():
        linear |= {f"{name}_off": middle, f"{name}_scale": middle or 1}
    rpcs = rasterio.rpc.RPC(**linear)
    geotiff("in.tif", noise((1, 64, 96)), transform=None, crs="EPSG:4326", gcps=points, rpcs=rpcs)
    run("in.tif", "out.zarr", tw.ops.downsample(factor=(2, 4)))
    kept = xarray.open_zarr("out.zarr", chunks=None).band_data.rio.get_gcps()
    assert [(p.row, p.col, p.x, p.y) for p in kept] == [(p.row / 2, p.col / 4, p.x, p.y) for p in points]

    tw.export("out.zarr", "out.tif", region="3:,5:")
    with rasterio.open("out.tif") as made:
        assert made.gcps[1].to_epsg() == 4326
        assert [(p.row, p.col, p.x) for p in made.gcps[0]] == [(p.row / 2 - 3, p.col / 4 - 5, p.x) for p in points]
        before, after = (rasterio.transform.rowcol(each, 13, 44, zs=0, op=float) for each in (rpcs, made.rpcs))
        assert after == pytest.approx((before[0] / 2 - 3, before[1] / 4 - 5))


def test_sidecars_are_read_and_their_edits_noticed():
    data = noise((2, *SHAPE), "uint8")
    geotiff("In.TIF", data, crs=None, transform=None, profile="baseline", photometric="minisblack")
    Path("in.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    run("In.TIF", "placed.zarr", tw.ops.copy)
    assert_means_the_same("placed.zarr", "In.TIF")
    Path("In.TIF.aux.xml").write_text(PAM.format("<NoDataValue>7</NoDataValue>"))  # For one band of the two.
    run("In.TIF", "out.zarr", tw.ops.copy)
    assert np.isnan(physical("In.TIF")).sum() == (data[0] == 7).sum() > 0
    Path("In.TIF.aux.xml").write_text(PAM.format("<NoDataValue>100</NoDataValue>"))
    run("In.TIF", "out.zarr", tw.ops.copy)
    assert_means_the_same("out.zarr", "In.TIF")


def test_an_edit_of_a_mask_file_is_noticed_and_no_result_replaces_it():
    geotiff("in.tif", data := noise((1, *SHAPE), "uint8"), mask=gaps(SHAPE), internal=False)
    run("in.tif", "out.zarr", tw.ops.copy)
    geotiff("other.tif", data, mask=gaps(SHAPE, seed=2), internal=False)
    os.replace("other.tif.msk", "in.tif.msk")
    run("in.tif", "out.zarr", tw.ops.copy)
    assert_means_the_same("out.zarr", "in.tif")
    before = Path("in.tif.msk").read_bytes()
    with pytest.raises(tw.RefusedError, match="source"):
        tw.export("in.tif", "in.tif.msk", format="cog", overwrite=True)
    assert Path("in.tif.msk").read_bytes() == before


def test_files_that_only_have_the_names_of_sidecars_change_nothing():
    tifffile.imwrite("in.tif", data := noise((*SHAPE, 3), "uint8"))
    Path("in.tab").write_text("area\tmean\n1\t2\n")
    Path("in.tif.aux.xml").write_text(PAM.format('<Metadata><MDI key="STATISTICS_MEAN">1</MDI></Metadata>'))
    assert_same(presented("in.tif")[0], data)


def test_a_link_is_refused_if_its_sidecar_would_be_missed():
    geotiff("real.tif", noise((1, *SHAPE)))
    os.symlink("real.tif", "link.tif")
    source_at("link.tif")
    Path("link.tif.aux.xml").write_text(PAM.format("<Scale>2</Scale>"))
    with pytest.raises(tw.RefusedError, match=r"link\.tif\.aux\.xml"):
        source_at("link.tif")


@pytest.mark.parametrize("name", ["in.tif", "in.tif.msk", "in.tif.aux.xml", "inner.tif"])
@pytest.mark.parametrize("share", [0.02, 0.6, 0.99])
def test_a_file_that_is_cut_off_is_refused_by_name(name, share):
    geotiff("in.tif", data := noise((1, *SHAPE)), mask=gaps(SHAPE), internal=False, **TILED)
    geotiff("inner.tif", data, mask=gaps(SHAPE), **TILED)
    Path("in.tif.aux.xml").write_text(PAM.format("<Scale>2</Scale>"))
    os.truncate(name, int(share * os.path.getsize(name)))
    with pytest.raises(tw.RefusedError, match=f"Cannot read .*/{name}, "):
        run(name.removesuffix(".msk").removesuffix(".aux.xml"), "out.zarr", tw.ops.copy)


@pytest.mark.parametrize(("compress", "page"), [("deflate", 0), ("jpeg", 0), ("deflate", 1)])
def test_a_damaged_tile_of_the_image_or_its_mask_fails(compress, page):
    geotiff("in.tif", noise((1, *SHAPE), "uint8"), mask=gaps(SHAPE), compress=compress, **TILED)
    with tifffile.TiffFile("in.tif") as file:
        offset, size = file.pages[page].dataoffsets[1], file.pages[page].databytecounts[1]
    with open("in.tif", "r+b") as file:
        file.seek(offset + size // 2)
        file.write(b"\xff\xd9" * (size // 4))  # To JPEG, that is an early end.
    with pytest.raises(tw.FailedError, match=r"in\.tif is corrupt within"):
        run("in.tif", "out.zarr", tw.ops.copy)


@pytest.mark.parametrize("name", ["in.tif", "in.tif.msk", "in.tif.ovr", "in.tif.aux.xml"])
def test_no_file_leads_gdal_to_a_url(name, website):
    geotiff("in.tif", noise((1, *SHAPE), "uint8"))
    url = f"/vsicurl/{website.url}/other.tif"
    overview = f'<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{url}</MDI></Metadata></PAMDataset>'
    virtual = (
        '<VRTDataset rasterXSize="90" rasterYSize="70"><Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
        f'<VRTRasterBand dataType="Byte" band="1"><SimpleSource><SourceFilename>{url}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    Path(name).write_text(overview if name.endswith(".xml") else virtual)
    with pytest.raises(tw.RefusedError, match=r"in\.tif"):
        run("in.tif", "out.zarr", tw.ops.copy)
    assert not website.log


def test_threads_share_a_reader():
    geotiff("in.tif", data := noise((3, *SHAPE), "uint8"), mask=(valid := gaps(SHAPE)), compress="lzw", **TILED)
    reader = GeoTiff(os.path.abspath("in.tif"))
    boxes = [Box((0, row, 0), (3, row + 5, 90)) for row in range(65)] * 3
    with ThreadPoolExecutor(8) as threads:
        for box, values in zip(boxes, threads.map(reader.read, boxes), strict=True):
            assert_same(values, np.where(valid, data, np.int16(-32768))[box.slices()])


def test_pages_share_gdals_tags_and_are_refused_if_they_differ():
    def stack(name, texts):
        with tifffile.TiffWriter(name) as file:
            for text in texts:
                file.write(noise(SHAPE, "f4"), extratags=[(42113, "s", 0, text)], metadata=None)

    stack("same.tif", ["-3.4028235e+38"] * 3)
    metadata = presented("same.tif")[1]
    assert (metadata.layout.shape, metadata.attributes) == ((3, *SHAPE), {"_FillValue": np.finfo("f4").min})
    stack("mixed.tif", ["-1", "-2"])
    with pytest.raises(tw.RefusedError, match=r"mixed\.tif is not a single raster"):
        source_at("mixed.tif")


@pytest.mark.parametrize(("nodata", "fill"), [("-9999", -9999), ("-3.4028235e+38", 0), ("1e39", 0)])
def test_format_1_has_the_array_that_tifffile_gives(nodata, fill):
    old = Reading(format_1=True)
    tifffile.imwrite(
        "plain.tif", data := noise((*SHAPE, 3), "f4"), photometric="rgb", extratags=[(42113, "s", 0, nodata)]
    )
    values, metadata = presented("plain.tif", old)
    assert_same(values, data)
    assert (metadata.names, metadata.layout.fill_value) == (("y", "x", "c"), fill)
    for turn, path in ((0, "band_data"), (20, "")):
        transform = TRANSFORM * rasterio.Affine.rotation(turn)
        geotiff(f"{turn}.tif", data := noise((2, *SHAPE), "uint8"), mask=gaps(SHAPE), transform=transform)
        assert_same(presented(f"{turn}.tif", old)[0], data)
        assert [pair.path for pair in array_pairs(f"{turn}.tif", "out.zarr", reading=old)] == [path]


@pytest.mark.parametrize(
    ("step", "holds"),
    [(tw.ops.gaussian(sigma=1), True), (tw.ops.cast(dtype="float32"), False), (tw.ops.threshold(level=9), False)],
)
def test_the_attribute_for_export_is_kept_only_while_it_holds(step, holds):
    geotiff("in.tif", noise((1, *SHAPE), "uint8"), mask=gaps(SHAPE))
    run("in.tif", "out.zarr", step)
    assert ("tilewright:mask" in zarr.open_array("out.zarr/band_data").attrs) == holds


def test_the_names_of_bands_are_kept_while_the_bands_are():
    geotiff("in.tif", noise((2, *SHAPE)), set={"descriptions": ("red", "nir")})
    for factor, names in (((1, 2, 2), ["red", "nir"]), ((2, 1, 1), None)):
        run("in.tif", "out.zarr", tw.ops.downsample(factor=factor), overwrite=True)
        assert zarr.open_array("out.zarr/band_data").attrs.get("long_name") == names


@pytest.mark.parametrize("source", ["days", "days/day{t}.tif"])
def test_a_stack_of_geotiffs_has_their_masks_and_scale(source):
    os.mkdir("days")
    data, valid = noise((3, *SHAPE), "uint8"), gaps((3, *SHAPE))

    def write(day, scale=0.5):
        geotiff(f"days/day{day}.tif", data[day][None], mask=valid[day], internal=False, set={"scales": [scale]})

    for day in range(3):
        write(day)
    run(source, "out.zarr", tw.ops.copy)
    assert zarr.open_array("out.zarr/band_data").attrs["scale_factor"] == 0.5
    assert_same(presented(source, Reading(stored_values=True))[0], data)
    assert source_at(source).is_backed_by(os.path.abspath("days/day1.tif.msk"))

    valid[1] = valid[0]
    Path("days/day1.tif.msk").write_bytes(Path("days/day0.tif.msk").read_bytes())
    run(source, "out.zarr", tw.ops.copy)
    assert_same(read("out.zarr/band_data"), np.where(valid, data, np.int16(-32768)))
    write(1, scale=2)
    with pytest.raises(tw.FailedError, match=r"day1\.tif and day0\.tif have different"):
        run(source, "out.zarr", tw.ops.copy)
