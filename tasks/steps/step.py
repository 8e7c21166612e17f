"""A step: a built-in or a user's task, together with its parameters."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from tilewright.core.errors import RefusedError, suggest
from tilewright.core.grid import Shape
from tilewright.core.redaction import redact, redact_word
from tilewright.core.values import Real, per_axis
from tilewright.storage.arrays.metadata import Document
from tilewright.storage.conventions.description import ArrayInfo
from tilewright.tasks.compute.arrays import DType, limits
from tilewright.tasks.compute.operation import Mode, Operation
from tilewright.tasks.usercode import parameters


@dataclass(frozen=True)
class Setting:
    """What a step is resolved against."""

    array: ArrayInfo
    inputs: Mapping[str, DType]
    tile: Shape | int | None  # One number stands for every axis.
    shared: dict[Any, Any] = field(default_factory=dict, repr=False)  # For what is slow to make, by all a run's arrays.


@dataclass(frozen=True)
class Resolved:
    operations: tuple[Operation, ...]
    identity: Document  # For the job record.
    keeps_meaning: bool  # The source's attributes, such as its units, still hold.
    nodata: float | None = None  # Of the result.
    categorical: bool = False  # Its values are labels.


class StepType:
    """Calling one with parameters makes a step."""

    name: str
    summary: str
    parameters: Mapping[str, inspect.Parameter]
    open_ended: bool = False  # It takes **parameters.
    reads_lengths: bool = False  # How it resolves depends on the array's shape, and not just on its axes.

    def resolve(self, values: dict[str, Any], setting: Setting) -> Resolved:
        raise NotImplementedError

    def step(self, values: Mapping[str, Any]) -> "Step":
        coerced = {name: parameters.coerce(value, self._annotation(name)) for name, value in values.items()}
        parameters.conceal_secrets(coerced)
        return Step(self, coerced)

    def parse(self, words: Mapping[str, str]) -> "Step":
        values = {}
        for name, text in words.items():
            annotation = self._annotation(name)
            try:
                values[name] = parameters.parse(text, annotation)
            except (ValueError, OSError, EOFError) as error:
                raise RefusedError(f"{self.name}: cannot use {redact_word(f'{name}={text}')}: {error}.") from None
        return self.step(values)

    def _annotation(self, name: str) -> Any:
        if name in self.parameters:
            return self.parameters[name].annotation
        if self.open_ended:
            return Any
        raise RefusedError(f"{self.name} has no parameter '{name}'. {suggest(name, self.parameters)}")

    def completed(self, values: Mapping[str, Any], *, besides: tuple[str, ...] = ()) -> dict[str, Any]:
        """The values with defaults filled in."""
        result = dict(values)
        for name, parameter in self.parameters.items():
            if name not in values and name not in besides:
                if parameter.default is parameter.empty:
                    raise RefusedError(f"needs a value for {name}. Add {name}=...")
                result[name] = parameters.coerce(parameter.default, parameter.annotation)
        return result

    def __repr__(self) -> str:
        return f"<step type {self.name}>"


@dataclass(frozen=True, eq=False)
class Step:
    type: StepType
    values: dict[str, Any]

    def resolve(self, setting: Setting) -> Resolved:
        try:
            return self.type.resolve(dict(self.values), setting)
        except (ValueError, OverflowError) as error:  # RefusedError is a ValueError, and so are NumPy's complaints.
            raise RefusedError(f"{self.type.name}: {redact(str(error))}") from None

    def __repr__(self) -> str:
        return redact(f"{self.type.name}({', '.join(f'{name}={value!r}' for name, value in self.values.items())})")


def as_step(given: Step | StepType) -> Step:
    if isinstance(given, StepType):
        return given.step({})
    if not isinstance(given, Step):
        raise RefusedError(
            f"{getattr(given, '__name__', None) or type(given).__name__} is not a step. Pass one from tw.ops, "
            "such as tw.ops.gaussian(sigma=2), or decorate your function with @tw.task(halo=...)."
        )
    return given


def numeric_dtype(value: Any) -> DType:
    try:
        dtype: DType = np.dtype(value).newbyteorder("=")
    except (TypeError, SyntaxError):
        raise RefusedError(f"{value!r} is not a dtype. Use a name such as uint16 or float32.") from None
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise RefusedError(f"dtype {dtype} cannot be stored. Use a name such as uint16 or float32.")
    return dtype


def per_spatial_axis(name: str, value: Any, array: ArrayInfo, neutral: int) -> tuple[Any, ...]:
    """A value for each axis. A scalar leaves time and channel axes alone: they get `neutral`."""
    if np.ndim(value):
        return per_axis(name, value, len(array.axes))
    return tuple(value if spatial else neutral for spatial in array.spatial)


def axis_number(name: str, given: Any, array: ArrayInfo) -> int:
    """An axis by its name, or by its place from the front or the back."""
    rank = len(array.axes)
    if isinstance(given, str) and given in array.axes:
        return array.axes.index(given)
    if isinstance(given, int | np.integer) and -rank <= given < rank:
        return int(given) % rank
    known = ", ".join(axis or str(number) for number, axis in enumerate(array.axes))
    raise RefusedError(f"{name} is {given!r}, but the array's axes are {known}.")


def require_real(array: ArrayInfo) -> None:
    if array.dtype.kind == "c":
        raise RefusedError(f"it needs real values, but gets {array.dtype}. Use a task to take their magnitude.")


def check_edge(mode: Any, cval: Any, dtype: DType) -> None:
    """Refuses an edge rule that cannot pad an array of `dtype`."""
    if mode not in get_args(Mode):
        raise RefusedError(f"there is no mode {mode!r}. {suggest(str(mode), get_args(Mode))}")
    if not isinstance(cval, Real):
        raise RefusedError(f"cval must be a number, but is {cval!r}.")
    if mode == "constant" and dtype.kind in "biu":
        low, high = limits(dtype)
        if not low <= cval <= high or cval % 1:
            raise RefusedError(
                f"cval={'NaN' if np.isnan(cval) else cval} is not a value of {dtype}, the type being padded. "
                "Choose another cval, or put `cast dtype=float32` before this step."
            )
