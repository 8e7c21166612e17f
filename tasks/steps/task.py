"""Users' functions and classes as steps."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError, WrongResultError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape
from tilewright.core.redaction import HIDDEN, has_redacted_part, is_secret_name
from tilewright.core.validation import Real, per_axis, whole_numbers
from tilewright.storage.arrays.documents import Document
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import Array, DType, array_module, on_gpu
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.context import Context, without_nodata
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.operation import Kernel, Operation
from tilewright.tasks.steps.checks import check_edge, halo_per_axis, numeric_dtype
from tilewright.tasks.steps.decoding import View
from tilewright.tasks.steps.reshaping import declared_regrid
from tilewright.tasks.steps.step import ResolvedStep, StepInput, StepType
from tilewright.tasks.steps.task_marking import Gaps, Marking
from tilewright.tasks.steps.task_values import task_values
from tilewright.tasks.usercode.identity import format_1
from tilewright.tasks.usercode.identity.fingerprint import describe_code, describe_value
from tilewright.tasks.usercode.inspection.context_use import may_read_context_shape, reads_context_nodata
from tilewright.tasks.usercode.packed_task import PackedTask
from tilewright.tasks.usercode.parameters import Secret, map_instances, parameters_of
from tilewright.tasks.usercode.shipped_files import ShippedPath
from tilewright.tasks.usercode.user_code import register_task_package

_UNDECLARED: Any = object()  # The default of `halo` and `nodata`, for which None has a meaning.
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_KINDS: dict[str, type["Task"]] = {}  # The subclasses of Task, by the argument of `@task` that asks for each.


def task(
    function: None = None,
    /,
    *,
    halo: Any = _UNDECLARED,
    dtype: Any = None,
    table: bool = False,
    mode: Any = None,
    cval: Any = 0,
    scale: Any = 1,
    drop_axes: Any = (),
    add_axes: Any = None,
    nodata: Any = _UNDECLARED,
    fills: Any = None,
    labels: Any = None,
    tolerance: Any = 0,
    instances: bool = False,
    min_size: Any = None,
    version: str | int | None = None,
) -> Callable[[Callable[..., Any]], "Task"]:
    """Makes a function of a tile, or a class whose instances are such functions, into a step.

    halo: how many pixels around a result affect it, for all axes, each, or by name. None says that the tiling matters.
    dtype: of the result; by default the input's.
    table: it returns a dict of columns. Those named as the axes are positions in the tile. The output is a file.
    mode, cval: pad the tile at the array's edge, as SciPy would. By default it stops there.
    scale: the result's pixels for each of the tile's, such as 2 or 0.5, for all spatial axes or for each axis.
    drop_axes: those of the tile, by number or name, that the result lacks. The tile holds them whole.
    add_axes: the length of each new axis, by its place in the result: {0: 3}, or with a name {0: ("band", 3)}.
    nodata: the value that marks the result's missing pixels, or None for no such value.
    fills: whether it gives missing pixels values. If not, those that it is given as a number are put back.
    labels: whether the result holds labels. By default it does if the input does, and has the same type.
    tolerance: how far tilings may differ before the halo counts as too small, as a fraction of the result's range.
    instances: it returns labels numbered any way, which are joined across tiles and numbered 1 to N.
    min_size: with `instances`, objects of fewer pixels are removed.
    version: identifies the code, in place of its text.

    All but `instances`, `table` and `version` may also be functions of the task's parameters.

    A worker calls a task from one thread, with its own stream as CuPy's current one, and a C-contiguous tile. On the
    command line each parameter is parsed by its annotation, so `dict[str, float]` takes y:2,x:3. A further input is
    decoded by its own metadata, not by --nodata, and has a length of 1 along the axes that it lacks.

    With `instances`, `dtype` is the output's type, by default uint32, and one number as the halo is for the axes of
    space. Such a task cannot declare `mode`, `add_axes`, `nodata` or `tolerance`. A `table` task may declare only
    `halo`, `mode`, `cval`, `drop_axes` and `version`. Each axis needs a column of positions, unless tiles hold it whole
    or the halo is None. A pixel's centre is at a whole number.

    With `scale`, `drop_axes` or `add_axes`, the halo counts the input's pixels. Return the result for the whole tile,
    halo included. A scale is a ratio of whole numbers up to 1,024, and lengths round up. A tile begins on the edge of a
    pixel of the result, and can stop within one only at the array's end, unless `mode` pads it. One axis must stay, and
    a new axis is named c, for channels, by default. With halo=None, tiles are counted from the array's origin.

    A task that reads `context.nodata` must declare `fills`. With fills=True, a missing pixel that still holds the
    no-data value stays missing. To mark more pixels as missing, declare both `nodata` and fills=True, and write that
    value for all that is missing. On a CPU it may instead return a masked array, if the result has a no-data value.
    `cval` is in the values that the task is given. If those have NaN for missing, the stored no-data value pads with
    NaN.

    Give `version` if the code uses eval, exec, globals() or a computed import, or a global that differs from run to
    run, such as a path made from __file__. Code with no source, as with python -c, needs it to resume under another
    version of Python. Locks and open files cannot travel to the workers, so make them in a class's __init__.
    """
    if function is not None or halo is _UNDECLARED:
        raise RefusedError(
            "A task must state its halo: @tw.task(halo=0) if each result depends on one pixel, "
            "halo=N if on pixels up to N away, or halo=None if on the whole tile."
        )
    if version is None:
        register_task_package(sys._getframe(1).f_globals.get("__name__", "__main__"))
    declared = {
        "halo": halo,
        "dtype": dtype,
        "mode": mode,
        "cval": cval,
        "scale": scale,
        "drop_axes": drop_axes,
        "add_axes": add_axes,
        "fills": fills,
        "labels": labels,
        "tolerance": tolerance,
    }
    if nodata is not _UNDECLARED:
        declared["nodata"] = nodata
    kinds = {"table": table, "instances": instances}
    for name, value in kinds.items():
        if not isinstance(value, bool):
            raise RefusedError(f"{name} is True or False, not {value!r}.")
    if instances and table:
        raise RefusedError("A task returns either instances or a table. To tabulate objects, use `measure` on them.")
    if min_size is not None:
        if not instances:
            raise RefusedError("min_size is for the objects of a task with instances=True. Declare that too.")
        declared["min_size"] = min_size
    kind = next((_KINDS[name] for name, is_asked in kinds.items() if is_asked), Task)
    declared = kind.completed(declared)
    return lambda target: kind(target, declared, version)


class Task(StepType):
    """A user's function or class as a step type. `@task` makes one.

    Called with parameters alone, it gives a step. Called with an array, it is the plain function.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, target: Callable[..., Any], declared: dict[str, Any], version: str | int | None) -> None:
        functools.update_wrapper(self, target, updated=())
        self.name = getattr(target, "__name__", type(target).__name__)
        self.summary = (inspect.getdoc(target) or "").partition("\n")[0]
        self._declared = declared  # The arguments of `@task`, each a value or a function of the parameters.
        self._version = version

    def __init_subclass__(cls, kind: str) -> None:
        _KINDS[kind] = cls

    @classmethod
    def completed(cls, declared: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `@task`, with those that this kind of task implies. Refuses any that do not suit it."""
        return declared

    @property
    def _call_parameters(self) -> dict[str, inspect.Parameter]:
        """The parameters that are passed with each tile, after the tile itself."""
        target = self.__wrapped__
        if not isinstance(target, type):
            parameters = list(parameters_of(target).values())
        elif any("__call__" in vars(base) for base in target.__mro__):
            parameters = list(parameters_of(target.__call__).values())[1:]  # Without `self`.
        else:
            parameters = []
        if not parameters or parameters[0].kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
            if isinstance(target, type):
                raise RefusedError(f"The task {self.name} needs a __call__ method that takes the tile.")
            raise RefusedError(f"The task {self.name} needs the tile as its first parameter.")
        return {parameter.name: parameter for parameter in parameters[1:]}

    @property
    def _step_parameters(self) -> dict[str, inspect.Parameter]:
        """The parameters that a step's values go to: those of a class's constructor, or a function's after the tile."""
        return parameters_of(self.__wrapped__) if isinstance(self.__wrapped__, type) else self._call_parameters

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:  # type: ignore[override]
        """The parameters that a user may set by name."""
        return {
            name: parameter
            for name, parameter in self._step_parameters.items()
            if name != "context" and parameter.kind not in _VARIADIC
        }

    @property
    def takes_any_keyword(self) -> bool:  # type: ignore[override]
        """Whether the task takes **parameters."""
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._step_parameters.values())

    def __call__(self, *args: Any, **values: Any) -> Any:
        if not args:
            return self.step(values)
        if isinstance(self.__wrapped__, type) or not (on_gpu(args[0]) or isinstance(args[0], np.ndarray)):
            raise RefusedError(f"Give the parameters of {self.name} by name: {', '.join(self.parameters)}.")
        return self.__wrapped__(*args, **values)

    def resolve(self, values: dict[str, Any], step_input: StepInput) -> ResolvedStep:
        array = step_input.array
        call_parameters = self._call_parameters
        inputs = tuple(name for name in call_parameters if name in step_input.inputs and name not in values)
        for name, parameter in call_parameters.items():
            is_supplied = name in inputs or name == "context" or (name in values and name in self.parameters)
            if not is_supplied and parameter.default is parameter.empty and parameter.kind not in _VARIADIC:
                raise RefusedError(f"needs {name}. Add {name}=..., or --input {name}=PATH if it is an array.")
        values = self.with_defaults(values, optional=inputs)
        _refuse_redacted_values(values)

        declared = {name: _evaluate_declaration(name, value, values) for name, value in self._declared.items()}
        halo, mode, tolerance = (declared[name] for name in ("halo", "mode", "tolerance"))
        dtype = array.dtype if declared["dtype"] is None else numeric_dtype(declared["dtype"])
        regrid = declared_regrid(array, declared["scale"], declared["drop_axes"], declared["add_axes"])
        if halo is None and step_input.tile is None:
            raise RefusedError("it has halo=None, so its result depends on the tiling. Choose one with --tile.")
        changed_grid = regrid if regrid.changes else None
        meaning = task_values(step_input, inputs, declared, dtype, changed_grid, self._reads_nodata)
        if mode is not None:
            for padded in (meaning.tile, *meaning.inputs.values()):
                check_edge(mode, meaning.cval, padded.array.dtype)
        if not (isinstance(tolerance, Real) and 0 <= tolerance <= 1):
            raise RefusedError(f"tolerance is a fraction of the result's range, from 0 to 1, not {tolerance!r}.")

        shipped = map_instances(values, Path, ShippedPath.read)
        # The task never opens a default Path itself: it gets a copy of that file, or is given another.
        defaults = (parameter.default for parameter in self.parameters.values())
        default_paths = [str(default) for default in defaults if isinstance(default, Path)]
        operation = UserOperation(
            input_dtype=array.dtype,
            dtype=dtype,
            halo=whole_numbers("halo", halo_per_axis(0 if halo is None else halo, array), least=0),
            mode=mode,
            cval=meaning.cval,
            inputs=inputs,
            tile=per_axis("--tile", step_input.tile, len(regrid.axes)) if halo is None else None,
            nodata=meaning.tile.array.nodata,
            regrid=changed_grid,
            name=self.name,
            packed_task=PackedTask(self.__wrapped__, shipped, unused_paths=default_paths),
            input_views=meaning.inputs,
            marking=meaning.marking,
            nodata_refusal=meaning.nodata_refusal,
            tolerance=float(tolerance),
            wants_context="context" in call_parameters,
            shape_dependent_axes=tuple(range(len(array.shape))) if self._reads_shape() else (),
            hints=tuple(
                f"{name} is given as a path. For tiles of that array, write --input {name}=PATH."
                for name, value in values.items()
                if name in call_parameters and isinstance(value, str) and value.rstrip("/").endswith(".zarr")
            ),
        )
        identity = self._identity(operation, shipped, array) | meaning.identity
        step = ResolvedStep(meaning.result, (*meaning.tile.operations, operation), identity)
        return self._finished(step, declared, step_input)

    def _finished(self, step: ResolvedStep, declared: Mapping[str, Any], step_input: StepInput) -> ResolvedStep:
        """The step with all that this kind of task adds to a function of a tile."""
        return step

    def _reads_nodata(self) -> bool:
        return "context" in self._call_parameters and reads_context_nodata(self.__wrapped__)

    def _reads_shape(self) -> bool:
        return "context" in self._call_parameters and may_read_context_shape(self.__wrapped__)

    def _identity(self, operation: "UserOperation", values: dict[str, Any], array: ArrayDescription) -> Document:
        """All that decides the step's results, as the job's record stores it."""
        identity = {
            "code": describe_code(self.__wrapped__) if self._version is None else None,
            "version": describe_value(self._version),
            "parameters": {name: _describe_parameter(value) for name, value in values.items()},
            **{name: describe_value(getattr(operation, name)) for name in ("halo", "mode", "cval", "inputs", "tile")},
            "dtype": operation.dtype.name,
            "context": describe_value((array.axes, array.nodata)) if operation.wants_context else None,
        }
        if operation.regrid is not None:
            identity["axes"] = operation.regrid.describe()
        return identity


