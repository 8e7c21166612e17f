"""`--overwrite` deletes a job's output or one plain array, and nothing that cannot be made again."""

import functools
import shutil
import threading
import warnings

import numpy as np
import pytest
import xarray
import zarr
from support import assert_same, job_of, noise, read, released, run, snapshot, write
from support.commands import invoke, invoke_json
from support.groups import WELLS, dataset, image, opened, plate
from support.servers import Place

import tilewright as tw
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.storage.stores import disk
from tilewright.storage.stores.remote import staging

COPY, DOUBLE = tw.ops.copy, tw.ops.rescale(scale=2)
DRAWN = np.arange(48, dtype="u1").reshape(6, 8)


@pytest.fixture
def refused(tmp_path):
    """Checks that a call is refused with this message, and changes no file."""

    def refused(message, source, output, *steps, call=run, overwrite=True, **options):
        before = snapshot(tmp_path)
        with pytest.raises(tw.RefusedError, match=message):
            call(source, output, *(steps or [COPY]), overwrite=overwrite, **options)
        assert snapshot(tmp_path) == before

    return refused


def add_labels(path):
    """As an annotation tool does."""
    labels = zarr.open_group(path).create_group("labels", attributes={"labels": ["manual"]})
    labels.create_group("manual", attributes={"image-label": {}}).create_array("0", data=DRAWN)


def series(path, x=(5, 6), zarr_format=2):
    made = xarray.Dataset({"a": ("x", np.arange(1, len(x) + 1))}, {"x": list(x)})
    made.to_zarr(path, zarr_format=zarr_format, consolidated=False)
    return path / "a"


def add_variable(path, **variables):
    with warnings.catch_warnings(action="ignore"):
        xarray.Dataset(variables, attrs=dict(zarr.open_group(path).attrs)).to_zarr(path, mode="a")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("pyramid", [False, True])
def test_another_programs_group_is_refused_and_its_arrays_named(overwrite, pyramid, source, output, refused):
    write(source, DRAWN, 4)
    zarr.open_group(output).create_group("day1").create_array("raw", data=DRAWN)
    run(source, output / "mask", COPY)
    refused("no such group. It holds day1/raw, mask", source, output, overwrite=overwrite, pyramid=pyramid)
    run(source, output / "mask", DOUBLE, overwrite=True)
    assert_same(read(output / "mask"), DRAWN * 2)


def test_an_array_within_an_array_is_not_deleted(source, output, refused):
    write(source, DRAWN, 4)
    run(source, output, COPY)
    write(output / "1", DRAWN, 4)
    refused("it holds 1/", source, output, DOUBLE)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarrays_copy_of_an_output_is_not_taken_for_one(zarr_format, source, output, fresh, refused):
    run(variable := series(source, zarr_format=zarr_format), output, COPY)
    opened(output, consolidated=False).to_zarr(edited := fresh(), zarr_format=zarr_format, consolidated=False)
    refused("no such group", variable, edited, DOUBLE)


def test_a_level_of_the_sources_image_is_refused(source, output, fresh, refused):
    image(source)
    write(other := fresh(), noise((2, 6, 8)), 4)
    for given in (source, source / "s0"):
        refused("s1 is a level of the same image as the source", given, source / "s1")
    refused("level of the same image", other, source / "s1", mask=source)
    refused("is a level of the image", other, source / "s1")
    write(source / "extra", DRAWN, 4, zarr_format=2)
    refused("is a part of the source", source, source / "extra")
    run(source, output, COPY, pyramid=1)
    refused("s0 is a level of the same image", output / "s1", output / "s0")
    refused("is a level of the image", other, output / "s1")
    for step in (COPY, DOUBLE):
        run(source, source / "labels/found", step, overwrite=True)
    assert_same(read(source / "labels/found/s0"), read(source / "s0") * 2)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_coordinate_of_the_source_is_refused(zarr_format, source, fresh, refused):
    @tw.task(halo=0)
    def added(tile, more):
        return tile + more

    dataset(source, zarr_format)
    for name in ("x", "edges", "crs", "height"):
        refused(f"{name} is a coordinate, bounds or grid mapping of the source", source / "heat", source / name)
    write(plain := fresh(), noise((2, 3, 4), "int16"), 4)
    refused("grid mapping of the source", plain, source / "crs", added, inputs={"more": source / "heat"})
    refused("is a coordinate of", plain, source / "x")
    run(source / "heat", source / "other", COPY, overwrite=True)
    assert_same(read(source / "other"), read(source / "heat"))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("moved", [False, True])
def test_what_the_source_was_made_from_is_refused(moved, overwrite, tmp_path, refused):
    write((folder := tmp_path / "before") / "raw", DRAWN, 4)
    run(folder / "raw", folder / "image", COPY, pyramid=1)
    run(folder / "image/1", folder / "last", DOUBLE)
    if moved:
        folder = folder.rename(tmp_path / "after")
    for given, target in [("image", "raw"), ("image/1", "raw"), ("last", "raw"), ("last", "image")]:
        refused("was made from", folder / given, folder / target, overwrite=overwrite)
    refused("a level of the same image as .*, from which", folder / "last", folder / "image/0", overwrite=overwrite)


