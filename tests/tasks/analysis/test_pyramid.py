"""`--pyramid`: valid OME-Zarr images whose levels never lag behind their full resolution."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from support import assert_same, noise, read, run, snapshot, write
from support.commands import invoke
from support.groups import WELLS, image, plate, validated

import tilewright as tw
from tilewright._report.page import write_report
from tilewright.tasks.analysis.downsampling import Downsample


def levels(path, zarr_format=3):
    """Each one's path, scale and translation."""
    datasets = validated(path, "Image", zarr_format).multiscales[0].datasets
    return [
        (d.path, d.coordinateTransformations[0].scale, d.coordinateTransformations[1].translation) for d in datasets
    ]


def halved(data):
    """The maximum, over the last two axes."""
    padded = np.pad(data, [(0, 0)] * (data.ndim - 2) + [(0, n % 2) for n in data.shape[-2:]])
    return np.maximum.reduce([padded[..., y::2, x::2] for y in (0, 1) for x in (0, 1)])


def assert_levels(path, data, count):
    for number in range(count + 1):
        assert_same(read(path / str(number)), data)
        data = halved(data)


def computed(result):
    return [stage.objects.computed for stage in result.outputs[0].stages]


def copy(source, output, pyramid=2, **options):
    return run(source, output, tw.ops.copy, pyramid=pyramid, pyramid_method="max", **options)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_scales_and_translations(zarr_format, source, output):
    write(source, data := noise((8, 8), "float64"), 4)
    run(source, output, tw.ops.copy, pyramid=2, zarr_format=zarr_format)
    expected = [("0", [1, 1], [0, 0]), ("1", [2, 2], [0.5, 0.5]), ("2", [4, 4], [1.5, 1.5])]
    assert levels(output, zarr_format) == expected
    np.testing.assert_allclose(read(output / "2"), data.reshape(2, 4, 2, 4).mean(axis=(1, 3)))


def test_labels_are_never_averaged(source, fresh):
    values = np.array([[0, 10], [10, 10]], "u4")
    write(source, values, 2)
    run(source, told := fresh(), tw.ops.copy, pyramid=1, pyramid_method="mode")
    group = zarr.open_group(told)
    group.attrs["ome"] = group.attrs["ome"] | {"image-label": {}}
    run(told, marked := fresh(), tw.ops.copy, pyramid=1)
    assert read(told / "1").tolist() == read(marked / "1").tolist() == [[10]]

    write(source, np.array([[1, 0, 1, 0, 1, 0], [0, 0, 0, 0, 1, 1]], "u1"), 2)
    run(source, labelled := fresh(), tw.ops.label, pyramid=1)
    assert read(labelled / "1").tolist() == [[0, 0, 3]]
    validated(labelled, "ImageLabel", 3)


def test_only_the_finest_axes_of_space_are_halved(tmp_path, output):
    sizes = {"PhysicalSizeZ": 1, "PhysicalSizeY": 0.25, "PhysicalSizeX": 0.25}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", noise((2, 2, 9, 33, 40)), metadata={"axes": "TCZYX", **sizes})
    run(path, output, tw.ops.copy, pyramid=3)
    assert [scale for _, scale, _ in levels(output)] == [[1, 1, max(1, n), n, n] for n in (0.25, 0.5, 1, 2)]
    assert levels(output)[3][2] == [0, 0, 0.5, 0.875, 0.875]
    assert read(output / "3").shape == (2, 2, 5, 5, 5)
    assert validated(output, "Image", 3).multiscales[0].axes[-1].unit == "micrometer"


@pytest.mark.parametrize(("shape", "wanted", "count"), [((70, 9), True, 4), ((3, 3), True, 1), ((5, 2), 9, 3)])
def test_how_many_levels(shape, wanted, count, source, output):
    write(source, data := noise(shape), 8)
    copy(source, output, wanted)
    assert len(levels(output)) == count + 1
    assert_levels(output, data, count)


