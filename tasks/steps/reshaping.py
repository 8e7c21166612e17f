"""Checks what a task declares about the axes of its result."""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from tilewright.core.errors import RefusedError
from tilewright.core.values import Real, whole_number
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.steps.checks import axis_number, per_spatial_axis

_LARGEST_TERM = 1024


def declared_regrid(array: ArrayDescription, scale: Any, drop_axes: Any, add_axes: Any) -> Regrid:
    rank = len(array.axes)
    scales = per_spatial_axis("scale", scale, array, neutral=1)
    named = drop_axes if isinstance(drop_axes, tuple | list) else (drop_axes,)
    dropped = {axis_number("drop_axes", each, array) for each in named}
    axes = [Axis(origin, _ratio(scales[origin])) for origin in range(rank) if origin not in dropped]
    if not axes:
        raise RefusedError("drop_axes leaves no axis to tile along. For a summary of an array, see `tilewright stats`.")
    if add_axes is None:
        return Regrid(rank, tuple(axes))
    total = len(axes) + len(add_axes) if isinstance(add_axes, Mapping) else 0
    fitting = [place for place in add_axes if isinstance(place, int) and -total <= place < total] if total else []
    added = {place % total: add_axes[place] for place in fitting}
    if len(axes) + len(added) != total:
        raise RefusedError(
            f'add_axes maps places in the result to lengths, as in {{0: 3}} or {{0: ("band", 3)}}, but is {add_axes!r}.'
        )
    for place, declared in sorted(added.items()):
        taken = {axis.name if axis.origin is None else array.axes[axis.origin] for axis in axes}
        has_name = isinstance(declared, tuple) and len(declared) == 2
        name, length = declared if has_name else (new_axis_name(taken), declared)
        if not isinstance(name, str) or name in taken:
            raise RefusedError(f"add_axes cannot name an axis {name!r}. Give it a name that no other has.")
        axes.insert(place, Axis(None, length=whole_number("a new axis's length", length, least=1), name=name))
    return Regrid(rank, tuple(axes))


def new_axis_name(taken: set[str | None]) -> str:
    """One that marks an axis as channels, as far as there are such."""
    names = itertools.chain(("c", "channel", "band"), (f"c{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _ratio(scale: Any) -> Fraction:
    if isinstance(scale, Real | Fraction) and 0 < scale < math.inf:
        ratio = Fraction(float(scale)).limit_denominator(_LARGEST_TERM)
        if ratio.numerator <= _LARGEST_TERM and math.isclose(ratio, scale, rel_tol=1e-6):
            return ratio
    raise RefusedError(
        f"scale must be a ratio of whole numbers up to {_LARGEST_TERM}, such as 2 or 1/3, not {scale!r}."
    )
