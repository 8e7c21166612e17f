"""The `select` and `transpose` steps, which take some of an array's elements, or all in another order."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.digest import Spans
from tilewright.core.errors import MissingAxisError, RefusedError
from tilewright.core.grid import Shape
from tilewright.core.named_axes import by_position, describe_axes
from tilewright.storage.arrays.metadata import AxisNames
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import Array, array_module
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Remapping
from tilewright.tasks.steps.builtin import BUILTINS, AxisList, Builtin, builtin_step
from tilewright.tasks.steps.checks import axis_indices
from tilewright.tasks.steps.step import ResolvedStep, Step, StepInput

_WHOLE_NUMBER = re.compile(r"[+-]?\d+")
_SLICE = re.compile(r"([+-]?\d+)?:([+-]?\d+)?(?::([+-]?\d+)?)?")
_BY_COORDINATE = " A coordinate's value is not looked up: give its position, as for xarray's isel."
_OTHER_AXES = "..."


@dataclass(frozen=True, kw_only=True, eq=False)
class Indexing(Remapping):
    """Slices and permutes axes as its `regrid` says."""

    @property
    def density(self) -> float:
        return float(math.prod(abs(1 / axis.scale) for axis in self.regrid.axes))

    @property
    def commutes_with_scaling(self) -> bool:
        return True

    def constant_result(self, value: Any) -> Any:
        return value

    def input_boxes(self, boxes: Sequence[Spans], shape: Shape) -> list[Spans]:
        reach = {axis.origin: (np.array(axis.indices.start), np.array(axis.indices.stop)) for axis in self.regrid.fixed}
        for axis, (start, stop) in zip(self.regrid.axes, boxes, strict=True):
            origin, step = (axis.indices.start, axis.indices.step) if axis.picks else (0, 1)
            first, last = origin + start * step, origin + (stop - 1) * step
            reach[axis.origin] = (first, last + 1) if step > 0 else (last, first + 1)
        return [reach[axis] for axis in range(len(shape))]

    def apply(self, tile: Array, context: Context) -> Array:
        steps = {axis.origin: int(1 / axis.scale) for axis in self.regrid.axes}
        taken = tile[tuple(slice(None, None, steps.get(axis, 1)) for axis in range(tile.ndim))]
        return array_module(tile).ascontiguousarray(self.regrid.permute(taken)).reshape(context._result_box.shape)


def _indexing(array: ArrayDescription, regrid: Regrid, parameters: dict[str, Any]) -> ResolvedStep:
    operation = Indexing(input_dtype=array.dtype, dtype=array.dtype, halo=(0,) * regrid.rank, regrid=regrid)
    return ResolvedStep(array.regridded(regrid), (operation,), {"parameters": parameters})


def _select(step_input: StepInput, index: str | None = None, **axes: Any) -> ResolvedStep:
    """NumPy's indexing, by the names of axes or with index by position: c=1 z=10:40, c=DAPI, or index=1,10:40.

    index: a position or START:STOP:STEP for each axis, from the first. A position drops its axis, and ... stands for
        the axes in between. AXIS=VALUE selects along one axis by its name instead.

    In Python, write select(c=1, z=slice(10, 40)), select(x="::-2") or select(np.s_[1, 10:40]). A channel's name comes
    from OME-Zarr's omero, the file's own metadata, or a coordinate of text. At least one axis must remain.

    Each pixel keeps its place, so a reversed axis gets a negative scale. Coordinates and a dataset's other variables
    are cut as by xarray's isel, but a variable of over 8 MiB that is off the grid is left out. Packing and no-data
    values are kept, as are the names and display settings of the selected channels.

    Chunks that hold nothing selected are not read, and editing them recomputes nothing. That includes those that a
    slice steps over, unless the chain also rotates or shears. To give a task an uncut input, put select after the task.
    """
    array = step_input.array
    given = by_position("it", axes, array.axes)
    for axis, word in _by_place(index, len(array.shape)).items():
        if axis in given and word != ":":
            raise RefusedError(f"{array.axes[axis]} is selected both by its name and by index. Keep one.")
        given.setdefault(axis, word)
    if not given:
        raise RefusedError("say what to keep, as in c=1 z=10:40, or index=1,10:40.")

    kept, fixed, described = [], [], []
    for axis, length in enumerate(array.shape):
        choice = _choice(given.get(axis, ":"), array, axis)
        if isinstance(choice, int):
            fixed.append(Axis.picking(axis, range(choice, choice + 1)))
            described.append(str(choice))
            continue
        indices = range(length)[choice]
        if length and not indices:
            raise RefusedError(f"{given[axis]} selects nothing of {_label(array, axis)}, which has length {length:,}.")
        kept.append(Axis(axis) if indices == range(length) else Axis.picking(axis, indices))
        # An end that is left open, or lies beyond the array's, stays the same when the array grows.
        stop = indices.stop if choice.stop is not None and (choice.stop < 0 or indices.step < 0) else choice.stop
        described.append(f"{indices.start}:{'' if stop is None else stop}:{indices.step}")
    if not kept:
        raise MissingAxisError("it would leave no axis. Keep one with a slice, such as 3:4 in place of 3.")
    return _indexing(array, Regrid(len(array.shape), tuple(kept), tuple(fixed)), {"index": described})


def _by_place(index: str | None, rank: int) -> dict[int, str]:
    """The words of a positional index, by the axes that they are for."""
    words = [word.strip() for word in index.strip("[]() ").removesuffix(",").split(",")] if index else []
    if words.count(_OTHER_AXES) == 1:
        place = words.index(_OTHER_AXES)
        words[place : place + 1] = [":"] * (rank - len(words) + 1)
    if len(words) > rank:
        raise MissingAxisError(f"index has {len(words)} parts, but the array has {rank} axes.")
    return dict(enumerate(words))


def _choice(word: str, array: ArrayDescription, axis: int) -> int | slice:
    """What a word selects along an axis: a slice, or a position counted from the front."""
    length, label = array.shape[axis], _label(array, axis)
    names = array.channel_names if array.channel_names and axis == array.types.index("channel") else ()
    if _WHOLE_NUMBER.fullmatch(word) and -length <= int(word) < length:
        return int(word) % length
    if names.count(word) == 1:
        return names.index(word)
    if match := _SLICE.fullmatch(word):
        choice = slice(*(part and int(part) for part in match.groups()))
        if choice.step == 0:
            raise RefusedError(f"the step of {word} must not be 0.")
        return choice
    if word in names:
        raise RefusedError(f"several channels are named {word}. Give the position of one.")
    known = f" Its channels are {', '.join(names)}." if names else _BY_COORDINATE
    if _WHOLE_NUMBER.fullmatch(word):
        raise RefusedError(f"{word} is beyond {label}, which has length {length:,}. Positions count from 0.{known}")
    raise RefusedError(f"{label} takes a position or START:STOP:STEP, in whole numbers, not {word!r}.{known}")


def _label(array: ArrayDescription, axis: int) -> str:
    return array.axes[axis] or f"axis {axis}"


def _as_words(value: Any) -> str:
    """A Python index as it is typed on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(_as_words, value))
    if isinstance(value, slice):
        return ":".join("" if part is None else str(part) for part in (value.start, value.stop, value.step))
    return _OTHER_AXES if value is ... else str(value)


