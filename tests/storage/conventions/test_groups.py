"""OME-Zarr, xarray and GDAL stores give outputs that their users' own libraries open."""

import functools
import json
import shutil
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import DATA, assert_same, needs_data, noise, read, run, run_job, snapshot, write
from support.groups import WELLS, dataset, image, opened, plate, validated
from support.servers import Place

import tilewright as tw
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.storage.stores import disk
from tilewright.storage.stores.remote import staging
from tilewright.tasks.planning.array_pairs import array_pairs, outputs_in
from tilewright.tasks.planning.options import with_defaults
from tilewright.tasks.planning.planner import Planner

OME = DATA / "ome-zarr-fiji"


def run_some(source, output, *steps, which, overwrite=False, **wanted):
    """Runs just these of the source's arrays, like a run that is cut short."""
    planner = Planner(steps, with_defaults(wanted | {"overwrite": overwrite}))
    jobs = [planner.plan(member, {})[0] for member in array_pairs(source, output)]
    for job in jobs[which]:
        run_job(job)


def computed(result):
    return [output.stages[0].objects.computed for output in result.outputs]


def is_complete(output):
    try:
        return tw.status(output).state == "complete"
    except tw.RefusedError:
        return False


def contents(folder):
    """All but checkpoints, and what has a job's random id."""
    files = {key: value[0] for key, value in snapshot(folder).items() if ".tilewright" not in key}
    return {key: b"job_id" in data or data for key, data in files.items()}


@needs_data
@pytest.mark.parametrize("before", [4, 5])
@pytest.mark.parametrize("after", [2, 3])
def test_a_public_image_keeps_its_axes_scale_and_channels(before, after, output):
    source = OME / f"5d_dataset_v{before}.ome.zarr"
    run(source, output, tw.ops.maximum(size=2), zarr_format=after, chunks=(4, 3, 16, 64, 64))
    assert_same(read(output / "0"), ndimage.maximum_filter(read(source / "0"), (1, 1, 2, 2, 2)))
    found = validated(output, "Image", after).model_dump(exclude_none=True, mode="json")
    original = json.loads((OME / "5d_dataset_v4.ome.zarr/.zattrs").read_text())
    assert found["multiscales"][0]["axes"] == original["multiscales"][0]["axes"]
    assert found["multiscales"][0]["datasets"] == original["multiscales"][0]["datasets"][:1]
    assert found["omero"]["channels"] == original["omero"]["channels"]


def test_zero_is_a_dark_pixel_in_an_image_and_in_one_of_its_levels(source, fresh):
    expected = ndimage.maximum_filter(image(source), (1, 3, 3))
    run(source, whole := fresh(), tw.ops.maximum(size=3))
    run(source / "s0", level := fresh(), tw.ops.maximum(size=3))
    assert_same(read(whole / "s0"), expected)
    assert_same(read(level), expected)
    assert zarr.open_array(whole / "s0").fill_value == 0


def test_windows_follow_the_values_and_an_input_may_be_an_image(source, fresh):
    @tw.task(halo=0, dtype="uint8")
    def masked(tile, mask):
        return (tile * mask).astype("uint8")

    data = image(source)
    run(source, mask := fresh(), tw.ops.threshold(level=1))
    run(source, output := fresh(), masked, inputs={"mask": mask})
    assert_same(read(output / "s0"), (data * (data > 1)).astype("uint8"))
    for path, top in {mask: 1, output: 255}.items():
        channel = zarr.open_group(path).attrs["omero"]["channels"][1]
        assert channel == {"label": "DAPI", "color": "0000FF", "window": {"min": 0, "max": top, "start": 0, "end": top}}


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plate_is_complete_only_once_every_image_is(zarr_format, source, output):
    plate(source)
    run_some(source, output, tw.ops.copy, which=slice(1), zarr_format=zarr_format)
    assert [each.root for each in outputs_in(store_at(output))] == [f"{output}/{well}/0/s0" for well in WELLS]
    assert not is_complete(output)
    assert computed(run(source, output, tw.ops.copy, zarr_format=zarr_format, overwrite=True)) == [0, 2]
    assert tw.verify(output).state == "complete"
    plate(source, wells := [*WELLS, "A/2"])
    assert computed(run(source, output, tw.ops.copy, zarr_format=zarr_format)) == [0, 0, 2]
    for well in wells:
        assert_same(read(output / well / "0/s0"), read(source / well / "0/s0"))
    assert [well.path for well in validated(output, "HCS", zarr_format).plate.wells] == wells
    validated(output / "B/2/0", "Image", zarr_format)


