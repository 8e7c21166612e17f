"""GeoTIFFs on a web server and in a bucket."""

import os
from pathlib import Path

import pytest
from support import noise, run, snapshot
from support.rasters import SINUSOIDAL, TILED, assert_means_the_same, gaps, geotiff, physical
from support.servers import Place
from werkzeug import Response

import tilewright as tw
from tilewright.storage.formats import array_file

SHAPE = (256, 384)


@pytest.fixture(autouse=True)
def small_chunks_in_own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 64 << 10)
    monkeypatch.chdir(tmp_path)


def cog(seed=0, shape=SHAPE):
    geotiff("plain.tif", noise((2, *shape), seed=seed), mask=gaps(shape), crs=SINUSOIDAL)
    pytest.importorskip("rasterio.shutil").copy("plain.tif", "new.tif", driver="COG", blocksize=128, compress="deflate")
    os.replace("new.tif", "in.tif")


def test_a_cog_on_a_website_resumes_notices_edits_and_keeps_its_secret(website):
    cog()
    url = f"{website.url}/in.tif?signature=the-secret"
    website.hook = lambda request: None if request.path == "/in.tif" and request.args else Response(status=403)
    run(url, "out.zarr", tw.ops.copy)
    assert_means_the_same("out.zarr", "in.tif")
    assert all(request.range for request in website.log if request.path == "/in.tif")
    assert not any(b"the-secret" in path.read_bytes() for path in Path("out.zarr").rglob("*") if path.is_file())

    os.remove("out.zarr/band_data/c/0/1/1")
    assert run(url, "out.zarr", tw.ops.copy).objects.computed == 1
    cog(seed=1)
    run(url, "out.zarr", tw.ops.copy)
    assert_means_the_same("out.zarr", "in.tif")


def test_a_region_fetches_little_of_the_file(website):
    cog(shape=(1024, 1024))
    run(f"{website.url}/in.tif", "out.zarr", tw.ops.copy, region=":,500:510,900:910")
    ranges = [request.range.ranges[0] for request in website.log if request.path == "/in.tif"]
    assert sum(stop - start for start, stop in ranges) < os.path.getsize("in.tif") / 10


def test_a_geotiff_with_sidecars_in_a_bucket(s3):
    geotiff("in.tif", noise((1, *SHAPE)), mask=gaps(SHAPE), internal=False, **TILED)
    Path("in.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><Scale>2</Scale></PAMRasterBand></PAMDataset>'
    )
    place = Place(f"{s3.bucket()}/a b")
    for name in ("in.tif", "in.tif.msk", "in.tif.aux.xml"):
        place[name] = Path(name).read_bytes()
    run(f"{place}/in.tif", "out.zarr", tw.ops.copy)
    assert_means_the_same("out.zarr", "in.tif")
    tw.export(f"{place}/in.tif", "out.tif")
    assert physical("out.tif").tobytes() == physical("in.tif").tobytes()


def is_for_pixels(request):
    return request.path == "/in.tif" and request.range is not None and request.range.ranges[0][0] > 200_000


def test_a_busy_server_is_asked_again_and_an_edit_meanwhile_mixes_no_versions(website):
    cog()
    events = [lambda: cog(seed=1), lambda: Response(status=503)]
    website.hook = lambda request: events.pop()() if is_for_pixels(request) and events else None
    run(f"{website.url}/in.tif", "out.zarr", tw.ops.copy)
    assert not events
    assert_means_the_same("out.zarr", "in.tif")


def test_a_request_that_is_denied_fails_the_job(website):
    cog()
    website.hook = lambda request: Response(status=403) if is_for_pixels(request) else None
    with pytest.raises(tw.FailedError, match="access was denied"):
        run(f"{website.url}/in.tif", "out.zarr", tw.ops.copy)


def test_a_denied_sidecar_is_refused_if_the_server_tells_that_from_an_absent_one(website):
    cog()
    website.hook = lambda request: Response(status=403) if request.path == "/in.tif.aux.xml" else None
    with pytest.raises(tw.RefusedError, match=r"in\.tif\.aux\.xml was denied"):
        run(f"{website.url}/in.tif", "out.zarr", tw.ops.copy)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ranges", "does not give parts"),
        ("validator", "no ETag"),
        ("cut", "cut short"),
        ("absent", "no file at"),
        ("stack", "not a GeoTIFF of one image"),
    ],
)
def test_what_cannot_be_read_in_place_is_refused(fault, message, website):
    cog()
    if fault == "cut":
        os.truncate("in.tif", 200_000)
    elif fault == "absent":
        os.remove("in.tif")
    elif fault == "stack":
        pytest.importorskip("tifffile").imwrite("in.tif", noise((5, 8, 8)))
    else:
        setattr(website, fault, False)
    before = snapshot(Path())
    with pytest.raises(tw.RefusedError, match=message) as refusal:
        run(f"{website.url}/in.tif", "out.zarr", tw.ops.copy)
    assert f"{website.url}/in.tif" in str(refusal.value) and snapshot(Path()) == before
