"""Computes a vegetation index from two packed bands, its mean over a base period and the anomaly, then appends a day.

python examples/anomaly.py FOLDER

It makes its own data, and needs xarray.
"""

import sys
from pathlib import Path

import numpy as np
import xarray

import tilewright as tw

BASE_DAYS = 20


@tw.task(halo=0)
def ndvi(red, nir):
    """Both bands come unpacked, with NaN where there were clouds."""
    return (nir - red) / (nir + red)


@tw.task(halo=0)
def anomaly(tile, mean):
    """`mean` has no time axis. It comes with a length of 1 along that, so it is taken from every day."""
    return tile - mean


def scenes(first_day, count):
    """Daily reflectances with clouds, which grow greener."""
    random, days = np.random.default_rng(first_day), first_day + np.arange(count)
    red = random.uniform(0.05, 0.15, (count, 30, 40))
    nir = random.uniform(0.3, 0.4, red.shape) + days[:, None, None] / 100
    red[random.random(red.shape) < 0.2] = np.nan
    time = np.datetime64("2024-04-01", "ns") + days * np.timedelta64(1, "D")
    bands = {"red": (("time", "lat", "lon"), red), "nir": (("time", "lat", "lon"), nir)}
    return xarray.Dataset(bands, {"time": time, "lat": np.linspace(48, 47, 30), "lon": np.linspace(7, 9, 40)})


def update(folder):
    """Brings the three outputs up to date with the scenes. Returns how many chunks of each that took."""
    bands, index, mean = folder / "scenes.zarr", folder / "ndvi.zarr", folder / "mean.zarr"
    base_mean = tw.ops.select(time=slice(BASE_DAYS)), tw.ops.reduce(axis="time", method="mean")
    results = [  # Without `inline`, every GPU or core gets a worker.
        tw.run(bands / "red", index, ndvi, inputs={"nir": bands / "nir"}, name="ndvi", inline=True),
        tw.run(index / "ndvi", mean, *base_mean, inline=True),
        tw.run(index / "ndvi", folder / "anomaly.zarr", anomaly, inputs={"mean": mean / "ndvi"}, inline=True),
    ]
    return [result.objects.computed for result in results]


def main(folder):
    folder = Path(folder)
    bands = folder / "scenes.zarr"
    if not bands.exists():
        packing = {"dtype": "int16", "scale_factor": 1e-4, "_FillValue": -32768, "chunks": (1, 30, 40)}
        scenes(0, 24).to_zarr(bands, zarr_format=2, encoding={"red": packing, "nir": packing})
    print("Chunks computed:", update(folder))
    scenes(xarray.open_zarr(bands, chunks=None).sizes["time"], 1).to_zarr(bands, append_dim="time")
    print("Chunks computed for one more day:", update(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