def test_a_plate_as_an_input_goes_with_the_source_image_by_image(source, output, fresh):
    @tw.task(halo=0)
    def masked(tile, mask):
        return tile * mask

    plate(source)
    run(source, masks := fresh(), tw.ops.threshold(1))
    run(source, output, masked, inputs={"mask": masks})
    data = read(source / "B/2/0/s0")
    assert_same(read(output / "B/2/0/s0"), data * (data > 1))
    with pytest.raises(tw.RefusedError, match="no image that matches the source"):
        run(source / "A/1/0", fresh(), masked, inputs={"mask": masks})


def test_two_jobs_never_share_a_plate(source, output):
    plate(source)
    run_some(source, output, tw.ops.copy, which=slice(1, 2))
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match="different job"):
        run_some(source, output, tw.ops.threshold(1), which=slice(1))
    assert snapshot(output) == before
    planner = Planner([tw.ops.copy], with_defaults({}))
    first, late = (planner.plan(member, {})[0] for member in array_pairs(source, output))
    run_job(first)
    run_some(source, output, tw.ops.threshold(1), which=slice(1), overwrite=True)
    with pytest.raises(tw.SuspendedError, match="Another job has taken over"):
        run_job(late)
    assert not is_complete(output)


@pytest.mark.parametrize("replacement", ["an array", "another group"])
def test_overwrite_spares_a_group_that_is_live_or_has_a_newer_format(replacement, source, output, fresh):
    image(source)
    run(source, output, tw.ops.copy)
    write(other := fresh(), data := noise((4, 4)), 2)
    overwrite = functools.partial(run, other, output, tw.ops.copy, overwrite=True, pyramid=replacement != "an array")

    live = lease.Lease(store_at(output / "s0"), RunStatus(), lambda: None)
    with pytest.raises(tw.SuspendedError, match="held by another run"):
        overwrite()
    live.release("complete")
    assert is_complete(output)

    known = (record := output / "s0/.tilewright/job.json").read_text()
    record.write_text(json.dumps(json.loads(known) | {"format_version": 3}))
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=r"format 3.*Upgrade"):
        overwrite()
    assert snapshot(output) == before

    record.write_text(known)
    overwrite()
    assert_same(read(output if replacement == "an array" else output / "0"), data)


def test_overwriting_a_plate_keeps_the_images_that_are_still_right(source, output):
    plate(source, [*WELLS, "A/2"])
    run(source, output, tw.ops.copy)
    plate(source)
    write(source / "A/1/0/s0", noise((2, 6, 8), "uint8"), 8, zarr_format=2)
    with pytest.raises(tw.RefusedError, match="which wrote A/2/0/s0"):
        run(source, output, tw.ops.copy)
    assert computed(run(source, output, tw.ops.copy, overwrite=True)) == [1, 0]
    assert is_complete(output)
    assert not (output / "A/2").exists()


@needs_data
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_bioformats2raw_collection(zarr_format, output):
    source = OME / "bf2raw_dataset_v5.ome.zarr"
    run(source, output, tw.ops.cast("float32"), zarr_format=zarr_format)
    attributes = zarr.open_group(output).attrs
    assert attributes.get("ome", attributes)["bioformats2raw.layout"] == 3
    xml = (source / "OME/METADATA.ome.xml").read_bytes()
    assert (output / "OME/METADATA.ome.xml").read_bytes() == xml.replace(b'Type="uint8"', b'Type="float"')
    for name in "01":
        assert_same(read(output / name / "0"), read(source / name / "0").astype("float32"))
        assert validated(output / name, "Image", zarr_format).multiscales[0].name == f"image {name}"


def test_what_is_refused_changes_nothing(source, output, tmp_path):
    def refused(message, *paths, **options):
        before = snapshot(tmp_path)
        with pytest.raises(tw.RefusedError, match=message):
            run(*paths, tw.ops.copy, **options)
        assert snapshot(tmp_path) == before

    plate(source)
    image(other := tmp_path / "other")
    run(other, output, tw.ops.copy)
    refused("add --overwrite", source, output)
    refused("inside the output", source, source, overwrite=True)
    refused("inside the output", source / "A/1/0", source, overwrite=True)
    refused("inside the output", source, output, mask=output, overwrite=True)
    (output / "notes.txt").write_text("mine")
    refused("it holds notes.txt", source, output, overwrite=True)
    (output / "notes.txt").unlink()
    (source / "B/2/0/s0/0.0.0").unlink()
    (source / "B/2/0/s0/0.0.0").symlink_to(output / "s0/0.0.0")
    refused("would destroy the source", source, output, overwrite=True)
    shutil.rmtree(source / "B/2/0/s0")
    refused("B/2/0/s0 does not exist", source, tmp_path / "new")
    zarr.open_group(source / "A/1").attrs["well"] = {"images": [{"path": "../../../out.zarr"}]}
    refused("which is not in it", source, tmp_path / "new")


