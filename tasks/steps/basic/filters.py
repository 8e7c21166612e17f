"""The built-in filters. Their parameters have SciPy's names and defaults.

Each filter's docstring is shown to users as its help.

Bool counts as the integers 0 and 1. Complex arrays go through `copy`, `cast`, `rescale`, `gaussian`, `uniform`,
`laplace` and `convolve`.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape, replace_axis
from tilewright.core.validation import Real, per_axis, whole_number
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import integer_range, work_dtype_for
from tilewright.tasks.compute.operation import Mode
from tilewright.tasks.filters import operations as op
from tilewright.tasks.filters.windows import Weights
from tilewright.tasks.steps.basic.filter_step import Operations, filter_step
from tilewright.tasks.steps.builtin import DTypeLike, Numbers, Sizes
from tilewright.tasks.steps.checks import require_real

_MAX_WINDOW_LENGTH = 1 << 16
_MAX_MEDIAN_VALUES = 1 << 60  # A window's values are counted in 64 bits.
_NEGLIGIBLE_SIGMA = 1e-15  # As in SciPy, an axis with no larger a sigma is left alone.


def _operation_fields(array: ArrayDescription, dtype: Any, window: Shape | None = None) -> dict[str, Any]:
    """The fields of an operation that has this window, or that works element by element."""
    if window and max(window) > _MAX_WINDOW_LENGTH:
        raise RefusedError(f"its window is {max(window)} pixels long, and the limit is {_MAX_WINDOW_LENGTH}.")
    halo = tuple(size // 2 for size in window) if window else (0,) * len(array.shape)
    fields = {"input_dtype": array.dtype, "dtype": array.dtype if dtype is None else dtype, "halo": halo}
    if window:
        fields["window"] = window
    return fields


def _dtype_or_float(array: ArrayDescription, dtype: Any) -> Any:
    """The dtype that was asked for, or by default the floating-point type that the array is computed in."""
    return work_dtype_for(array.dtype) if dtype is None else dtype


@filter_step(keeps_values=True)
def copy(array: ArrayDescription) -> Operations:
    """The values as they are, for changing chunks, shards, compressor or format."""
    return [op.Cast(**_operation_fields(array, None))]


@filter_step(keeps_values=True)
def cast(array: ArrayDescription, dtype: DTypeLike) -> Operations:
    """Rounds and clips to another type.

    dtype: the result's type, such as uint8 or float32.
    """
    return [op.Cast(**_operation_fields(array, dtype))]


@filter_step(keeps_units=False)
def rescale(
    array: ArrayDescription,
    *,
    scale: float = 1.0,
    offset: float = 0.0,
    in_range: tuple[float, float] | None = None,
    out_range: tuple[float, float] | None = None,
    dtype: DTypeLike | None = None,
) -> Operations:
    """x * scale + offset. Or maps in_range onto out_range, by default the type's range, and clips.

    scale: what each value is multiplied by.
    offset: what is then added.
    in_range: the two input values that become the ends of out_range, as in 100,1500. It replaces scale and offset.
    out_range: what the ends of in_range become. By default the range of an integer result's type, or 0,1 for floats.
    dtype: the result's type. By default the input's.
    """
    fields = _operation_fields(array, dtype)
    if in_range is None and out_range is None:
        return [op.Rescale(**fields, origin=0.0, scale=scale, offset=offset, bounds=None)]
    require_real(array)
    if in_range is None or in_range[0] == in_range[1] or (scale, offset) != (1, 0):
        raise RefusedError("give either scale and offset, or an in_range of two different numbers.")
    default_range = integer_range(fields["dtype"]) if fields["dtype"].kind in "biu" else (0, 1)
    low, high = map(float, out_range or default_range)
    if out_range and dtype is None and array.dtype.kind in "iu" and abs(high - low) <= 2:
        raise RefusedError(
            f"{array.dtype} has no fractions between {low:g} and {high:g}. Add dtype=float32, "
            f"or dtype={array.dtype} to round them."
        )
    scale = (high - low) / (in_range[1] - in_range[0])
    bounds = min(low, high), max(low, high)
    return [op.Rescale(**fields, origin=in_range[0], scale=scale, offset=low, bounds=bounds)]


@filter_step(keeps_units=False)
def threshold(array: ArrayDescription, level: int | float) -> Operations:
    """1 where x > level and 0 elsewhere, as uint8.

    level: the value that a pixel must exceed. For packed data it is in physical units.
    """
    require_real(array)
    if not isinstance(level, Real) or math.isnan(level):
        raise RefusedError(f"level must be one number, but is {level!r}.")
    exact = level.item() if isinstance(level, np.generic) else level
    return [op.Threshold(**_operation_fields(array, np.dtype(np.uint8)), level=exact)]


def _gaussian_operation(
    array: ArrayDescription, sigma: Any, order: Any, truncate: float, dtype: Any, **edge: Any
) -> op.Separable:
    """A Gaussian filter with a sigma and a derivative's order for each axis. `edge` holds `mode` and `cval`."""
    window = tuple(2 * int(truncate * axis_sigma + 0.5) + 1 for axis_sigma in sigma)
    fields = _operation_fields(array, dtype, window)
    weights = tuple(_gaussian_weights(*per_axis_values) for per_axis_values in zip(sigma, order, window, strict=True))
    # A derivative does not map constant padding to itself, so the next axis needs fresh padding.
    pads_each_pass = edge["mode"] == "constant" and edge["cval"] != 0 and any(order)
    return op.Separable(**fields, **edge, weights=weights, pads_each_pass=pads_each_pass)


