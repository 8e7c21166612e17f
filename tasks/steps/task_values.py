"""Decides how a task is shown missing pixels, and what the values of its result mean.

A sentinel is a no-data value other than NaN. Arithmetic carries NaN along, so a task that is given that owns its
result. It does not carry a sentinel along, so those pixels are put back.

Of several no-data values, the first stands for all. A further input's sentinel is put back too. With `nodata=None`,
what is put back is 0, or NaN in floats. A task that is given a sentinel and declares no `nodata` gets this one:

- the sentinel, if the result can hold it and the task reads `context.nodata`;
- NaN in other floats, and none in bool, where missing pixels are False;
- the sentinel in integers that can hold it, but not 0 in another type or in new labels, where that is background;
- in other integers, the greatest value of an unsigned type and the least of a signed one.

In a result of another shape, a pixel is put back if all the pixels that it stands for are missing. If only some are, it
is what the task returns, and missing if that is the sentinel. But if a task drops the channels and does not read
`context.nodata`, a pixel is put back where any of them is missing.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.validation import Real
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.nodata import can_represent, spare_integer
from tilewright.tasks.compute.arrays import DType
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.steps import decoding
from tilewright.tasks.steps.decoding import View
from tilewright.tasks.steps.step import StepInput
from tilewright.tasks.steps.task_marking import Marking
from tilewright.tasks.usercode.identity.fingerprint import describe_value

_DECLARE_FILLS = (
    "Declare @tw.task(fills=True) if it gives missing pixels values, or fills=False if they are to stay missing."
)


@dataclass(frozen=True)
class TaskValues:
    """What a task is given, and what it yields."""

    tile: View
    inputs: Mapping[str, View]  # The further inputs, by name.
    cval: Any  # What pads them in the mode "constant".
    result: ArrayDescription
    marking: Marking = field(default_factory=Marking)
    nodata_refusal: str | None = None  # Why the task must not read `context.nodata`, if it must not.
    identity: Document = field(default_factory=dict)  # It is empty if nothing is decoded, missing or labelled.


def task_values(
    step_input: StepInput,
    input_names: tuple[str, ...],
    declared: Mapping[str, Any],
    dtype: DType,
    regrid: Regrid | None,
    reads_nodata: Callable[[], bool],
) -> TaskValues:
    """Applies a task's declarations to its input. `reads_nodata` says whether its code reads `context.nodata`."""
    array, fills, cval = step_input.array, _flag(declared, "fills"), declared["cval"]
    stored_inputs = {name: step_input.inputs[name] for name in input_names}
    if step_input.format_1:
        inputs = {name: View(stored) for name, stored in stored_inputs.items()}
        return TaskValues(View(array), inputs, cval, array.derived(dtype, regrid=regrid))

    sentinel = _sentinel(array)
    is_reader = sentinel is not None and reads_nodata()
    if is_reader and fills is None:
        raise RefusedError(f"it reads context.nodata, which is {sentinel} here. {_DECLARE_FILLS}")
    asked_for = sentinel if is_reader else None
    tile = _shown(View(array), asked_for)
    inputs = {name: _shown(decoding.as_physical(stored), asked_for) for name, stored in stored_inputs.items()}
    given = {name: view.array for name, view in {SOURCE: tile, **inputs}.items()}
    if declared["mode"] == "constant" and _pads_with_gaps(cval, step_input, given):
        cval = math.nan

    labels = _holds_labels(_flag(declared, "labels"), array, dtype)
    watched = {name: each.nodata for name, each in given.items() if each.nodata is not None}
    has_sentinel = any(_sentinel(each) is not None for each in given.values())
    if is_declared := "nodata" in declared:
        nodata = _declared_nodata(declared["nodata"], dtype)
    elif has_sentinel:
        nodata = _default_nodata(tile.array, dtype, is_reader=is_reader, labels=labels)
    else:
        nodata = math.nan if watched and dtype.kind == "f" else None
    if not has_sentinel or (fills and (is_declared or nodata is None)):
        watched = {}
    marking = Marking(
        nodata=nodata, is_declared=is_declared, watched=watched, puts_back=bool(watched) and not fills, regrid=regrid
    )
    if regrid and marking.puts_back and not is_reader:  # It has taken one band's sentinel for a value, as in an index.
        dropped = [axis for axis, place in enumerate(regrid.result_axes) if place is None]
        marking = replace(marking, blind_axes=tuple(axis for axis in dropped if array.types[axis] == "channel"))
    result = array.derived(dtype, regrid=regrid, nodata=nodata, categorical=labels)
    if array.nodata is not None:
        result = replace(result, source_nodata=False)

    decoded = {name: stored_inputs[name] for name, view in inputs.items() if view.operations}
    identity = {
        "given as NaN": describe_value(sentinel) if tile.operations else None,
        "decoded inputs": {name: decoding.decoding_identity(stored) for name, stored in decoded.items()} or None,
        "no-data values": {name: describe_value(value) for name, value in watched.items()} or None,
        "fills": bool(fills) if watched else None,
        "nodata": describe_value(nodata),
        "labels": labels or None,
    }
    refusal = None if is_reader else _nodata_refusal(sentinel, fills, is_given_nan=bool(tile.operations))
    stated = {key: value for key, value in identity.items() if value is not None}
    return TaskValues(tile, inputs, cval, result, marking, refusal, stated)


