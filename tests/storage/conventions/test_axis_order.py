"""An output that is an OME-Zarr image has OME's order of axes. The oracle is a plain output, transposed by NumPy."""

import itertools
import os
import re

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, chunk_files, noise, read, run, run_accepting, snapshot, write
from support.groups import validated
from support.streams import listening

import tilewright as tw
from tilewright.storage.formats.reading import Reading
from tilewright.tasks.compute.transposing import Transpose
from tilewright.tasks.planning.array_pairs import array_pairs
from tilewright.tasks.planning.options import with_defaults
from tilewright.tasks.planning.output_plan import is_named_as_image
from tilewright.tasks.planning.planner import Planner

LENGTHS = {"t": 2, "c": 3, "z": 5, "y": 8, "x": 11, "position": 1}
CHUNKS = {"t": 1, "c": 2, "z": 2, "y": 3, "x": 4, "position": 1}


@pytest.fixture
def image(tmp_path):
    return tmp_path / "out.ome.zarr"


def stack(path, axes, **options):
    """Writes an array with these axes, and returns it and its values."""
    names = axes.split()
    data = noise([LENGTHS[name] for name in names], "uint8") | 1
    return write(path, data, [CHUNKS[name] for name in names], dimension_names=names, **options), data


def ordered(values, axes):
    names = axes.split()
    if "position" in names:
        values = values.squeeze(names.index("position"))
        names.remove("position")
    return values.transpose([names.index(name) for name in "tczyx" if name in names])


def job_for(source, output, *steps, format_1=False, **options):
    (pair,) = array_pairs(source, output, as_image=True, reading=Reading(format_1=format_1))
    return Planner(steps, with_defaults(options)).plan(pair, {})[0]


@tw.task(halo=None)
def less_least(tile):
    return tile - tile.min()


@tw.task(halo=0, add_axes={-1: 2})
def with_negative(tile):
    return tw.backend(tile)[0].stack([tile, ~tile], -1)


@pytest.mark.parametrize(
    ("axes", "zarr_format"),
    [("y x c", 2), ("z c y x", 3), ("t z c y x", 2), ("x y z c t", 3), ("t position c z y x", 3)],
)
def test_an_output_named_as_an_image_is_a_valid_one(axes, zarr_format, source, image):
    sizes = {"t": 9.0, "z": 2.0, "y": 0.5, "x": 0.25}
    _, data = stack(source, axes, attributes={"pixel_size": sizes})
    run(source, f"{image}/", tw.ops.copy, zarr_format=zarr_format)
    assert_same(read(image / "0"), ordered(data, axes))
    (multiscale,) = validated(image, "Image", zarr_format).multiscales
    names = [name for name in "tczyx" if name in axes.split()]
    assert [axis.name for axis in multiscale.axes] == names
    assert list(multiscale.datasets[0].coordinateTransformations[0].scale) == [sizes.get(name, 1) for name in names]
    assert zarr.open_array(image / "0").chunks == tuple(CHUNKS[name] for name in names)
    assert image.joinpath("0", *"c" * (zarr_format == 3), *"0" * len(names)).is_file()


