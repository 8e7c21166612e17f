"""The reader of a NetCDF variable of numbers, and the test of whether a file is NetCDF."""

import functools
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.axes import axis_type
from tilewright.storage.formats.array_file import ArrayFile, choose_chunks, refusing_corrupt_file
from tilewright.storage.formats.cf_attributes import VALUE_ATTRIBUTES, decode_text, value_attributes
from tilewright.storage.formats.hdf5 import Hdf5Dataset
from tilewright.storage.formats.netcdf import netcdf3, netcdf4
from tilewright.storage.formats.netcdf.dataset import find_member
from tilewright.storage.formats.netcdf.header import NetcdfVariable
from tilewright.storage.stores.folder import version_of
from tilewright.storage.stores.store import Version

# xarray takes them for a variable's encoding, and writes them to Zarr in its own way or not at all.
_ENCODING_ATTRIBUTES = (*VALUE_ATTRIBUTES, "least_significant_digit")
_MAX_RECORDS = 128  # In a chunk of maps, unless the file's own chunks have more.


class NetcdfArray(ArrayFile):
    """One variable of a NetCDF file, with its stored values. `NetcdfStore` puts it among its coordinates."""

    format_name = "NetCDF"
    suffixes = (".nc", ".nc4", ".cdf", ".netcdf")
    signatures = netcdf3.SIGNATURES
    takes_inner_path = True

    def __init__(self, path: str, inner_path: str = "") -> None:
        super().__init__(path)
        variable = find_member(path, inner_path)
        if not isinstance(variable, NetcdfVariable):
            raise RefusedError(f"{path} has no variable {inner_path}. Check the path.")
        if variable.refusal:
            raise RefusedError(variable.refusal)
        self._variable = variable
        self.shape, self.dtype, self.names = variable.shape, variable.dtype, variable.dimensions or None
        attributes, missing = value_attributes(variable.attributes, self.dtype, f"{path}/{inner_path}")
        self.attributes = descriptive_attributes(variable) | attributes
        default_fill = math.nan if self.dtype.kind == "f" else 0
        self.fill = default_fill if missing is None else missing
        self.chunks = _choose_chunks(variable)

    def read(self, box: Box) -> NDArray[Any]:
        return self._variable.read(box) if self.shape else np.reshape(self._variable.read(Box((), ())), 1)


def _choose_chunks(variable: NetcdfVariable) -> Shape:
    """A variable's chunks. Those of maps do not follow the number of records, so a job outlives an appended one."""
    shape, unit = variable.shape, variable.read_unit
    roles = ["t" if axis_type(name) == "time" else "" for name in variable.dimensions]
    if variable.has_records and len(shape) > 2:
        shape, roles[0] = (max(unit[0], _MAX_RECORDS), *shape[1:]), "t"
    return choose_chunks(shape, unit, variable.dtype.itemsize, roles)


def is_netcdf(reader: type | None, path: str) -> bool:
    """Whether a file is NetCDF. `reader` is what its name or signature suggests, which for NetCDF-4 may be HDF5."""
    return reader is NetcdfArray or (reader is Hdf5Dataset and _has_netcdf_content(path, version_of(os.stat(path))))


@functools.lru_cache(32)
def _has_netcdf_content(path: str, version: Version) -> bool:
    if netcdf3.read_signature(path) in netcdf3.SIGNATURES:
        return True
    with refusing_corrupt_file(path):
        return netcdf4.is_marked(path)


def descriptive_attributes(variable: NetcdfVariable) -> Document:
    """A variable's attributes as JSON, without those that say how its values are stored."""
    return json_attributes({key: item for key, item in variable.attributes.items() if key not in _ENCODING_ATTRIBUTES})


def json_attributes(attributes: Mapping[str, Any]) -> Document:
    """The attributes with Python's types in place of NumPy's."""
    return {name: _json_value(value) for name, value in attributes.items()}


def _json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, str | bytes):
        return decode_text(value)
    return value if isinstance(value, int | float) else str(value)
