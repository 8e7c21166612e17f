"""Labels that are written into an image's `labels` group, as ome-zarr-models and zarr-python read them."""

import json
import shutil
import subprocess
import warnings

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import COMMAND, DATA, assert_same, needs_data, read, run, snapshot, write
from support.groups import plate, validated
from support.power_cuts import recording, restore

import tilewright as tw
from tilewright.storage.checkpoint import lease
from tilewright.storage.stores.folder_staging import FolderStaging

STEPS = tw.ops.threshold(0), tw.ops.label
HALVING = [(4, 8, 8), (2, 4, 4)]


def image(path, zarr_format=3, shapes=HALVING, scales=None, names="zyx", chunks=8):
    """An image whose scales follow its shapes, unless they are given. Its last level alone has a translation."""
    datasets = []
    for number, shape in enumerate(shapes):
        scale = scales[number] if scales else np.divide(shapes[0], shape).tolist()
        transformations = [{"type": "scale", "scale": [float(size) for size in scale]}]
        if number == len(shapes) - 1:
            transformations.append({"type": "translation", "translation": [2.5] * len(shape)})
        datasets.append({"path": f"s{number}", "coordinateTransformations": transformations})
    axes = [
        {"name": name, "type": "channel"} if name == "c" else {"name": name, "type": "space", "unit": "meter"}
        for name in names
    ]
    multiscale = {"axes": axes, "datasets": datasets}
    attributes = {"ome": {"version": "0.5", "multiscales": [multiscale]}}
    zarr.open_group(
        path,
        zarr_format=zarr_format,
        attributes=attributes if zarr_format == 3 else {"multiscales": [multiscale | {"version": "0.4"}]},
    )
    values = (np.random.default_rng(0).random(shapes[0]) < 0.3).astype("u2")
    for number, shape in enumerate(shapes):
        level = np.ones(shape, "u2") if number else values
        write(
            path / f"s{number}",
            level,
            chunks,
            zarr_format=zarr_format,
            dimension_names=names if zarr_format == 3 else None,
        )
    return values


def ome(path):
    attributes = dict(zarr.open_group(path, mode="r").attrs)
    return attributes.get("ome", attributes)


def listed(path):
    return ome(path / "labels")["labels"]


def levels(path):
    """The shape and the transformations of each level."""
    datasets = ome(path)["multiscales"][0]["datasets"]
    return [(zarr.open_array(path / each["path"]).shape, each["coordinateTransformations"]) for each in datasets]


def assert_overlays(path, name, zarr_format):
    validated(path / "labels" / name, "ImageLabel", zarr_format)
    validated(path, "Image", zarr_format)
    assert name in validated(path / "labels", "Labels", zarr_format).labels
    assert levels(path / "labels" / name) == levels(path)
    ours, theirs = (ome(each)["multiscales"][0] for each in (path / "labels" / name, path))
    assert [ours.get(key) for key in ("axes", "coordinateTransformations")] == [
        theirs.get(key) for key in ("axes", "coordinateTransformations")
    ]


PYRAMIDS = {
    "rounded up": ([(5, 9, 11), (3, 5, 6), (2, 3, 3)], [(1, 1, 1), (2, 2, 2), (4, 4, 4)], (2, 2, 2)),
    "rounded down, with z left alone": ([(3, 9, 11), (3, 4, 5), (3, 2, 2)], None, (1, 2, 2)),
    "by three and four": ([(1, 10, 13), (1, 3, 4)], [(1, 1, 1), (2, 3, 4)], (1, 3, 4)),
    "by no whole number": ([(2, 15, 15), (2, 9, 9)], None, None),
    "one level": ([(2, 8, 8)], None, None),
}