@pytest.mark.parametrize("before", [2, 3])
@pytest.mark.parametrize("after", [2, 3])
def test_a_variable_gives_a_store_that_xarray_opens(before, after, source, output):
    original = dataset(source, before)
    run(source / "heat", output, tw.ops.copy, zarr_format=after)
    for consolidated in (None, False):
        found = opened(output, consolidated=consolidated)
        for each in (found, found["heat"]):
            each.attrs.pop("tilewright", None)
        xarray.testing.assert_identical(found, original)


def test_attributes_go_when_a_step_makes_them_untrue(source, fresh):
    original = dataset(source, 2)
    kept = {tw.ops.uniform(size=(1, 1, 3)): ["grid_mapping", "units", "valid_min"], tw.ops.laplace: ["grid_mapping"]}
    for step, names in kept.items():
        run(source / "heat", output := fresh(), step)
        found = opened(output)["heat"]
        assert sorted(found.attrs) == sorted([*names, "tilewright"])
        xarray.testing.assert_equal(found.isnull(), original["heat"].isnull())


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_new_variable_must_fit_the_coordinates_of_its_group(zarr_format, source):
    dataset(source, zarr_format)
    with pytest.raises(tw.RefusedError, match=r"2 pixels along y, but in .* that coordinate has 3"):
        run(source / "heat", source / "coarse", tw.ops.downsample)
    run(source / "heat", source / "smooth", tw.ops.uniform)
    assert "smooth" in opened(source, consolidated=False)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_rerun_mends_coordinates_and_keeps_what_the_user_added(zarr_format, source, output):
    dataset(source, zarr_format)
    run(source / "heat", output, tw.ops.copy)
    before = contents(output)
    shutil.rmtree(output / "time")
    run(source / "heat", output, tw.ops.copy)
    assert contents(output) == before
    assert opened(output)["heat"].attrs["tilewright"]["state"] == "complete"
    zarr.open_group(output, use_consolidated=False).attrs["note"] = "mine"
    run(source / "other", output / "more", tw.ops.copy)
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(output)
    zarr.open_array(source / "x")[0] = -10
    assert run(source / "heat", output, tw.ops.copy).objects.computed == 0
    found = opened(output)
    assert (found.attrs["note"], list(found["more"]), found["x"][0]) == ("mine", [1, 2], -10)
    assert [found[name].attrs["tilewright"]["state"] for name in ("heat", "more")] == ["complete"] * 2


@needs_data
def test_public_sea_temperatures(output):
    source = DATA / "pygeoapi/analysed_sst.zarr"
    run(source / "analysed_sst", output, tw.ops.copy)
    found = opened(output)["analysed_sst"]
    assert found.attrs.pop("tilewright")["state"] == "complete"
    xarray.testing.assert_identical(found, opened(source, consolidated=False)["analysed_sst"])


@needs_data
@pytest.mark.parametrize(("name", "part"), [("landsat_v2", ":1"), ("shade_v2_F_delta", "")])
def test_gdal_finds_the_same_place_and_no_data_value(name, part, fresh):
    rasterio = pytest.importorskip("rasterio")

    def described(path):
        with rasterio.open(f'ZARR:"{path}":/{name}{part}') as raster:
            return (raster.crs, raster.transform), raster.nodata, raster.read(1)

    shutil.copytree(DATA / f"gdal/{name}.zarr", source := fresh())  # GDAL may write beside what it opens.
    place, nodata, values = described(source)
    run(source / name, copy := fresh(), tw.ops.copy, chunks=(chunks := (3, 718, 791) if part else 1024))
    assert described(copy)[:2] == (place, nodata)
    assert_same(described(copy)[2], values)
    run(source / name, mask := fresh(), tw.ops.threshold(99), chunks=chunks, zarr_format=2)
    assert described(mask)[:2] == (place, None)
    assert_same(described(mask)[2], ((values > 99) & (values != nodata)).astype("uint8"))
    assert opened(mask)[name].dims[-2:] == ("Y", "X")
    if part:  # The CRS of several bands is in a sidecar, where the GDAL within rasterio does not look.
        sidecars = (ElementTree.parse(path / "pam.aux.xml").getroot() for path in (source, mask))
        before, after = ({array.get("name"): array.findtext("SRS") for array in root} for root in sidecars)
        assert after == before
    else:
        assert place[0].to_epsg() == 3857


