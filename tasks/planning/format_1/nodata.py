"""The no-data value of a source, as a job that began in checkpoint format 1 has it. It has one at most."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError, none_if_invalid
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.nodata import masked_value, with_nodata
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.inputs.sources import OpenedArray


def with_format_1_nodata(array: OpenedArray, given: float | str | None, output: Store) -> OpenedArray:
    """The source with the no-data value of the job in `output`. `given` is what --nodata says.

    The record's value is not taken on trust, since a command with another --nodata must make another job.
    """
    is_file = array.source.store.is_virtual
    record = none_if_invalid(lambda: read_record(output)) if is_file else None
    if record:
        layout = with_recorded_fill(array.source.layout, record.identity.get("inputs", {}).values())
        array = array._replace(metadata=replace(array.metadata, layout=layout))  # The output takes after this.
    if given is not None:
        nodata = _parse(given, array.description.dtype)
    elif is_file:
        nodata = _of_file(array, record)
    else:
        return array._replace(description=replace(array.description, nodata=_of_zarr(array.metadata)))
    metadata = with_nodata(array.metadata, () if nodata is None else (nodata,))
    return array._replace(metadata=metadata, description=replace(array.description, nodata=nodata))


def with_recorded_fill(layout: Layout, recorded: Iterable[Document]) -> Layout:
    """A file's layout with a recorded fill, if that is only an earlier reading of the same no-data value.

    Format 1 took its digits literally, and ignored it if they rounded to more than the type holds.
    """
    fills = [bytes.fromhex(each["fill"]) for each in recorded if each["fill"] and each["dtype"] == layout.dtype.name]
    if layout.fill in fills or layout.dtype.kind not in "iuf":
        return layout
    limits = np.finfo(layout.dtype) if layout.dtype.kind == "f" else np.iinfo(layout.dtype)
    value = layout.fill_value.item()
    may_round = layout.dtype.kind == "f" or layout.dtype.itemsize == 8
    if may_round and value and value in (limits.min, limits.max):
        for earlier in (replace(layout, fill=fill) for fill in fills):
            if earlier.fill_value == 0 or math.isclose(earlier.fill_value, value, rel_tol=1e-5):
                return earlier
    return layout


def _parse(given: float | str, dtype: np.dtype[Any]) -> float | None:
    """The value of --nodata, which format 1 took literally."""
    if str(given).lower() == "none":
        return None
    with contextlib.suppress(ValueError, TypeError):
        number = int(given) if re.fullmatch(r"-?\d+", str(given)) else float(given)
        if _fits(dtype, number):
            return number
    raise RefusedError(f"A job of checkpoint format 1 cannot have --nodata {given}.")


def _of_zarr(metadata: Metadata) -> float | None:
    """The first of: the masked value, the attributes `missing_value` and `nodata`, and a fill value of NaN."""
    stated = metadata.attributes.get("nodata")
    candidates = [masked_value(metadata), metadata.attributes.get("missing_value")]
    candidates.append(float(stated) if stated in ("NaN", "Infinity", "-Infinity") else stated)
    if np.isnan(metadata.layout.fill_value):
        candidates.append(math.nan)
    return next((value for value in candidates if _fits(metadata.layout.dtype, value)), None)


def _of_file(array: OpenedArray, record: JobRecord | None) -> float | None:
    """The no-data value of a TIFF, whose reader may now find one that it did not, or give it other digits.

    Format 1 made that value the source's fill, which was otherwise 0.
    """
    layout = array.metadata.layout
    if layout.fill_value == 0 and array.description.nodata != 0:
        return None
    recorded = _recorded_values(record) if record else ()
    same = (value for value in recorded if _fits(layout.dtype, value) and layout.dtype.type(value) == layout.fill_value)
    nodata: float = next(same, layout.fill_value.item())
    return nodata


def _recorded_values(record: JobRecord) -> Iterator[Any]:
    """What a record says about no-data values: those of its steps, of its tasks' contexts, and of its output."""
    for step in record.identity["steps"].values():
        yield step.get("nodata")
        yield from step.get("context") or ()
        yield from (value for name, value in step["parameters"].items() if name.endswith("nodata"))
    if stage := record.main_stage:
        layout = Layout.from_description(stage["layout"])
        yield masked_value(Metadata(layout, None, record.identity.get("attribute", {})))


def _fits(dtype: np.dtype[Any], value: object) -> bool:
    """Whether format 1 took a value for one of this type."""
    if not isinstance(value, int | float):
        return False
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value % 1 == 0
