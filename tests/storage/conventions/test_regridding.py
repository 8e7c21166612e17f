"""An output's attributes are true of its own grid, and an image states its channels' names and its units."""

import json

import pytest
import zarr
from support import noise, run, write
from support.groups import image as write_image
from support.groups import validated

import tilewright as tw


@pytest.fixture
def image(tmp_path):
    return tmp_path / "out.ome.zarr"


def attributes_of(path):
    return {key: value for key, value in zarr.open(path, mode="r").attrs.items() if key != "tilewright"}


def channels_of(image, zarr_format):
    """The channels of a valid image. The model of version 0.5 leaves them unchecked, so they are checked apart."""
    omero = validated(image, "Image", zarr_format).model_dump().get("omero")
    return pytest.importorskip("ome_zarr_models.common.omero").Omero(**omero).channels if omero else []


@tw.task(halo=0, drop_axes=0)
def project(tile):
    return tile.max(axis=0)


def image_of_0_6(path, names):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    datasets = []
    for level in range(2):
        parts = [{"type": "scale", "scale": [0.5 + level / 2] * 2}, {"type": "translation", "translation": [10, 20]}]
        sequence = {"type": "sequence", "transformations": parts, "input": f"s{level}", "output": "physical"}
        datasets.append({"path": f"s{level}", "coordinateTransformations": [sequence]})
    multiscale = {"coordinateSystems": [{"name": "physical", "axes": axes}], "datasets": datasets}
    zarr.open_group(path, attributes={"ome": {"version": "0.6", "multiscales": [multiscale]}, "author": "me"})
    write(path / "s0", noise((8, 8)), 4, dimension_names=names)
    return path / "s0"


@pytest.mark.parametrize("step", [tw.ops.copy(), tw.ops.downsample()])
def test_the_result_of_an_array_of_a_later_version_lists_no_levels(step, source, output):
    run(image_of_0_6(source, ["y", "x"]), output, step)
    assert "coordinateTransformations" not in "".join(path.read_text() for path in output.rglob("zarr.json"))


@pytest.mark.parametrize("names", [None, ["y", "x"]])
def test_an_image_has_the_scale_of_an_array_of_a_later_version(names, source, image):
    run(image_of_0_6(source, names), image, tw.ops.downsample())
    (multiscale,) = validated(image, "Image", 3).multiscales
    scale, translation = multiscale.datasets[0].coordinateTransformations
    assert (list(scale.scale), list(translation.translation)) == ([1, 1], [10.25, 20.25])
    assert [axis.unit for axis in multiscale.axes] == ["micrometer"] * 2


FUNLIB = {"voxel_size": [40, 4, 4], "offset": [80, 8, 0], "axis_names": ["c^", "z", "y", "x"], "units": ["nm"] * 3}
N5 = {"resolution": [4, 4, 40], "pixelResolution": {"unit": "nm", "dimensions": [4.5, 4.5, 40]}, "offset": [0, 0, 8]}
OME = {"ome": {"version": "0.6"}, "multiscales": [], "coordinateTransformations": [], "coordinateSystems": []}
N5_HALVED = {"resolution": [8, 8, 80], "pixelResolution": {"unit": "nm", "dimensions": [9, 9, 80]}}


@pytest.mark.parametrize(
    ("given", "factor", "expected"),
    [
        (FUNLIB, (1, 1, 2, 3), FUNLIB | {"voxel_size": [40, 8, 12]}),
        (N5, 2, N5_HALVED),
        (N5, (1, 1, 2, 2), {}),  # The lists may begin with x or with z.
        (N5 | {"downsamplingFactors": [2, 2, 1]}, 2, {}),
        ({"voxel_size": [1, 2], "resolution": "fine", "spacing": [1, 1, 1]}, 2, {}),
        ({"element_size_um": [2.0, 0.5, 0.5]}, (1, 1, 2, 2), {"element_size_um": [2.0, 1.0, 1.0]}),
        (OME | {"offset": 3, "note": "kept"}, 2, {"offset": 3, "note": "kept"}),
        ({"channel_names": ["a", "b"]}, 2, {"channel_names": ["a", "b"]}),
        ({"channel_names": ["a", "b"]}, (2, 1, 1, 1), {}),
        (FUNLIB | N5 | OME, 1, FUNLIB | N5 | OME),
    ],
)
def test_attributes_follow_the_grid_or_go(given, factor, expected, source, output):
    write(source, noise((2, 4, 4, 6)), 4, dimension_names=list("czyx"), attributes=given)
    run(source, output, tw.ops.downsample(factor=factor))
    assert attributes_of(output) == expected


