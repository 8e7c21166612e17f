"""Makes OME-Zarr and xarray stores, and opens outputs with their users' own libraries."""

import warnings

import numpy as np
import pytest
import xarray
import zarr

from support import noise, write

AXES = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx")]
WELLS = ["A/1", "B/2"]


def image(path, seed=0):
    """Version 0.4, with axis names for xarray as many writers add them."""
    levels = [
        {"path": f"s{n}", "coordinateTransformations": [{"type": "scale", "scale": [1, 0.5 + n / 2, 0.5 + n / 2]}]}
        for n in range(2)
    ]
    channel = {"label": "DAPI", "color": "0000FF", "window": {"min": 0, "max": 4095, "start": 100, "end": 900}}
    attributes = {"multiscales": [{"version": "0.4", "axes": AXES, "datasets": levels}]}
    zarr.open_group(path, zarr_format=2, attributes=attributes | {"omero": {"channels": [channel] * 2}})
    data = noise((2, 6, 8), seed=seed) % 3
    for name, values in {"s0": data, "s1": data[:, ::2, ::2]}.items():
        write(path / name, values, (2, 6, 4), zarr_format=2, attributes={"_ARRAY_DIMENSIONS": list("cyx")})
    return data


def plate(path, wells=WELLS):
    listed = [{"path": well, "rowIndex": "AB".index(well[0]), "columnIndex": int(well[2]) - 1} for well in wells]
    names = {"rows": [{"name": name} for name in "AB"], "columns": [{"name": name} for name in "12"]}
    root = zarr.open_group(path, zarr_format=2)
    root.attrs["plate"] = {"version": "0.4", "wells": listed, **names}
    for seed, well in enumerate(wells):
        if not (path / well).exists():
            root.create_group(well, attributes={"well": {"version": "0.4", "images": [{"path": "0"}]}})
            image(path / well / "0", seed)


def dataset(path, zarr_format):
    values = np.arange(24.0).reshape(2, 3, 4)
    values[0, 1, 2] = np.nan
    attributes = {"units": "K", "grid_mapping": "crs", "actual_range": [0, 23], "valid_min": 0}
    made = xarray.Dataset(
        {"heat": (("time", "y", "x"), values, attributes), "other": ("z", [1, 2]), "edges": (("x", "n"), np.eye(4, 2))},
        {
            "time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"),
            "y": np.array(["a", "b", "é"], object),
            "x": ("x", [0, 10, 20, 30], {"bounds": "edges"}),
            "height": (("y", "x"), noise((3, 4), "float32")),
            "crs": ((), 0, {"crs_wkt": "somewhere"}),
        },
        {"license": "CC0"},
    )
    packing = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -99}
    made.to_zarr(path, zarr_format=zarr_format, encoding={"heat": packing}, consolidated=False)
    return opened(path, consolidated=False).drop_vars("other")


def validated(path, kind, zarr_format):
    pytest.importorskip("ome_zarr_models")
    models = pytest.importorskip(f"ome_zarr_models.v0{zarr_format + 2}")
    with warnings.catch_warnings(action="error"):
        list(zarr.open_group(path, mode="r").members(max_depth=None))  # This warns of any stray file.
    return getattr(models, kind).from_zarr(zarr.open_group(path, mode="r")).ome_attributes


def opened(path, **options):
    with warnings.catch_warnings(action="error"):
        return xarray.open_zarr(path, chunks=None, **options).load()