def test_what_the_source_was_made_from_is_refused_in_a_bucket(s3, source, monkeypatch):
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0.05)
    write(source, DRAWN, 8)
    first, second = (Place(f"{bucket}/{name}") for bucket in [s3.bucket()] for name in ("first", "second"))
    run(source, first, COPY)
    run(first, second, COPY)
    for target in (first, source):
        with pytest.raises(tw.RefusedError, match="was made from"):
            run(second, target, DOUBLE, overwrite=True)


def test_many_sources_spare_each_others_origins(tmp_path, refused):
    for name, other in ("ab", "ba"):
        write(tmp_path / "raw" / name, DRAWN, 8)
        run(tmp_path / "raw" / name, tmp_path / "same" / name, COPY)
        run(tmp_path / "raw" / name, tmp_path / "crossed" / other, COPY)
    for folder in ("same", "crossed"):
        refused("was made from", f"{tmp_path}/{folder}/*", f"{tmp_path}/raw/{{name}}")


def test_a_table_replaces_no_part_or_origin_of_its_source(source, output, tmp_path, refused):
    def stats(source, to, step, overwrite):
        tw.stats(source, to=to, overwrite=overwrite, inline=True)

    np.save(raw := tmp_path / "raw.npy", DRAWN)
    run(raw, output, COPY)
    refused("was made from", output, raw, call=stats)
    refused("a coordinate", series(source), source / "x/0", call=stats)


@pytest.mark.parametrize("pyramid", [False, 1])
def test_added_labels_are_kept(pyramid, source, output):
    data = image(source)
    run(source, output, COPY, pyramid=2)
    add_labels(output)
    (output / "labels/notes.txt").write_text("drawn on Monday")
    shutil.copytree(output / "s1", output / "backup")
    before = snapshot(output / "labels"), snapshot(output / "backup")
    with pytest.raises(tw.RefusedError, match=r"delete its arrays s0, s1, s2\. That keeps backup, labels\."):
        run(source, output, DOUBLE, pyramid=pyramid)
    run(source, output, DOUBLE, pyramid=pyramid, overwrite=True)
    assert (snapshot(output / "labels"), snapshot(output / "backup")) == before
    assert sorted(zarr.open_group(output)) == ["backup", "labels", "s0", "s1"][: 4 if pyramid else 3]
    assert_same(read(output / "s0"), data * 2)


def test_labels_that_cannot_be_kept_are_refused(source, output, fresh, refused):
    image(source)
    run(source, output, COPY)
    add_labels(output)
    refused("holds labels/manual/0, .* is a bare array", source / "s0", output)
    refused("from Zarr format 2 to 3", source, output, zarr_format=3)
    write(output / "s1", DRAWN, 4, zarr_format=2)
    refused("holds s1, .* would write there", source, output, pyramid=1)
    shutil.rmtree(output / "s1")
    write(other := fresh(), noise((2, 6, 8)), 4, zarr_format=2)
    run(other, output / "s1", COPY)
    refused("holds s1, .* would write there", source, output, pyramid=1)


def test_a_plate_keeps_labels_in_the_wells_that_remain(source, output, refused):
    plate(source, [*WELLS, "A/2"])
    run(source, output, COPY)
    for well in ("A/1", "A/2"):
        add_labels(output / well / "0")
    plate(source)
    refused("no group A/2/0", source, output, DOUBLE)
    shutil.rmtree(output / "A/2/0/labels")
    run(source, output, DOUBLE, overwrite=True)
    assert_same(read(output / "A/1/0/labels/manual/0"), DRAWN)
    assert not (output / "A/2").exists()
    image(output / "A/1/1")
    zarr.open_group(output / "A/1").attrs["well"] = {"images": [{"path": "0"}, {"path": "1"}]}
    refused("would no longer list it", source, output)


def test_a_live_job_within_a_replaced_group_goes_on(source, output):
    image(source)
    run(source, output, COPY)
    live = lease.Lease(store_at(output / "labels/cells"), RunStatus(), lambda: None)
    try:
        run(source, output, DOUBLE, overwrite=True)
        live.staging.check()
    finally:
        live.release("interrupted")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_added_variable_keeps_its_coordinates(zarr_format, source, output, fresh, refused):
    run(variable := series(source, zarr_format=zarr_format), output, COPY)
    add_variable(output, mine=("x", [7, 8]))
    refused("dimension x would go from 2 to 3", series(fresh(), (5, 6, 7), zarr_format), output)
    refused("would change its coordinate x", series(fresh(), (50, 60), zarr_format), output)
    run(variable, output, DOUBLE, overwrite=True)
    expected = xarray.Dataset({"a": ("x", [2, 4]), "mine": ("x", [7, 8])}, {"x": [5, 6]})
    xarray.testing.assert_equal(opened(output), expected)
    other = xarray.Dataset({"b": ("t", [9])}, {"t": [0]})
    other.to_zarr(unrelated := fresh(), zarr_format=zarr_format, consolidated=False)
    run(unrelated / "b", output, COPY, overwrite=True)
    xarray.testing.assert_equal(opened(output), expected.drop_vars("a").merge(other))