@pytest.mark.parametrize(("name", "zarr_format"), list(zip(PYRAMIDS, [2, 3, 2, 3, 3], strict=True)))
def test_labels_have_the_levels_of_their_image(name, zarr_format, source):
    shapes, scales, factors = PYRAMIDS[name]
    values = image(source, zarr_format, shapes, scales)
    run(source, output := source / "labels/cells", *STEPS)
    assert_overlays(source, "cells", zarr_format)
    assert_same(full := read(output / "s0"), ndimage.label(values, output=np.uint32)[0])
    if factors:
        for index, value in np.ndenumerate(read(output / "s1")):
            box = full[tuple(slice(i * factor, (i + 1) * factor) for i, factor in zip(index, factors, strict=True))]
            assert value == np.bincount(box.ravel()).argmax()
    elif len(shapes) > 1:
        assert_same(
            read(output / "s1"), ndimage.zoom(full, np.divide(*shapes[::-1]), order=0, grid_mode=True, mode="nearest")
        )


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plain_array_takes_the_images_version_and_axes(zarr_format, source, fresh):
    values = image(source, zarr_format, [(2, 8, 6), (2, 4, 3)], names="cxy")
    write(plain := fresh(), values * 7, 8, zarr_format=5 - zarr_format)
    run(plain, source / "labels/drawn", tw.ops.copy)
    assert_overlays(source, "drawn", zarr_format)
    assert_same(read(source / "labels/drawn/0"), values * 7)
    assert set(np.unique(read(source / "labels/drawn/1"))) == {0, 7}
    write(plain, values.transpose(2, 1, 0), 8, dimension_names="yxc")
    run(plain, source / "labels/turned", tw.ops.copy)
    assert_overlays(source, "turned", zarr_format)
    assert_same(read(source / "labels/turned/0"), values)


def test_labels_of_a_channel_a_crop_or_a_lower_level_lie_where_they_came_from(source):
    image(source, shapes=[(2, 8, 8), (2, 4, 4)], names="cyx")
    run(source, source / "labels/crop", tw.ops.select(c=1, y=slice(2, 6)), *STEPS)
    run(source / "s1", source / "labels/coarse", *STEPS)
    validated(source, "Image", 3)
    found = {
        name: [(shape, *(each[each["type"]] for each in stated)) for shape, stated in levels(source / "labels" / name)]
        for name in listed(source)
    }
    assert found["crop"] == [((4, 8), [1, 1], [2, 0]), ((2, 4), [2, 2], [2.5, 2.5])]
    assert [(shape, scale, centre[1:]) for shape, scale, centre in found["coarse"]] == [
        ((2, 4, 4), [1, 2, 2], [2.5, 2.5]),
        ((2, 2, 2), [1, 4, 4], [3.5, 3.5]),
    ]


def consolidate(path):
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)


def nodes(path, *, use_consolidated):
    """The attributes of every node, and the shape of each array."""
    with warnings.catch_warnings(action="ignore"):
        group = zarr.open_group(path, mode="r", use_consolidated=use_consolidated)
        members = group.members(max_depth=None, use_consolidated_for_children=use_consolidated)
        return {name: (dict(node.attrs), getattr(node, "shape", None)) for name, node in members}


