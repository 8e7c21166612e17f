"""What the built-in filters share: the checks of their parameters, their identity, and their handling of no-data."""

import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.validation import Real, whole_numbers
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.nodata import can_represent, spare_integer
from tilewright.tasks.compute.arrays import DType, work_dtype_for
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.filters import masking
from tilewright.tasks.filters import operations as op
from tilewright.tasks.filters.windows import Weights
from tilewright.tasks.steps.builtin import BUILTINS, Builtin
from tilewright.tasks.steps.checks import check_edge, numeric_dtype, per_spatial_axis
from tilewright.tasks.steps.step import ResolvedStep, StepInput
from tilewright.tasks.usercode.identity.fingerprint import describe_value

P = ParamSpec("P")
Operations = list[Operation]

_PER_AXIS_PARAMETERS = {"sigma", "size", "weights"}  # Each shows, once normalised, which axes a filter acts on.
_MAX_EXACT_INTEGER = 2**53  # A float holds every integer up to this.


class FilterStep(Builtin[P]):
    """A built-in step whose function only lists operations. It is given the array and checked parameters."""

    def __init__(
        self, build: Callable[Concatenate[Any, P], Any], version: int, *, keeps_units: bool, keeps_values: bool
    ) -> None:
        super().__init__(build, version)
        self._keeps_units = keeps_units
        self._keeps_values = keeps_values

    def resolve(self, values: dict[str, Any], step_input: StepInput) -> ResolvedStep:
        array = step_input.array
        values = {name: _normalised(name, value, array) for name, value in self.with_defaults(values).items()}
        if "mode" in values:
            check_edge(values["mode"], values["cval"], array.dtype)
        is_derivative = any(values.get("order", ()))
        if is_derivative and values["dtype"] is None and array.dtype.kind in "biu" and not step_input.format_1:
            values["dtype"] = work_dtype_for(array.dtype)  # Slopes have a sign and a fraction.
        operations: Operations = self._build(array, **values)
        first, last = operations[0], operations[-1]
        dtype = last.dtype
        if array.dtype.kind == "c" and dtype.kind != "c":
            raise RefusedError(f"{array.dtype} values do not fit {dtype}. Use a task to take their real part.")

        described = {name: describe_value(value) for name, value in values.items()} | {"dtype": dtype.name}
        if any(first.halo) and _PER_AXIS_PARAMETERS.isdisjoint(values):
            described["spatial axes"] = list(array.spatial)
        identity = {"version": self._version, "parameters": described}

        # Unpacked values have the width that xarray chooses, which is more than they need.
        holds_values = np.can_cast(array.dtype, dtype) or (_is_unpacked(step_input) and dtype.kind == "f")
        keeps_units = self._keeps_units and bool(holds_values) and not is_derivative
        picks_values = isinstance(first, op.Cast | op.Median | op.Extremum)  # It makes no new ones, so labels stay.
        binary = isinstance(last, op.Threshold)
        nodata = array.nodata
        # A cast that loses nothing carries the no-data value along as it does any other.
        is_lossless_cast = keeps_units and isinstance(first, op.Cast)
        if array.nodata is not None and not is_lossless_cast:
            nodata = None if binary else result_nodata(step_input, dtype, keeps_units=keeps_units)
            operations = [masking.masked(operation, array.nodata, array.nodata) for operation in operations[:-1]]
            operations.append(masking.masked(last, array.nodata, nodata))
            identity["nodata"] = describe_value(array.nodata)
        result = array.derived(
            dtype,
            nodata=nodata,
            categorical=array.categorical and dtype.kind in "iu" and picks_values,
            binary=binary,
            keeps_units=keeps_units,
            keeps_values=self._keeps_values,
            picks_values=picks_values,
        )
        return ResolvedStep(result, tuple(operations), identity)


def filter_step(
    *, version: int = 1, keeps_units: bool = True, keeps_values: bool = False
) -> Callable[[Callable[Concatenate[ArrayDescription, P], Operations]], Builtin[P]]:
    """Registers a function of an array and parameters as a filter.

    Raise `version` when the step's results change, so that a half-done output is not continued.
    `keeps_units` says that the result is in the input's units, and `keeps_values` that it has the input's very values.
    Both hold only as long as the result's dtype can hold the input's values.
    """

    def register(build: Callable[Concatenate[ArrayDescription, P], Operations]) -> Builtin[P]:
        step_type = FilterStep[P](build, version, keeps_units=keeps_units, keeps_values=keeps_values)
        BUILTINS[build.__name__] = step_type
        return step_type

    return register


def _is_unpacked(step_input: StepInput) -> bool:
    return bool(step_input.stored and step_input.stored.packing) and not step_input.array.source_packing


def result_nodata(step_input: StepInput, dtype: DType, *, keeps_units: bool) -> float | None:
    """The no-data value of a result of `dtype`, whose input has one. With None, missing becomes 0."""
    if dtype.kind == "f" and not keeps_units:
        return math.nan
    array = step_input.array
    if array.nodata is not None and can_represent(dtype, array.nodata):
        return array.nodata
    must_stay_missing = array.is_variable or _is_unpacked(step_input)
    return spare_integer(dtype) if must_stay_missing and dtype.kind in "iu" else None


def _normalised(name: str, value: Any, array: ArrayDescription) -> Any:
    """A parameter's value, checked, in the one form that goes into the job's identity."""
    if name == "sigma":
        return tuple(_finite_number(name, item, least=0) for item in per_spatial_axis(name, value, array, neutral=0))
    if name == "size":
        return whole_numbers(name, per_spatial_axis(name, value, array, neutral=1), least=1)
    if name == "order":
        return whole_numbers(name, per_spatial_axis(name, value, array, neutral=0), least=0)
    if name == "dtype":
        return None if value is None else numeric_dtype(value)
    if name in ("truncate", "kappa", "rate") and value is not None:
        return _finite_number(name, value, least=0)
    if name in ("scale", "offset"):
        return _finite_number(name, value)
    if name.endswith("_range") and value is not None:
        if np.shape(value) != (2,):
            raise RefusedError(f"{name} needs two numbers, such as {name}=0,255.")
        return tuple(_finite_number(name, item) for item in value)
    if name == "weights":
        return _checked_weights(value, array)
    if name in ("level", "cval") and isinstance(value, int | np.integer) and abs(int(value)) <= _MAX_EXACT_INTEGER:
        return float(value)
    return value


def _finite_number(name: str, value: Any, least: float = -math.inf) -> float:
    """A parameter's value as a float. Refuses all but a finite number of `least` or more."""
    if not isinstance(value, Real) or not math.isfinite(value) or value < least:
        bound = f", {least} or more" if math.isfinite(least) else ""
        raise RefusedError(f"{name} must be a finite number{bound}, but is {value!r}.")
    return float(value)


def _checked_weights(value: Any, array: ArrayDescription) -> Weights:
    """Convolution weights as float64, with all the array's axes. They may be given with only the spatial ones."""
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
