"""Finds how an input's grid differs from its source's, as far as both state theirs.

- Any spelling of one CRS is the same. Comparing two spellings needs pyproj, from the tiff extra.
- Coordinates, or else transforms, may differ by 2% of a pixel plus the rounding of their type. Units are converted,
  and longitudes may differ by 360.
- If times have different units and either reference date is outside the Gregorian calendar, only their steps are
  compared.
- A curvilinear grid is compared at its first pixel and its last.
- Control points are compared at the pixels that both have one for, or else by the plane that fits them best.
- A pixel size with no unit is compared only with another such.
- Channels are not compared, nor an axis of length 1 that is not space. So an input may be another band or another day.
- Each pixel of a coarser mask must be placed within those that it covers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.storage.conventions.axis_spellings import is_placeholder
from tilewright.storage.conventions.grids.crs import differing_crs
from tilewright.storage.conventions.grids.stated_grid import Coordinate, Spacing, StatedGrid
from tilewright.storage.conventions.units import parse_unit

_TOLERANCE = 0.02  # How far apart two pixels may lie, as a part of the source's.
_SIZE_TOLERANCE = 1e-3  # Of two pixel sizes, relative. Files and people round them to a few digits.
_RESAMPLE = "Resample it to the source's grid, as xarray's interp_like or gdalwarp does"
_MEND = "If the pixels do coincide, mend the metadata of either"

Floats = NDArray[np.float64]


class AxisPair(NamedTuple):
    """An axis of an input, and the source's axis that it lies along."""

    own: int
    source: int
    kind: str  # The type of the source's axis.
    factors: tuple[float, ...] = (1.0,)  # The source's pixels for each of the input's. Any one of them may hold.
    shift: float = 0.0  # Where the input begins, in the source's pixels.
    is_cut: bool = False  # The input need not span the source.


def grid_difference(grid: StatedGrid, source: StatedGrid, pairs: Sequence[AxisPair]) -> str | None:
    """Sentences that say how an input's grid differs from the source's, and what to do. None if it does not."""
    return next(filter(None, _differences(grid, source, pairs)), None)


def pixel_ratio(grid: StatedGrid, source: StatedGrid, pair: AxisPair) -> float | None:
    """The size of an input's pixels along an axis, in the source's. None unless both state one."""
    sizes = []
    for each, axis in ((grid, pair.own), (source, pair.source)):
        coordinate = each.coordinate(axis)
        if coordinate and coordinate.values.dtype.kind == "f" and len(coordinate.values) > 1:
            sizes.append(float(np.median(np.diff(coordinate.values))) * parse_unit(coordinate.unit).size)
        elif spacing := each.spacing(axis):
            sizes.append(spacing.step * parse_unit(spacing.unit).size)
    return abs(sizes[0] / sizes[1]) if len(sizes) == 2 and sizes[1] else None


def _differences(grid: StatedGrid, source: StatedGrid, pairs: Sequence[AxisPair]) -> Iterator[str | None]:
    """The result of each comparison, the most basic first."""
    yield _order_difference(grid, source, pairs)
    if (crs := grid.crs) and (source_crs := source.crs) and (names := differing_crs(crs, source_crs)):
        yield (
            f"Its CRS is {names[0]}, and the source's is {names[1]}. "
            "Reproject it to the source's grid, as rioxarray's reproject_match or gdalwarp does."
        )
    along = {pair.source: pair for pair in pairs}
    plane = [along[axis] for axis in source.plane if axis in along]
    if len(plane) == 2 and not any(pair.is_cut for pair in plane):
        yield _rotation_difference(grid, source, *plane)
        yield _curvilinear_difference(grid, source, *plane)
        yield _control_point_difference(grid, source, *plane)
    for pair in pairs:
        # An input may well be another band than the source, or a scene of another day.
        is_single = pair.kind != "space" and grid.shape[pair.own] == 1
        if pair.kind != "channel" and not is_single and grid.shape[pair.own] and source.shape[pair.source]:
            yield _axis_difference(grid, source, pair)


def axis_keys(grid: StatedGrid) -> list[str | None]:
    """For each axis a word that is the same for all its spellings, such as y for lat. None if its name says nothing."""
    keys = [None if is_placeholder(name) else str(name).lower() for name in grid.names]
    keys = ["t" if key == "time" else key for key in keys]
    return [
        direction if direction and grid.directions.count(direction) == 1 else key
        for direction, key in zip(grid.directions, keys, strict=True)
    ]


