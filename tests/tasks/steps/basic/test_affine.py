"""`affine` and `deskew` against SciPy on the whole array."""

import math

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, write
from support.commands import invoke
from support.cubes import (
    assert_follows_an_edit,
    climate,
    computed,
    open_dataset,
    random_layout,
    random_shape,
    with_gaps,
    write_randomly,
)

import tilewright as tw
from tilewright.ops import affine, deskew, maximum, select

pytestmark = pytest.mark.filterwarnings("ignore:.*Consolidated metadata")


def rotation(degrees, centre):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = np.array([[cos, -sin], [sin, cos]])
    return matrix, centre - matrix @ centre


@pytest.mark.parametrize("seed", range(12))
def test_it_equals_scipy_and_no_layout_changes_a_bit(seed, source, output, fresh):
    random, rank = np.random.default_rng(seed), 2 + seed % 2
    data = noise(random_shape(random, rank, 6, 18), "float64", seed)
    shape = random_shape(random, rank, 5, 18)
    matrix = np.diag(random.choice([-1.3, 0.4, 1, 3.7], rank)) + random.normal(size=(rank, rank)) * (
        random.random((rank, rank)) < 0.4
    )
    offset = np.array(data.shape) / 2 - matrix @ shape / 2 + random.random(rank)
    edge = {"order": seed // 2 % 2, **({"mode": "nearest"} if seed % 5 == 0 else {"cval": 3.0})}
    write_randomly(random, source, data)
    step, layout = affine(matrix, offset.tolist(), shape, **edge), random_layout(random, shape)
    run(source, output, step, **layout)
    np.testing.assert_allclose(read(output), ndimage.affine_transform(data, matrix, offset, shape, **edge), atol=1e-11)
    run(source, whole := fresh(), step, chunks=shape, shards="none")
    assert_same(read(whole), read(output))
    assert_follows_an_edit(random, source, output, step, **layout)


def test_an_edit_recomputes_only_the_chunks_that_it_is_rotated_to(source, output):
    array = write(source, noise((64, 64), "float32"), 8)
    step = affine(*rotation(30, np.full(2, 31.5)))
    run(source, output, step)
    array[28, 28] = 1e6
    assert 1 <= computed(run(source, output, step)) <= 9
    expected = ndimage.affine_transform(array[...], *rotation(30, np.full(2, 31.5)), order=1)
    np.testing.assert_allclose(read(output), expected, rtol=1e-5, atol=1e-3)


def test_a_chain_equals_separate_jobs(source, output, fresh):
    write(source, noise((3, 30, 30)), (2, 6, 6), dimension_names="tyx")
    turn = affine(*rotation(50, np.full(2, 12.0)))
    steps = maximum(3, mode="wrap"), turn, select(y="::-1", x="2:"), turn, maximum(3, mode="wrap")
    last = source
    for step in steps:
        run(last, last := fresh(), step)
    run(source, output, *steps, chunks=(1, 5, 5), shards=(2, 15, 10), tile=(1, 5, 5))
    assert_same(read(output), read(last))


def test_missing_pixels_count_for_no_neighbour(source, output):
    data = with_gaps(np.random.default_rng(0), noise((20, 20), "float64"))
    write(source, data, 6, fill_value=np.nan)
    transform = rotation(20, np.full(2, 9.3))
    run(source, output, affine(*transform))
    total, weight = (
        ndimage.affine_transform(each, *transform, order=1) for each in (np.nan_to_num(data), 1.0 * (data == data))
    )
    is_valid = ndimage.affine_transform(1.0 * (data == data), *transform, order=0) > 0
    np.testing.assert_allclose(read(output)[is_valid], total[is_valid] / weight[is_valid], atol=1e-11)
    assert np.isnan(read(output)[~is_valid]).all()


def test_labels_are_not_interpolated(source, output):
    write(source, labels := noise((9, 9)) % 3 * 40, 4, attributes={"categorical": True})
    invoke("run", source, output, "affine", "matrix=[[0.4,0,1],[0,0.4,0],[0,0,1]]", "output_shape=15", "--inline")
    assert_same(read(output), ndimage.affine_transform(labels, 0.4 * np.eye(2), (1, 0), (15, 15), order=0))
    assert zarr.open_array(output).attrs["categorical"]


def test_coordinates_follow_a_zoom_and_go_with_a_rotation(source, output, fresh):
    climate().to_zarr(source)
    run(source / "sst", output, affine(0.5, offset=(3, 1), output_shape=(5, 9)))
    expected = open_dataset(source)["sst"].interp(lat=47 - np.arange(5) / 2, lon=2 + np.arange(9.0))
    xarray.testing.assert_allclose(result := open_dataset(output)["sst"], expected, atol=0.0051, rtol=0)
    assert result.encoding["dtype"] == "int16"
    run(source / "sst", turned := fresh(), affine(*rotation(30, np.full(2, 3.0))))
    assert set(open_dataset(turned)["sst"].coords) == {"time"}
    assert open_dataset(turned)["sst"][:, 0, 0].isnull().all()


@pytest.mark.parametrize(("angle", "along"), [(31.8, "y"), (60, "x"), (148.2, "y"), (-30, "x")])
def test_deskew_makes_a_scanned_rod_upright(angle, along, source, tmp_path):
    data = noise((2, 12, 30, 30), "uint8") // 8
    axis, shear = "czyx".index(along), 0.4 * math.cos(math.radians(angle)) / 0.2 * np.sign(angle)
    for plane in range(12):  # The rod moves against the stage.
        np.moveaxis(data, axis, 2)[:, plane, round(14.5 - shear * (plane - 5.5))] = 255
    write(source, data, (1, 5, 16, 16), dimension_names="czyx")
    run(source, image := tmp_path / "a.ome.zarr", deskew(angle, 0.4, along=along), pixel_size="y:200nm,x:200nm")

    margin, matrix, offset, shape = math.ceil(round(11 * abs(shear), 6)), np.eye(4), np.zeros(4), list(data.shape)
    matrix[axis, 1], offset[axis], shape[axis] = -round(shear, 9), -margin * (shear < 0), 30 + margin
    expected = ndimage.affine_transform(data.astype(float), matrix, offset, tuple(shape), order=1)
    assert np.abs(read(image / "0") - expected).max() <= 0.501
    assert np.ptp(read(image / "0").argmax(axis)) <= 1
    (multiscale,) = zarr.open_group(image).attrs["ome"]["multiscales"]
    scale = multiscale["datasets"][0]["coordinateTransformations"][0]["scale"]
    assert scale == pytest.approx([1, abs(0.4 * math.sin(math.radians(angle))), 200, 200])
    assert [each.get("unit") for each in multiscale["axes"]] == [None, "micrometer", "nanometer", "nanometer"]
    invoke("report", image, "--to", tmp_path / "report.html")


def test_deskew_takes_its_step_from_the_source(source, output):
    write(source, noise((5, 8, 8)), 4, dimension_names="zyx")
    run(source, output, deskew(60), pixel_size="z:2um,y:0.5um,x:0.5um")
    assert zarr.open_array(output).shape == (5, 16, 8)
    assert zarr.open_array(output).attrs["pixel_size"] == pytest.approx({"z": 3**0.5, "y": 0.5, "x": 0.5})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (affine(np.eye(2)), r"matrix has shape \(2, 2\), but the array has 3 axes"),
        (affine([1, np.nan, 1]), "must be finite"),
        (affine([1, 0, 1]), "a row of matrix is all 0"),
        (affine(np.eye(4), offset=1), "Leave offset out"),
        (affine(1, order=3), "order cannot be 3"),
        (affine(1, mode="wrap"), "mode cannot be 'wrap'"),
        (affine(1, cval=-1), "not a value of uint16"),
        (affine(1e30), "too far from the array"),
        (deskew(30, 1), "states no pixel size"),
        (deskew(30, pixel_size=1), "Add step="),
        (deskew(0, 1, pixel_size=1), "angle is in degrees"),
        (deskew(30, 1, pixel_size=1, along="z"), "an axis within each plane"),
    ],
)
def test_bad_parameters_are_refused(step, message, source, output):
    write(source, noise((4, 4, 4)), 2, dimension_names="zyx")
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, step)


