"""What a NetCDF file of either kind declares: groups and their variables, as they are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box, Shape


@dataclass(frozen=True)
class NetcdfVariable:
    """A variable, and the way to read it."""

    dimensions: tuple[str, ...]
    shape: Shape
    dtype: np.dtype[Any]  # Text is either bytes of a fixed length, or objects that are `str`.
    attributes: dict[str, Any]  # Numbers keep their NumPy types, and text is `str`.
    read_unit: Shape  # The shape of the smallest box that is worth a read.
    read: Callable[[Box], NDArray[Any]]  # Gives the values in a box. A scalar's box has no axes.
    refusal: str = ""  # Why it cannot be read, if it cannot. The other variables still can.
    is_user_defined: bool = False  # Its type is a compound, a list or opaque.
    has_records: bool = False  # Its first dimension is unlimited, so it may be appended to.


@dataclass(frozen=True)
class NetcdfGroup:
    """A group, or the whole of a file that has none."""

    attributes: dict[str, Any]
    dimensions: frozenset[str]  # Those that it defines, and not those of the groups above it.
    variables: dict[str, NetcdfVariable]
    subgroups: tuple[str, ...] = ()
