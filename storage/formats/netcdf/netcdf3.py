"""Reads the classic NetCDF formats, whose header SciPy parses and whose values lie uncompressed."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.formats.cf_attributes import decode_text
from tilewright.storage.formats.netcdf.header import NetcdfGroup, NetcdfVariable
from tilewright.storage.formats.raw import RawReader

_CDF5_SIGNATURE = b"CDF\x05"
SIGNATURES = (b"CDF\x01", b"CDF\x02", _CDF5_SIGNATURE)
_VARIABLES_TAG = 11  # In the header, it begins the list of variables.
_ALIGNMENT = 4  # In a record of several variables, each is padded to a multiple of this many bytes.


def read_signature(path: str) -> bytes:
    """The first bytes of a file, which are among SIGNATURES if it is a classic one."""
    with open(path, "rb") as file:
        return file.read(len(_CDF5_SIGNATURE))


def read_root(path: str) -> NetcdfGroup:
    """The one group of a classic file. Raises if the file is too short for any variable.

    NetCDF's own library would read zeros there.
    """
    if read_signature(path) == _CDF5_SIGNATURE:
        raise RefusedError(f"{path} has the CDF-5 format, which is not read. Run `nccopy -k nc4 {path} new.nc`.")
    records, attributes, declared = _parse_header(path)
    if records < 0:
        raise ValueError("it does not state its number of records")
    # The values of all the variables along the unlimited dimension are stored together, record by record.
    record_sizes = {
        name: math.prod(shape[1:]) * itemsize
        for name, _, shape, _, _, itemsize, *_ in declared
        if shape and shape[0] is None
    }
    padded_record = sum(size + -size % _ALIGNMENT for size in record_sizes.values())
    first_record = min((int(offset) for name, *_, offset, _ in declared if name in record_sizes), default=0)
    variables = {}
    for name, dimensions, lengths, stated, _, _, type_code, offset, _ in declared:
        shape = tuple(records if length is None else length for length in lengths)
        dtype = np.dtype("S1" if type_code == ">c" else type_code)
        gap = padded_record - record_sizes[name] if name in record_sizes and len(record_sizes) > 1 else 0
        if offset < 0 or min(shape, default=0) < 0:
            raise ValueError(f"{name} has a negative offset or length")
        if name not in record_sizes and 0 <= int(offset) - first_record < records * padded_record:
            raise ValueError(f"the values of {name} overlap those of other variables")
        has_values = all(shape)
        raw = RawReader(path, int(offset) if has_values else 0, shape or (1,), dtype, gap)
        read_unit = raw.read_unit if shape else ()
        variables[_name(name)] = NetcdfVariable(
            tuple(map(_name, dimensions)),
            shape,
            dtype,
            _decoded(stated),
            read_unit,
            functools.partial(_read, raw),
            has_records=name in record_sizes,
        )
    dimension_names = frozenset(name for variable in variables.values() for name in variable.dimensions)
    return NetcdfGroup(_decoded(attributes), dimension_names, variables)


def _parse_header(path: str) -> tuple[int, dict[str, Any], list[Any]]:
    """The number of records, the global attributes, and SciPy's description of each variable.

    Left to itself SciPy would load or map all the values, and let an attribute such as `mode` replace its own.
    """
    from scipy.io import netcdf_file

    attributes: dict[str, Any] = {}
    declared: list[Any] = []

    class Header(netcdf_file):  # type: ignore[misc]
        def _read_gatt_array(self) -> None:
            attributes.update(self._read_att_array())

        def _read_var_array(self) -> None:
            tag, count = self._unpack_int(), self._unpack_int()
            if tag != _VARIABLES_TAG and (tag or count):
                raise ValueError("its header has no list of variables")
            for _ in range(count):
                name, dimensions, lengths, *rest = self._read_var()
                declared.append((name, dimensions, [length and int(length) for length in lengths], *rest))

    with Header(path, mmap=False) as header:
        return int(header._recs), attributes, declared


def _read(raw: RawReader, box: Box) -> NDArray[Any]:
    return raw.read(box if box.shape else Box.whole((1,))).reshape(box.shape)


def _name(latin_1: str) -> str:
    """A name, which is UTF-8 although SciPy takes it for Latin-1."""
    return decode_text(latin_1.encode("latin-1"))


def _decoded(attributes: dict[str, Any]) -> dict[str, Any]:
    return {_name(name): decode_text(item) if isinstance(item, bytes) else item for name, item in attributes.items()}
