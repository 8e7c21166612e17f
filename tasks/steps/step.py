"""The step contract.

A step is a step type with its parameters. Resolved against the array that it is given, it describes its result, and
supplies the operations and stages that compute it. The planner knows steps only through this module.

A step is given physical values, and its result is packed again if it keeps their units: see `decoding`. The output's
metadata follows from the description of the result. A step that needs the whole array also returns a function that
makes its stages, as `analysis.label.step` does. With `may_be_followed`, later steps read its result from the
checkpoint.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.core.errors import MissingAxisError, RefusedError, suggest_name
from tilewright.core.grid import Shape
from tilewright.core.redaction import redact, redact_word
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.metadata import AxisNames
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.steps import decoding
from tilewright.tasks.usercode import parameters


@dataclass(frozen=True)
class StepInput:
    """What a step is resolved against: its input array, and the options of the run that affect it."""

    array: ArrayDescription  # The step's input. A step type is given it decoded: see `decoding.py`.
    inputs: Mapping[str, ArrayDescription]  # The further arrays of --input, by name, as they are stored.
    tile: Shape | int | None  # --tile. One number stands for every axis.
    # A cache that all of a run's arrays share, for what is slow to make.
    shared: dict[Any, Any] = field(default_factory=dict, repr=False)
    is_partial: bool = False  # --region or --mask leaves part of the result out.
    stored: ArrayDescription | None = None  # The input as it is stored, if `array` describes it decoded.
    format_1: bool = False  # The job was begun with checkpoint format 1, so the step must compute what it did then.


@dataclass(frozen=True)
class JobChain:
    """A job's chain of operations with its sources and output. The last step makes the job's stages from it."""

    names: Sequence[str]  # The names of the job's steps, up to the one that makes the stages.
    sources: Mapping[str, Source]
    chain: Chain  # The operations of all the steps.
    output: Store
    target: Target  # The output array, which the last stage must fill.
    selection: Selection | None  # From --region and --mask.


def single_stage(job: JobChain) -> list[Stage]:
    """One stage that applies the whole chain tile by tile."""
    return [Stage(" ".join(job.names), job.sources, job.chain, job.target, job.selection)]


@dataclass(frozen=True)
class ResolvedStep:
    """A step as it applies to one array."""

    result: ArrayDescription  # The array that the step yields.
    operations: tuple[Operation, ...]  # They are chained with those of the steps around it, tile by tile.
    identity: Document  # All that decides the result's values. Another identity makes another job.
    # A step that needs the whole array supplies stages of its own, and must then be the last, unless it says otherwise.
    stages: Callable[[JobChain], list[Stage]] = single_stage
    repacks: bool = True  # A result in the units of a packed input is packed as that was.
    may_be_followed: bool = False  # Its own stages can store its result for later steps. That must be a mask or labels.

    @property
    def ends_chain(self) -> bool:
        """Whether it needs the whole array, so that no later step is computed in the same pass."""
        return self.stages is not single_stage


class StepType:
    """A kind of step, such as `gaussian` or a user's task. Calling it with parameters makes a step."""

    name: str
    summary: str  # What it does, for the list of steps.
    parameters: Mapping[str, inspect.Parameter]  # The parameters that a user may set.
    takes_any_keyword: bool = False  # It takes **parameters.
    reads_lengths: bool = False  # How it resolves depends on the array's shape, and not just on its axes.
    reads_details: bool = False  # It needs the names of the array's channels, or the sizes of its pixels.
    makes_table: bool = False  # Its result is a table, and not an array.

    def resolve(self, values: dict[str, Any], step_input: StepInput) -> ResolvedStep:
        """Applies the step with these parameters to an array. Raises ValueError if they do not suit it."""
        raise NotImplementedError

    def for_variable(self, values: dict[str, Any], given_for: ArrayDescription, axes: AxisNames) -> dict[str, Any]:
        """Parameters that were given for one variable of a dataset, as another with these axes takes them."""
        return values

    def step(self, values: Mapping[str, Any]) -> "Step":
        """Makes a step from Python values."""
        coerced = {name: parameters.coerce(value, self._annotation(name)) for name, value in values.items()}
        parameters.conceal_secrets(coerced)
        return Step(self, coerced)

    def parse(self, words: Mapping[str, str]) -> "Step":
        """Makes a step from the words of a command line."""
        values = {}
        for name, text in words.items():
            annotation = self._annotation(name)
            try:
                values[name] = parameters.parse(text, annotation)
            except (ValueError, OSError, EOFError) as error:
                raise RefusedError(f"{self.name}: cannot use {redact_word(f'{name}={text}')}: {error}.") from None
        return self.step(values)

    def _annotation(self, name: str) -> Any:
        """A parameter's annotation. Refuses a name that the step does not take."""
        if name in self.parameters:
            return self.parameters[name].annotation
        if self.takes_any_keyword:
            return Any
        raise RefusedError(f"{self.name} has no parameter '{name}'. {suggest_name(name, self.parameters)}")

    def with_defaults(self, values: Mapping[str, Any], *, optional: tuple[str, ...] = ()) -> dict[str, Any]:
        """The values with defaults filled in. The parameters named in `optional` need no value."""
        result = dict(values)
        for name, parameter in self.parameters.items():
            if name not in values and name not in optional:
                if parameter.default is parameter.empty:
                    raise RefusedError(f"needs a value for {name}. Add {name}=...")
                result[name] = parameters.coerce(parameter.default, parameter.annotation)
        return result

    def __repr__(self) -> str:
        return f"<step type {self.name}>"


