"""Turns steps and one array into a job. It knows steps only by their contract, and writes nothing."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.core.errors import RefusedError, none_if_invalid
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape
from tilewright.core.validation import parse_lengths, parse_size
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.code_changes import RunOutputs
from tilewright.storage.checkpoint.consent import AcceptOption
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.conventions.attributes import decoding_attributes, with_rest_missing
from tilewright.storage.conventions.datasets.dataset import require_matching_coordinates
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.images.label_image import LABEL_IMAGE
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.locations import Location, store_at
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.pyramid import level_stages, pyramid_method
from tilewright.tasks.compute.chain import MAX_STEPS, Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.device import default_memory
from tilewright.tasks.compute.job import Job, Stage
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.compute.tiling import check_tile
from tilewright.tasks.compute.transposing import transposed_stage
from tilewright.tasks.passes.plan import plan_passes
from tilewright.tasks.planning.array_pairs import ArrayPair, input_for
from tilewright.tasks.planning.assemble import assemble
from tilewright.tasks.planning.format_1.nodata import with_format_1_nodata
from tilewright.tasks.planning.format_1.output import with_format_1_keys
from tilewright.tasks.planning.format_1.steps import Format1Steps
from tilewright.tasks.planning.inputs.axis_pairing import with_inputs_paired
from tilewright.tasks.planning.inputs.input_grids import require_inputs_on_grid
from tilewright.tasks.planning.inputs.pixel_size import PixelSizes
from tilewright.tasks.planning.inputs.selection import open_mask, plan_selection
from tilewright.tasks.planning.inputs.sources import OpenedArray, open_array
from tilewright.tasks.planning.memory_remedies import Alternative
from tilewright.tasks.planning.option_values import Format, Pyramid, parse_region, parse_shape
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.planning.output_plan import plan_image, plan_output
from tilewright.tasks.planning.step_stages import Selector, stage_to_check, stages_of_steps
from tilewright.tasks.planning.trials import PlannedArray, plan_after_trial
from tilewright.tasks.steps.step import JobChain, ResolvedStep, Step, StepInput, StepType, as_step


class PlannedSteps(NamedTuple):
    """The steps as they apply to one array, before they are made into stages."""

    main: OpenedArray
    sources: dict[str, Source]  # The main one and the further inputs, by name.
    step_input: StepInput  # That of the first step.
    steps: dict[str, ResolvedStep]  # By their names in the job record.
    chain: Chain

    @property
    def last(self) -> ResolvedStep:
        """The last step."""
        return list(self.steps.values())[-1]

    @property
    def result(self) -> ArrayDescription:
        """The last step's result. Its shape is the chain's, since shared steps may have another array's."""
        return replace(self.last.result, shape=self.chain.descriptions[-1].shape)

    @property
    def follows_tile(self) -> bool:
        """Whether the chain depends on --tile."""
        return any(map(_follows_tile, self.chain.operations))

    def identity(self, output: OutputDescription | None) -> Document:
        """What decides the values of the result. A table has no `output`."""
        identity: Document = {"steps": {name: step.identity for name, step in self.steps.items()}}
        # The attributes that say what stored values stand for, such as units and scale.
        identity["attribute"] = decoding_attributes(output.metadata) if output else {}
        if moved := {name: list(axes) for each in self.chain.operations for name, axes in each.moved_inputs.items()}:
            identity["input axes"] = moved
        return identity