def _flag(declared: Mapping[str, Any], name: str) -> bool | None:
    """A declaration that is True or False, or None if it is not made."""
    value = declared[name]
    if value is not None and not isinstance(value, bool | np.bool_):
        raise RefusedError(f"{name} is True or False, not {value!r}.")
    return None if value is None else bool(value)


def _sentinel(array: ArrayDescription) -> float | None:
    """An array's no-data value as its pixels hold it, unless that is NaN."""
    return None if array.nodata is None or math.isnan(array.nodata) else _rounded(array.nodata, array.dtype)


def _rounded(value: float, dtype: DType) -> float:
    rounded: float = dtype.type(value).item()
    return rounded


def _shown(view: View, asked_for: float | None) -> View:
    """An array as a task is given it. Floats have NaN for missing, unless it has asked for their sentinel."""
    sentinel = _sentinel(view.array)
    if sentinel is None:
        return view
    if view.array.dtype.kind == "f" and sentinel != asked_for:
        return decoding.with_nan(view, view.array.dtype)
    return view.described(nodata=sentinel)


def _pads_with_gaps(cval: Any, step_input: StepInput, given: Mapping[str, ArrayDescription]) -> bool:
    """Whether `cval` is a sentinel that the task is otherwise given as NaN."""
    array, stored = step_input.array, step_input.stored
    if stored and stored.packing:  # Its sentinel is a stored number, and may be a valid physical value.
        return False
    is_given_nan = _sentinel(given[SOURCE]) is None and all(each.dtype.kind == "f" for each in given.values())
    is_storable = isinstance(cval, Real) and can_represent(array.dtype, float(cval))
    return is_given_nan and is_storable and _rounded(cval, array.dtype) == _sentinel(array)


def _holds_labels(declared: bool | None, array: ArrayDescription, dtype: DType) -> bool:
    """Whether a task's result holds labels."""
    if declared and dtype.kind not in "iu":
        raise RefusedError(f'labels are integers, but its dtype is {dtype}. Declare one such as dtype="uint32".')
    is_given_labels = array.categorical or (array.flags and array.dtype.kind in "iu")
    return is_given_labels and dtype == array.dtype if declared is None else declared


def _declared_nodata(value: Any, dtype: DType) -> float | None:
    """The no-data value that `@task(nodata=)` declares, as the result holds it."""
    if value is None:
        return None
    if not isinstance(value, Real) or not can_represent(dtype, np.asarray(value).item()):
        raise RefusedError(f"nodata={value!r} is not a value of {dtype}, its dtype. Choose another, or nodata=None.")
    return _rounded(np.asarray(value).item(), dtype)


def _default_nodata(tile: ArrayDescription, dtype: DType, *, is_reader: bool, labels: bool) -> float | None:
    """The no-data value of the result of a task that is given a sentinel, and declares none."""
    sentinel = _sentinel(tile)
    if sentinel is not None and can_represent(dtype, sentinel):
        # Integers of another kind are mostly masks, classes or counts, in which 0 is a valid value.
        needs_zero = sentinel == 0 and (dtype != tile.dtype or (labels and not tile.categorical))
        if is_reader or (dtype.kind != "f" and not needs_zero):
            return _rounded(sentinel, dtype)
    if dtype.kind in "iu":
        return spare_integer(dtype)
    return math.nan if dtype.kind == "f" else None


def _nodata_refusal(sentinel: float | None, fills: bool | None, *, is_given_nan: bool) -> str | None:
    """The error for a task that reads `context.nodata` although its code does not show that, if it is one."""
    if is_given_nan:
        return (
            f"The task reads context.nodata where its code does not show that, so it was given NaN for {sentinel}. "
            f"Write context.nodata in the task itself. {_DECLARE_FILLS}"
        )
    if sentinel is not None and fills is None:
        return f"The task reads context.nodata, which is {sentinel} here. {_DECLARE_FILLS}"
    return None