def _order_difference(grid: StatedGrid, source: StatedGrid, pairs: Sequence[AxisPair]) -> str | None:
    own_keys, source_keys = axis_keys(grid), axis_keys(source)
    for pair in pairs:
        key = own_keys[pair.own]
        if key and key in source_keys and key != source_keys[pair.source]:
            own, theirs = (", ".join(name or "unnamed" for name in each.names) for each in (grid, source))
            return f"Its axes are {own}, and the source's are {theirs}. Transpose it to the source's order."
    return None


def _rotation_difference(grid: StatedGrid, source: StatedGrid, rows: AxisPair, columns: AxisPair) -> str | None:
    """Compares transforms if one is rotated. Others are compared axis by axis."""
    if not (grid.is_rotated or source.is_rotated):
        return None
    if grid.transform is None or source.transform is None:
        plain, axis = (source, rows.source) if grid.is_rotated else (grid, rows.own)
        rotated, other = ("Its", "the source's") if grid.is_rotated else ("The source's", "its")
        return (
            f"{rotated} transform is rotated, and {other} grid is not. {_RESAMPLE}." if plain.coordinate(axis) else None
        )
    last_row, last_column = grid.shape[rows.own] - 1, grid.shape[columns.own] - 1
    corners = np.array([[0, last_column, 0], [0, 0, last_row], [1, 1, 1]], np.float64)
    in_source = np.linalg.solve(source.transform[:, :2], grid.transform @ corners - source.transform[:, 2:])
    if all(
        any((np.abs(found - _centres(indices, factor)) <= _slack(factor)).all() for factor in pair.factors)
        for pair, indices, found in zip((columns, rows), corners, in_source, strict=False)
    ):
        return None
    own, theirs = (_format_transform(matrix) for matrix in (grid.transform, source.transform))
    return f"Its transform is {own}, and the source's is {theirs}. {_RESAMPLE}."


def _curvilinear_difference(grid: StatedGrid, source: StatedGrid, rows: AxisPair, columns: AxisPair) -> str | None:
    """Compares the first and last pixels of grids that have a latitude and a longitude for each."""
    if (own := grid.corners()) is None or (theirs := source.corners()) is None:
        return None
    lengths = np.array([source.shape[rows.source], source.shape[columns.source]])
    pixel = np.abs(theirs[1] - theirs[0]).max() / max(lengths.min() - 1, 1)
    factor = max(*rows.factors, *columns.factors)
    tolerance = pixel * (_TOLERANCE + 2 * abs(factor - 1)) + 2 * np.spacing(np.float32(360))
    if not (np.abs(_wrapped(own - theirs)) > tolerance).any():
        return None
    spans = [" to ".join(f"({lat:.7g}, {lon:.7g})" for lat, lon in corners) for corners in (own, theirs)]
    return f"Its latitude and longitude run from {spans[0]}, and the source's from {spans[1]}. {_RESAMPLE}."


def _control_point_difference(grid: StatedGrid, source: StatedGrid, rows: AxisPair, columns: AxisPair) -> str | None:
    """Compares control points with the other raster's at the same pixels, or else with the grid that it lies on."""
    own, theirs = grid.control_points(), source.control_points()
    factors = np.array([rows.factors[0], columns.factors[0]])
    if (factors == 1).all() and (shared := own.keys() & theirs.keys()):
        for pixel in sorted(shared):
            if not np.allclose(place := own[pixel], theirs[pixel], rtol=1e-9):
                return f"Its control point at {pixel} is {place}, and the source's is {theirs[pixel]}. {_RESAMPLE}."
        return None
    if not (own or theirs):
        return None
    fits = [_fitted(each) for each in (grid, source)]
    if fits[0] is None or fits[1] is None:
        return None
    (own_matrix, own_error), (matrix, error) = fits[0], fits[1]
    lengths = np.array([grid.shape[rows.own], grid.shape[columns.own]])
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * lengths
    here, there = corners @ own_matrix[:2] + own_matrix[2], corners * factors @ matrix[:2] + matrix[2]
    # A plane fits a swath only roughly, and is extended beyond its points.
    slack = 4 * (own_error + error) + np.abs(own_matrix[:2]).sum(axis=0).max()
    if np.abs(here - there).max() <= slack:
        return None
    spans = [" to ".join(f"({x:.7g}, {y:.7g})" for x, y in each[[0, -1]]) for each in (here, there)]
    return f"Going by the control points, it runs from {spans[0]}, and the source from {spans[1]}. {_RESAMPLE}."


