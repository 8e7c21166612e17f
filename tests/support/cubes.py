"""Random arrays and layouts, and checks of the guarantees that every step must keep."""

import numpy as np
import xarray
import zarr

from support import assert_same, read, run, write


def random_shape(random, rank, least=1, most=12):
    return tuple(random.integers(least, most, rank, endpoint=True).tolist())


def write_randomly(random, path, data, **options):
    """Stores an array in random chunks, and sometimes in shards."""
    chunks = tuple(int(random.integers(-(-n // 4), n, endpoint=True)) for n in data.shape)
    shards = tuple(2 * n for n in chunks) if random.random() < 0.3 else None
    return write(path, data, chunks, shards=shards, **options)


def random_layout(random, shape):
    """Options for the chunks, the shards and the tile of a result."""
    chunks = tuple(int(random.integers(-(-n // 4), n, endpoint=True)) for n in shape)
    tile = tuple(n * int(random.integers(1, 3)) for n in chunks)
    return {"chunks": chunks, "tile": tile, "shards": tuple(2 * n for n in chunks) if random.random() < 0.4 else "none"}


def with_gaps(random, data, share=0.2):
    return np.where(random.random(data.shape) < share, data.dtype.type(np.nan), data)


def computed(result):
    """How many chunks or shards of the output itself a run computed."""
    return result.outputs[0].stages[-1].objects.computed


def assert_follows_an_edit(random, source, output, *steps, **options):
    """Runs a finished job again, before and after an edit of its source, and compares it with a new one."""
    assert run(source, output, *steps, **options).objects.computed == 0
    array = zarr.open_array(source)
    array[tuple(int(random.integers(n)) for n in array.shape)] = 77
    run(source, output, *steps, **options)
    run(source, anew := output.with_name(f"new-{output.name}"), *steps, **options)
    assert_same(read(output), read(anew))


def climate(days=12, rows=6, columns=8):
    """A dataset with a packed variable that has gaps, a plain one, a static one, a series, and bounds of its dates."""
    random = np.random.default_rng(0)
    values = random.random((days, 2, rows, columns))
    values[:, :, 0, 0] = np.nan
    values[1::3, :, 2, 3] = np.nan
    time = np.datetime64("2020-01-01", "ns") + np.arange(days) * np.timedelta64(1, "D")
    axes = ("time", "lat", "lon")
    dataset = xarray.Dataset(
        {
            "sst": (axes, 280 + 20 * values[:, 0], {"units": "K"}),
            "wind": (axes, values[:, 1].astype("float32")),
            "depth": (axes[1:], np.arange(rows * columns, dtype="float32").reshape(rows, columns)),
            "index": ("time", np.arange(days) / 2),
            "time_bnds": (("time", "nv"), np.stack([time, time + np.timedelta64(1, "D")], axis=1)),
        },
        {"time": ("time", time, {"bounds": "time_bnds"}), "lat": 50.0 - np.arange(rows), "lon": 2 * np.arange(columns)},
    )
    packing = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 290.0, "_FillValue": -32768}
    dataset["sst"].encoding = packing | {"chunks": (2, rows, columns)}
    dataset["wind"].encoding = {"chunks": (2, rows, columns)}
    dataset["time"].encoding = {"units": "days since 2020-01-01", "chunks": (100,)}
    return dataset


def open_dataset(path):
    return xarray.open_zarr(path, chunks=None).load()


def stage_count(result):
    return len(result.outputs[0].stages)