@pytest.mark.parametrize("layout", [{}, {"shards": 8}, {"zarr_format": 2}], ids=str)
def test_levels_follow_an_edit_and_damage(layout, source, output, fresh):
    array = write(source, noise((30, 32)) // 2, 4, **layout)
    copy(source, output)
    array[13, 13] = 65535
    assert computed(copy(source, output)) == [1, 1, 1]
    assert_levels(output, array[...], 2)
    array[:16] = 0
    copy(source, output, accept="missing-source")
    assert_levels(output, array[...], 2)

    key = "1/3/1" if "zarr_format" in layout else "1/c/1/1" if layout else "1/c/3/1"
    (output / key).write_bytes(b"spoilt")
    with pytest.raises(tw.FailedError, match=key):
        tw.verify(output)
    assert {zarr.open_array(output / name).attrs["tilewright"]["state"] for name in "012"} == {"incomplete"}
    assert computed(copy(source, output))[:2] == [0, 1]
    shutil.rmtree(output / "2")
    assert computed(copy(source, output))[:2] == [0, 0]
    assert_levels(output, array[...], 2)
    assert {zarr.open_array(output / name).attrs["tilewright"]["state"] for name in "012"} == {"complete"}
    moved = shutil.copytree(output, fresh(), copy_function=shutil.copyfile)
    assert computed(copy(source, moved))[0] == 0
    assert_levels(moved, array[...], 2)


def test_a_level_is_no_source_until_all_are_made(source, output, fresh, monkeypatch):
    array = write(source, noise((16, 16)) // 2, 4)
    copy(source, output)
    array[0, 0] = 65535
    with monkeypatch.context() as patch:
        patch.setattr(Downsample, "apply", lambda *arguments: 1 / 0)
        with pytest.raises(tw.FailedError, match="ZeroDivisionError"):
            copy(source, output)
    assert tw.status(output).state == "failed"
    for path in (output, output / "2"):
        with pytest.raises(tw.RefusedError, match="unfinished output"):
            run(path, fresh(), tw.ops.copy)
    assert "level 1" in write_report(output, fresh().with_suffix(".html")).read_text()
    assert computed(copy(source, output)) == [0, 1, 1]


def test_another_pyramid_is_another_job_and_leaves_no_old_level(source, output):
    data = image(source)
    copy(source, output, 3)
    assert [path for path, _, _ in levels(output, 2)] == ["s0", "s1", "s2", "s3"]
    before = snapshot(output)
    for options in ({"pyramid": 1, "pyramid_method": "max"}, {"pyramid": 3}, {}):
        with pytest.raises(tw.RefusedError, match="different job"):
            run(source, output, tw.ops.copy, **options)
    assert snapshot(output) == before
    copy(source, output, 1, overwrite=True)
    assert levels(output, 2)[1:] == [("s1", [1, 1, 1], [0, 0.25, 0.25])]
    assert sorted(path.name for path in output.glob("s*")) == ["s0", "s1"]
    assert_same(read(output / "s1"), halved(data))


def test_an_array_of_the_users_is_not_taken_for_a_level(source, output):
    write(source, noise((8, 8)), 4)
    copy(source, output, 1)
    shutil.rmtree(output / "1")
    write(output / "1", mine := noise((3, 3)), 3)
    for overwrite in (False, True):
        with pytest.raises(tw.RefusedError, match="holds 1, which its job did not write"):
            copy(source, output, 1, overwrite=overwrite)
    assert_same(read(output / "1"), mine)
    shutil.rmtree(output / "1")
    copy(source, output, 1)
    assert_levels(output, read(source), 1)


def test_verify_names_the_remedy_for_a_resized_level(source, output):
    write(source, noise((16, 16)), 4)
    copy(source, output, 1)
    zarr.open_array(output / "1").resize((4, 4))
    with pytest.raises(tw.FailedError, match="with --overwrite"):
        tw.verify(output)
    copy(source, output, 1, overwrite=True)
    assert_levels(output, read(source), 1)


def test_places_may_be_whole_numbers_and_follow_a_correction(source, output):
    array = write(source, noise((8, 8)), 4, dimension_names="yx")
    for size in (1, 5):
        array.attrs.update(
            {"pixel_size": {"y": size, "x": size, "z": "thin"}, "spatial:transform": [size, 0, 9, 0, -3, 7]}
        )
        copy(source, output, 1)
        found = zarr.open_array(output / "1").attrs
        assert found["pixel_size"] == {"y": 2 * size, "x": 2 * size}
        assert found["spatial:transform"] == [2 * size, 0, 9, 0, -6, 7]
        assert levels(output)[1][1] == [2 * size] * 2


def test_the_groups_own_metadata_is_restored(source, output):
    write(source, noise((8, 8)), 4)
    copy(source, output, 1)
    with pytest.raises(tw.RefusedError, match="a different job, whose output is a group"):
        run(source, output, tw.ops.copy)
    (output / "zarr.json").unlink()
    assert computed(copy(source, output, 1)) == [0, 0]
    assert len(levels(output)) == 2


def test_each_image_of_a_plate_gets_one(source, output):
    plate(source)
    copy(source, output, 1)
    validated(output, "HCS", 2)
    for well in WELLS:
        assert_same(read(output / well / "0/s1"), halved(read(source / well / "0/s0")))


def test_absent_chunks_stay_absent_in_every_level(source, output, monkeypatch):
    array = zarr.create_array(source, shape=(512, 512), chunks=(32, 32), dtype="u2")
    array[100, 100] = 9
    apply, calls = Downsample.apply, []
    monkeypatch.setattr(Downsample, "apply", lambda *arguments: calls.append(1) or apply(*arguments))
    copy(source, output, 3)
    assert len(calls) == 3
    assert_levels(output, array[...], 3)


def test_the_option_takes_a_number_or_none(source, fresh):
    write(source, noise((32, 8)), 4)
    for words, count in (("--pyramid copy", 3), ("copy --pyramid 1", 1), ("copy --pyramid", 3)):
        done = invoke("run", source, fresh(), *words.split(), "--inline", "--json")
        assert len(json.loads(done.stdout)["outputs"][0]["stages"]) == count + 1
    planned = invoke("run", source, output := fresh(), "label", "--pyramid", "--dry-run", "--json")
    assert (json.loads(planned.stdout)["state"], output.exists()) == ("planned", False)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8,), {"pyramid": True}, "two or three of space"),
        ((2,) * 6, {"pyramid": True}, "at most one of time"),
        ((8, 8), {"pyramid": 0}, "--pyramid must be a whole number"),
        ((8, 8), {"pyramid_method": "max"}, "for a run with --pyramid"),
        ((8, 8), {"pyramid": 1, "pyramid_method": "avg"}, "--pyramid-method"),
    ],
)
def test_refusals(shape, options, message, source, output):
    write(source, noise(shape), 2)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, tw.ops.copy, **options)
    assert not output.exists()
