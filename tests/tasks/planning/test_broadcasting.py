"""Inputs with fewer axes than the source, or with axes of length 1."""

import csv

import numpy as np
import pytest
import xarray
from scipy import ndimage
from support import MODES, assert_same, noise, read, run, write
from support.cubes import climate, computed, open_dataset, random_layout, random_shape, with_gaps, write_randomly

import tilewright as tw
from tilewright.ops import select
from tilewright.tasks.analysis import measuring

pytestmark = pytest.mark.filterwarnings("ignore:.*Consolidated metadata")


@tw.task(halo=0)
def minus(tile, other):
    return tile - other


def test_a_map_in_another_order_is_told_so(source, output):
    dataset = climate()
    dataset.assign(turned=dataset["depth"].T).to_zarr(source)
    with pytest.raises(tw.RefusedError, match="of space must be in the same order"):
        run(source / "wind", output, minus, inputs={"other": source / "turned"})


@tw.task(halo=1, mode=lambda mode: mode)
def peak_of_product(tile, other, mode):
    assert other.ndim == tile.ndim
    return tw.backend(tile)[1].maximum_filter(tile * other, 3)


@pytest.mark.parametrize("seed", range(12))
def test_an_input_broadcasts_by_name_or_as_in_numpy(seed, source, output, fresh):
    random = np.random.default_rng(seed)
    data = noise(shape := random_shape(random, 4, 2, 7), "float32", seed)
    other = noise([n if random.random() < 0.5 else 1 for n in shape[:-1]] + [shape[-1] if seed % 3 else 1], "float32")
    if by_name := seed % 2:
        kept = [axis for axis in (1, 0, 2, 3) if other.shape[axis] > 1 or axis == 2]
        stored = other.transpose(1, 0, 2, 3).reshape([other.shape[axis] for axis in kept])
        write_randomly(random, path := fresh(), stored, dimension_names=["tcyx"[axis] for axis in kept])
    else:
        other = other[0]
        write_randomly(random, path := fresh(), other)
    write_randomly(random, source, data, dimension_names="tcyx" if by_name else None)
    mode = MODES[seed % 5]
    run(source, output, peak_of_product(mode=mode), inputs={"other": path}, **random_layout(random, shape))
    assert_same(read(output), ndimage.maximum_filter(data * other, 3, mode=mode))


def test_an_edit_of_a_flat_field_recomputes_what_lies_over_it(source, output, fresh):
    write(source, data := noise((3, 8, 8), "float32"), (1, 4, 4))
    flat = write(path := fresh(), noise((8, 8), "float32", 1), 4)
    run(source, output, minus, inputs={"other": path})
    flat[0, 0] = 5
    assert computed(run(source, output, minus, inputs={"other": path})) == 3
    assert_same(read(output), data - flat[...])


def test_an_input_may_be_used_on_both_sides_of_a_flip(source, output, fresh):
    write(source, data := noise((3, 16), "float32"), 2)
    write(path := fresh(), other := noise((16,), "float32", 1), 2)
    run(source, output, minus, select(":,::-1"), minus, inputs={"other": path}, shards=(2, 8), tile=2)
    assert_same(read(output), (data - other)[:, ::-1] - other)


def test_the_gaps_of_a_broadcast_input_are_put_back(source, output, fresh):
    write(source, np.full((3, 4), 9, "int16"), 2)
    write(path := fresh(), np.array([1, -1, 2, 3], "int16"), 2, attributes={"_FillValue": -1})
    run(source, output, minus, inputs={"other": path})
    assert read(output).tolist() == [[8, -32768, 7, 6]] * 3


def test_an_input_after_a_crop_must_lie_on_the_cropped_grid(source, output, fresh):
    climate().to_zarr(source)
    dataset = open_dataset(source)
    for rows, path in ((slice(2, 5), right := fresh()), (slice(1, 4), wrong := fresh())):
        dataset[["depth"]].isel(lat=rows).to_zarr(path)
    run(source / "sst", output, select(lat="2:5"), minus, inputs={"other": right / "depth"})
    xarray.testing.assert_allclose(
        open_dataset(output)["sst"], (dataset["sst"] - dataset["depth"]).isel(lat=slice(2, 5))
    )
    with pytest.raises(tw.RefusedError, match="not on the grid"):
        run(source / "sst", fresh(), select(lat="2:5"), minus, inputs={"other": wrong / "depth"})


@pytest.mark.parametrize(("shape", "names"), [((3,), None), ((2, 3, 4, 4), None), ((4,), ["t"]), ((4,), ["month"])])
def test_an_input_that_does_not_broadcast_is_refused(shape, names, source, output, fresh):
    write(source, noise((3, 4, 4)), 2, dimension_names="tyx")
    write(path := fresh(), noise(shape), 2, dimension_names=names)
    with pytest.raises(tw.RefusedError, match="may lack axes or have a length of 1"):
        run(source, output, minus, inputs={"other": path})


@pytest.mark.parametrize(
    ("label_axes", "image_axes", "named"),
    [("yx", "tcyx", True), ("yx", "tcyx", False), ("tyx", "yx", True), ("tyx", "yx", False), ("tyx", "ytcx", True)],
)
@pytest.mark.parametrize("slab", [256, 2])
def test_measure_broadcasts_its_labels_and_its_image(label_axes, image_axes, named, slab, fresh, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_SLAB_LENGTH", slab)
    random, lengths = np.random.default_rng(0), {"t": 7, "c": 2, "y": 9, "x": 7}
    labels = xarray.DataArray(random.integers(0, 4, [lengths[axis] for axis in label_axes]), dims=list(label_axes))
    image = xarray.DataArray(with_gaps(random, random.random([lengths[a] for a in image_axes])), dims=list(image_axes))
    write_randomly(random, label_path := fresh(), labels.values, dimension_names=labels.dims if named else None)
    write_randomly(random, image_path := fresh(), image.values, dimension_names=image.dims if named else None)
    tw.measure(label_path, image_path, to=tmp_path / "table.csv", inline=True)
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert len(rows) == 3
    for row in rows:
        means = image.where(labels == int(row["label"])).mean(labels.dims).values
        for index in np.ndindex(means.shape):
            assert float(row["_".join(["mean_intensity", *map(str, index)])]) == pytest.approx(means[index])


def test_zones_are_measured_in_more_maps_than_memory_holds(source, fresh, tmp_path, monkeypatch):
    write(source, noise((600, 64, 64), "float32"), (4, 64, 64))
    write(zones := fresh(), np.ones((64, 64), "uint8"), 64)
    table, options = tmp_path / "table.csv", {"inline": True, "memory": "6MiB"}
    tw.measure(zones, source, to=table, **options)
    means = np.array(table.read_text().splitlines()[1].split(",")[-600:], float)
    np.testing.assert_allclose(means, read(source).mean((1, 2), "float64"))

    with monkeypatch.context() as patch:  # As an earlier release began it.
        patch.setattr(measuring, "_SLAB_LENGTH", 600)
        tw.measure(zones, source, to=tmp_path / "earlier.csv", inline=True)
    assert tw.measure(zones, source, to=tmp_path / "earlier.csv", inline=True).objects.computed == 0