@pytest.mark.parametrize("variable", ["", "sst"])
def test_a_rotated_result_does_not_keep_the_transform_of_its_grid_mapping(variable, source, output):
    dataset = climate().assign_coords(crs=((), 0, {"crs_wkt": "a CRS", "GeoTransform": "-1 2 0 50.5 0 -1"}))
    dataset["sst"].attrs["grid_mapping"] = "crs"
    dataset.to_zarr(source)
    run(source / variable, output, affine(*rotation(30, np.full(2, 3.0))))
    assert open_dataset(output)["crs"].attrs == {"crs_wkt": "a CRS"}
    assert "lat" not in open_dataset(output).coords


@pytest.mark.parametrize("matrix", [[[1, 0, 0], [0, 1, 2], [0, 0, 1]], [[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]]])
def test_a_matrix_that_may_be_homogeneous_or_for_all_axes_is_refused(matrix, source, output, fresh):
    write(source, data := noise((2, 9, 9), "float64"), 4, dimension_names="cyx")
    with pytest.raises(tw.RefusedError, match=r"leave out its last row.*add a column of zeros"):
        run(source, output, affine(matrix))
    run(source, output, affine(matrix[:-1]))
    np.testing.assert_allclose(read(output), [ndimage.affine_transform(each, matrix, order=1) for each in data])
    run(source, square := fresh(), affine(np.pad(matrix, [(0, 0), (0, 1)])))
    np.testing.assert_allclose(read(square), ndimage.affine_transform(data, matrix, order=1))


