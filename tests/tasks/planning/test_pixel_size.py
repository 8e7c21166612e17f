"""--pixel-size, from the option to the output's attributes, an image's scale and an exported file."""

import numpy as np
import pytest
import xarray
import zarr
from support import assert_same, noise, read, run, write
from support.commands import invoke

import tilewright as tw

UM = "µm"


def sizes_of(path):
    attributes = zarr.open_array(path).attrs
    return {axis: (size, attributes["pixel_size_units"].get(axis)) for axis, size in attributes["pixel_size"].items()}


def placed(path):
    """The unit of each axis of an image, and the scale and any translation of each level."""
    (multiscale,) = zarr.open_group(path).attrs["ome"]["multiscales"]
    assert all(set(each.get("scale", [1])) == {1} for each in multiscale.get("coordinateTransformations", []))
    levels = [[each[each["type"]] for each in level["coordinateTransformations"]] for level in multiscale["datasets"]]
    return [axis.get("unit") for axis in multiscale["axes"]], levels


@pytest.fixture
def named(tmp_path):
    write(tmp_path / "a.zarr", noise((2, 2, 4, 8, 8)), (1, 1, 4, 8, 8), dimension_names=tuple("tczyx"))
    return tmp_path / "a.zarr"


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (0.5, dict.fromkeys("zyx", (0.5, None))),
        ("0.5um", dict.fromkeys("zyx", (0.5, UM))),
        ("2,0.5,0.25um", {"z": (2, UM), "y": (0.5, UM), "x": (0.25, UM)}),
        ((2, "5e2 nm", "0.25 microns"), {"z": (2, UM), "y": (500, "nm"), "x": (0.25, UM)}),
        ("z:2um, x=.5, t:30s", {"z": (2, UM), "x": (0.5, UM), "t": (30, "s")}),
        ({"t": "2min", "z": np.float32(3)}, {"t": (2, "min"), "z": (3, None)}),
    ],
)
def test_every_form_reaches_the_attributes(option, expected, named, output):
    run(named, output, tw.ops.threshold(level=9), pixel_size=option)
    assert sizes_of(output) == expected


@pytest.mark.parametrize(
    ("option", "message"),
    [
        *((bad, "sizes above 0") for bad in ("0", "-1", "nan", "1e999", "", "1,,1", True)),
        ("1furlong", "unit furlong"),
        ("1,1", "spatial axes are z, y, x"),
        ("z:1,1,1", "name each of its axes once"),
        ("z:1,z:2", "name each of its axes once"),
        ("w:1", "the source has t, c, z, y, x"),
        *((bad, "cannot give") for bad in ("t:1um", "z:1s", "c:1", "3s")),
    ],
)
def test_bad_sizes_are_refused(option, message, named, output):
    with pytest.raises(tw.RefusedError, match=message):
        run(named, output, tw.ops.copy, pixel_size=option)
    assert not output.exists()


def test_it_outranks_the_file_but_one_size_leaves_a_known_depth(tmp_path, output, said):
    metadata = {"axes": "ZYX", "PhysicalSizeZ": 3, "PhysicalSizeX": 9}
    pytest.importorskip("tifffile").imwrite(path := tmp_path / "a.ome.tif", noise((5, 8, 8)), metadata=metadata)
    tw.run(path, output, tw.ops.copy, pixel_size=0.5, inline=True)
    assert sizes_of(output) == {"z": (3, UM), "y": (0.5, UM), "x": (0.5, UM)}
    assert any("makes x 0.5 µm" in line and "states 9 µm" in line for line in said)
    assert run(path, output, tw.ops.copy, pixel_size="z:2").objects.computed == 0
    assert sizes_of(output) == {"z": (2, UM), "x": (9, UM)}


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_unnamed_axes_get_names_and_no_value_goes_missing(zarr_format, tmp_path, output):
    tifffile = pytest.importorskip("tifffile")
    write(tmp_path / "a.zarr", data := noise((2, 4, 8, 8)) % 3, (1, 4, 8, 8), zarr_format=zarr_format, fill_value=0)
    invoke("run", tmp_path / "a.zarr", output, "copy", "--pixel-size", "2,0.5,0.5um", "--inline")
    assert_same(read(output), data)
    assert tw.stats(output, inline=True, quiet=True, to=tmp_path / "s.json").statistics[0]["min"] == 0
    pytest.importorskip("imagecodecs")
    tw.export(output, tmp_path / "a.ome.tif")
    pixels = tifffile.xml2dict(tifffile.tiffcomment(tmp_path / "a.ome.tif"))["OME"]["Image"]["Pixels"]
    assert (pixels["SizeZ"], pixels["PhysicalSizeZ"], pixels["PhysicalSizeX"]) == (4, 2, 0.5)


def test_it_is_the_size_in_the_source_and_shapes_the_pyramid(tmp_path, output):
    np.save(tmp_path / "a.npy", noise((8, 32, 32)))
    run(tmp_path / "a.npy", output, tw.ops.downsample(factor=(1, 2, 2)), pixel_size="4,0.5,0.5um", pyramid=1)
    units, levels = placed(output)
    assert (units, [level[0] for level in levels]) == (["micrometer"] * 3, [[4, 1, 1], [4, 2, 2]])


@pytest.mark.parametrize("inner", ["", "0"])
def test_an_image_gets_the_scale(inner, tmp_path, output):
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    axes[0]["unit"] = axes[1]["unit"] = "nanometer"
    own = [{"type": "scale", "scale": [5, 1, 1]}, {"type": "translation", "translation": [7, 8, 10]}]
    multiscale = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": own}]}
    multiscale["coordinateTransformations"] = [{"type": "scale", "scale": [2, 1, 1]}]
    zarr.create_group(tmp_path / "a.zarr", attributes={"ome": {"version": "0.5", "multiscales": [multiscale]}})
    write(tmp_path / "a.zarr/0", noise((4, 8, 8)), (4, 8, 8), dimension_names=tuple("zyx"))
    for size in (4, 3):  # The second run corrects the first.
        run(tmp_path / "a.zarr" / inner, output, tw.ops.copy, pixel_size=f"{size}nm", pyramid=1 if inner else False)
        units, levels = placed(output)
        assert (units, levels[0]) == (["nanometer"] * 3, [[10, size, size], [14, 8, 10 * size]])


def test_a_variable_of_a_dataset_gets_the_attributes(tmp_path, output):
    xarray.Dataset({"v": (("time", "y", "x"), noise((2, 4, 4)))}).to_zarr(tmp_path / "d.zarr", consolidated=False)
    run(tmp_path / "d.zarr/v", output, tw.ops.copy, pixel_size="y:30m,x:30m,time:1d")
    assert sizes_of(output / "v") == {"y": (30, "m"), "x": (30, "m"), "time": (1, "d")}
