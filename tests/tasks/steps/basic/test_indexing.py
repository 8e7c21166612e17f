"""`select` and `transpose` against NumPy and xarray."""

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import MODES, assert_same, noise, read, run, write
from support.commands import invoke
from support.cubes import (
    assert_follows_an_edit,
    climate,
    computed,
    open_dataset,
    random_layout,
    random_shape,
    write_randomly,
)

import tilewright as tw
from tilewright.ops import downsample, maximum, select, transpose

pytestmark = pytest.mark.filterwarnings("ignore:.*(Consolidated metadata|Zarr V3 specification)")


def random_index(random, shape):
    index = []
    for axis, length in enumerate(shape):
        start, stop = sorted(random.choice(length + 1, 2, replace=False).tolist())
        step = int(random.choice([1, 1, 2, 5]))
        choices = [slice(None), slice(start, stop, step), slice(stop - 1, start - 1 if start else None, -step)]
        index.append([*choices, start - length][random.integers(4 if axis else 3)])
    return tuple(index)


@pytest.mark.parametrize("seed", range(16))
def test_anywhere_in_a_chain_they_equal_numpy(seed, source, output):
    random = np.random.default_rng(seed)
    expected = noise(random_shape(random, random.integers(1, 4), 4, 16), "int16", seed)
    write_randomly(random, source, expected)
    steps = []
    for kind in random.permutation(["select", "transpose", "filter", "filter", "select"])[: random.integers(2, 6)]:
        if kind == "select":
            steps.append(select(index := random_index(random, expected.shape)))
            expected = expected[index]
        elif kind == "transpose":
            steps.append(transpose(order := random.permutation(expected.ndim).tolist()))
            expected = expected.transpose(order)
        else:
            steps.append(maximum(3, mode=(mode := str(random.choice(MODES)))))
            expected = ndimage.maximum_filter(expected, 3, mode=mode)
    layout = random_layout(random, expected.shape) if seed % 4 else {}
    run(source, output, *steps, **layout)
    assert_same(read(output), expected)
    assert_follows_an_edit(random, source, output, *steps, **layout)


@pytest.mark.parametrize("shards", [None, (3, 4, 8)])
def test_what_is_not_selected_is_neither_read_nor_depended_on(shards, source, output):
    array = write(source, data := noise((36, 8, 8)), (1, 4, 4), shards=shards)
    for file in (source / "c").glob("*/*/*"):
        time, row, _ = map(int, file.parts[-3:])
        if time * (3 if shards else 1) % 12 or row:
            file.write_bytes(b"not a chunk")
    steps = select(np.s_[::12, :4]), maximum((1, 3, 3))
    run(source, output, *steps, chunks=(2, 4, 8), shards="none")
    assert_same(read(output), ndimage.maximum_filter(data[::12, :4], (1, 3, 3)))
    (source / "c/1/0/0").unlink()
    assert computed(run(source, output, *steps, chunks=(2, 4, 8), shards="none")) == 0
    array[24, 0, 0] = 1
    assert computed(run(source, output, *steps, chunks=(2, 4, 8), shards="none")) == 1


def test_every_spelling_is_the_same_job(source, output):
    write(source, data := noise((3, 9, 8)), 4, dimension_names="cyx", attributes={"channel_names": ["a", "b", "488"]})
    invoke("run", source, output, "select", "c=488", "y=2:-1", "--inline")
    for step in (select(c=2, y=slice(2, 8)), select("-1,2:8,..."), select((-1, slice(2, -1)), x=":")):
        assert computed(run(source, output, step)) == 0
    assert_same(read(output), data[2, 2:8])
    assert zarr.open_array(output).attrs["channel_names"] == ["488"]
    with pytest.raises(tw.RefusedError, match="different job"):
        run(source, output, select(c=1, y="2:8"))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (select(), "say what to keep"),
        (select(z=1), "names the axis 'z', but the array's axes are c, y, x"),
        (select(c=3), "3 is beyond c, which has length 3"),
        (select(c="GFP"), "not 'GFP'. Its channels are a, b, c"),
        (select(y=1.5), "y takes a position or START:STOP:STEP"),
        (select(y="5:2"), "5:2 selects nothing of y"),
        (select(y="::0"), "must not be 0"),
        (select("0,0,0"), "would leave no axis"),
        (select("0,0,0,0"), "index has 4 parts"),
        (select("0", c=1), "c is selected both"),
        (transpose(("y", "x")), "each of the 3 axes once"),
        (transpose((0, 1, "y")), "each once"),
    ],
)
def test_bad_parameters_are_refused(step, message, source, output):
    write(source, noise((3, 9, 8)), 4, dimension_names="cyx", attributes={"channel_names": ["a", "b", "c"]})
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, step)