def _refuse_redacted_values(values: dict[str, Any]) -> None:
    """Refuses a value that holds the placeholder for a secret, as one copied from a stored command does."""
    for name, value in values.items():
        is_secret = isinstance(value, Secret) or is_secret_name(name)
        if isinstance(value, str) and ((is_secret and value == HIDDEN) or has_redacted_part(value)):
            raise RefusedError(f"the {HIDDEN} given for {name} stands for a secret that was not kept. Put it back.")


def _describe_parameter(value: Any) -> Any:
    """A parameter's identity, which includes the content of each file that is shipped with it."""
    # A secret is no part of the identity, except in format 1.
    value = map_instances(value, Secret, str if format_1.is_active() else lambda _: HIDDEN)
    if type(value) in (tuple, list):
        return [_describe_parameter(item) for item in value]
    if isinstance(value, ShippedPath):
        return value.describe()
    if content := format_1.named_file_digest(value):
        return {"name": value, "content": content}
    return describe_value(map_instances(value, ShippedPath, ShippedPath.describe))


def _evaluate_declaration(name: str, declared: Any, values: dict[str, Any]) -> Any:
    """The value of an argument of `@task`. A function is called with those of the step's values that it takes."""
    if not callable(declared) or isinstance(declared, type):
        return declared
    wanted = inspect.signature(declared).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
    try:
        return declared(**{key: value for key, value in values.items() if takes_all or key in wanted})
    except Exception as error:
        raise RefusedError(f"its {name} function raised {type(error).__name__}: {error}.") from None