@pytest.mark.parametrize(
    "step",
    [affine([1, 0.5, 0.5], (0, 1, 2), (12, 5, 7)), affine(*rotation(30, np.full(2, 3.0)))],
    ids=["for all axes", "for space"],
)
def test_each_variable_of_a_dataset_is_moved_alike_whatever_its_axes(step, source, output):
    wind = climate()["wind"].drop_encoding()
    xarray.Dataset({"wind": wind, "day": wind[0].drop_vars("time"), "turned": wind[0].drop_vars("time").T}).to_zarr(
        source
    )
    run(source, output, step)
    result = open_dataset(output)
    for name in ("day", "turned"):
        np.testing.assert_allclose(result[name].transpose("lat", "lon"), result["wind"][0], atol=1e-6)


@tw.task(halo=0)
def minus(tile, other):
    return tile - other


def test_a_task_after_deskew_takes_a_deskewed_input(source, output, tmp_path):
    write(source, noise((5, 8, 8)), 4, dimension_names="zyx")
    run(source, scan := tmp_path / "scan.ome.zarr", tw.ops.copy, pixel_size="z:2um,y:0.5um,x:0.5um")
    run(scan, upright := tmp_path / "upright.ome.zarr", deskew(30))
    run(scan, output, deskew(30), minus, inputs={"other": upright})
    assert not read(output / "0").any()


def test_a_cval_of_nan_is_missing_in_packed_data(source, output):
    climate().to_zarr(source)
    run(source / "sst", output, affine(1, offset=2, cval=math.nan))
    expected = open_dataset(source)["sst"].shift(lat=-2, lon=-2)
    np.testing.assert_array_equal(open_dataset(output)["sst"], expected)


def test_deskew_drops_the_stage_positions_of_the_planes(source, output):
    coordinates = {"z": np.arange(5) * 2.0, "y": np.arange(8) / 2, "x": np.arange(8) / 2}
    xarray.Dataset({"scan": (tuple("zyx"), noise((5, 8, 8)))}, coordinates).to_zarr(source)
    run(source, output, deskew(30, 2, pixel_size=0.5))
    assert set(open_dataset(output).coords) == {"x"}


def test_an_infinity_spreads_to_its_neighbours_and_is_not_lost(source, output):
    write(source, np.array([1, np.inf, 3, 4, -np.inf, -np.inf, 7], "float32"), 3)
    run(source, output, tw.ops.affine(matrix=[[1.0]], offset=0.5, mode="nearest"))
    np.testing.assert_array_equal(read(output), [np.inf, np.inf, 3.5, -np.inf, -np.inf, -np.inf, 7])