class Planner:
    """Plans the same steps, with the same options, for any number of arrays."""

    def __init__(self, steps: Sequence[Step | StepType], options: RunOptions) -> None:
        self._options, self._format = options, Format.of(options)
        self.pyramid = Pyramid.parse(options["pyramid"], options["pyramid_method"])
        self._accepted = AcceptOption.parse(options["accept"])
        self._steps = _checked(steps)
        self._pixel_sizes = PixelSizes.parse(options["pixel_size"])
        self._tile = parse_lengths("--tile", options["tile"])
        self._budget = parse_size("--memory", options["memory"]) or default_memory(gpu=False)  # For any device.
        self._alternative = Alternative()
        # By the first step's input, since many arrays are often alike.
        self._resolved: dict[str, dict[str, ResolvedStep]] = {}
        self._shared: dict[Any, Any] = {}
        self._planned: dict[str, tuple[ArrayPair, Mapping[str, Location], Location | None]] = {}  # By output.
        self.outputs: list[Location] = []  # Of the whole run, as far as they are known.
        self.run_outputs = RunOutputs(lambda: map(store_at, self.outputs))
        self._format_1 = Format1Steps(lambda step_input: _resolve(self._steps, step_input))

    def plan(
        self, pair: ArrayPair, inputs: Mapping[str, Location], mask: Location | None = None
    ) -> tuple[Job, Shape | None]:
        """The job of one array, and --tile with a length for each axis of the steps' result."""
        self._planned[store_at(pair.output).root] = pair, inputs, mask
        if pair.group:
            return pair.group.plan(pair, lambda each: self._plan_array(each, inputs, mask))
        return self._plan_array(pair, inputs, mask)[:2]

    def replan(self, job: Job, alternative: Alternative) -> Sequence[Stage]:
        """The stages that a job of this planner would have with other chunks or tiles."""
        return self.trying(alternative)._plan_array(*self._planned[job.output.store.root])[0].stages

    def trying(self, alternative: Alternative) -> "Planner":
        """A planner like this one, with other chunks or tiles."""
        planner = copy.copy(self)
        planner._alternative, planner._tile = alternative, alternative.tile or self._tile
        if alternative.chunks:
            planner._format = replace(self._format, chunks=alternative.chunks, shards="none")
        return planner

    def plan_steps(
        self, pair: ArrayPair, inputs: Mapping[str, Location], *, is_partial: bool = False, tile: Shape | None = None
    ) -> PlannedSteps:
        """Opens the arrays, and resolves the steps. `is_partial` says that part of the result is to be left out.

        --tile is relative to the result, which follows from the steps. So they get a stand-in for it at first. If they
        follow it, plan them again with a `tile` that has a length for each axis.
        """
        main, further = self._open(pair, inputs)
        described, format_1 = {name: array.description for name, array in further.items()}, pair.reading.format_1
        given_tile = tile or (None if self._tile is None else 1)
        step_input = StepInput(main.description, described, given_tile, self._shared, is_partial, format_1=format_1)
        steps = self._resolve(step_input)
        sources = {SOURCE: main.source} | {name: array.source for name, array in further.items()}
        return PlannedSteps(main, sources, step_input, steps, _checked_chain(steps, main, further, format_1=format_1))

    def plan_result(
        self, pair: ArrayPair, inputs: Mapping[str, Location], *, is_partial: bool = False, tile: Shape | None = None
    ) -> tuple[PlannedSteps, OutputDescription, Shape | None]:
        """The steps, how their result is stored, and --tile. The axes of both are still in the steps' order."""
        planned = self.plan_steps(pair, inputs, is_partial=is_partial, tile=tile)
        output = self._plan_output(pair, planned)
        if asked := parse_shape("--tile", self._tile, output.array, output.metadata.layout.chunks):
            if not planned.last.ends_chain:  # Stages of a step's own choose how to write the output.
                check_tile(asked, output.metadata.layout)
            if not tile and planned.follows_tile:
                return self.plan_result(pair, inputs, is_partial=is_partial, tile=asked)
        return planned, output, asked

    def _plan_array(self, pair: ArrayPair, inputs: Mapping[str, Location], mask: Location | None) -> PlannedArray:
        """The job of one array, its --tile, and a description of its output."""
        plan = functools.partial(self._plan_job, pair, inputs, mask)
        if mask is not None or self._options["region"] is not None:
            return plan(True)
        return plan_after_trial(store_at(pair.output), plan)

    def _plan_job(
        self, pair: ArrayPair, inputs: Mapping[str, Location], mask: Location | None, is_partial: bool
    ) -> PlannedArray:
        """Plans one array, as a job that computes just a part of its result or as one that does not."""
        store = store_at(pair.output)
        store.require_writable()
        planned, output, tile = self.plan_result(pair, inputs, is_partial=is_partial)
        main, steps = planned.main, list(planned.steps.values())
        select = self.selector(pair, main, mask, Selection() if is_partial else None)
        names, target = [step.type.name for step in self._steps], Target(output.metadata.layout)
        job_chain = JobChain(names, planned.sources, planned.chain, store, target, select(output.array))
        stages = stages_of_steps(steps, job_chain, select)
        identity = planned.identity(output)
        # Up to here the axes have the source's order, which all parameters follow.
        output = plan_image(pair, main, output, self.pyramid)
        assemble_for = functools.partial(self._assemble, store, output, stages, identity, select, tile)
        job = assemble_for(None) if pair.reading.format_1 else _with_passes_as_begun(assemble_for, self._budget)
        job = replace(job, halo_check_stage=stage_to_check(steps, job_chain, stages))
        return self._format_1.recognising(job, planned.step_input, main), tile, output

    def _open(self, pair: ArrayPair, inputs: Mapping[str, Location]) -> tuple[OpenedArray, dict[str, OpenedArray]]:
        """The source and the further inputs, with the chunks of the alternative that is being tried."""
        output = _replaced_by(pair)
        main = open_array(pair.source, output, pair.axes, self._options["nodata"], pair.reading)
        if pair.reading.format_1:
            main = with_format_1_nodata(main, self._options["nodata"], store_at(pair.output))
        if self._pixel_sizes:
            main = self._pixel_sizes.applied(main, pair.placement)
        if any(step.type.reads_details for step in self._steps):
            main = main.with_details(pair.placement)
        further = {
            name: open_array(input_for(pair, inputs[name]), output, reading=pair.reading) for name in sorted(inputs)
        }
        return self._rechunked(SOURCE, main), {name: self._rechunked(name, array) for name, array in further.items()}

    def _rechunked(self, name: str, array: OpenedArray) -> OpenedArray:
        if not self._alternative.source_chunks:
            return array
        source = self._alternative.rechunked(name, array.source)
        return array._replace(source=source, metadata=replace(array.metadata, layout=source.layout))

    def _plan_output(self, pair: ArrayPair, planned: PlannedSteps) -> OutputDescription:
        """How the steps' result is stored, with its axes still in their order."""
        main, result = planned.main, planned.result
        if planned.step_input.is_partial:
            result = replace(result, source_values=False)
            if not pair.reading.format_1:
                result = with_rest_missing(
                    result, main.metadata, is_image=bool(pair.axes or self.pyramid or pair.labelled)
                )
        output = plan_output(pair, main, result, self._format, self.pyramid)
        if pair.reading.format_1:
            output = with_format_1_keys(output, main.source.layout)
        if not pair.group:
            require_matching_coordinates(store_at(pair.output), output.metadata)
        return output

    def selector(
        self, pair: ArrayPair, main: OpenedArray, mask: Location | None, whole: Selection | None = None
    ) -> Selector:
        """The function that gives the part of a result that --region and --mask select, or with neither `whole`."""
        region = parse_region(self._options["region"], main.description)
        opened = None if mask is None else open_mask(input_for(pair, mask), _replaced_by(pair), main, pair.reading)
        return lambda result: plan_selection(main.description, result, region, opened) or whole

    def _assemble(
        self,
        store: Store,
        output: OutputDescription,
        of_steps: Sequence[Stage],
        identity: Document,
        select: Selector,
        tile: Shape | None,
        budget: int | None,
    ) -> Job:
        """The job of the steps' stages, followed by what an image needs: its order of axes, and its pyramid.

        With a `budget`, those stages are split into passes that fit it.
        """
        stages, identity, result = list(of_steps), dict(identity), output.array
        if order := output.reordering:
            identity["axis order"] = order.describe()
            stages[-1] = transposed_stage(stages[-1], order, Target(output.metadata.layout), select(result))
        if budget:
            stages = plan_passes(stages, tile, budget, store)
        if output.is_label_image:
            identity[LABEL_IMAGE] = True
        if self.pyramid or output.is_label_image:
            method = pyramid_method(result, self.pyramid.method if self.pyramid else None)
            levels = level_stages(stages[-1], result, store, output.levels, method)
            stages += [replace(level, reordering=order) for level in levels]
            identity["pyramid"] = {"method": method, "levels": [format_shape(level.factors) for level in output.levels]}
        overwrite = self._options["overwrite"]
        job = assemble(
            store,
            output.metadata,
            stages,
            identity,
            overwrite,
            self._accepted,
            output.levels,
            result.from_source,
            budget,
        )
        return replace(job, output=replace(job.output, run_outputs=self.run_outputs), step_stages=tuple(of_steps))

    def _resolve(self, step_input: StepInput) -> dict[str, ResolvedStep]:
        """The resolved steps. Arrays that differ only in shape share them, unless a step looks at that."""
        shape = step_input.array.shape if any(step.type.reads_lengths for step in self._steps) else ()
        inputs = {name: replace(array, shape=()) for name, array in step_input.inputs.items()}
        key = repr(replace(step_input, array=replace(step_input.array, shape=shape), inputs=inputs))
        if key not in self._resolved:
            self._resolved[key] = _resolve(self._steps, step_input)
        return self._resolved[key]


