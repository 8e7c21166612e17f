"""Pairs the axes of an input with the source's by their names, or else by NumPy's rule for broadcasting."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.storage.conventions.axes import axis_type
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.grids.comparison import axis_keys
from tilewright.storage.conventions.grids.stated_grid import StatedGrid
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.planning.inputs.sources import OpenedArray

Keys = Sequence[str | None]  # For each axis, a word that is the same for all its spellings. None if it has no name.


def pairing_keys(grid: StatedGrid) -> Keys:
    """The keys of an array's axes. Its one axis of channels is `c`, however it is named."""
    channels = [axis for axis, name in enumerate(grid.names) if axis_type(name) == "channel"]
    return ["c" if channels == [axis] else key for axis, key in enumerate(axis_keys(grid))]


def paired_axes(keys: Keys, source_keys: Keys, source_types: Sequence[str]) -> tuple[int | None, ...] | None:
    """For each axis of an input, the source's axis of the same name, or None if it has none.

    There is no tuple unless each axis has a name of its own, and those of space are in the source's order.
    """
    if not all(all(each) and len(set(each)) == len(each) for each in (keys, source_keys)):
        return None
    axes = tuple(source_keys.index(key) if key in source_keys else None for key in keys)
    space = [axis for axis in axes if axis is not None and source_types[axis] == "space"]
    return axes if space == sorted(space) else None


def with_inputs_paired(chain: Chain, source: OpenedArray, inputs: Mapping[str, OpenedArray]) -> Chain:
    """The chain, whose operations reorder and broadcast their inputs. Refuses an input that does not fit its step's."""
    if not inputs:
        return chain
    source_keys = pairing_keys(source.grid)
    operations = []
    for operation, given in zip(chain.operations, chain.descriptions, strict=False):
        given_keys = given.from_source.map_axes(source_keys, lambda axis: axis.name)
        paired = {name: _broadcast_axes(name, inputs[name], given, given_keys) for name in operation.inputs}
        moved = {name: axes for name, axes in paired.items() if axes != tuple(range(len(given.shape)))}
        operations.append(replace(operation, moved_inputs=moved) if moved else operation)
    return replace(chain, operations=tuple(operations))


def _broadcast_axes(name: str, array: OpenedArray, given: ArrayDescription, given_keys: Keys) -> tuple[int | None, ...]:
    """For each axis of an input, the one of its step's array that it runs along. None for one that is broadcast."""
    shape, keys, rank = array.description.shape, pairing_keys(array.grid), len(given.shape)
    axes = paired_axes(keys, given_keys, given.types)
    is_foreign = axes is not None and any(axis is None and n != 1 for axis, n in zip(axes, shape, strict=True))
    # With as many axes, other names may be other spellings. With fewer, a length that fits would be an accident.
    if axes is None or (len(shape) == rank and (is_foreign or (None in axes and shape == given.shape))):
        axes = tuple(axis if axis >= 0 else None for axis in range(rank - len(shape), rank))
    lengths = [1 if axis is None else given.shape[axis] for axis in axes]
    if any(own not in (1, length) for own, length in zip(shape, lengths, strict=True)):
        raise RefusedError(
            f"The input {name} has shape {_format_axes(array.description)}, but its step is given an array of "
            f"{_format_axes(given)}. It needs the same shape, but may lack axes or have a length of 1 along them. "
            "Axes are paired by name, or else from the last, as in NumPy. Those of space must be in the same order."
        )
    return tuple(axis if own == length else None for axis, own, length in zip(axes, shape, lengths, strict=True))


def _format_axes(array: ArrayDescription) -> str:
    return format_shape(array.shape) + (f" ({', '.join(map(str, array.axes))})" if all(array.axes) else "")


def image_axes(labels: OpenedArray, image: OpenedArray) -> tuple[int | None, ...] | None:
    """For each axis of an image to measure, the labels' axis of the same name. None if names do not decide it.

    Either may lack axes of the other, or have a length of 1 along them, and is then broadcast. Such an axis of the
    image has None.
    """
    own, theirs = image.description, labels.description
    paired = paired_axes(pairing_keys(image.grid), pairing_keys(labels.grid), theirs.types)
    if paired is None:
        return None
    lengths = [1 if axis is None else theirs.shape[axis] for axis in paired]
    fits = all(1 in pair or pair[0] == pair[1] for pair in zip(own.shape, lengths, strict=True))
    # If each has a long axis that the other lacks, the two may be one axis under two names.
    only_own = any(axis is None and length > 1 for axis, length in zip(paired, own.shape, strict=True))
    only_theirs = any(axis not in paired and length > 1 for axis, length in enumerate(theirs.shape))
    if not fits or (only_own and only_theirs):
        return None
    return tuple(axis if n == length else None for axis, n, length in zip(paired, own.shape, lengths, strict=True))
