"""Gives a step the values that the user's own reader shows, and packs its result again.

There are three views of a packed array: the stored numbers; the counts, which have the right sign and one no-data
value; and the physical values, which are the counts scaled and shifted, with NaN for missing.

Physical values have the type that xarray gives, so `_Unsigned` with no scale and no no-data value stays an integer.
`cval` and `kappa` are physical too, and a result is not packed again if `mode=constant` has a `cval` beyond the packed
range. An unpacked floating result in the same units keeps its `units`, but loses `valid_range` and its like.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.packing import Packing
from tilewright.tasks.compute.arrays import Array, DType
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.filters.masking import masked
from tilewright.tasks.filters.operations import Pointwise, Rescale
from tilewright.tasks.filters.recoding import Reinterpret, ReplaceNodata
from tilewright.tasks.usercode.identity.fingerprint import describe_value


class View(NamedTuple):
    """An array's values in another form."""

    array: ArrayDescription  # What they are in that form.
    operations: tuple[Pointwise, ...] = ()  # What leads to it.

    def apply(self, values: Array) -> Array:
        """Brings some of the array's values into this form."""
        with np.errstate(all="ignore"):
            for operation in self.operations:
                values = operation.apply(values, None)
        return values

    def then(self, operation_type: type[Pointwise], dtype: DType, **fields: Any) -> "View":
        """This view after one more operation, which gives `dtype`."""
        operation = operation_type(input_dtype=self.array.dtype, dtype=dtype, halo=_no_halo(self.array), **fields)
        return View(replace(self.array, dtype=dtype), (*self.operations, operation))

    def described(self, **changes: Any) -> "View":
        """This view with these changes to its description."""
        return View(replace(self.array, **changes), self.operations)


def as_counts(array: ArrayDescription) -> View:
    """An array's numbers with the right sign and one no-data value, but not scaled."""
    view = View(replace(array, packing=None))
    if array.nodata is not None and array.more_nodata:
        view = view.then(ReplaceNodata, array.dtype, values=array.more_nodata, replacement=array.nodata)
        view = view.described(more_nodata=(), source_nodata=False)
    if array.packing and array.packing.count_dtype != array.dtype:
        dtype = array.packing.count_dtype
        nodata = None if array.nodata is None else np.array(array.nodata, array.dtype).astype(dtype).item()
        view = view.then(Reinterpret, dtype).described(nodata=nodata)
    return view


def as_physical(array: ArrayDescription) -> View:
    """An array's values as xarray shows them, except that data which is not packed keeps a no-data value."""
    view, packing = as_counts(array), array.packing
    if packing is None:
        return view
    dtype = packing.physical_dtype(has_missing=array.nodata is not None)
    view = with_nan(view, dtype).described(source_packing=False, source_nodata=False)
    if dtype.kind == "f":
        view = view.described(categorical=False)
    if not packing.is_scaled:
        return view
    if not packing.in_float32:
        return view.then(Rescale, dtype, origin=0.0, scale=packing.scale, offset=packing.offset, bounds=None)
    # As in xarray, the product is rounded before the offset is added.
    view = view.then(Rescale, dtype, origin=0.0, scale=packing.scale, offset=0.0, bounds=None)
    return view.then(Rescale, dtype, origin=0.0, scale=1.0, offset=packing.offset, bounds=None)


def with_nan(view: View, dtype: DType) -> View:
    """A view as floats of `dtype` with NaN for missing, if it has another no-data value."""
    nodata = view.array.nodata
    if nodata is None or math.isnan(nodata):
        return view
    return view.then(ReplaceNodata, dtype, values=(nodata,), replacement=math.nan).described(
        nodata=math.nan, source_nodata=False
    )


def packed_counts(counts: ArrayDescription, stored: ArrayDescription) -> View:
    """Counts as the stored numbers of an array that is packed as `stored` is."""
    view = View(counts) if counts.dtype == stored.dtype else View(counts).then(Reinterpret, stored.dtype)
    return view.described(**_encoding_of(stored))


def packed_physical(
    physical: ArrayDescription, stored: ArrayDescription
) -> tuple[tuple[Operation, ...], ArrayDescription]:
    """The operations that pack physical values as `stored` is packed, and the description of their result."""
    assert stored.packing
    counts, scale, offset = as_counts(stored).array, stored.packing.scale, stored.packing.offset
    unscale: Operation = Rescale(
        input_dtype=physical.dtype,
        dtype=counts.dtype,
        halo=_no_halo(physical),
        origin=offset,
        scale=1 / scale,
        offset=0.0,
        bounds=None,
    )
    if counts.nodata is not None:
        unscale = masked(unscale, math.nan, counts.nodata)
    packed = packed_counts(replace(physical, dtype=counts.dtype), stored)
    return (unscale, *packed.operations), packed.array


def can_pack(array: ArrayDescription, value: float) -> bool:
    """Whether a physical value lies within the range of an array's stored numbers. NaN is missing, and needs none."""
    if array.packing is None or array.packing.count_dtype.kind == "f" or math.isnan(value):
        return True
    limits = np.iinfo(array.packing.count_dtype)
    return limits.min - 0.5 <= array.packing.count_of(value) <= limits.max + 0.5


def as_written(packing: Packing | None) -> Packing | None:
    """A packing as it is read from a Zarr output, so that a chain equals separate jobs."""
    return packing and replace(packing, in_float32=False)


def decoding_identity(array: ArrayDescription) -> Document:
    """What decides an array's physical values besides its stored numbers, as a job's record stores it."""
    identity: Document = {"no-data values": describe_value((array.nodata, *array.more_nodata))}
    if packing := array.packing:
        dtype = packing.physical_dtype(has_missing=array.nodata is not None)
        identity |= {"scale_factor": packing.scale, "add_offset": packing.offset}
        identity |= {"counts": packing.count_dtype.name, "dtype": dtype.name}
    return identity


def _encoding_of(stored: ArrayDescription) -> dict[str, Any]:
    """The fields that describe a result as packed like `stored`, with its first no-data value alone."""
    return {
        "nodata": stored.nodata,
        "packing": as_written(stored.packing),
        "source_packing": stored.source_packing,
        "source_nodata": stored.source_nodata and not stored.more_nodata,
    }


def _no_halo(array: ArrayDescription) -> tuple[int, ...]:
    return (0,) * len(array.shape)
