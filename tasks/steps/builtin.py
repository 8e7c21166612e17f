"""The built-in steps. Parameters have SciPy's names and defaults."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Concatenate, Generic, ParamSpec

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape, replaced
from tilewright.core.values import Real, per_axis, whole_number, whole_numbers
from tilewright.storage.conventions.description import ArrayInfo
from tilewright.tasks.compute.arrays import DType, limits, work_type
from tilewright.tasks.compute.operation import Mode, Operation
from tilewright.tasks.filters import masking
from tilewright.tasks.filters import operations as op
from tilewright.tasks.filters.windows import Weights
from tilewright.tasks.steps.step import (
    Resolved,
    Setting,
    Step,
    StepType,
    check_edge,
    numeric_dtype,
    per_spatial_axis,
    require_real,
)
from tilewright.tasks.usercode.fingerprint import describe_value
from tilewright.tasks.usercode.parameters import signature

P = ParamSpec("P")
Numbers = float | tuple[float, ...]
Sizes = int | tuple[int, ...]
Type = DType | type | str
Operations = list[Operation]

BUILTINS: dict[str, StepType] = {}
_LONGEST_WINDOW = 1 << 16
_LARGEST_MEDIAN = 1 << 60  # Its values are counted in 64 bits.


class Builtin(StepType, Generic[P]):
    def __init__(self, build: Callable[Concatenate[Any, P], Any], version: int, keeps_meaning: bool):
        self._build: Callable[..., Any] = build
        self._version = version
        self._keeps_meaning = keeps_meaning
        self.name, self.__doc__ = build.__name__, build.__doc__
        self.summary = inspect.getdoc(build) or ""
        self.parameters = {
            name: parameter.replace(annotation=np.dtype) if name == "dtype" else parameter
            for name, parameter in list(signature(build).items())[1:]
        }
        self.__signature__ = inspect.Signature(list(self.parameters.values()))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Step:
        first = self.__signature__.bind_partial(*args).arguments
        for name in first.keys() & kwargs.keys():
            raise RefusedError(f"{self.name} is given {name} twice. It takes only parameters: tw.run takes the array.")
        return self.step({**first, **kwargs})

    def resolve(self, values: dict[str, Any], setting: Setting) -> Resolved:
        array = setting.array
        values = {name: _normalised(name, value, array) for name, value in self.completed(values).items()}
        if "mode" in values:
            check_edge(values["mode"], values["cval"], array.dtype)
        operations: Operations = self._build(array, **values)
        dtype = operations[-1].dtype
        if array.dtype.kind == "c" and dtype.kind != "c":
            raise RefusedError(f"{array.dtype} values do not fit {dtype}. Use a task to take their real part.")
        described = {name: describe_value(value) for name, value in values.items()} | {"dtype": dtype.name}
        if any(operations[0].halo) and not {"sigma", "size", "weights"} & set(values):
            described["spatial axes"] = list(array.spatial)
        identity = {"version": self._version, "parameters": described}
        keeps = self._keeps_meaning and bool(np.can_cast(array.dtype, dtype)) and not any(values.get("order", ()))
        labels = (
            array.categorical and dtype.kind in "iu" and isinstance(operations[0], op.Cast | op.Median | op.Extremum)
        )
        if array.nodata is None or (keeps and isinstance(operations[0], op.Cast)):
            return Resolved(tuple(operations), identity, keeps, array.nodata, labels)
        *first, last = operations
        marker = None if isinstance(last, op.Threshold) else masking.marker(array.nodata, dtype, keeps_meaning=keeps)
        operations = [masking.masked(each, array.nodata, array.nodata) for each in first]
        operations.append(masking.masked(last, array.nodata, marker))
        return Resolved(tuple(operations), identity | {"nodata": describe_value(array.nodata)}, keeps, marker, labels)


def builtin(
    *, version: int = 1, keeps_meaning: bool = True
) -> Callable[[Callable[Concatenate[ArrayInfo, P], Operations]], Builtin[P]]:
    """Raise `version` when a step's results change, so that a half-done output is not continued."""

    def register(build: Callable[Concatenate[ArrayInfo, P], Operations]) -> Builtin[P]:
        BUILTINS[build.__name__] = step_type = Builtin[P](build, version, keeps_meaning)
        return step_type

    return register