def test_rgb_and_fijis_stacks_get_pyramids(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    rgb, fiji = noise((8, 12, 3), "uint8"), noise((4, 2, 8, 12))
    tifffile.imwrite(tmp_path / "rgb.tif", rgb, photometric="rgb")
    tifffile.imwrite(tmp_path / "fiji.tif", fiji, imagej=True, metadata={"axes": "ZCYX"})
    for name, expected in {"rgb": rgb.transpose(2, 0, 1), "fiji": fiji.swapaxes(0, 1)}.items():
        run(tmp_path / f"{name}.tif", output := tmp_path / f"{name}.zarr", tw.ops.copy, pyramid=1, pyramid_method="max")
        validated(output, "Image", 3)
        assert_same(read(output / "0"), expected)
        corners = itertools.product([slice(0, None, 2), slice(1, None, 2)], repeat=expected.ndim - 1)
        assert_same(read(output / "1"), np.max([expected[:, *corner] for corner in corners], axis=0))


CHAINS = {
    "sigma": ([tw.ops.gaussian(sigma=(1, 0, 0, 0.5, 2), mode="wrap")], {"tile": (4, 1, 2, 3, 8)}),
    "shards": ([tw.ops.median(size=3)], {"chunks": (1, 1, 3, 2, 4), "shards": (2, 1, 3, 4, 12)}),
    "downsample": ([tw.ops.downsample(factor=(2, 1, 1, 1, 3))], {"chunks": (2, 1, 2, 3, 2)}),
    "tiled task": ([less_least()], {"tile": (4, 1, 2, 6, 4)}),
    "region": ([tw.ops.copy()], {"region": "2:4,:,0:1,3:6"}),
    "label": ([tw.ops.threshold(level=150), tw.ops.label()], {"chunks": (3, 1, 2, 4, 11), "tile": (3, 1, 2, 8, 11)}),
    "label in a region": ([tw.ops.threshold(level=150), tw.ops.label()], {"region": "0:2,:,2:3,:,4:"}),
    "label in shards": (
        [tw.ops.threshold(level=150), tw.ops.label()],
        {"chunks": (3, 1, 2, 4, 11), "shards": (6, 1, 2, 4, 11)},
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_parameters_follow_the_sources_order(name, source, output, image):
    steps, options = CHAINS[name]
    stack(source, axes := "z position c y x")
    attributes = {"multiscales": [{"axes": [{"name": name} for name in axes.split()], "datasets": [{"path": "0"}]}]}
    attributes["multiscales"][0]["axes"][1]["type"] = "position"
    # The image around the array says that positions are not space, whatever is guessed from names.
    zarr.open_group(group := source.parent / "group", attributes=attributes)
    source = source.rename(group / "0")
    run(source, output, *steps, **options)
    run(source, image, *steps, pyramid=1, **options)
    assert_same(read(image / "0"), ordered(read(output), axes))
    assert read(output).any()
    plain, reordered = zarr.open_array(output), zarr.open_array(image / "0")
    assert reordered.chunks == ordered(np.empty(plain.chunks), axes).shape
    assert reordered.shards == (plain.shards and ordered(np.empty(plain.shards), axes).shape)
    assert tw.status(image).state == tw.verify(image).state == "complete"
    assert run(source, image, *steps, pyramid=1, **options).objects.computed == 0


def test_labels_are_numbered_in_the_sources_order(source, image):
    write(source, data := noise((12, 9), "uint8") > 170, (4, 3), dimension_names=["x", "y"])
    run(source, image, tw.ops.label)
    assert_same(read(image / "0"), ndimage.label(data)[0].T.astype("uint32"))


def test_channels_that_a_task_adds_last_come_first(source, image):
    _, data = stack(source, "y x")
    run(source, image, with_negative)
    assert_same(read(image / "0"), np.stack([data, ~data]))


def test_a_model_sees_the_sources_order(source, output, image):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    step = tw.ops.infer(torch.nn.Conv2d(3, 4, 3, padding=1).eval(), window=(4, 6), batch=1)
    stack(source, "y x c", attributes={"channel_names": ["a", "b", "c"]})
    run(source, output, step)
    run(source, image, step)
    np.testing.assert_allclose(read(image / "0"), ordered(read(output), "y x c"), rtol=1e-4, atol=1e-3, strict=True)
    assert "omero" not in zarr.open_group(image).attrs["ome"]


@pytest.mark.parametrize("shape", [(5, 1, 3, 8, 11), (3, 8, 11)])
def test_a_mask_lies_over_the_source(shape, source, output, image, tmp_path):
    write(
        source, noise((5, 1, 3, 8, 11), "uint8") | 1, (2, 1, 2, 3, 4), dimension_names=["c", "position", "x", "z", "y"]
    )
    axes = "c position x z y"
    mask = np.zeros(shape, bool)
    mask[..., 2, 1, 5] = mask[(0,) * (len(shape) - 2)][7, 0] = True
    write(tmp_path / "mask.zarr", mask, 2)
    for each in (output, image):
        run(source, each, tw.ops.copy, mask=tmp_path / "mask.zarr")
    assert 0 < np.count_nonzero(read(output)) < read(output).size / 2
    assert_same(read(image / "0"), ordered(read(output), axes))


@pytest.mark.parametrize(("axes", "shards"), [("z c y x", None), ("x y z c", (4, 4, 6, 4))])
def test_an_edit_recomputes_just_the_chunks_within_reach(axes, shards, source, image):
    # The grid of chunks is as long along every axis, so that a mix-up of axes would raise no error.
    array = write(source, data := noise((8, 8, 12, 8)), (2, 2, 3, 2), dimension_names=axes.split(), shards=shards)
    step = tw.ops.maximum(size=(3, 1, 1, 1))
    run(source, image, step, shards="none")
    before = chunk_files(image / "0")
    edited = np.s_[0:2, 2:4, 9:12, 4:6]
    array[edited] = data[edited] = 65535
    result = run(source, image, step, shards="none")
    expected = np.zeros((4,) * 4, bool)
    expected[0:2, 1, 3, 2] = True
    changed = {key for key, value in chunk_files(image / "0").items() if value != before[key]}
    assert changed == {"/".join(["c", *map(str, index)]) for index in np.argwhere(ordered(expected, axes))}
    assert result.objects.computed == 2
    assert_same(read(image / "0"), ordered(ndimage.maximum_filter(data, (3, 1, 1, 1)), axes))


def test_an_edit_reaches_labels(source, image):
    array = write(source, data := noise((9, 12), "uint8") > 170, (3, 4), dimension_names=["x", "y"])
    run(source, image, tw.ops.label)
    array[0:3, 8:12] = data[0:3, 8:12] = True
    run(source, image, tw.ops.label)
    assert_same(read(image / "0"), ndimage.label(data)[0].T.astype("uint32"))


def test_empty_regions_are_skipped(source, image, monkeypatch):
    def noted(self, tile, context, original=Transpose.apply):
        sizes.append(tile.size)
        return original(self, tile, context)

    sizes = []
    monkeypatch.setattr(Transpose, "apply", noted)
    data = np.zeros((6, 6, 6), "uint8")
    data[0, 2, 4] = 7
    write(source, data, 2, dimension_names=["y", "x", "c"])
    run(source, image, tw.ops.copy)
    assert sizes == [8]
    assert set(chunk_files(image / "0")) == {"c/2/0/1"}
    assert_same(read(image / "0"), data.transpose(2, 0, 1))


def test_a_failed_run_resumes_and_damage_is_mended(source, image, monkeypatch):
    @tw.task(halo=0, version="1")
    def fussy(tile, context):
        if context.origin[0] >= 6 and "FUSSY" in os.environ:
            raise ValueError("not now")
        return tile

    _, data = stack(source, "y x c")
    with monkeypatch.context() as patch, pytest.raises(tw.FailedError):
        patch.setenv("FUSSY", "1")
        run(source, image, fussy, check=False)
    done = tw.status(image).objects.done
    assert 0 < done <= 12
    assert run(source, image, fussy).objects.reused == done
    (image / "0/c/1/2/0").write_bytes(b"damage")
    with pytest.raises(tw.FailedError, match="c/1/2/0"):
        tw.verify(image)
    assert run_accepting(source, image, fussy).objects.computed == 1
    assert_same(read(image / "0"), ordered(data, "y x c"))


def test_renaming_the_sources_axes_makes_another_job(source, image):
    write(source, data := noise((4, 4, 4)), 2, dimension_names=["y", "x", "c"])
    run(source, image, tw.ops.copy)
    write(source, data, 2, dimension_names=["y", "c", "x"])
    with pytest.raises(tw.RefusedError, match="axis order"):
        run(source, image, tw.ops.copy)


def test_the_stream_has_the_images_order(source, image, tmp_path):
    _, data = stack(source, "z c y x")
    with listening("tcp://127.0.0.1:0", copy := tmp_path / "copy.zarr") as (_, url):
        run(source, image, tw.ops.copy, emit=url)
    assert_same(read(copy), data.swapaxes(0, 1))
    assert zarr.open_array(copy).metadata.dimension_names == ("c", "z", "y", "x")


def test_a_remedy_for_memory_has_the_sources_order(source, image):
    zarr.create_array(source, shape=(4096, 4096, 3), dtype="uint8", chunks=(64, 64, 3), dimension_names=["y", "x", "c"])
    options = {"memory": "64MiB", "dry_run": True}
    with pytest.raises(tw.RefusedError) as refusal:
        run(source, image, tw.ops.copy, chunks=(4096, 4096, 3), **options)
    chunks = re.search(r"--chunks (\d+,\d+,3)\b", str(refusal.value))[1]
    run(source, image, tw.ops.copy, chunks=chunks, **options)


def test_wide_halos_and_tiles_are_known_along_the_outputs_axes(source, image):
    stack(source, "y x c")
    full, level = job_for(source, image, tw.ops.uniform(size=(5, 3, 1)), pyramid=1).stages
    assert full.computation.total_halo == (0, 2, 1)
    assert full.own_tile((6, 4, 2)) == level.own_tile((6, 4, 2)) == (2, 6, 4)


def typed_image(path, types, shape):
    """An image whose axes have these names and types, in an order that need not be valid."""
    axes = [{"name": name, "type": kind} for name, kind in types.items()]
    attributes = {"ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [{"path": "s0"}]}]}}
    zarr.open_group(path, attributes=attributes)
    write(path / "s0", data := noise(shape), 2)
    return data


def test_an_axis_of_another_type_stands_where_channels_would(source, image):
    types = {"position": "position", "t": "time", "c": "channel", "y": "space", "x": "space"}
    data = typed_image(source, types, (2, 3, 1, 4, 5))
    run(source, image, tw.ops.copy)
    assert_same(read(image / "s0"), data[:, :, 0].swapaxes(0, 1))
    axes = validated(image, "Image", 3).multiscales[0].axes
    assert [(axis.name, axis.type) for axis in axes[:2]] == [("t", "time"), ("position", "position")]


def test_a_valid_image_keeps_its_order(source, image):
    data = typed_image(source, {"x": "space", "y": "space"}, (4, 6))
    run(source, image, tw.ops.copy, pyramid=1)
    assert_same(read(image / "s0"), data)


@pytest.mark.parametrize(
    ("names", "shape"),
    [
        (["c", "y", "x", "rgb"], (2, 4, 4, 3)),
        (["position", "t", "c", "z", "y", "x"], (2,) * 6),
        (None, (2,) * 6),
        (["t", "c"], (4, 4)),
        (["x", "x"], (4, 4)),
        (None, (4,)),
    ],
)
def test_axes_that_no_image_can_have_are_refused_with_a_remedy(names, shape, source, output, image):
    write(source, data := noise(shape), 2, dimension_names=names)
    with pytest.raises(tw.RefusedError, match=r"The result's axes would be .* name the output \.zarr"):
        run(source, image, tw.ops.copy)
    assert not snapshot(image)
    run(source, output, tw.ops.copy)
    assert_same(zarr.open_array(output)[...], data)


def test_a_job_of_format_1_keeps_its_layout(source, image):
    attributes = {"pixel_size": {"x": 1, "y": 1000}, "pixel_size_units": {"x": "nm", "y": "pm"}}
    write(source, noise((4, 6)), 2, dimension_names=["x", "y"], attributes=attributes)
    assert not is_named_as_image(image, Reading(format_1=True))
    for format_1, expected in {True: [((4, 6), "."), ((2, 6), ".")], False: [((6, 4), "/"), ((3, 2), "/")]}.items():
        job = job_for(source, image, tw.ops.copy, format_1=format_1, pyramid=1, zarr_format=2)
        assert [(stage.target.layout.shape, stage.target.layout.separator) for stage in job.stages] == expected


@pytest.mark.parametrize(
    ("shape", "names", "order"),
    [
        ((2, 5, 6, 8), "czyx", (0, 1, 2, 3)),
        ((2, 2, 5, 6, 8), "tczyx", range(5)),
        ((2, 5, 6, 8, 3), "tczyx", (0, 4, 1, 2, 3)),
    ],
)
def test_axes_that_a_tiff_does_not_explain_are_the_last_of_omes(shape, names, order, tmp_path, image):
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", data := noise(shape))
    run(tmp_path / "a.tif", image, tw.ops.copy)
    assert "".join(axis.name for axis in validated(image, "Image", 3).multiscales[0].axes) == names
    assert_same(read(image / "0"), data.transpose(order))


def test_an_image_of_version_0_4_has_nested_chunks(source, image):
    write(source, noise((8, 8)), 4, zarr_format=2)
    run(source, image, tw.ops.copy, pyramid=1)
    assert (source / "0.0").is_file()
    assert (image / "0/1/1").is_file()
    assert (image / "1/0/0").is_file()
