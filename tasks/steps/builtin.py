"""Makes a built-in step of a function, and keeps the list of them.

The annotations of the function's parameters say how the command line parses them. A window filter can use
`@filter_step` instead, which checks SciPy's usual parameters and handles no-data.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Concatenate, Generic, ParamSpec

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.named_axes import AxisName
from tilewright.storage.arrays.metadata import AxisNames
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import DType
from tilewright.tasks.steps.docstrings import summary_of
from tilewright.tasks.steps.step import ResolvedStep, Step, StepInput, StepType
from tilewright.tasks.usercode.identity.fingerprint import describe_value
from tilewright.tasks.usercode.parameters import parameters_of

P = ParamSpec("P")

# Annotations of parameters, by which command-line words are parsed.
Numbers = float | tuple[float, ...] | Mapping[AxisName, float]
Sizes = int | tuple[int, ...] | Mapping[AxisName, int]
AxisList = int | tuple[int | str, ...] | str  # One axis or several, by name or position.
DTypeLike = DType | type | str

ForVariable = Callable[[dict[str, Any], ArrayDescription, AxisNames], dict[str, Any]]  # As `StepType.for_variable`.

BUILTINS: dict[str, StepType] = {}  # By name. `tilewright.ops` imports every module that adds to it.


class Builtin(StepType, Generic[P]):
    """A built-in step. It has the name, the docstring and the parameters, after the first, of its function."""

    is_builtin = True  # For fingerprints, which must not depend on a built-in step's insides.

    def __init__(
        self, build: Callable[Concatenate[Any, P], Any], version: int, for_variable: ForVariable | None = None
    ) -> None:
        self._build: Callable[..., Any] = build
        self._version = version
        self._for_variable = for_variable
        self.name = build.__name__
        self.__doc__ = build.__doc__
        self.summary = summary_of(build.__doc__)
        self.parameters = {
            name: parameter.replace(annotation=np.dtype) if name == "dtype" else parameter
            for name, parameter in list(parameters_of(build).items())[1:]
        }
        self.__signature__ = inspect.Signature(list(self.parameters.values()))  # For `help`.

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Step:
        """Makes a step with these parameters."""
        positional = self.__signature__.bind_partial(*args).arguments
        if repeated := positional.keys() & kwargs.keys():
            name = next(iter(repeated))
            raise RefusedError(f"{self.name} is given {name} twice. It takes only parameters: tw.run takes the array.")
        return self.step({**positional, **kwargs})

    def resolve(self, values: dict[str, Any], step_input: StepInput) -> ResolvedStep:
        resolved: ResolvedStep = self._build(step_input, **self.with_defaults(values))
        common_identity = {"version": self._version, "nodata": describe_value(step_input.array.nodata)}
        return replace(resolved, identity=resolved.identity | common_identity)

    def for_variable(self, values: dict[str, Any], given_for: ArrayDescription, axes: AxisNames) -> dict[str, Any]:
        return self._for_variable(values, given_for, axes) if self._for_variable else values


def builtin_step(
    *,
    version: int = 1,
    reads_lengths: bool = False,
    reads_details: bool = False,
    for_variable: ForVariable | None = None,
) -> Callable[[Callable[Concatenate[StepInput, P], ResolvedStep]], Builtin[P]]:
    """Registers a function of a `StepInput` and parameters as a step.

    Its docstring is the step's help, and says what each parameter means: see `docstrings`.
    The function checks its parameters, and handles missing data itself.
    Raise `version` when the step's results change, so that a half-done output is not continued.
    Set `reads_lengths` if the function looks at the array's shape, and `reads_details` if at its channels' names or its
    pixels' sizes. Give `for_variable` if a parameter lists axes, which the variables of a dataset may not share.
    """

    def register(build: Callable[Concatenate[StepInput, P], ResolvedStep]) -> Builtin[P]:
        step_type = Builtin[P](build, version, for_variable)
        step_type.reads_lengths, step_type.reads_details = reads_lengths, reads_details
        BUILTINS[build.__name__] = step_type
        return step_type

    return register