@dataclass(frozen=True, eq=False)
class Step:
    """A step type with its parameters, as `run` takes it."""

    type: StepType
    values: dict[str, Any]

    def resolve(self, step_input: StepInput) -> ResolvedStep:
        """Applies the step to an array, or refuses it by the step's name."""
        try:
            if step_input.array.is_encoded:
                return self._resolve_encoded(step_input)
            return self.type.resolve(dict(self.values), step_input)
        except (ValueError, OverflowError) as error:  # RefusedError is a ValueError, and so are NumPy's complaints.
            kind = MissingAxisError if isinstance(error, MissingAxisError) else RefusedError
            raise kind(f"{self.type.name}: {redact(str(error))}") from None

    def _resolve_encoded(self, step_input: StepInput) -> ResolvedStep:
        """Applies the step to an array's physical values. A result that keeps their meaning is packed again."""
        stored = step_input.array
        physical = self._resolve_on(decoding.as_physical(stored), step_input)
        keeps_meaning = physical.result.source_units and physical.repacks and self.values.get("dtype") is None
        if keeps_meaning and self.values.get("mode") == "constant":  # The edge may leave the range that is packed.
            keeps_meaning = decoding.can_pack(stored, self.values.get("cval", 0.0))
        scale = stored.packing.scale if stored.packing else 1
        # Without a no-data value, packed numbers could not say that the rest of a partial result is missing.
        lacks_nodata = step_input.is_partial and stored.nodata is None and physical.result.dtype.kind == "f"
        if not keeps_meaning or lacks_nodata:
            return replace(physical, result=replace(physical.result, source_values=False))
        if physical.result.source_values:  # A copy.
            copy = self._resolve_on(decoding.View(stored), step_input)
            if stored.packing and stored.packing.count_dtype != stored.dtype:  # The output's `_Unsigned` must hold.
                copy = replace(copy, identity=copy.identity | {"counts": stored.packing.count_dtype.name})
            return replace(copy, result=replace(copy.result, packing=decoding.as_written(stored.packing)))
        if not stored.packing:
            return physical
        own_operations = physical.operations[len(decoding.as_physical(stored).operations) :]
        if scale > 0 and all(operation.commutes_with_scaling for operation in own_operations):
            # The result is the same, and the counts are a quarter of the bytes.
            resolved = self._resolve_on(decoding.as_counts(stored), step_input)
            result, packing = decoding.packed_counts(resolved.result, stored)
            return replace(resolved, result=result, operations=(*resolved.operations, *packing))
        repacking, result = decoding.packed_physical(physical.result, stored)
        return replace(physical, result=result, operations=(*physical.operations, *repacking))

    def _resolve_on(self, view: decoding.View, step_input: StepInput) -> ResolvedStep:
        """Applies the step to a view of its input."""
        stored = step_input.array
        resolved = self.type.resolve(dict(self.values), replace(step_input, array=view.array, stored=stored))
        if not view.operations:
            return resolved
        identity = resolved.identity | {"input": decoding.decoding_identity(stored)}
        return replace(resolved, operations=(*view.operations, *resolved.operations), identity=identity)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.values.items())
        return redact(f"{self.type.name}({arguments})")


def as_step(value: Step | StepType) -> Step:
    """Checks what a user has passed as a step, and returns it as one. A bare step type gets its defaults."""
    if isinstance(value, StepType):
        return value.step({})
    if not isinstance(value, Step):
        name = getattr(value, "__name__", None) or type(value).__name__
        raise RefusedError(
            f"{name} is not a step. Pass one from tw.ops, "
            "such as tw.ops.gaussian(sigma=2), or decorate your function with @tw.task(halo=...)."
        )
    return value
