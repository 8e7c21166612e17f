"""Checks of the parameters that several steps have: dtypes, axes and edge rules."""

from typing import Any, get_args

import numpy as np

from tilewright.core.errors import MissingAxisError, RefusedError, suggest_name
from tilewright.core.named_axes import is_per_axis, spread
from tilewright.core.validation import Real
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import DType, integer_range
from tilewright.tasks.compute.operation import Mode


def numeric_dtype(value: Any) -> DType:
    """The dtype that a value names, in native byte order. Refuses one that an output cannot store."""
    try:
        dtype: DType = np.dtype(value).newbyteorder("=")
    except (TypeError, SyntaxError):
        raise RefusedError(f"{value!r} is not a dtype. Use a name such as uint16 or float32.") from None
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise RefusedError(f"dtype {dtype} cannot be stored. Use a name such as uint16 or float32.")
    return dtype


def per_spatial_axis(name: str, value: Any, array: ArrayDescription, neutral: int) -> tuple[Any, ...]:
    """A value for each axis. A scalar or a shorter tuple is for the spatial ones, and a dict for those that it names.

    The others get `neutral`.
    """
    if is_per_axis(value):
        return spread(name, value, array.axes, array.spatial, (neutral,) * len(array.axes))
    return tuple(value if spatial else neutral for spatial in array.spatial)


def halo_per_axis(halo: Any, array: ArrayDescription) -> tuple[Any, ...]:
    """A task's halo along each axis. One number is for them all, since a task may work along any."""
    return per_spatial_axis("halo", halo, array, neutral=0) if is_per_axis(halo) else (halo,) * len(array.axes)


def axis_index(name: str, value: Any, array: ArrayDescription) -> int:
    """The index of an axis that the parameter `name` gives by name, or by its place from the front or the back."""
    rank = len(array.axes)
    if isinstance(value, str) and value in array.axes:
        return array.axes.index(value)
    if isinstance(value, int | np.integer) and -rank <= value < rank:
        return int(value) % rank
    known = ", ".join(axis or str(number) for number, axis in enumerate(array.axes))
    raise MissingAxisError(f"{name} is {value!r}, but the array's axes are {known}.")


def axis_indices(name: str, value: Any, array: ArrayDescription) -> tuple[int, ...]:
    """The indices of one axis or several, each given as `axis_index` takes it. Refuses one that is given twice."""
    if isinstance(value, str) and "," in value and value not in array.axes:  # As the command line writes them.
        value = [axis.strip() for axis in value.split(",")]
    indices = tuple(axis_index(name, axis, array) for axis in (value if isinstance(value, tuple | list) else [value]))
    if not indices or len(set(indices)) < len(indices):
        raise RefusedError(f"{name} must list some axes, each once, but is {value!r}.")
    return indices


def require_real(array: ArrayDescription) -> None:
    """Refuses an array of complex values."""
    if array.dtype.kind == "c":
        raise RefusedError(f"it needs real values, but gets {array.dtype}. Use a task to take their magnitude.")


def check_edge(mode: Any, cval: Any, dtype: DType) -> None:
    """Refuses an edge rule that cannot pad an array of `dtype`."""
    if mode not in get_args(Mode):
        raise RefusedError(f"there is no mode {mode!r}. {suggest_name(str(mode), get_args(Mode))}")
    if not isinstance(cval, Real):
        raise RefusedError(f"cval must be a number, but is {cval!r}.")
    if mode == "constant" and dtype.kind in "biu":
        low, high = integer_range(dtype)
        if not low <= cval <= high or cval % 1:
            shown = "NaN" if np.isnan(cval) else cval
            raise RefusedError(
                f"cval={shown} is not a value of {dtype}, the type being padded. "
                "Choose another cval, or put `cast dtype=float32` before this step."
            )


def require_choice(name: str, value: Any, allowed: Any) -> None:
    """Refuses a parameter's value unless the `Literal` type `allowed` lists it."""
    if value not in get_args(allowed):
        raise RefusedError(f"{name} cannot be {value!r}. {suggest_name(str(value), list(map(str, get_args(allowed))))}")
