"""Variables stored in the ways that xarray decodes, and what xarray shows of them."""

import base64
import struct
import warnings

import numpy as np
import xarray
import zarr


def write_variable(path, stored, attributes, zarr_format=3, fill=None, chunks=4, dimensions=("y", "x")):
    """Stores these numbers as the variable `v` of a dataset, with `fill` as its _FillValue. Returns its path."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    options = {"data": stored, "chunks": (chunks,) * stored.ndim, "attributes": dict(attributes)}
    if zarr_format == 2:
        options["attributes"]["_ARRAY_DIMENSIONS"] = list(dimensions)
        group.create_array("v", fill_value=fill, **options)
    else:
        if fill is not None:
            is_float = stored.dtype.kind == "f"
            options["attributes"]["_FillValue"] = (
                base64.b64encode(struct.pack("<d", fill)).decode() if is_float else fill
            )
        group.create_array("v", dimension_names=dimensions, **options)
    return path / "v"


def random_variable(path, seed, shape=(11, 13)):
    """Stores a variable with a random type, scale, offset, sign and no-data values. Returns its path."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    dtype = np.dtype(pick("int8", "uint8", "int16", "int16", "uint16", "int32", "float32", "float64"))
    attributes, counts = {"units": "K"}, dtype
    if dtype.kind in "iu" and random.random() < 0.3:
        attributes["_Unsigned"] = "true" if dtype.kind == "i" else "false"
        counts = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
    if dtype.kind == "f":
        stored = random.uniform(-50, 50, shape).astype(dtype)
        markers = [pick(np.nan, -999.0), -9999.0, 1e20]
    else:  # The ends of the range are left for the no-data values.
        stored = random.integers(np.iinfo(counts).min + 9, np.iinfo(counts).max - 9, shape).astype(dtype)
        low, high = np.iinfo(counts).min, np.iinfo(counts).max
        markers = [np.array(pick(low, high), counts).astype(dtype).item(), high - 1, low + 1]
    if random.random() < 0.7:
        attributes["scale_factor"] = pick(0.01, 0.25, -0.003, 40.0)
    if random.random() < 0.6:
        attributes["add_offset"] = pick(273.15, -7.0)
    fill = pick(None, markers[0], markers[0])
    others = markers[1 : pick(1, 1, 2, 3)]
    if others:
        attributes["missing_value"] = [float(dtype.type(value)) for value in others] if dtype.kind == "f" else others
        if len(others) == 1:
            attributes["missing_value"] = attributes["missing_value"][0]
    for value in [*([] if fill is None else [fill]), *others]:
        stored[random.random(shape) < 0.08] = np.array(value).astype(dtype)
    return write_variable(path, stored, attributes, pick(2, 3), fill)


def shown(path):
    """The one variable of a dataset, as xarray decodes it."""
    with warnings.catch_warnings(action="ignore"):  # It warns of several no-data values.
        (variable,) = xarray.open_zarr(path, chunks=None, consolidated=False).load().data_vars.values()
    return variable