@needs_data
def test_gdals_zarr_3_keeps_its_crs_and_no_data_value(output):
    """The GDAL within rasterio is too old to open the source, so the result is in format 2."""
    rasterio = pytest.importorskip("rasterio")
    run(DATA / "gdal/shade_v3.zarr/shade_v3", output, tw.ops.copy, zarr_format=2, chunks=1024)
    with rasterio.open(output) as raster:
        assert (raster.crs.to_epsg(), raster.nodata) == (3857, 255)
        np.testing.assert_allclose(raster.xy(0, 0), [read(DATA / "gdal/shade_v3.zarr" / axis)[0] for axis in "XY"])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_bare_nan_in_attributes_becomes_json(zarr_format, source, output):
    attributes = {"missing_value": np.nan, "range": [-np.inf, 1]}
    write(source, data := np.array([1, np.nan, 3]), 2, attributes=attributes, zarr_format=zarr_format)
    run(source, output, tw.ops.copy)
    run(output, again := output.with_name("again"), tw.ops.maximum(size=3))
    assert_same(read(again), data)
    assert zarr.open_array(output).attrs["range"] == ["-Infinity", 1]


def test_a_plate_in_a_bucket(s3, source, tmp_path, fresh, monkeypatch):
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0.2)
    plate(source)
    image(other := fresh())
    run(other, earlier := fresh(), tw.ops.copy)
    there, output = Place(f"{s3.bucket()}/in.zarr").upload(source), Place(f"{s3.bucket()}/out.zarr").upload(earlier)
    assert computed(run(there.url, output.url, tw.ops.copy, overwrite=True)) == [2, 2]
    assert is_complete(output.url)
    run(source, local := fresh(), tw.ops.copy)
    assert contents(output.download(fresh())) == contents(local)
    assert not output.keys(".tilewright")


def test_labels_their_pyramid_and_their_table_in_a_bucket(s3, source, fresh, monkeypatch):
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0.2)
    array, there = write(source, np.eye(8, dtype="u1"), 4), Place(f"{s3.bucket()}/out.zarr")
    for _ in range(2):
        run(source, there.url, tw.ops.label, pyramid=1, pyramid_method="max")
        expected, copy = ndimage.label(array[...], output=np.uint32)[0], there.download(fresh())
        assert_same(read(copy / "0"), expected)
        assert_same(read(copy / "1"), expected[1::2, 1::2])
        array[0, 0] = 0
    assert tw.verify(there.url).state == "complete"
    assert tw.measure(there.url, to=f"{there.url}.csv", inline=True).table["rows"] == 7
    assert len(Place(there.url.rpartition("/")[0])["out.zarr.csv"].splitlines()) == 8


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize("history", ["fresh", "another job", "an array", "edited coordinate"])
def test_the_same_command_mends_a_kill_at_any_change_to_the_group(history, source, output, fresh, monkeypatch):
    def planned(path, overwrite=history in ("another job", "an array")):
        planner = Planner([tw.ops.copy], with_defaults({"overwrite": overwrite}))
        return planner.plan(*array_pairs(source / "a", path), {})[0]

    def pictured(move, old, new):
        move(old, new)
        if "/lease/" not in new and str(output) in new:
            shutil.copytree(output, picture := fresh())
            pictures.append(picture)

    xarray.Dataset({"a": ("x", [1, 2])}, {"x": [5, 6]}).to_zarr(source, zarr_format=2, consolidated=False)
    if history == "an array":
        write(output, noise((2, 2)), 1)
    elif history != "fresh":
        run(source / "a", output, tw.ops.threshold(1) if history == "another job" else tw.ops.copy)
    earlier = contents(output)
    zarr.open_array(source / "x")[0] = 4
    pictures = []
    with monkeypatch.context() as patch:
        for name in ("link", "rename"):
            patch.setattr(disk, name, functools.partial(pictured, getattr(disk, name)))
        patch.setattr(lease, "_BEAT_SECONDS", 60)
        planned(output).output.prepare(lambda: None)
    assert len(pictures) > 3
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    for picture in pictures:
        assert not is_complete(picture) or contents(picture) == earlier
        planned(picture).output.prepare(lambda: None)
        assert contents(picture) == contents(output)
        assert not (picture / ".tilewright").exists()
    run_job(planned(output))
    run_job(planned(clean := fresh()))
    assert contents(output) == contents(clean)