def _fitted(grid: StatedGrid) -> tuple[Floats, float] | None:
    """The matrix that takes a row, a column and 1 to a raster's x and y, and its worst error at a control point."""
    if grid.corner_transform:
        a, b, c, d, e, f = grid.corner_transform
        return np.array([[b, e], [a, d], [c, f]]), 0.0
    points = grid.control_points()
    pixels, places = np.array([(*pixel, 1) for pixel in points]), np.array(list(points.values()))
    if not (points and np.isfinite(pixels).all() and np.isfinite(places).all()):
        return None
    matrix, _, rank, _ = np.linalg.lstsq(pixels, places, rcond=None)
    return (matrix, float(np.abs(pixels @ matrix - places).max())) if rank == 3 else None


def _axis_difference(grid: StatedGrid, source: StatedGrid, pair: AxisPair) -> str | None:
    name = grid.names[pair.own] or source.names[pair.source] or f"axis {pair.own}"
    own, theirs = grid.coordinate(pair.own), source.coordinate(pair.source)
    if own and theirs:
        if _coordinates_agree(own, theirs, pair):
            return None
        remedy = _RESAMPLE
        if _coordinates_agree(replace(own, values=own.values[::-1]), theirs, pair):
            remedy = f"Reverse it along {name}"
        elif pair.kind != "space":
            remedy = f"Select the source's {name} of it, or if the difference is meant, drop its coordinate {name}"
        run, source_run = _format_run(own), _format_run(theirs)
        if run == source_run:
            return f"Its {name} runs {run} as the source's does, but differs in between. {remedy}."
        return f"Its {name} runs {run}, and the source's {source_run}. {remedy}."
    if pair.kind != "space":
        return None
    own_spacing = _even_spacing(own) if own else grid.spacing(pair.own)
    source_spacing = _even_spacing(theirs) if theirs else source.spacing(pair.source)
    if own_spacing is None or source_spacing is None:
        return None
    return _spacing_difference(name, own_spacing, source_spacing, pair, grid.shape[pair.own])


def _coordinates_agree(own: Coordinate, source: Coordinate, pair: AxisPair) -> bool:
    """Whether each of an input's pixels lies where the source's coordinate has it."""
    if "U" in (own.values.dtype.kind, source.values.dtype.kind):
        are_comparable = own.values.dtype.kind == source.values.dtype.kind and own.values.shape == source.values.shape
        return not are_comparable or pair.is_cut or np.array_equal(own.values, source.values)
    unit, source_unit = parse_unit(own.unit, own.calendar), parse_unit(source.unit, source.calendar)
    if own.unit == source.unit:
        ratios = [1.0]
    elif unit.quantity and source_unit.quantity:
        if unit.quantity != source_unit.quantity:
            return False
        ratios = [unit.size / source_unit.size]
    elif any(each.quantity == "angle" and each.size != 1 for each in (unit, source_unit)):
        return True  # A satellite's angles of view, which only its CRS relates to a transform.
    else:  # A coordinate with no unit has the other's, or else metres.
        ratios = [1.0, unit.size / source_unit.size]
    for ratio in ratios:
        values = own.values * ratio
        if own.unit != source.unit and unit.quantity == source_unit.quantity == "time":
            if unit.zero is None or source_unit.zero is None:  # Only their steps can be compared.
                values += source.values[min(max(round(pair.shift), 0), len(source.values) - 1)] - values[0]
            else:
                values += (unit.zero - source_unit.zero) / source_unit.size
        rounding = own.rounding * ratio + source.rounding
        wraps = own.is_longitude or source.is_longitude
        if any(_lie_on(values, source.values, factor, pair.shift, rounding, wraps=wraps) for factor in pair.factors):
            return True
    return False