def _gaussian_weights(sigma: float, order: int, length: int) -> Weights | None:
    """The weights along one axis of a Gaussian, or of its derivative of this order. None leaves the axis alone."""
    if sigma <= _NEGLIGIBLE_SIGMA:
        return None
    x = (np.arange(length) - length // 2) / sigma
    bell = np.exp(-0.5 * x * x)
    hermite = np.polynomial.hermite_e.hermeval(x, [0] * order + [1])  # The polynomial of degree `order`.
    weights: Weights = bell / bell.sum() * hermite / sigma**order
    return weights


@filter_step()
def gaussian(
    array: ArrayDescription,
    sigma: Numbers,
    *,
    order: Sizes = 0,
    truncate: float = 4.0,
    mode: Mode = "reflect",
    cval: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Operations:
    """Gaussian blur, or with order its derivatives.

    sigma: the Gaussian's standard deviation in pixels. One number is for every axis of space. Or give one for each
        axis, or by name, as in z:1,y:2,x:2. With 0 an axis is left alone.
    order: which derivative to take along each axis. 0 blurs, 1 gives the slope, and 2 the curvature.
    truncate: where the Gaussian is cut off, in standard deviations.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default the input's, but floats for a derivative of integers.
    """
    return [_gaussian_operation(array, sigma, order, truncate, dtype, mode=mode, cval=cval)]


@filter_step(keeps_units=False)
def gradient_magnitude(
    array: ArrayDescription,
    sigma: Numbers = 1.0,
    *,
    truncate: float = 4.0,
    mode: Mode = "reflect",
    cval: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Operations:
    """The length of the Gaussian gradient, over the axes whose sigma is not 0.

    sigma: the Gaussian's standard deviation in pixels. One number is for every axis of space. Or give one for each
        axis, or by name, as in z:1,y:2,x:2. With 0 an axis is left alone.
    truncate: where the Gaussian is cut off, in standard deviations.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default float32, or float64 if the input needs that.
    """
    require_real(array)
    dtype = _dtype_or_float(array, dtype)
    rank = len(array.shape)
    work = work_dtype_for(array.dtype, dtype)
    parts = tuple(
        _gaussian_operation(array, sigma, replace_axis((0,) * rank, axis, 1), truncate, work, mode=mode, cval=cval)
        for axis in np.flatnonzero(np.greater(np.asarray(sigma), _NEGLIGIBLE_SIGMA)).tolist()
    )
    if not parts:
        raise RefusedError("sigma must be above 0 on at least one axis.")
    return [op.Magnitude(input_dtype=array.dtype, dtype=dtype, halo=parts[0].halo, mode=mode, cval=cval, parts=parts)]


@filter_step()
def uniform(
    array: ArrayDescription,
    size: Sizes = 3,
    *,
    mode: Mode = "reflect",
    cval: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Operations:
    """The mean over a box.

    size: the box's side in pixels. One number is for every axis of space. Or give one for each axis, or by name, as in
        z:1,y:5,x:5.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default the input's.
    """
    fields = _operation_fields(array, dtype, per_axis("size", size, len(array.shape)))
    weights = tuple(np.full(length, 1 / length) if length > 1 else None for length in fields["window"])
    return [op.Separable(**fields, mode=mode, cval=cval, weights=weights)]


def _rank_filter_fields(array: ArrayDescription, size: Any, dtype: Any, mode: Mode, cval: float) -> dict[str, Any]:
    """The fields of a median, minimum or maximum over a box. Refuses complex values, which have no order."""
    require_real(array)
    return {**_operation_fields(array, dtype, size), "mode": mode, "cval": cval}


@filter_step()
def median(
    array: ArrayDescription, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: DTypeLike | None = None
) -> Operations:
    """The median over a box.

    size: the box's side in pixels. One number is for every axis of space. Or give one for each axis, or by name, as in
        z:1,y:5,x:5.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default the input's.

    Each pixel costs the window's size, up to 4,096 values. A larger window, of up to 2**60 values, is found by counting
    on the CPU, at about the square root of the number of pixels in reach.
    """
    fields = _rank_filter_fields(array, size, dtype, mode, cval)
    count = math.prod(fields["window"])
    if count > _MAX_MEDIAN_VALUES:
        raise RefusedError(f"its window holds {count:,} values, and the limit is {_MAX_MEDIAN_VALUES:,}.")
    return [op.Median(**fields)]


@filter_step()
def minimum(
    array: ArrayDescription, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: DTypeLike | None = None
) -> Operations:
    """The minimum over a box.

    size: the box's side in pixels. One number is for every axis of space. Or give one for each axis, or by name, as in
        z:1,y:5,x:5.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default the input's.
    """
    return [op.Extremum(**_rank_filter_fields(array, size, dtype, mode, cval), largest=False)]


@filter_step()
def maximum(
    array: ArrayDescription, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: DTypeLike | None = None
) -> Operations:
    """The maximum over a box.

    size: the box's side in pixels. One number is for every axis of space. Or give one for each axis, or by name, as in
        z:1,y:5,x:5.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default the input's.
    """
    return [op.Extremum(**_rank_filter_fields(array, size, dtype, mode, cval), largest=True)]


def _morphology(fields: dict[str, Any], *, dilate_first: bool) -> Operations:
    """An erosion and a dilation, in either order. Only the second converts to the result's dtype."""
    erode = op.Extremum(**fields, largest=False)
    dilate = op.Extremum(**fields, largest=True, flipped=True)
    first, second = (dilate, erode) if dilate_first else (erode, dilate)
    return [replace(first, dtype=first.input_dtype), second]


@filter_step()
def opening(
    array: ArrayDescription, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: DTypeLike | None = None
) -> Operations:
    """Grey opening by a box: removes small bright spots.

    size: the box's side in pixels. One number is for every axis of space. Or give one for each axis, or by name, as in
        z:1,y:5,x:5.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default the input's.
    """
    return _morphology(_rank_filter_fields(array, size, dtype, mode, cval), dilate_first=False)


@filter_step()
def closing(
    array: ArrayDescription, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: DTypeLike | None = None
) -> Operations:
    """Grey closing by a box: fills small dark holes.

    size: the box's side in pixels. One number is for every axis of space. Or give one for each axis, or by name, as in
        z:1,y:5,x:5.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default the input's.
    """
    return _morphology(_rank_filter_fields(array, size, dtype, mode, cval), dilate_first=True)


@filter_step(keeps_units=False)
def laplace(
    array: ArrayDescription, *, mode: Mode = "reflect", cval: float = 0.0, dtype: DTypeLike | None = None
) -> Operations:
    """The sum of second differences over the spatial axes.

    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default float32, or float64 if the input needs that.
    """
    weights = np.zeros([3 if spatial else 1 for spatial in array.spatial])
    centre = tuple(length // 2 for length in weights.shape)
    for axis in np.flatnonzero(array.spatial).tolist():
        weights[(*centre[:axis], slice(None), *centre[axis + 1 :])] += (1, -2, 1)
    fields = _operation_fields(array, _dtype_or_float(array, dtype), weights.shape)
    return [op.Correlation(**fields, mode=mode, cval=cval, weights=weights)]


@filter_step(keeps_units=False)
def convolve(
    array: ArrayDescription,
    weights: NDArray[Any],
    *,
    mode: Mode = "reflect",
    cval: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Operations:
    """Convolution with weights that have the array's axes, or its spatial ones.

    weights: the kernel, as nested lists such as [[1,2],[3,4]], or a .npy file. It is not normalised.
    mode: how the array goes on beyond its edge, as in SciPy.
    cval: the value beyond the edge, with mode=constant.
    dtype: the result's type. By default float32, or float64 if the input needs that.

    Each pixel costs one product for each weight. With no negative weight, the valid pixels of a window share all the
    weight. Otherwise a missing pixel counts as equal to the centre.
    """
    fields = _operation_fields(array, _dtype_or_float(array, dtype), weights.shape)
    return [op.Correlation(**fields, mode=mode, cval=cval, weights=np.flip(weights), flipped=True)]


@filter_step()
def diffuse(
    array: ArrayDescription, *, iterations: int, kappa: float, rate: float | None = None, dtype: DTypeLike | None = None
) -> Operations:
    """Perona-Malik diffusion: smooths differences below kappa and keeps edges. Resumes within a tile.

    iterations: how many steps of diffusion to take. Each reaches one pixel further.
    kappa: the difference between neighbours, in the input's units, above which an edge is kept.
    rate: how far each iteration goes. It is at most 1 / (2 * the number of axes of space), and by default half that.
    dtype: the result's type. By default the input's.

    The conductance across a difference d is 1 / (1 + (d / kappa)**2). Nothing flows across the array's edge, or to or
    from a missing pixel.
    """
    require_real(array)
    count = whole_number("iterations", iterations, least=1)
    max_rate = 1 / (2 * max(sum(array.spatial), 1))
    rate = max_rate / 2 if rate is None else rate
    if not kappa or not 0 < rate <= max_rate:
        raise RefusedError(f"kappa must be above 0, and rate above 0 and at most {max_rate:.4g}, to be stable.")
    fields = _operation_fields(array, dtype)
    fields["halo"] = tuple(count if spatial else 0 for spatial in array.spatial)
    return [op.Diffusion(**fields, iterations=count, kappa=kappa, rate=rate)]