@dataclass(frozen=True, kw_only=True, eq=False)
class UserOperation(Operation):
    """The operation that calls a user's task on each tile, and checks what it returns."""

    name: str
    packed_task: PackedTask
    wants_context: bool  # The task has a `context` parameter.
    input_views: Mapping[str, View] = field(default_factory=dict)  # How it is given each further input.
    marking: Marking = field(default_factory=Marking)
    nodata_refusal: str | None = None  # The error that a read of `context.nodata` raises, if any.
    tolerance: float = 0.0  # How far tilings may differ in the halo check, as a fraction of the result's range.
    hints: tuple[str, ...] = ()  # Notes that are added to the task's errors.
    trims_halo: bool = False

    def decode_input(self, name: str, values: Array) -> Array:
        return self.input_views[name].apply(values)

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        """The decoded inputs, the masks of the gaps, and the marked result, beside a temporary copy of the tile."""
        decoded = sum(2 * view.array.dtype.itemsize for view in self.input_views.values() if view.operations)
        per_mask = 10 if self.regrid else 2
        masks = per_mask * len(self.marking.watched)
        if not (decoded or masks):
            return 0
        return input_size * (self.input_dtype.itemsize + decoded + masks) + result_size * (self.dtype.itemsize + 3)

    def start(self, device: Device) -> Kernel:
        function = self.packed_task.load(device.opened_tasks)

        def kernel(tile: Array, inputs: Mapping[str, Array], context: Context) -> Array:
            xp = array_module(tile)
            shape = tile.shape
            # A RawKernel sees memory, not strides.
            keywords = {name: xp.ascontiguousarray(array) for name, array in inputs.items()}
            gaps = self.marking.gaps({SOURCE: tile, **inputs}, context)
            if self.wants_context:
                keywords["context"] = without_nodata(context, self.nodata_refusal) if self.nodata_refusal else context
            try:
                result = function(xp.ascontiguousarray(tile), **keywords)
            except Exception as error:
                for hint in self.hints:
                    error.add_note(hint)
                raise
            context._run.raise_if_cut_short()
            return self._accepted(result, xp, shape, gaps, context)

        return kernel

    def _accepted(self, result: Any, xp: Any, shape: Shape, gaps: list[Gaps], context: Context) -> Any:
        """What the task returned for a tile of `shape`, checked, and with its missing pixels marked."""
        mask = None
        if isinstance(result, np.ma.MaskedArray) and self.marking.nodata is not None:
            result, mask = result.data, xp.asarray(np.ma.getmaskarray(result))
        return self.marking.marked(self.name, self._checked_result(result, xp, shape), mask, gaps, context)

    def _checked_result(self, result: Any, xp: Any, shape: Shape) -> Array:
        """What the task returned for a tile of `shape`, as an array of `xp`. Raises unless it is as declared."""
        if not (on_gpu(result) or hasattr(result, "__array__")):
            raise WrongResultError(f"{self.name} returned {type(result).__name__}, not an array.")
        if isinstance(result, np.ma.MaskedArray):
            raise WrongResultError(
                f"{self.name} returned a masked array, whose mask would be lost. "
                "Declare @tw.task(nodata=...), or return its .filled()."
            )
        result = result.get() if xp is np and on_gpu(result) else xp.asarray(result)
        expected = self.regrid.shape(shape) if self.regrid else shape
        if result.shape != expected:
            remedy = (
                f"Its scale and axes ask for {format_shape(expected)}."
                if self.regrid
                else "Return the same extent, as the halo is trimmed for you, or declare scale, drop_axes or add_axes."
            )
            returned = format_shape(result.shape) or "a scalar"
            raise WrongResultError(
                f"{self.name} was given a tile of {format_shape(shape)} and returned {returned}. {remedy}"
            )
        self._require_dtype(result.dtype)
        return result

    def _require_dtype(self, returned: DType) -> None:
        if returned != self.dtype:
            raise WrongResultError(
                f"{self.name} returned {returned}, but its dtype is {self.dtype}. "
                f'Declare @tw.task(dtype="{returned}"), or convert the result.'
            )