def _lie_on(values: Floats, source: Floats, factor: float, shift: float, rounding: float, *, wraps: bool) -> bool:
    """Whether these are the positions of pixels that each cover `factor` of the source's, from `shift` on."""
    if wraps:
        source = np.unwrap(source, period=360)
    steps = np.diff(source) if len(source) > 1 else np.zeros(1)
    centres = _centres(np.arange(len(values), dtype=np.float64), factor) + shift
    nearest = centres.round().astype(int).clip(0, len(source) - 1)
    before, after = steps[(nearest - 1).clip(0, len(steps) - 1)], steps[nearest.clip(0, len(steps) - 1)]
    if factor == 1:
        expected, pixel = source[nearest], np.fmin(np.abs(before), np.abs(after))
    else:
        expected = source[nearest] + (centres - nearest) * np.where(centres < nearest, before, after)
        pixel = np.fmax(np.abs(before), np.abs(after))
    errors = np.abs(_wrapped(values - expected) if wraps else values - expected)
    return not (errors > np.nan_to_num(pixel) * _slack(factor) + rounding + 1e-12 * np.abs(expected)).any()


def _even_spacing(coordinate: Coordinate) -> Spacing | None:
    """A coordinate of length as a pixel size. Where its zero lies is the dataset's own matter."""
    values = coordinate.values
    if parse_unit(coordinate.unit).quantity != "length" or values.dtype.kind != "f" or len(values) < 2:
        return None
    step = abs(float(values[-1] - values[0])) / (len(values) - 1)
    return Spacing(step, None, coordinate.unit) if step else None


def _spacing_difference(name: str, own: Spacing, source: Spacing, pair: AxisPair, length: int) -> str | None:
    factors = pair.factors
    unit, source_unit = parse_unit(own.unit), parse_unit(source.unit)
    if unit.quantity != source_unit.quantity or (not unit.quantity and own.unit != source.unit):
        return None  # A scale with no unit only relates an image's levels to one another.
    if not own.unit and (own.step == 1) != (source.step == 1):
        return None  # And 1 is what writers put where they know none.
    ratio = unit.size / source_unit.size
    found = own.step * ratio / source.step
    if own.first is None or source.first is None:
        found = math.copysign(found, factors[0])
    factor = next((each for each in factors if math.isclose(found, each, rel_tol=_SIZE_TOLERANCE)), None)
    if factor is None and length > 1:
        expected = "" if factors[0] == 1 else f", so over the same extent they would be {source.step * factors[0]:.6g}"
        return (
            f"Along {name} its pixels are {_format(own.step, own.unit)}, and the source's are "
            f"{_format(source.step, source.unit)}{expected}. Resample it to the source's grid. {_MEND}."
        )
    if own.first is None or source.first is None:
        return None
    factor = factor or factors[0]
    offset = (own.first * ratio - source.first) / source.step - (factor - 1) / 2 - pair.shift
    if abs(offset) <= _slack(factor) + abs(source.first / source.step) * float(np.finfo(np.float32).eps):
        return None
    return (
        f"Along {name} its translation is {_format(own.first, own.unit)}, and the source's is "
        f"{_format(source.first, source.unit)}. Resample it to the source's grid. {_MEND}."
    )


def _centres(indices: Floats, factor: float) -> Floats:
    """The centres of an input's pixels, as indices of the source's."""
    return (indices + 0.5) * factor - 0.5


def _slack(factor: float) -> float:
    """How far a pixel may lie from its centre, in the source's. A coarse one may be placed at any that it covers."""
    return _TOLERANCE + abs(abs(factor) - 1) / 2


def _wrapped(degrees: Floats) -> Floats:
    """Differences of angles, from -180 to 180."""
    return (degrees + 180) % 360 - 180


def _format_run(coordinate: Coordinate) -> str:
    return f"from {_format(coordinate.values[0])} to {_format(coordinate.values[-1], coordinate.unit)}"


def _format(value: Any, unit: str = "") -> str:
    return f"{value if isinstance(value, str) else format(value, '.10g')} {unit}".strip()


def _format_transform(matrix: Floats) -> str:
    """A transform in rasterio's order, which locates corners."""
    of_corners = np.column_stack([matrix[:, :2], matrix[:, 2] - matrix[:, :2].sum(axis=1) / 2])
    return f"({', '.join(map(_format, of_corners.ravel()))})"
