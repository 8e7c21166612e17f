"""Values that are given for axes by their names, as in `z:1,y:2,x:2` or a dict."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from tilewright.core.errors import MissingAxisError, RefusedError

AxisName = Annotated[str, "the name of an axis"]  # Marks a parameter's annotation as taking values by axis.


class NamedValues(dict[str, Any]):
    """Values by name, from typed words. It notes a repeated name, to be refused once the array's names are known."""

    repeated: str | None = None

    @classmethod
    def of(cls, items: Iterable[tuple[str, Any]]) -> "NamedValues":
        """The values of these pairs of a name and a value."""
        values = cls()
        for name, value in items:
            if name in values:
                values.repeated = name
            values[name] = value
        return values


def split_named(item: str) -> tuple[str, str]:
    """The two parts of NAME:VALUE or NAME=VALUE. Raises ValueError for any other text."""
    name, _, value = item.rpartition("=" if "=" in item else ":")
    if not name.strip():
        raise ValueError(f"{item!r} has no name")
    return name.strip(), value.strip()


def describe_axes(names: Sequence[str | None]) -> str:
    """A clause that lists an array's axes, for a message."""
    if not any(names):
        return "the array's axes have no names"
    return f"the array's axes are {', '.join(name or 'unnamed' for name in names)}"


def by_position(what: str, values: Mapping[Any, Any], names: Sequence[str | None]) -> dict[int, Any]:
    """Values by the names of axes as values by their positions. `what` is the parameter or option that has them."""
    if isinstance(values, NamedValues) and values.repeated:
        raise RefusedError(f"{what} names {values.repeated} twice, and {describe_axes(names)}. Name each once.")
    for name in values:
        if not isinstance(name, str) or name not in names:
            remedy = "Use those names." if any(names) else "Give a value for each, in order."
            raise MissingAxisError(f"{what} names the axis {name!r}, but {describe_axes(names)}. {remedy}")
        if names.count(name) > 1:
            raise RefusedError(f"{what} names {name}, but {describe_axes(names)}. Give a value for each, in order.")
    return {names.index(name): value for name, value in values.items()}


def is_per_axis(value: Any) -> bool:
    """Whether a value is a sequence or a mapping, rather than one for all axes."""
    return isinstance(value, Mapping | tuple | list) or np.ndim(value) > 0


def spread(
    what: str, values: Any, names: Sequence[str | None], spatial: Sequence[bool], defaults: Sequence[Any]
) -> tuple[Any, ...]:
    """A value for each axis, from values by name, for all axes, or for the spatial ones. The rest get `defaults`."""
    rank, spatial_axes = len(names), [axis for axis, is_spatial in enumerate(spatial) if is_spatial]
    if isinstance(values, Mapping):
        given = by_position(what, values, names)
    elif len(values) in (rank, len(spatial_axes)):
        given = dict(zip(range(rank) if len(values) == rank else spatial_axes, values, strict=True))
    else:
        message = f"{what} has {len(values)} values, but the array has {rank} axes"
        if not any(names):
            message += f". Give one, or {rank}."
        else:
            space = ", ".join(names[axis] or "unnamed" for axis in spatial_axes)
            of_space = f" {len(spatial_axes)} for {space}," if len(spatial_axes) < rank else ""
            message += (
                f": {', '.join(name or 'unnamed' for name in names)}. Give one,{of_space} or {rank}, or name them."
            )
        raise MissingAxisError(message) if len(values) > rank else RefusedError(message)
    return tuple(given.get(axis, default) for axis, default in enumerate(defaults))
