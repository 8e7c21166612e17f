"""Gives each variable of a dataset the options and parameters that have a value for each axis, for its own axes."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.planning.datasets.variable_choice import Chosen, axis_stem
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.steps.builtin import Builtin
from tilewright.tasks.steps.step import Step

Axes = Sequence[str | None]

# The built-in steps' parameters that have a value for each axis, and the value that leaves an axis alone.
_NEUTRAL_VALUES = {"sigma": 0, "order": 0, "size": 1, "factor": 1}


def step_for(step: Step, first: ArrayDescription, axes: Axes) -> Step:
    """A step for a variable that lacks some of the axes of the `first`, less the values that leave those alone.

    So beside sst(time, lat, lon), sigma=0,1,1 smooths depth(lat, lon) too, and sigma=1,1,1 carries it over.
    """
    given_for = first.axes
    if tuple(given_for) != tuple(axes) and isinstance(step.type, Builtin):
        step = Step(step.type, step.type.for_variable(step.values, first, tuple(axes)))
    stems = set(map(axis_stem, axes))
    lacking = {axis for axis in given_for if axis_stem(axis) not in stems}
    if not lacking or not isinstance(step.type, Builtin):
        return step
    values = dict(step.values)
    for name, neutral in _NEUTRAL_VALUES.items():
        value = values.get(name)
        if isinstance(value, tuple | list) and len(value) == len(given_for) > len(axes):
            value = _by_name(value, given_for, axes)
            value = {axis: part for axis, part in value.items() if axis in axes or axis in lacking}
        if isinstance(value, Mapping):
            values[name] = {axis: part for axis, part in value.items() if axis not in lacking or part != neutral}
    return Step(step.type, values)


def options_for(options: RunOptions, variable: Chosen, chunks: Sequence[int], chosen: Collection[Chosen]) -> RunOptions:
    """A run's options for one of the chosen variables, which has these chunks in the source.

    Values by position are for the axes of the first chosen variable, and go to the others by those axes' names.
    """
    first = next(iter(chosen))
    known = {axis for each in chosen for axis in (*each.source.axes, *each.result.axes)}
    own: dict[str, Any] = dict(options)
    own["region"] = _region(own["region"], first.source.axes, variable.source.axes, known)
    stored = dict(zip(variable.source.axes, chunks, strict=True))
    for option in ("chunks", "shards", "tile"):
        own[option] = _lengths(own[option], first.result.axes, variable, known, stored)
        # Shards and tiles hold whole chunks, so along an axis that they leave open they are one chunk long.
        if option == "chunks" and isinstance(own[option], tuple) and len(own[option]) == len(variable.result.axes):
            stored = dict(zip(variable.result.axes, own[option], strict=True))
    if not variable.is_gridded:
        own["mask"] = None
    return cast(RunOptions, own)


def _region(value: Any, given_for: Axes, axes: Axes, known: Collection[str | None]) -> Any:
    """--region for a variable with these axes. It takes whole those that the region says nothing of."""
    if value is None or _has_names(value):
        return _without_other_axes(value, axes, known)
    parts = _parts(value)
    if axes == given_for or len(parts) > len(given_for):
        return value
    whole = ":" if isinstance(value, str) else slice(None)
    by_name = _by_name(parts, given_for, axes)
    if by_name.keys().isdisjoint(axes):
        return None
    own = [by_name.get(axis, whole) for axis in axes]
    return ",".join(own) if isinstance(value, str) else own


def _lengths(
    value: Any, given_for: Axes, variable: Chosen, known: Collection[str | None], stored: Mapping[str | None, int]
) -> Any:
    """--chunks, --shards or --tile for a variable. `stored` has the lengths of the axes that it says nothing of."""
    axes = variable.result.axes
    if value is None or _has_names(value):
        return _without_other_axes(value, axes, known)
    parts: list[Any] = re.findall(r"[^,x ()\[\]]+", value) if isinstance(value, str) else _parts(value)
    if len(parts) == 1 or axes == given_for:
        return value
    if len(parts) != len(given_for):  # It is for the spatial axes, or else the first variable is refused.
        return value if variable.is_gridded else None
    numbers = [int(part) if isinstance(part, str) and re.fullmatch(r"-?\d+", part) else part for part in parts]
    by_name = _by_name(numbers, given_for, axes)
    return tuple(by_name.get(axis, stored.get(axis, 1)) for axis in axes)


def _by_name(parts: Sequence[Any], given_for: Axes, axes: Axes) -> dict[str | None, Any]:
    """Values by position, keyed by their axes' names, and by those of the same axes on a staggered grid."""
    by_name = dict(zip(given_for, parts, strict=False))
    by_stem = {axis_stem(axis): part for axis, part in by_name.items()}
    return {axis: by_stem[axis_stem(axis)] for axis in axes if axis_stem(axis) in by_stem} | by_name


def _parts(value: Any) -> list[Any]:
    """An option's value for each axis, as words or as Python values."""
    if isinstance(value, str):
        return value.strip("[]() ").split(",")
    return list(value) if isinstance(value, Iterable) else [value]


def _has_names(value: Any) -> bool:
    """Whether an option's value names its axes, as in time:-1,lat:32 or z=10:40."""
    return isinstance(value, Mapping) or (isinstance(value, str) and all(map(_named_axis, _parts(value))))


def _named_axis(word: str) -> str | None:
    """The axis that a part of an option's value names, if it does."""
    named = re.match(r"\s*([^\W\d][^:=]*?)\s*[:=]", word)
    return named[1] if named else None


def _without_other_axes(value: Any, axes: Axes, known: Collection[str | None]) -> Any:
    """A value by name, less the axes that only other variables have. One that none has stays, to be refused."""
    others = set(known).difference(axes)
    if isinstance(value, Mapping):
        return {axis: part for axis, part in value.items() if axis not in others} or None
    return value and (",".join(word for word in _parts(value) if _named_axis(word) not in others) or None)
