"""The `affine` and `deskew` steps: their parameters, and what they do to the grid."""

import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import MissingAxisError, RefusedError
from tilewright.core.grid import Shape, replace_axis
from tilewright.core.named_axes import is_per_axis, spread
from tilewright.core.validation import Real, require_positive, whole_number
from tilewright.storage.arrays.metadata import AxisNames
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.filters.resampling import Affine
from tilewright.tasks.steps import decoding
from tilewright.tasks.steps.builtin import Numbers, Sizes, builtin_step
from tilewright.tasks.steps.checks import axis_index, check_edge, per_spatial_axis, require_choice
from tilewright.tasks.steps.step import ResolvedStep, StepInput
from tilewright.tasks.usercode.identity.fingerprint import describe_value

Floats = NDArray[np.float64]
EdgeMode = Literal["constant", "nearest"]
Order = Literal[0, 1]

_MAX_DENOMINATOR = 10**9  # Of the fractions by which metadata follows.
_MAX_PLACE = 2.0**52  # Beyond this, a float cannot tell neighbouring pixels apart.


def _for_variable(values: dict[str, Any], given_for: ArrayDescription, axes: AxisNames) -> dict[str, Any]:
    """The transform along just the axes that a variable has."""
    if not set(axes) <= set(given_for.axes):
        return values
    matrix, offset = _full_transform(values["matrix"], values.get("offset", 0.0), given_for)
    places = [given_for.axes.index(name) for name in axes]
    if np.delete(matrix[places], places, axis=1).any():
        raise MissingAxisError("affine: matrix moves the array by its position along an axis that it lacks.")
    lengths = _given_lengths(values.get("output_shape"), given_for)
    return values | {
        "matrix": np.column_stack([matrix[np.ix_(places, places)], offset[places]]),
        "offset": 0.0,
        "output_shape": {name: lengths[place] for name, place in zip(axes, places, strict=True) if lengths[place]},
    }


@builtin_step(reads_lengths=True, reads_details=True, for_variable=_for_variable)
def affine(
    step_input: StepInput,
    matrix: NDArray[Any],
    offset: Numbers = 0.0,
    output_shape: Sizes | None = None,
    *,
    order: Order | None = None,
    mode: EdgeMode = "constant",
    cval: float | None = None,
) -> ResolvedStep:
    """SciPy's affine_transform: each pixel is the input at matrix @ index + offset. Labels are not interpolated.

    matrix: maps an index of the result to one of the input, for all axes or those of space. It is a square matrix such
        as [[0,1],[1,0]], its diagonal, a homogeneous matrix, or a .npy file.
    offset: what is added to the mapped index, in pixels of the input.
    output_shape: the result's length along each axis. By default the input's.
    order: 0 takes the nearest pixel, and 1 interpolates linearly. By default 0 for labels, and otherwise 1.
    mode: what lies beyond the input. With constant it is cval, and nearest repeats the edge.
    cval: the value beyond the input, with mode=constant. By default missing, or 0 if the input has no no-data value.

    The result is missing where the nearest pixel is, and elsewhere the valid neighbours share the weight. Coordinates
    and transforms follow an axis that is only scaled or shifted. One that is rotated or sheared keeps its name and gets
    the right pixel size, but loses its coordinates.

    On c z y x, a 4 x 4 matrix is a square one for all axes. It is refused if it could as well be a homogeneous one for
    space, with another result. Leave out its last row to mean that, or add a column of zeros to mean the square one.
    """
    array = step_input.array
    require_choice("mode", mode, EdgeMode)
    full_matrix, full_offset = _full_transform(matrix, offset, array)
    given = _given_lengths(output_shape, array)
    shape = tuple(length or own for length, own in zip(given, array.shape, strict=True))
    axes = [_result_axis(axis, full_matrix, full_offset, shape, array) for axis in range(len(shape))]
    parameters = {"output_shape": list(given), "mode": mode}
    return _resampling(step_input, full_matrix, full_offset, axes, order, cval, parameters)


