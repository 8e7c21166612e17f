"""The fill value of an unfinished output, by which readers see what is not computed as missing.

It exists only in the array's Zarr metadata. The job record, the chunks and a complete output have the true fill value.

A computed chunk that holds nothing but the true fill value is not stored, so it too reads as missing until the
job is complete.
"""

from dataclasses import replace

import numpy as np

from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.checkpoint.marks import is_unfinished
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE
from tilewright.storage.conventions.nodata import nodata_of


def with_missing_fill(metadata: Metadata) -> Metadata:
    """An output's metadata with a fill value that means missing, if its type has one."""
    layout = metadata.layout
    nodata = nodata_of(metadata)
    value: complex
    if layout.dtype.kind == "c":
        value = complex(np.nan, np.nan)
    elif layout.dtype.kind == "f" and not _fill_is_masked(metadata):
        value = np.nan
    elif layout.dtype.kind in "iu" and nodata is not None:
        value = int(nodata)
    else:
        return metadata
    return replace(metadata, layout=replace(layout, fill=np.array(value, layout.dtype).tobytes()))


def with_true_fill(stored: Metadata, layout: Layout, planned: Metadata | None = None) -> Metadata:
    """Undoes `with_missing_fill` in an output's stored metadata, given its job's layout.

    Any other fill value stays, as does a complete output's, so that another program's change still shows.
    `planned` is the job's own metadata, in case a user has since edited the no-data value in the stored one.
    """
    is_complete = TILEWRIGHT_ATTRIBUTE in stored.attributes and not is_unfinished(stored)
    if is_complete or stored.layout.dtype != layout.dtype:
        return stored
    restored = replace(stored, layout=replace(stored.layout, fill=layout.fill))
    missing_fills = {with_missing_fill(metadata).layout.fill for metadata in (restored, planned or restored)}
    return restored if stored.layout.fill in missing_fills else stored


def _fill_is_masked(metadata: Metadata) -> bool:
    """Whether xarray reads the true fill value as missing. In Zarr 2, another would unmask the computed gaps."""
    layout = metadata.layout
    if layout.fill is None:
        return False
    if layout.zarr_format == 2:
        return metadata.names is not None
    return "_FillValue" in metadata.attributes and bool(layout.fill_value == nodata_of(metadata))
