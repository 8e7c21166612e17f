"""Refuses further inputs, masks and images that do not lie on the source's grid."""

from collections.abc import Mapping, Sequence

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.conventions.axes import axis_names
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.grids.comparison import AxisPair, grid_difference, pixel_ratio
from tilewright.storage.conventions.grids.stated_grid import StatedGrid
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.planning.inputs.axis_pairing import paired_axes, pairing_keys
from tilewright.tasks.planning.inputs.sources import OpenedArray

_MAX_FACTORS = 256  # If more could give a mask's length, only the powers of two that pyramids have are tried.


def require_inputs_on_grid(source: OpenedArray, chain: Chain, inputs: Mapping[str, Source]) -> None:
    """Refuses an input that is not on the grid of what its step is given, which earlier steps may have rescaled."""
    for operation, given in zip(chain.operations, chain.descriptions, strict=False):
        for name in operation.inputs:
            pairs = [
                AxisPair(
                    own, axis.origin, given.types[place], (float(1 / axis.scale),), float(axis.shift), bool(axis.length)
                )
                for own, place in enumerate(operation.input_axes(name, len(given.shape)))
                if place is not None
                for axis in [given.from_source.axes[place]]
                # A rotated axis, or one with a pixel size of its own, does not lie along the source's.
                if axis.origin is not None and not axis.is_mixed and not axis.size
            ]
            _require_same_grid(f"input {name}", _grid_at(inputs[name]), source.grid, pairs)


def require_image_on_grid(labels: OpenedArray, image: OpenedArray, axes: Sequence[int | None]) -> None:
    """Refuses an image to measure that is not on the labels' grid. `axes` has theirs for each of its own."""
    pairs = [AxisPair(own, axis, labels.description.types[axis]) for own, axis in enumerate(axes) if axis is not None]
    _require_same_grid("image", image.grid, labels.grid, pairs)


def mask_axes(source: OpenedArray, mask: OpenedArray, *, format_1: bool = False) -> dict[int, tuple[int, ...]]:
    """The source's axes that a mask spans, each with the factors by which it may have been binned along that.

    Refuses a mask that does not cover the source's extent along them.
    """
    array, shape = source.description, mask.description.shape
    if format_1:
        axes = _fitting_axes(shape, array, None)
        return {axis: _nearest_factors(array.shape[axis], n) for axis, n in zip(axes, shape, strict=True)}
    grid, source_grid = mask.grid, source.grid
    keys, source_keys = pairing_keys(grid), pairing_keys(source_grid)
    moved = tuple(axis for axis in paired_axes(keys, source_keys, array.types) or () if axis is not None)
    axes = _fitting_axes(shape, array, moved if len(moved) == len(keys) else _axes_by_name(keys, source_keys))
    pairs = [
        AxisPair(own, axis, array.types[axis], _mask_factors(array.shape[axis], shape[own]))
        for own, axis in enumerate(axes)
    ]
    _require_same_grid("mask", grid, source_grid, pairs)
    return {pair.source: _likely_factors(grid, source_grid, pair) for pair in pairs}


def _likely_factors(mask: StatedGrid, source: StatedGrid, pair: AxisPair) -> tuple[int, ...]:
    """The factor of binning that two grids show. If they show none, each that may have given the mask its length."""
    length, mask_length = source.shape[pair.source], mask.shape[pair.own]
    if length == mask_length:
        return ()
    stretch, *binned = pair.factors
    ratio = pixel_ratio(mask, source, pair)
    if ratio is not None:
        nearest = min(pair.factors, key=lambda factor: abs(factor - ratio))
        if abs(nearest - ratio) * (mask_length - 1) <= nearest:  # Or the grids' units say nothing.
            return () if nearest == stretch else (int(nearest),)
    if length % mask_length == 0:
        return ()
    return (*_nearest_factors(length, mask_length), *map(int, binned))


def _nearest_factors(length: int, mask_length: int) -> tuple[int, ...]:
    """Those of the two whole factors nearest to the ratio of the lengths that give the mask's."""
    nearest = {length // mask_length, -(-length // mask_length)}
    return tuple(factor for factor in nearest if mask_length in (length // factor, -(-length // factor)))


def _axes_by_name(keys: Sequence[str | None], source_keys: Sequence[str | None]) -> tuple[int, ...] | None:
    """The source's axes that have these names, in its own order. None unless it has each of them once."""
    axes = tuple(axis for axis, key in enumerate(source_keys) if key and key in keys)
    return axes if len(axes) == len(keys) else None


def _fitting_axes(shape: Sequence[int], source: ArrayDescription, named: tuple[int, ...] | None) -> tuple[int, ...]:
    """The axes that a mask of this shape spans: those that it names, or else the spatial or the last ones."""
    rank, spatial = len(shape), [axis for axis, kind in enumerate(source.spatial) if kind]
    axes = named or tuple(spatial if len(spatial) == rank else range(len(source.shape))[-rank:])
    if len(axes) != rank or not all(0 < n <= source.shape[axis] for axis, n in zip(axes, shape, strict=True)):
        raise RefusedError(
            f"The mask has shape {format_shape(shape)}, and the source {format_shape(source.shape)}. A mask spans the "
            "source's axes, or its spatial or last ones, in their order, with as many pixels or fewer."
        )
    return axes


def _mask_factors(length: int, mask_length: int) -> tuple[float, ...]:
    """The source's pixels for each of a mask's, which may have been stretched to fit, or binned by a whole factor."""
    if mask_length == length:
        return (1.0,)
    candidates: Sequence[int]
    candidates = range(length // (mask_length + 1) + 1, length // (mask_length - 1) + 1) if mask_length > 1 else ()
    if len(candidates) > _MAX_FACTORS:
        candidates = [1 << power for power in range(length.bit_length())]
    binned = [factor for factor in candidates if mask_length in (length // factor, -(-length // factor))]
    return length / mask_length, *binned


def _grid_at(array: Source) -> StatedGrid:
    metadata = read_metadata(array.store)
    return StatedGrid(array.store, array.layout.shape, axis_names(array.store, metadata), metadata.attributes)


def _require_same_grid(role: str, grid: StatedGrid, source: StatedGrid, pairs: Sequence[AxisPair]) -> None:
    if difference := grid_difference(grid, source, pairs):
        raise RefusedError(f"The {role}, {grid.store}, is not on the grid of the source, {source.store}. {difference}")