@builtin_step(reads_lengths=True, reads_details=True)
def deskew(
    step_input: StepInput,
    angle: float,
    step: float | None = None,
    *,
    along: int | str | None = None,
    pixel_size: float | None = None,
    order: Order | None = None,
    cval: float | None = None,
) -> ResolvedStep:
    """Shears a stage-scanned light sheet upright.

    angle: the degrees between the sheet and the scan. A negative angle shears the other way.
    step: the micrometres that the stage moves between planes. By default the source's pixel size along z.
    along: the axis within each plane that the sample moves along, by name or position. By default y.
    pixel_size: the micrometres for each pixel along that axis. By default the source's, or that of --pixel-size.
    order: 0 takes the nearest pixel, and 1 interpolates linearly. By default 0 for labels, and otherwise 1.
    cval: the value beyond the input. By default missing, or 0 if the input has no no-data value.

    Plane z moves by z * step * cos(angle), and the result grows to hold all the planes. Its voxels are step *
    sin(angle) deep, and a coordinate of z that says otherwise is dropped.
    """
    array = step_input.array
    space = [axis for axis, spatial in enumerate(array.spatial) if spatial][-3:]
    if len(space) < 3:
        raise RefusedError("it needs three axes of space: the planes, and each plane's rows and columns.")
    planes = array.axes.index("z") if "z" in array.axes else space[0]
    if along is None:
        along = "y" if "y" in array.axes else space[1]
    if (skewed := axis_index("along", along, array)) == planes or not array.spatial[skewed]:
        raise RefusedError(f"along must be an axis within each plane, such as y or x, but is {along!r}.")
    if not isinstance(angle, Real) or not 0 < abs(angle) < 180:
        raise RefusedError(f"angle is in degrees, above 0 and below 180, but is {angle!r}.")
    sizes = array.pixel_sizes or (None,) * len(array.shape)
    step, pixel = sizes[planes] if step is None else step, require_positive("pixel_size", pixel_size) or sizes[skewed]
    if not isinstance(step, Real) or not 0 < abs(step) < math.inf:
        raise RefusedError("it needs the distance that the stage moves between planes. Add step=, in micrometres.")
    if not pixel:
        raise RefusedError(
            "the source states no pixel size to compare step with. Add pixel_size= in micrometres, or --pixel-size."
        )

    # Pixels for each plane. Rounding keeps a whole number whole, or it would lose each plane's first row.
    shear = round(step * math.cos(math.radians(angle)) / pixel, 9) * (1 if angle > 0 else -1)
    margin = math.ceil(abs(shear) * max(array.shape[planes] - 1, 0))
    matrix, offset = np.eye(len(array.shape)), np.zeros(len(array.shape))
    matrix[skewed, planes], offset[skewed] = -shear, -margin if shear < 0 else 0
    shape = replace_axis(array.shape, skewed, array.shape[skewed] + margin)
    axes = [Axis(axis, size=pixel_size if axis in space else None) for axis in range(len(shape))]
    axes[planes] = Axis(planes, size=abs(step * math.sin(math.radians(angle))))
    axes[skewed] = Axis(skewed, length=shape[skewed], shift=Fraction(offset[skewed]), is_mixed=True, size=pixel_size)
    parameters = {"angle": float(angle), "step": float(step), "mode": "constant"}
    return _resampling(step_input, matrix, offset, axes, order, cval, parameters)


def _resampling(
    step_input: StepInput,
    matrix: Floats,
    offset: Floats,
    axes: list[Axis],
    order: Order | None,
    cval: float | None,
    parameters: dict[str, Any],
) -> ResolvedStep:
    """The step that applies a transform of all axes. `parameters` are for its identity, and have its mode."""
    array, regrid = step_input.array, Regrid(len(axes), tuple(axes))
    if order is None:
        order = 0 if array.categorical or array.flags else 1
    require_choice("order", order, Order)
    if (np.abs(matrix) @ regrid.shape(array.shape) + np.abs(offset)).max() > _MAX_PLACE:
        raise RefusedError("the transform leads too far from the array to tell its pixels apart.")
    outside = None
    if parameters["mode"] == "constant":
        if cval is None or (array.nodata is not None and cval != cval):  # Packed data has a number for NaN.
            cval = array.nodata or 0
        check_edge("constant", cval, array.dtype)
        outside = array.dtype.type(cval)
    operation = Affine(
        input_dtype=array.dtype,
        dtype=array.dtype,
        halo=(0,) * len(axes),
        nodata=array.nodata,
        regrid=regrid,
        matrix=matrix,
        offset=offset,
        order=int(order),
        outside=outside,
    )
    kept = {"categorical": array.categorical and not order, "picks_values": not order, "keeps_units": True}
    result = array.derived(array.dtype, regrid=regrid, nodata=array.nodata, **kept)
    parameters |= {"matrix": matrix.tolist(), "offset": offset.tolist(), "order": int(order)}
    repacks = outside is None or decoding.can_pack(step_input.stored or array, float(outside.real))
    identity = {"parameters": parameters | {"cval": None if outside is None else describe_value(outside.item())}}
    return ResolvedStep(result, (operation,), identity, repacks=repacks)


