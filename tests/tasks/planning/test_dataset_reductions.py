"""Chains with `reduce` on a dataset whose variables have different axes, against xarray."""

import numpy as np
import pytest
import xarray
from support import run

import tilewright as tw

LENGTHS = {"time": 4, "lev": 3, "lat": 6, "lon": 8, "member": 5}
VARIABLES = {"t": "time lev lat lon", "sst": "time lat lon", "zonal": "time lat", "height": "lat lon"}
over_levels, over_time = tw.ops.reduce(axis="lev"), tw.ops.reduce(axis="time")


def write_dataset(path, variables):
    random = np.random.default_rng(0)
    axes = {name: text.split() for name, text in variables.items()}
    dataset = xarray.Dataset({name: (own, random.random([LENGTHS[a] for a in own])) for name, own in axes.items()})
    dataset.to_zarr(path, zarr_format=2)
    return dataset


@pytest.mark.parametrize("more", [{}, {"largest": "member time lat lon"}])
@pytest.mark.parametrize(
    "steps", [[over_levels, over_time], [over_time, over_levels], [tw.ops.reduce(axis=("lev", "time"))]]
)
def test_each_variable_is_reduced_along_the_axes_that_it_has(steps, more, source, output):
    dataset = write_dataset(source, VARIABLES | more)
    run(source, output, *steps)
    xarray.testing.assert_allclose(xarray.open_zarr(output, chunks=None), dataset.mean(["lev", "time"]))


def test_a_variable_that_is_not_reduced_takes_the_other_steps(source, output):
    dataset = write_dataset(source, VARIABLES)[["t", "sst", "height"]]
    run(source, output, over_levels, tw.ops.downsample(factor=2))
    expected = dataset.mean("lev").coarsen(lat=2, lon=2).mean()
    xarray.testing.assert_allclose(xarray.open_zarr(output, chunks=None), expected)


@pytest.mark.parametrize(
    ("steps", "region", "message"),
    [
        ([tw.ops.select(lev=850)], None, "value is not looked up"),
        ([tw.ops.select(time="2024-01-03")], None, "value is not looked up"),
        ([tw.ops.copy], {"lat": slice(40.2, 40.5)}, "count pixels, not coordinates"),
    ],
)
def test_a_coordinate_in_place_of_a_position_is_explained(steps, region, message, source, output):
    write_dataset(source, VARIABLES)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, *steps, region=region)