def _normalised(name: str, value: Any, array: ArrayInfo) -> Any:
    """One checked spelling of each value."""
    if name == "sigma":
        return tuple(_number(name, item, least=0) for item in per_spatial_axis(name, value, array, neutral=0))
    if name == "size":
        return whole_numbers(name, per_spatial_axis(name, value, array, neutral=1), least=1)
    if name == "order":
        return whole_numbers(name, per_spatial_axis(name, value, array, neutral=0), least=0)
    if name == "dtype":
        return None if value is None else numeric_dtype(value)
    if name in ("truncate", "kappa", "rate") and value is not None:
        return _number(name, value, least=0)
    if name in ("scale", "offset"):
        return _number(name, value)
    if name.endswith("_range") and value is not None:
        if np.shape(value) != (2,):
            raise RefusedError(f"{name} needs two numbers, such as {name}=0,255.")
        return tuple(_number(name, item) for item in value)
    if name == "weights":
        return _weights(value, array)
    if name in ("level", "cval") and isinstance(value, int | np.integer) and abs(int(value)) <= 2**53:
        return float(value)
    return value


def _number(name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or value < least:
        bound = f", {least} or more" if math.isfinite(least) else ""
        raise RefusedError(f"{name} must be a finite number{bound}, but is {value!r}.")
    return float(value)


def _weights(value: Any, array: ArrayInfo) -> Weights:
    weights = np.asarray(value)
    if weights.dtype.kind not in "biuf" or not weights.size or not np.isfinite(weights).all():
        raise RefusedError("weights must be finite real numbers.")
    if weights.ndim == sum(array.spatial):
        lengths = iter(weights.shape)
        weights = weights.reshape([next(lengths) if spatial else 1 for spatial in array.spatial])
    if weights.ndim != len(array.shape):
        raise RefusedError(
            f"weights has {weights.ndim} axes, but the array has {len(array.shape)}. "
            f"Nest them, as in weights={'[' * len(array.shape)}1,2,1{']' * len(array.shape)}, or give a .npy file."
        )
    return weights.astype(np.float64)


def _common(array: ArrayInfo, dtype: Any, window: Shape | None = None) -> dict[str, Any]:
    """The fields of an operation that has this window, or that works cell by cell."""
    if window and max(window) > _LONGEST_WINDOW:
        raise RefusedError(f"its window is {max(window)} cells long, and the limit is {_LONGEST_WINDOW}.")
    halo = tuple(size // 2 for size in window or (1,) * len(array.shape))
    fields = {"takes": array.dtype, "dtype": array.dtype if dtype is None else dtype, "halo": halo}
    return fields | {"window": window} if window else fields


def _floating(array: ArrayInfo, dtype: Any) -> Any:
    return work_type(array.dtype) if dtype is None else dtype


@builtin()
def copy(array: ArrayInfo) -> Operations:
    """The values as they are, for changing chunks, shards, compressor or format."""
    return [op.Cast(**_common(array, None))]


@builtin()
def cast(array: ArrayInfo, dtype: Type) -> Operations:
    """Rounds and clips to another type."""
    return [op.Cast(**_common(array, dtype))]


@builtin(keeps_meaning=False)
def rescale(
    array: ArrayInfo,
    *,
    scale: float = 1.0,
    offset: float = 0.0,
    in_range: tuple[float, float] | None = None,
    out_range: tuple[float, float] | None = None,
    dtype: Type | None = None,
) -> Operations:
    """x * scale + offset. Or maps in_range onto out_range, by default the type's range, and clips."""
    fields = _common(array, dtype)
    if in_range is None and out_range is None:
        return [op.Rescale(**fields, origin=0.0, scale=scale, offset=offset, bounds=None)]
    require_real(array)
    if in_range is None or in_range[0] == in_range[1] or (scale, offset) != (1, 0):
        raise RefusedError("give either scale and offset, or an in_range of two different numbers.")
    low, high = map(float, out_range or (limits(fields["dtype"]) if fields["dtype"].kind in "biu" else (0, 1)))
    if out_range and dtype is None and array.dtype.kind in "iu" and abs(high - low) <= 2:
        raise RefusedError(
            f"{array.dtype} has no fractions between {low:g} and {high:g}. Add dtype=float32, "
            f"or dtype={array.dtype} to round them."
        )
    scale, bounds = (high - low) / (in_range[1] - in_range[0]), (min(low, high), max(low, high))
    return [op.Rescale(**fields, origin=in_range[0], scale=scale, offset=low, bounds=bounds)]


@builtin(keeps_meaning=False)
def threshold(array: ArrayInfo, level: int | float) -> Operations:
    """1 where x > level and 0 elsewhere, as uint8."""
    require_real(array)
    if not isinstance(level, Real) or math.isnan(level):
        raise RefusedError(f"level must be one number, but is {level!r}.")
    exact = level.item() if isinstance(level, np.generic) else level
    return [op.Threshold(**_common(array, np.dtype(np.uint8)), level=exact)]


def _gaussian(array: ArrayInfo, sigma: Any, order: Any, truncate: float, dtype: Any, **edge: Any) -> op.Separable:
    window = tuple(2 * int(truncate * s + 0.5) + 1 for s in sigma)
    fields = _common(array, dtype, window)
    weights: list[Weights | None] = []
    for s, n, size in zip(sigma, order, window, strict=True):
        if s <= 1e-15:
            weights.append(None)
            continue
        x = (np.arange(size) - size // 2) / s
        bell = np.exp(-0.5 * x * x)
        weights.append(bell / bell.sum() * np.polynomial.hermite_e.hermeval(x, [0] * n + [1]) / s**n)
    repad = edge["mode"] == "constant" and edge["cval"] != 0 and any(order)
    return op.Separable(**fields, **edge, weights=tuple(weights), pads_each_pass=repad)


@builtin()
def gaussian(
    array: ArrayInfo,
    sigma: Numbers,
    *,
    order: Sizes = 0,
    truncate: float = 4.0,
    mode: Mode = "reflect",
    cval: float = 0.0,
    dtype: Type | None = None,
) -> Operations:
    """Gaussian blur, or with order its derivatives."""
    return [_gaussian(array, sigma, order, truncate, dtype, mode=mode, cval=cval)]


@builtin(keeps_meaning=False)
def gradient_magnitude(
    array: ArrayInfo,
    sigma: Numbers = 1.0,
    *,
    truncate: float = 4.0,
    mode: Mode = "reflect",
    cval: float = 0.0,
    dtype: Type | None = None,
) -> Operations:
    """The length of the Gaussian gradient, over the axes whose sigma is not 0."""
    require_real(array)
    dtype, rank = _floating(array, dtype), len(array.shape)
    work = work_type(array.dtype, dtype)
    parts = tuple(
        _gaussian(array, sigma, replaced((0,) * rank, axis, 1), truncate, work, mode=mode, cval=cval)
        for axis in np.flatnonzero(np.greater(sigma, 1e-15)).tolist()
    )
    if not parts:
        raise RefusedError("sigma must be above 0 on at least one axis.")
    return [op.Magnitude(takes=array.dtype, dtype=dtype, halo=parts[0].halo, mode=mode, cval=cval, parts=parts)]


@builtin()
def uniform(
    array: ArrayInfo, size: Sizes = 3, *, mode: Mode = "reflect", cval: float = 0.0, dtype: Type | None = None
) -> Operations:
    """The mean over a box."""
    fields = _common(array, dtype, per_axis("size", size, len(array.shape)))
    weights = tuple(np.full(n, 1 / n) if n > 1 else None for n in fields["window"])
    return [op.Separable(**fields, mode=mode, cval=cval, weights=weights)]


def _ranked(array: ArrayInfo, size: Any, dtype: Any, mode: Mode, cval: float) -> dict[str, Any]:
    require_real(array)
    return {**_common(array, dtype, size), "mode": mode, "cval": cval}


@builtin()
def median(
    array: ArrayInfo, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: Type | None = None
) -> Operations:
    """The median over a box."""
    fields = _ranked(array, size, dtype, mode, cval)
    if (count := math.prod(fields["window"])) > _LARGEST_MEDIAN:
        raise RefusedError(f"its window holds {count:,} values, and the limit is {_LARGEST_MEDIAN:,}.")
    return [op.Median(**fields)]


@builtin()
def minimum(
    array: ArrayInfo, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: Type | None = None
) -> Operations:
    """The minimum over a box."""
    return [op.Extremum(**_ranked(array, size, dtype, mode, cval), largest=False)]


@builtin()
def maximum(
    array: ArrayInfo, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: Type | None = None
) -> Operations:
    """The maximum over a box."""
    return [op.Extremum(**_ranked(array, size, dtype, mode, cval), largest=True)]


def _morphology(fields: dict[str, Any], *, dilate_first: bool) -> Operations:
    erode, dilate = op.Extremum(**fields, largest=False), op.Extremum(**fields, largest=True, flipped=True)
    first, second = (dilate, erode) if dilate_first else (erode, dilate)
    return [replace(first, dtype=first.takes), second]


@builtin()
def opening(
    array: ArrayInfo, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: Type | None = None
) -> Operations:
    """Grey opening by a box: removes small bright spots."""
    return _morphology(_ranked(array, size, dtype, mode, cval), dilate_first=False)


@builtin()
def closing(
    array: ArrayInfo, size: Sizes, *, mode: Mode = "reflect", cval: float = 0.0, dtype: Type | None = None
) -> Operations:
    """Grey closing by a box: fills small dark holes."""
    return _morphology(_ranked(array, size, dtype, mode, cval), dilate_first=True)


@builtin(keeps_meaning=False)
def laplace(array: ArrayInfo, *, mode: Mode = "reflect", cval: float = 0.0, dtype: Type | None = None) -> Operations:
    """The sum of second differences over the spatial axes."""
    weights = np.zeros([3 if spatial else 1 for spatial in array.spatial])
    centre = tuple(n // 2 for n in weights.shape)
    for axis in np.flatnonzero(array.spatial).tolist():
        weights[(*centre[:axis], slice(None), *centre[axis + 1 :])] += (1, -2, 1)
    fields = _common(array, _floating(array, dtype), weights.shape)
    return [op.Correlation(**fields, mode=mode, cval=cval, weights=weights)]


@builtin(keeps_meaning=False)
def convolve(
    array: ArrayInfo, weights: NDArray[Any], *, mode: Mode = "reflect", cval: float = 0.0, dtype: Type | None = None
) -> Operations:
    """Convolution with weights that have the array's axes, or its spatial ones."""
    fields = _common(array, _floating(array, dtype), weights.shape)
    return [op.Correlation(**fields, mode=mode, cval=cval, weights=np.flip(weights), flipped=True)]


@builtin()
def diffuse(
    array: ArrayInfo, *, iterations: int, kappa: float, rate: float | None = None, dtype: Type | None = None
) -> Operations:
    """Perona-Malik diffusion: smooths differences below kappa and keeps edges. Resumes within a tile."""
    require_real(array)
    count = whole_number("iterations", iterations, least=1)
    stable = 1 / (2 * max(sum(array.spatial), 1))
    rate = stable / 2 if rate is None else rate
    if not kappa or not 0 < rate <= stable:
        raise RefusedError(f"kappa must be above 0, and rate above 0 and at most {stable:.4g}, to be stable.")
    fields = _common(array, dtype)
    fields["halo"] = tuple(count * spatial for spatial in array.spatial)
    return [op.Diffusion(**fields, iterations=count, kappa=kappa, rate=rate)]
