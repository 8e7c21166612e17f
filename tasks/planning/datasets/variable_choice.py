"""Chooses the variables of a dataset that the steps apply to."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.errors import MissingAxisError, RefusedError
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.steps.step import Step

_VERTICAL = re.compile(r"z|depth\w*|height|alt(itude)?|p?lev(el)?", re.IGNORECASE)


class Trial(NamedTuple):
    """What the steps would do to one variable."""

    result: ArrayDescription
    axes: set[str | None]  # The axes along which they read neighbours, or which they rescale or drop.
    steps: list[tuple[Step, ArrayDescription]]  # Each as the variable takes it, with its input.
    reduced: dict[int, set[str | None]]  # The axes that each `reduce` drops, by its position among the steps.


@dataclass(frozen=True)
class Chosen:
    """A variable that the steps apply to."""

    source: ArrayDescription
    result: ArrayDescription
    steps: list[Step]
    is_gridded: bool  # Whether it has the dataset's spatial axes.


def choose_variables(
    candidates: Mapping[str, ArrayDescription], attempt: Callable[[str], Trial], *, only_copies: bool
) -> dict[str, Chosen]:
    """The candidates that have the axes which the steps need, the one with the most axes first.

    Those on the dataset's grid do, unless a step names an axis that they lack. Any other does if it has every axis
    along which the steps work, as a time series has for a filter along time alone. Of the axes that are reduced, a
    candidate may lack some.

    One that `select` or `reduce` would leave with no axis is not chosen. So `select lat=3 lon=7` cuts depth(lat, lon)
    to a single value, as it does a coordinate, and `reduce axis=lat,lon` carries it over.
    """
    ranked = sorted(candidates, key=lambda name: _importance(candidates[name]), reverse=True)
    grid = _plane(candidates[ranked[0]]) or set(candidates[ranked[0]].axes)
    gridded = [name for name in ranked if _is_on_grid(candidates[name], grid)]
    chosen: dict[str, Chosen] = {}
    needed: set[str | None] = set()
    dropped: set[str | None] = set()
    reduced: set[str | None] = set()
    missing: MissingAxisError | None = None
    queue = [*gridded, *(name for name in ranked if name not in gridded)]
    for name in queue:
        source = candidates[name]
        axes = set(source.axes)
        has_needed_axes = bool(needed & axes) and needed - reduced <= axes and not axes <= dropped
        if chosen and not (only_copies or name in gridded or has_needed_axes):
            continue
        try:
            trial = attempt(name)
        except MissingAxisError as error:
            missing = missing or error
            continue
        if not chosen:
            needed, dropped = trial.axes, axes - set(trial.result.axes)
            reduced = reduced.union(*trial.reduced.values())
            if reduced:  # Those that were passed over may have lacked only some of these.
                queue += queue[: queue.index(name)]
        elif unlike := (trial.axes ^ needed).intersection(source.axes, candidates[first := next(iter(chosen))].axes):
            raise RefusedError(
                f"The steps would treat the axis {min(map(str, unlike))} differently in {first} and {name}, whose axes "
                "differ. Name the axes in the steps, as in sigma=y:2,x:2, or add the name of one variable to the path."
            )
        chosen[name] = Chosen(source, trial.result, [step for step, _ in trial.steps], name in gridded)
    if missing and not chosen:
        raise MissingAxisError(f"No variable has the axes that the steps need. {missing}")
    order = sorted(chosen, key=lambda name: (not chosen[name].is_gridded, -len(chosen[name].source.axes), name))
    return {name: chosen[name] for name in order}


def _plane(array: ArrayDescription) -> set[str | None]:
    """The names of an array's spatial axes, less a vertical one if it has two others.

    An axis of time or channels never counts, even if it is the only one.
    """
    axes = zip(array.axes, array.types, array.spatial, strict=True)
    space = {name for name, kind, spatial in axes if spatial and kind not in ("time", "channel")}
    horizontal = {name for name in space if not _is_vertical(name)}
    return horizontal if len(horizontal) >= 2 else space


def _is_vertical(axis: str | None) -> bool:
    return bool(_VERTICAL.fullmatch(axis_stem(axis)))


def _is_map(array: ArrayDescription) -> bool:
    """Whether an array has two horizontal axes that were recognised as space."""
    return array.knows_space and not any(map(_is_vertical, _plane(array)))


def _importance(array: ArrayDescription) -> tuple[bool, int, int]:
    """The key by which the variable that has the dataset's grid is the greatest: the largest that has a plane."""
    return _is_map(array), min(len(_plane(array)), 2), math.prod(array.shape)


def _is_on_grid(array: ArrayDescription, grid: set[str | None]) -> bool:
    """Whether an array is a map, or has two of the grid's axes, or its only one."""
    stems = set(map(axis_stem, grid))
    return _is_map(array) or len(stems.intersection(map(axis_stem, array.axes))) >= min(len(stems), 2)


def axis_stem(axis: str | None) -> str:
    """An axis's name without the ending that tells staggered grids apart, as in xi_rho, xi_u and west_east_stag."""
    return re.sub(r"_(stag|rho|psi|[uvwtgc]|\d+m?)$", "", str(axis))