@pytest.mark.parametrize("names", [("y", "x"), ("lat", "lon"), ("line", "sample"), ("lon", "lat")])
@pytest.mark.parametrize("variable", ["", "v"])
def test_a_rotated_grid_mapping_follows_rows_and_columns_of_any_name(names, variable, source, output):
    zarr.open_group(source)
    write(source / "v", noise((8, 8)), 8, dimension_names=names, attributes={"grid_mapping": "crs"})
    mapping = {"crs_wkt": "a CRS", "GeoTransform": "100 10 2 200 3 -10"}
    zarr.create_array(source / "crs", shape=(), dtype="i4", attributes=mapping)
    run(source / variable, output, tw.ops.downsample(factor=(4, 2) if names[0] == "lon" else (2, 4)))
    assert attributes_of(output / "crs")["GeoTransform"] == "100.0 40.0 4.0 200.0 12.0 -20.0"


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ({"element_size_um": [2.0, 0.5, 0.5], "resolution": [4, 4, 4], "voxel_size": [4, 4, 4]}, {}),
        ({"voxel_size": [4, 4, 4], "offset": [0, 8, 0]}, {"voxel_size": [4, -4, 4], "offset": [0, 24, 0]}),
    ],
)
def test_a_reversed_axis_has_a_negative_size_only_beside_an_offset(given, changed, source, output):
    write(source, noise((4, 4, 4)), 4, dimension_names=list("zyx"), attributes=given)
    run(source, output, tw.ops.select(y="::-1"))
    assert attributes_of(output) == given | changed


def test_attributes_follow_the_order_of_axes_and_each_level(source, image):
    given = {"voxel_size": [4, 5], "offset": [8, 50], "axis_names": ["x", "y", "c^"], "units": ["nm", "pm"]}
    write(source, noise((4, 6, 2)), 4, dimension_names=list("xyc"), attributes=given | OME)
    run(source, image, tw.ops.copy, pyramid=1)
    expected = {"voxel_size": [5, 4], "offset": [50, 8], "axis_names": ["c^", "y", "x"], "units": ["pm", "nm"]}
    assert attributes_of(image / "0") == expected
    assert json.dumps(attributes_of(image / "1"), sort_keys=True) == json.dumps(
        expected | {"voxel_size": [10, 8]}, sort_keys=True
    )


def test_an_images_own_attributes_follow_the_grid(source, output, image):
    write_image(source)
    group = zarr.open_group(source)
    group.attrs.update(resolution=[1, 1], omero=group.attrs["omero"] | {"rdefs": {"defaultY": 5}})
    run(source, output, tw.ops.downsample())
    assert "resolution" not in attributes_of(output)
    assert attributes_of(output)["omero"]["rdefs"] == {"defaultY": 2}
    run(source, image, tw.ops.downsample(factor=(2, 1, 1)))
    assert "omero" not in attributes_of(image)


def test_an_image_made_of_one_resolution_keeps_its_channels(source, image):
    write_image(source)
    run(source / "s1", image, tw.ops.copy)
    assert attributes_of(image)["omero"]["channels"] == attributes_of(source)["omero"]["channels"]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("step", [tw.ops.copy(), tw.ops.threshold(level=3), project()])
def test_channels_have_their_names(step, zarr_format, source, image):
    attributes = {"channel_names": ["DAPI", "GFP", "Red"]}
    write(source, noise((2, 3, 4, 4)), 4, dimension_names=list("zcyx"), attributes=attributes)
    run(source, image, step, zarr_format=zarr_format, pyramid=1)
    channels = channels_of(image, zarr_format)
    assert [channel.label for channel in channels] == ["DAPI", "GFP", "Red"]
    assert channels[2].color == "FF0000"


@pytest.mark.parametrize(
    ("axes", "names", "step", "expected"),
    [("zyx", ["DAPI"], tw.ops.copy(), ["DAPI"]), ("cyx", ["a", "b"], project(), []), ("cyx", ["a"], tw.ops.copy(), [])],
)
def test_only_names_that_fit_the_channels_are_used(axes, names, step, expected, source, image):
    write(source, noise((2, 4, 4)), 4, dimension_names=list(axes), attributes={"channel_names": names})
    run(source, image, step)
    assert [channel.label for channel in channels_of(image, 3)] == expected


@pytest.mark.parametrize(
    ("length", "time", "expected"),
    [
        ("µm", "ms", [("millisecond", 3), ("micrometer", 6)]),
        ("in", "min", [("minute", 3), ("inch", 6)]),
        ("Mm", "Ms", [("megasecond", 3), ("megameter", 6)]),
        ("dam", "das", [("second", 30), ("meter", 60)]),
        ("li", "h", [("hour", 3), ("inch", 0.5)]),
        ("pixel", ["s"], [(None, 3), (None, 6)]),
    ],
)
def test_units_have_the_names_of_ome_zarr(length, time, expected, source, image):
    attributes = {"pixel_size": {"t": 3, "y": 6, "x": 6}, "pixel_size_units": {"t": time, "y": length, "x": length}}
    write(source, noise((2, 4, 4)), 4, dimension_names=list("tyx"), attributes=attributes)
    run(source, image, tw.ops.copy)
    (multiscale,) = validated(image, "Image", 3).multiscales
    scale = multiscale.datasets[0].coordinateTransformations[0].scale
    assert [(axis.unit, size) for axis, size in zip(multiscale.axes[:2], scale, strict=False)] == expected