def _resolve(steps: Sequence[Step], step_input: StepInput) -> dict[str, ResolvedStep]:
    """Resolves each step against the result of the one before. The keys name the steps in the job record."""
    resolved: dict[str, ResolvedStep] = {}
    whole_array_step, tiling_matters = None, False
    for position, step in enumerate(steps):
        name, found = step.type.name, step.resolve(step_input)
        if whole_array_step:
            raise RefusedError(
                f"{whole_array_step} needs the whole array, so it must end a chain. Run {name} as a second job."
            )
        if tiling_matters and any(each.regrid and each.regrid.changes for each in found.operations):
            raise RefusedError(
                f"{name} changes the array's shape, so --tile cannot stand for the tiles of the task with halo=None "
                f"before it. Run {name} as a second job."
            )
        operations = tuple(replace(operation, position=position) for operation in found.operations)
        resolved[f"{name} (step {position + 1})"] = replace(found, operations=operations)
        step_input = replace(step_input, array=found.result)
        whole_array_step = name if found.ends_chain and not found.may_be_followed else None
        tiling_matters |= any(map(_follows_tile, operations))
    return resolved


def _with_passes_as_begun(assemble_for: Callable[[int | None], Job], budget: int) -> Job:
    """The job with passes for this budget, or with those that it began with, so that it resumes under any."""
    job = assemble_for(budget)
    stored = none_if_invalid(lambda: read_record(job.output.store))
    if stored and stored.pass_budget != job.output.record.pass_budget:
        if stored.pass_budget is None and stored.has_grown_to(job.output.record):  # One pass may no longer do.
            return job
        as_begun = assemble_for(stored.pass_budget)
        if not stored.differences(as_begun.output.record):
            return as_begun
    return job


