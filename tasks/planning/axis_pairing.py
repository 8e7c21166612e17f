"""Pairs the axes of an input with the source's by their names, since an OME-Zarr output moves time and channels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.storage.conventions.axes import axis_type
from tilewright.storage.conventions.grid_comparison import axis_keys
from tilewright.storage.conventions.stated_grid import StatedGrid
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.planning.sources import OpenedArray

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
    """The chain, whose operations reorder those of their inputs that have the same axes in another order."""
    if not inputs:
        return chain
    source_keys = _keys_of(source)
    operations = []
    for operation, given in zip(chain.operations, chain.descriptions, strict=False):
        given_keys = given.from_source.map_axes(source_keys, lambda axis: axis.name)
        moved = {}
        for name in operation.inputs:
            paired = paired_axes(_keys_of(inputs[name]), given_keys, given.types) or ()
            axes = tuple(axis for axis in paired if axis is not None)
            if len(axes) == len(paired) == len(given_keys) and axes != tuple(sorted(axes)):
                moved[name] = axes
        operations.append(replace(operation, moved_inputs=moved) if moved else operation)
    return replace(chain, operations=tuple(operations))


def image_axes(labels: OpenedArray, image: OpenedArray) -> tuple[int | None, ...] | None:
    """For each axis of an image to measure, the labels' axis of the same name. None if names do not decide it.

    Either may lack axes that have length 1 in the other. The image may have one more, of any length, and its channels
    count as that if the labels have just one.
    """
    own, theirs = image.description, labels.description
    paired = paired_axes(_keys_of(image), _keys_of(labels), theirs.types)
    if paired is None:
        return None
    axes = tuple(
        None if axis is not None and kind == "channel" and theirs.shape[axis] == 1 < length else axis
        for axis, kind, length in zip(paired, own.types, own.shape, strict=True)
    )
    lengths = dict(zip(axes, own.shape, strict=True))
    fits = all(lengths.get(axis, 1) == length for axis, length in enumerate(theirs.shape))
    further = [length for axis, length in zip(axes, own.shape, strict=True) if axis is None and length != 1]
    return axes if fits and len(further) <= 1 else None


def _keys_of(array: OpenedArray) -> Keys:
    description = array.description
    return pairing_keys(StatedGrid(array.source.store, description.shape, description.axes, array.metadata.attributes))