class _SelectType(Builtin[...]):
    """The type of `select`, whose parameters are named after axes. It keeps each as the word that would be typed."""

    takes_any_keyword = reads_lengths = reads_details = True

    def __init__(self) -> None:
        super().__init__(_select, version=1)
        self.name = "select"
        self.parameters = {"index": self.parameters["index"]}

    def parse(self, words: Mapping[str, str]) -> Step:
        return self.step(words)

    def step(self, values: Mapping[str, Any]) -> Step:
        return Step(self, {name: _as_words(value) for name, value in values.items() if value is not None})

    def for_variable(self, values: dict[str, Any], given_for: ArrayDescription, axes: AxisNames) -> dict[str, Any]:
        words = _by_place(values.get("index"), len(given_for.axes))
        placed = {given_for.axes[axis]: word for axis, word in words.items()}
        named = {name: word for name, word in (placed | values).items() if name and name in axes}
        return named or {"index": _OTHER_AXES}


select: Builtin[...] = _SelectType()
BUILTINS[select.name] = select


def _order_for_variable(values: dict[str, Any], given_for: ArrayDescription, axes: AxisNames) -> dict[str, Any]:
    """The order for a variable with these axes. Those that it does not list come first."""
    if not isinstance(order := values.get("axes"), tuple | list):
        return values
    names = [axis if isinstance(axis, str) else given_for.axes[axis] for axis in order]
    others = [name for name in axes if name not in names]
    return {"axes": (*others, *(name for name in names if name in axes))}


@builtin_step(for_variable=_order_for_variable)
def transpose(step_input: StepInput, axes: AxisList | None = None) -> ResolvedStep:
    """Puts the axes in this order, by name or position: axes=lat,lon,time. By default it reverses them.

    axes: every axis of the input once, in the order that the result is to have.
    """
    array = step_input.array
    rank = len(array.shape)
    order = axis_indices("axes", tuple(reversed(range(rank))) if axes is None else axes, array)
    if len(order) != rank:
        raise RefusedError(f"axes must list each of the {rank} axes once, and {describe_axes(array.axes)}.")
    return _indexing(array, Regrid.permuting(rank, order), {"axes": list(order)})