def _given_lengths(output_shape: Any, array: ArrayDescription) -> tuple[int | None, ...]:
    """The result's length along each axis, or None where it is the input's."""
    given: tuple[Any, ...] = (None,) * len(array.shape)
    if output_shape is not None:
        lengths = output_shape if is_per_axis(output_shape) else (output_shape,) * sum(array.spatial)
        given = spread("output_shape", lengths, array.axes, array.spatial, given)
    return tuple(None if length is None else whole_number("output_shape", length, least=1) for length in given)


def _full_transform(matrix: Any, offset: Any, array: ArrayDescription) -> tuple[Floats, Floats]:
    """The matrix and the offset for all axes, from any of SciPy's forms for all of them or for those of space."""
    rank, space = len(array.shape), np.flatnonzero(array.spatial)
    try:
        given = np.asarray(matrix, np.float64)
        offsets = np.array(per_spatial_axis("offset", offset, array, neutral=0), np.float64)
    except RefusedError:
        raise
    except (TypeError, ValueError):
        raise RefusedError("matrix and offset must be numbers, as in matrix=[[0,1],[1,0]] offset=2,0.") from None
    if not (np.isfinite(given).all() and np.isfinite(offsets).all()):
        raise RefusedError("matrix and offset must be finite.")
    if given.ndim < 2:
        given = np.diag(np.full(len(space), given.item()) if given.size == 1 else given)
    elif not offsets.any() and _may_be_for_space_alone(given, array):
        raise RefusedError(
            f"matrix may be a homogeneous one for the {len(space)} axes of space, or a square one for all {rank}. "
            "For the first, leave out its last row. For the second, add a column of zeros."
        )
    for axes in (np.arange(rank), space):
        count = len(axes)
        is_homogeneous = given.shape == (count + 1,) * 2 and (given[-1] == np.eye(count + 1)[-1]).all()
        if is_homogeneous or given.shape == (count, count + 1):
            if offsets.any():
                raise RefusedError("the last column of matrix is its offset. Leave offset out.")
            offsets[axes] = given[:count, -1]
        elif given.shape != (count, count):
            continue
        full = np.eye(rank)
        full[np.ix_(axes, axes)] = given[:count, :count]
        if not full.any(axis=1).all():
            raise RefusedError("a row of matrix is all 0. To take one position of an axis, use `select`.")
        return full + 0.0, offsets + 0.0  # Without -0.0, which would make another job.
    raise RefusedError(
        f"matrix has shape {given.shape}, but the array has {rank} axes, {len(space)} of them of space. Give a square "
        "matrix for either, its diagonal, or a homogeneous one."
    )


def _may_be_for_space_alone(matrix: Floats, array: ArrayDescription) -> bool:
    """Whether a square matrix for all axes looks like a homogeneous one for space, and would then do otherwise.

    It does not if it has no offset and leaves the one other axis alone.
    """
    rank = len(array.shape)
    identity = np.eye(rank)
    if sum(array.spatial) != rank - 1 or matrix.shape != identity.shape or (matrix[-1] != identity[-1]).any():
        return False
    other = array.spatial.index(False)
    return bool(matrix[:-1, -1].any() or (matrix[other] != identity[other]).any())


def _result_axis(axis: int, matrix: Floats, offset: Floats, shape: Shape, array: ArrayDescription) -> Axis:
    """How an axis of the result relates to the input's. One that is rotated has only a pixel size left to state."""
    is_mixed = (matrix != np.diag(np.diag(matrix))).any(axis=1)
    step, first = matrix[axis, axis], offset[axis]
    if is_mixed[axis]:
        sizes = np.array([size or math.nan for size in array.pixel_sizes or [None] * len(shape)])
        moved = is_mixed & (matrix[:, axis] != 0)
        ratios = np.nan_to_num(sizes[moved] / sizes[axis], nan=1.0)
        step, first = float(np.linalg.norm(matrix[moved, axis] * ratios)) or 1.0, 0.0
    elif (step, first, shape[axis]) == (1, 0, array.shape[axis]):
        return Axis(axis)
    exact_step, exact_first = (Fraction(value).limit_denominator(_MAX_DENOMINATOR) for value in (step, first))
    exact_step = exact_step or Fraction(step)
    shift = exact_first + (1 - exact_step) / 2
    return Axis(axis, 1 / exact_step, shape[axis], shift=shift, is_mixed=bool(is_mixed[axis]))