def test_an_added_coordinate_is_not_taken_for_a_copied_one(source, output, refused):
    xarray.Dataset({"a": ("x", [1, 2])}).to_zarr(source, zarr_format=2, consolidated=False)
    run(source / "a", output, COPY)
    add_variable(output, x=("x", [70, 80]))
    run(source / "a", output, DOUBLE, overwrite=True)
    assert opened(output)["x"].values.tolist() == [70, 80]
    xarray.Dataset(coords={"x": [5, 6]}).to_zarr(source, mode="a", consolidated=False)
    refused("holds x, .* would write there", source / "a", output, DOUBLE, overwrite=False)


def test_a_released_group_is_replaced_with_its_coordinates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released.unpack("group-finished", tmp_path)
    write("plain.zarr", DRAWN, 4)
    run("plain.zarr", "out.zarr", COPY, overwrite=True)
    assert_same(read("out.zarr"), DRAWN)


@pytest.mark.parametrize("kind", ["array", "group"])
def test_files_that_macos_leaves_do_not_block_a_replacement(kind, source, output):
    data = image(source)
    run(given := source if kind == "group" else source / "s0", output, COPY, zarr_format=3)
    for path in list(output.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7" + bytes(90))
    run(given, output, DOUBLE, overwrite=True)
    assert_same(read(output / "s0" if kind == "group" else output), data * 2)


def test_a_dry_run_lists_what_would_go(source, output, fresh):
    image(source)
    run(source, output, COPY, pyramid=1)
    add_labels(output)
    before = snapshot(output)
    words = ["run", source, output, "copy", "--inline", "--dry-run", "--overwrite"]
    plan = invoke_json(*words)["plan"]
    assert (plan["deletes"], plan["keeps"]) == ([f"{output}/s0", f"{output}/s1"], [f"{output}/labels"])
    assert f"Deletes  {output}/s1" in invoke(*words).output
    assert invoke_json(*words, "--pyramid", "1")["plan"]["deletes"] == []
    assert snapshot(output) == before
    write(plain := fresh(), DRAWN, 4)
    assert run(source / "s0", plain, COPY, overwrite=True, dry_run=True).plan["deletes"] == [str(plain)]


@pytest.mark.exhaustive
def test_a_kill_at_any_change_keeps_an_added_variable(source, output, fresh, monkeypatch):
    def pictured(move, old, new):
        move(old, new)
        if "/lease/" not in new:
            pictures.append(shutil.copytree(output, fresh()))

    run(variable := series(source), output, COPY)
    add_variable(output, mine=("x", [7, 8]))
    pictures = []
    with monkeypatch.context() as patch:
        for name in ("link", "rename"):
            patch.setattr(disk, name, functools.partial(pictured, getattr(disk, name)))
        patch.setattr(lease, "_BEAT_SECONDS", 60)
        job_of(variable, output, DOUBLE, overwrite=True).output.prepare(lambda: None)
    assert len(pictures) > 10
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    expected = xarray.Dataset({"a": ("x", [2, 4]), "mine": ("x", [7, 8])}, {"x": [5, 6]})
    for picture in pictures:
        run(variable, picture, DOUBLE, overwrite=True)
        xarray.testing.assert_equal(opened(picture), expected)


@pytest.mark.exhaustive
def test_a_kill_at_any_change_in_a_bucket_keeps_added_labels(s3, source, output, fresh, monkeypatch):
    def take_picture(request):
        if request.method in ("PUT", "POST") and "/lease/" not in request.path and "/tmp/" not in request.path:
            with one_at_a_time:
                picture = there.contents()
                pictures[frozenset(key for key in picture if "/lease/" not in key and "/tmp/" not in key)] = picture
                return s3.answer(request)

    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0.02)
    write(source, DRAWN, 8)
    run(source, output, COPY, pyramid=1)
    add_labels(output)
    bucket, pictures, one_at_a_time = s3.bucket(), {}, threading.Lock()
    there = Place(f"{bucket}/out").upload(output)
    s3.hook = take_picture
    tw.run(source, there, DOUBLE, pyramid=1, overwrite=True, inline=True)
    s3.reset()
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    replacing = [picture for picture in pictures.values() if ".tilewright/replacing.json" in picture]
    assert len(replacing) > 3
    for number, picture in enumerate(replacing):
        left = Place(f"{bucket}/{number}")
        for key, content in picture.items():
            left[key] = content
        run(source, left, DOUBLE, pyramid=1, overwrite=True)
        copy = left.download(fresh())
        assert_same(read(copy / "0"), DRAWN * 2)
        assert_same(read(copy / "labels/manual/0"), DRAWN)