def _replaced_by(pair: ArrayPair) -> Store:
    """All that --overwrite may replace."""
    return pair.group.output if pair.group else store_at(pair.output)


def _checked_chain(
    steps: Mapping[str, ResolvedStep], main: OpenedArray, inputs: Mapping[str, OpenedArray], *, format_1: bool
) -> Chain:
    """The chain of the steps' operations. Refuses further inputs that do not go with it."""
    chain = Chain(main.description, tuple(operation for step in steps.values() for operation in step.operations))
    sources = {name: array.source for name, array in inputs.items()}
    if not format_1:
        chain = with_inputs_paired(chain, main, inputs)
    _require_fitting(chain, sources)
    if not format_1:
        require_inputs_on_grid(main, chain, sources)
    return chain


def _follows_tile(operation: Operation) -> bool:
    """Whether an operation's result depends on --tile."""
    return operation.tile is not None and not operation.owns_tile


def _require_fitting(chain: Chain, inputs: Mapping[str, Source]) -> None:
    """Refuses an input that no step takes, or that has another shape than what its step is given."""
    if unused := set(inputs).difference(*(operation.inputs for operation in chain.operations)):
        raise RefusedError(f"No step has a parameter named {min(unused)}, so that input would go unused.")
    for operation, given in zip(chain.operations, chain.descriptions, strict=False):
        for name in operation.inputs:
            shape = inputs[name].layout.shape
            if name not in operation.moved_inputs and shape != given.shape:
                raise RefusedError(
                    f"The input {name} has shape {format_shape(shape)}, but its step is given an array of "
                    f"{format_shape(given.shape)}. They need the same shape."
                )
    if 0 in chain.source_description.shape and 0 not in chain.descriptions[-1].shape:
        raise RefusedError(
            f"The source, of shape {format_shape(chain.source_description.shape)}, has no pixel to make a result of."
        )


def _checked(steps: Sequence[Step | StepType]) -> list[Step]:
    """The steps, of which there must be some, but not too many."""
    if not steps:
        raise RefusedError("Name at least one step, such as `copy` or `gaussian sigma=2`. `tilewright ops` lists them.")
    if len(steps) > MAX_STEPS:
        raise RefusedError(
            f"The job has {len(steps):,} steps, and the limit is {MAX_STEPS:,}. "
            "Run the rest as a second job on this one's output."
        )
    return [as_step(given) for given in steps]
