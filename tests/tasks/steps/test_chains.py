"""A chain of tasks and filters gives what its steps give as separate jobs, however the source is encoded."""

import numpy as np
import pytest
import zarr
from support import assert_same, read, run

import tilewright as tw
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.conventions.nodata import nodata_values
from tilewright.storage.locations import store_at

xarray = pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("ignore:.*(multiple fill values|onsolidated)")

ENCODINGS = [
    {"dtype": "int16", "scale_factor": 0.01, "add_offset": 40.0, "_FillValue": -32768},
    {"dtype": "uint8", "scale_factor": -0.5, "add_offset": 110.0, "_FillValue": 255},
    {"dtype": "int16", "scale_factor": 0.25},
    {"dtype": "int8", "_Unsigned": "true", "_FillValue": -1},
    {"dtype": "int16", "_FillValue": -99},
    {"dtype": "int32", "missing_value": -99},
    {"dtype": "uint16", "_FillValue": 0},
    {"dtype": "uint16"},
    {"dtype": "float32", "_FillValue": -99.9},
    {"dtype": "float64", "missing_value": 1e20, "_FillValue": None},
    {"dtype": "float32", "_FillValue": None},
    {"dtype": "float32"},
]


def bounded(tile):
    """The tile as whole numbers from 1 to 100."""
    xp, _ = tw.backend(tile)
    return xp.nan_to_num(tile.astype("float64")).clip(1, 100).round()


@tw.task(halo=0)
def same(tile):
    return tile


@tw.task(halo=1, mode="constant", cval=1, dtype="float32")
def difference(tile):
    return tile.astype("float32") - tw.backend(tile)[0].roll(tile, 1, 1).astype("float32")


@tw.task(halo=0, dtype=lambda dtype: dtype, labels=lambda dtype: dtype == "uint32" or None)
def converted(tile, dtype):
    return bounded(tile).astype(dtype)


@tw.task(halo=0, dtype="bool")
def bright(tile):
    return bounded(tile) > 50


@tw.task(halo=0, dtype=lambda dtype: dtype, nodata=lambda nodata: nodata, fills=True)
def marking(tile, dtype, nodata):
    return bounded(tile).astype(dtype)


@tw.task(halo=0, fills=lambda fills: fills)
def reading(tile, context, fills):
    xp, _ = tw.backend(tile)
    is_even = (xp.arange(len(tile))[:, None] + context.origin[0]) % 2 == 0
    return tile if context.nodata is None else xp.where((tile == context.nodata) & is_even, tile.dtype.type(7), tile)


@tw.task(halo=0, scale=(0.5, 1))
def thinned(tile):
    return tile[::2]


TASKS = [same, difference, bright, thinned, reading(fills=True), reading(fills=False)]
TASKS += [converted(dtype=dtype) for dtype in ("uint8", "uint32", "int16", "float32")]
TASKS += [marking(dtype="uint8", nodata=100), marking(dtype="float32", nodata=1), marking(dtype="float64", nodata=None)]
FILTERS = [tw.ops.gaussian(sigma=1), tw.ops.median(size=3), tw.ops.maximum(size=2), tw.ops.copy, tw.ops.downsample]
FILTERS += [tw.ops.threshold(level=50), tw.ops.cast(dtype="float32"), tw.ops.rescale(scale=0.5, dtype="float64")]


def random_source(random, path):
    """An array as xarray encodes it, in either Zarr format, and perhaps stripped of its axes' names."""
    encoding, zarr_format = ENCODINGS[random.integers(len(ENCODINGS))], int(random.choice([2, 3]))
    values = random.integers(10, 100, (12, 10)).astype(encoding["dtype"] if len(encoding) == 1 else float)
    if "float" in encoding["dtype"] or {"_FillValue", "missing_value"} & encoding.keys():
        values[random.random(values.shape) < 0.1] = values[:4, :5] = np.nan
    dataset = xarray.Dataset({"v": (("y", "x"), values, {"units": "K"})})
    dataset.to_zarr(path, zarr_format=zarr_format, encoding={"v": encoding | {"chunks": (4, 5)}}, consolidated=False)
    named = zarr.open_array(path / "v")
    if random.random() < 0.2:  # A further no-data value, which xarray reads but does not write.
        named.attrs["missing_value"] = [*np.ravel(named.attrs.get("missing_value", [])).tolist(), named[8, 8].item()]
    if random.random() < 0.5:
        return path / "v"
    attributes = {name: value for name, value in named.attrs.items() if name != "_ARRAY_DIMENSIONS"}
    options = {"chunks": named.chunks, "fill_value": named.fill_value, "zarr_format": zarr_format}
    zarr.create_array(bare := path.with_name("bare.zarr"), data=named[...], attributes=attributes, **options)
    return bare


def array_in(output):
    return output / "v" if (output / "v").exists() else output


def metadata_of(output, source):
    """What a reader or a next job finds in an output, as text, since NaN does not equal itself."""
    metadata = read_metadata(store_at(array_in(output)))
    attributes = sorted((name, value) for name, value in metadata.attributes.items() if name != "tilewright")
    # A source's fill value that does not mean missing is passed on by the first and the last type alone.
    fill = metadata.layout.fill if nodata_values(read_metadata(store_at(source))) else None
    return repr((metadata.names, attributes, fill, nodata_values(metadata)))


@pytest.mark.parametrize("seed", [*range(40), 221, 361])
def test_a_chain_equals_separate_jobs(seed, tmp_path):
    random = np.random.default_rng(seed)
    last = source = random_source(random, tmp_path / "source.zarr")
    kinds = random.permutation([0, *random.integers(2, size=random.integers(1, 4))])
    steps = [(choices := (TASKS, FILTERS)[kind])[random.integers(len(choices))] for kind in kinds]
    for number, step in enumerate(steps):
        run(last, separate := tmp_path / f"{number}.zarr", step, check=False)
        last = array_in(separate)
    run(source, chained := tmp_path / "chained.zarr", *steps, check=False)
    assert_same(read(array_in(chained)), read(last))
    assert metadata_of(chained, source) == metadata_of(separate, source), steps