def assert_consolidated_is_true(path):
    assert nodes(path, use_consolidated=True) == nodes(path, use_consolidated=False)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_other_entries_stay_and_consolidated_metadata_follows(zarr_format, source):
    image(source, zarr_format)
    image(source / "labels/manual", zarr_format)
    attributes = {"labels": ["manual"]} if zarr_format == 2 else {"ome": {"version": "0.5", "labels": ["manual"]}}
    zarr.open_group(source / "labels", zarr_format=zarr_format).attrs.put(attributes | {"by": "hand"})
    consolidate(source)
    consolidate(source / "labels")
    manual, output = snapshot(source / "labels/manual"), source / "labels/cells"

    def check(*names):
        assert listed(source) == ["manual", *names]
        assert_consolidated_is_true(source)
        assert_consolidated_is_true(source / "labels")

    run(source, output, STEPS[0])
    check("cells")
    with pytest.raises(tw.FailedError):
        run(source / "s0", output, tw.task(halo=0)(lambda tile: 1 // 0), overwrite=True)
    check()
    run(source, output, STEPS[0], overwrite=True)
    check("cells")
    (output / "s1" / ("c/0/0/0" if zarr_format == 3 else "0/0/0")).write_bytes(b"damaged")
    with pytest.raises(tw.FailedError):
        tw.verify(output)
    check()
    assert run(source, output, STEPS[0]).state == "complete"
    check("cells")
    with pytest.raises(tw.RefusedError, match="deletes no such group"):
        run(source, source / "labels/manual", STEPS[0], overwrite=True)
    assert snapshot(source / "labels/manual") == manual
    assert zarr.open_group(source / "labels").attrs["by"] == "hand"


def test_an_image_in_a_consolidated_plate(source):
    plate(source)
    consolidate(source)
    run(source / "A/1/0", source / "A/1/0/labels/cells", STEPS[0])
    assert_overlays(source / "A/1/0", "cells", 2)
    assert_consolidated_is_true(source)
    with pytest.raises(tw.RefusedError, match="Add the path of one, such as A/1/0"):
        run(source, source / "A/1/0/labels/all", STEPS[0])


def test_a_job_that_overwrites_anothers_entry_puts_it_back(source, monkeypatch):
    def put(staging, key, data, original=FolderStaging.put):
        if key == "../../zarr.json" and "slow" in json.loads(data)["attributes"]["ome"]["labels"] and others:
            other = [*COMMAND, "run", source, source / "labels" / others.pop(), "copy", "--inline"]
            subprocess.run(other, check=True, capture_output=True)
            assert "quick" in listed(source)
        original(staging, key, data)

    image(source)
    others = ["quick"]
    monkeypatch.setattr(FolderStaging, "put", put)
    run(source, source / "labels/slow", STEPS[0])
    assert listed(source) == ["slow", "quick"]


def test_after_a_power_cut_only_complete_labels_are_listed(tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    source, output = root / "image", root / "image/labels/cells"
    values = image(source, 2)
    run(source, output, tw.ops.rescale(scale=2))
    with recording(root) as recorder:
        run(source, output, STEPS[0], overwrite=True)
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    pictures = list(recorder.pictures)
    states = set()
    for number, picture in enumerate(pictures[::3]):
        restore(picture, root)
        states.add(is_listed := "cells" in listed(source))
        if is_listed:
            assert {zarr.open_array(output / name).attrs["tilewright"]["state"] for name in ("s0", "s1")} == {
                "complete"
            }
        if number % 8 == 0:
            run(source, output, STEPS[0], overwrite=True)
            assert (listed(source), read(output / "s0").tolist()) == (["cells"], values.tolist())
    assert states == {True, False}


def test_an_image_that_is_an_output_stays_one(source, tmp_path, fresh):
    write(source, np.eye(8, dtype="u1"), 4)
    run(source, made := tmp_path / "made.ome.zarr", tw.ops.copy, pyramid=1)
    run(made, made / "labels/cells", tw.ops.label, region=":4")
    run(made, made / "labels/cells", tw.ops.label, pyramid=True)
    assert [each(path).state for each in (tw.status, tw.verify) for path in (made, made / "labels/cells")] == [
        "complete"
    ] * 4
    assert run(source, made, tw.ops.copy, pyramid=1).objects.computed == 0
    run(source, made, tw.ops.rescale(scale=2), pyramid=1, overwrite=True)
    run(made, copy := fresh(), tw.ops.copy)
    assert_same(read(copy / "0"), 2 * np.eye(8, dtype="u1"))
    assert_overlays(made, "cells", 3)
    assert read(made / "labels/cells/0").max() == 8


def test_refusals_change_nothing(source, fresh):
    def refused(message, given=source, step=STEPS[0], **options):
        before = snapshot(source)
        with pytest.raises(tw.RefusedError, match=message):
            run(given, source / "labels/cells", step, overwrite=True, **options)
        assert snapshot(source) == before

    image(source, 2)
    write(other := fresh(), np.ones((4, 8, 9), "u1"), 8)
    refused("must be integers, but the result is float32", step=tw.ops.cast("float32"))
    refused("Leave out --zarr-format", zarr_format=3)
    refused("Leave out --shards", shards=8)
    refused("has 1. Leave out --pyramid", pyramid=2)
    refused("9 pixels along x, and the image .* has 8", other)
    zarr.open_group(source / "labels", zarr_format=2, attributes={"labels": "manual"})
    refused("with a list of labels")
    write(source / "labels", np.ones(4, "u1"), 4, zarr_format=2)
    refused("with a list of labels")


@needs_data
@pytest.mark.parametrize(
    ("name", "zarr_format"), [("more/zarr-java/ome/v0.4", 2), ("ome-zarr-fiji/bf2raw_dataset_v5.ome.zarr/0", 3)]
)
def test_real_images(name, zarr_format, source):
    shutil.copytree(DATA / name, source, copy_function=shutil.copyfile)
    for folder in (source, *filter(lambda path: path.is_dir(), source.rglob("*"))):
        folder.chmod(0o755)
    run(source, source / "labels/found", tw.ops.threshold(float(read(source / "0").mean())), tw.ops.label)
    assert read(source / "labels/found/0").any()
    assert levels(source / "labels/found") == levels(source)
    validated(source / "labels/found", "ImageLabel", zarr_format)
    assert listed(source) == ["nuclei", "found"][zarr_format - 2 :]