@pytest.mark.parametrize(("stored", "written"), [(2, 2), (3, 3), (2, 3), (3, 2)])
@pytest.mark.parametrize("index", [{"time": slice(9, 1, -3), "lon": slice(2, 7)}, {"time": 4, "lat": slice(1, None)}])
def test_a_dataset_is_selected_as_by_xarray(index, stored, written, source, output):
    names = ("lat", np.array(list("abcdef"), object))
    climate().assign_coords(row=names).to_zarr(source, zarr_format=stored)
    run(
        source,
        output,
        select(**index),
        transpose(("lon", "lat", "time")[: 2 if index["time"] == 4 else 3]),
        zarr_format=written,
    )
    expected = open_dataset(source).isel(index)
    expected.update(expected[["sst", "wind", "depth"]].transpose("lon", "lat", ...))
    xarray.testing.assert_equal(result := open_dataset(output), expected)
    assert (result["sst"].encoding["dtype"], result["sst"].attrs["units"]) == ("int16", "K")


def test_coordinates_follow_a_crop_that_is_then_downsampled(source, output):
    climate().to_zarr(source)
    run(source / "wind", output, select(time=1, lon="2:"), downsample(2))
    expected = open_dataset(source)["wind"].isel(time=1, lon=slice(2, None)).coarsen(lat=2, lon=2).mean()
    xarray.testing.assert_allclose(open_dataset(output)["wind"], expected)


def test_an_image_keeps_its_place_and_the_settings_of_its_channels(source, tmp_path):
    attributes = {"channel_names": ["DAPI", "GFP", "RFP"]}
    write(source, data := noise((3, 10, 8, 8)), 4, dimension_names="czyx", attributes=attributes)
    run(source, image := tmp_path / "a.ome.zarr", tw.ops.copy, pixel_size="z:2um,y:0.5um,x:0.5um")
    run(image, part := tmp_path / "b.ome.zarr", select(c="GFP", z="3::2", x="4:"))
    assert_same(read(part / "0"), data[1, 3::2, :, 4:])
    ome = zarr.open_group(part).attrs["ome"]
    scale, translation = ome["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([4, 0.5, 0.5], [6, 0, 2])
    assert [(each["label"], each["color"]) for each in ome["omero"]["channels"]] == [("GFP", "00FF00")]
    invoke("report", part, "--to", tmp_path / "report.html")


def test_a_rasters_transform_follows(source, output):
    attributes = {"spatial:transform": [10, 0, 500, 0, -10, 900], "long_name": ["red", "nir"], "actual_range": [0, 9]}
    write(source, noise((2, 8, 8)), 4, dimension_names=["band", "y", "x"], attributes=attributes)
    run(source, output, select(band="1:", y="2:", x="1::2"))
    written = dict(zarr.open_array(output).attrs)
    assert (written["spatial:transform"], written["long_name"]) == ([20, 0, 505, 0, -10, 880], ["nir"])
    assert "actual_range" not in written


def test_a_region_and_a_mask_lie_over_the_source(source, output, fresh):
    write(source, data := noise((24, 4)), 4)
    expected = np.zeros((16, 4), data.dtype)
    expected[12:] = data[7:3:-1]
    run(source, output, select("19:3:-1"), region="4:8")
    assert_same(read(output), expected)
    write(mask := fresh(), np.repeat(np.arange(24) // 4 == 1, 4).reshape(24, 4), 4)
    run(source, masked := fresh(), select("19:3:-1"), mask=mask)
    assert_same(read(masked), expected)
    with pytest.raises(tw.RefusedError, match="keep nothing of that"):
        run(source, fresh(), select("8:"), region=":4")


def test_a_point_of_a_dataset_has_one_value_of_a_static_map(source, output, capsys):
    climate().to_zarr(source)
    run(source, output, select(lat=1, lon=2))
    xarray.testing.assert_equal(open_dataset(output), open_dataset(source).isel(lat=1, lon=2))
    said = capsys.readouterr().err
    assert "Carried over unchanged: index." in said
    assert "Cut to the selection: depth." in said


def test_channels_that_are_selected_get_no_scale_or_translation(source, tmp_path):
    write(source, noise((3, 8, 8)), 4, dimension_names="cyx")
    run(source, image := tmp_path / "a.ome.zarr", select(c="::-2", x="4:"))
    (multiscale,) = zarr.open_group(image).attrs["ome"]["multiscales"]
    scale, translation = multiscale["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([1, 1, 1], [0, 0, 4])
