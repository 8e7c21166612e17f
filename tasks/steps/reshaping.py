"""Checks what a task declares about the axes of its result."""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.core.validation import Real, whole_number
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.steps.checks import axis_index, per_spatial_axis

_MAX_RATIO_TERM = 1024  # The largest numerator or denominator of a scale.


def declared_regrid(array: ArrayDescription, scale: Any, drop_axes: Any, add_axes: Any) -> Regrid:
    """How the axes of a task's result follow from the array's, by these arguments of `@task`."""
    rank = len(array.axes)
    scales = per_spatial_axis("scale", scale, array, neutral=1)
    if not isinstance(drop_axes, tuple | list):
        drop_axes = (drop_axes,)
    dropped = {axis_index("drop_axes", axis, array) for axis in drop_axes}
    axes = [Axis(origin, _ratio(scales[origin])) for origin in range(rank) if origin not in dropped]
    if not axes:
        raise RefusedError("drop_axes leaves no axis to tile along. For a summary of an array, see `tilewright stats`.")
    if add_axes is None:
        return Regrid(rank, tuple(axes))
    for position, declared in sorted(_added_by_position(add_axes, len(axes)).items()):
        taken = {axis.name if axis.origin is None else array.axes[axis.origin] for axis in axes}
        has_name = isinstance(declared, tuple) and len(declared) == 2
        name, length = declared if has_name else (new_axis_name(taken), declared)
        if not isinstance(name, str) or name in taken:
            raise RefusedError(f"add_axes cannot name an axis {name!r}. Give it a name that no other has.")
        axes.insert(position, Axis(None, length=whole_number("a new axis's length", length, least=1), name=name))
    return Regrid(rank, tuple(axes))


def _added_by_position(add_axes: Any, kept_count: int) -> dict[int, Any]:
    """`add_axes` with its positions counted from the front. Refuses any that are out of range or coincide."""
    if isinstance(add_axes, Mapping):
        rank = kept_count + len(add_axes)
        added = {
            position % rank: declared
            for position, declared in add_axes.items()
            if isinstance(position, int) and -rank <= position < rank
        }
        if len(added) == len(add_axes):
            return added
    raise RefusedError(
        f'add_axes maps places in the result to lengths, as in {{0: 3}} or {{0: ("band", 3)}}, but is {add_axes!r}.'
    )


def new_axis_name(taken: set[str | None]) -> str:
    """An unused name for a new axis. Names that mark an axis as channels come first."""
    names = itertools.chain(("c", "channel", "band"), (f"c{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _ratio(scale: Any) -> Fraction:
    """A scale as an exact fraction. Refuses one that is not close to a ratio of small whole numbers."""
    if isinstance(scale, Real | Fraction) and 0 < scale < math.inf:
        ratio = Fraction(float(scale)).limit_denominator(_MAX_RATIO_TERM)
        if ratio.numerator <= _MAX_RATIO_TERM and math.isclose(ratio, scale, rel_tol=1e-6):
            return ratio
    raise RefusedError(
        f"scale must be a ratio of whole numbers up to {_MAX_RATIO_TERM}, such as 2 or 1/3, not {scale!r}."
    )
