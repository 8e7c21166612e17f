"""Plans a dataset of several variables: a job for each that is processed or large, and one group around them.

A numeric variable that is only carried over is large if it has more than 8 MiB when the output is begun. It is then a
`copy` job, with a checkpoint. The rest, and the coordinates, are compared with the source on each run.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.core.control import InterruptCheck
from tilewright.core.errors import MissingAxisError, RefusedError
from tilewright.core.formatting import format_first_few
from tilewright.core.grid import Shape
from tilewright.storage.checkpoint.marks import copied_arrays
from tilewright.storage.conventions.datasets.slicing import SlicedArray
from tilewright.storage.conventions.datasets.variables import Dataset
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.raw_array import LARGE_BYTES
from tilewright.storage.formats.reading import DEFAULT_READING
from tilewright.storage.locations import Location, store_at
from tilewright.storage.outputs.group import Group
from tilewright.tasks.analysis.reduction import reduce
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning.array_pairs import ArrayPair, OutputGroup, input_for
from tilewright.tasks.planning.datasets.variable_choice import Trial, choose_variables
from tilewright.tasks.planning.datasets.variable_options import options_for, step_for
from tilewright.tasks.planning.inputs.sources import open_array
from tilewright.tasks.planning.options import RunOptions, with_defaults
from tilewright.tasks.planning.planner import Planner
from tilewright.tasks.planning.request import PlannedJob
from tilewright.tasks.steps.basic.filters import copy
from tilewright.tasks.steps.basic.indexing import select
from tilewright.tasks.steps.step import Step, StepInput, StepType, as_step

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _VariableGroup(OutputGroup):
    """A dataset's output while its variables are planned one by one, each with options of its own."""

    results: dict[str, OutputDescription] = field(default_factory=dict)

    def plan(
        self, pair: ArrayPair, plan_array: Callable[[ArrayPair], tuple[Job, Shape | None, OutputDescription]]
    ) -> tuple[Job, Shape | None]:
        """The job of one variable, as yet without its group, and its tile."""
        job, tile, self.results[pair.path] = plan_array(pair)
        return job, tile


class DatasetPlanner:
    """Plans the same steps, with the same options, for any number of datasets."""

    def __init__(self, steps: Sequence[Step | StepType], options: RunOptions, outputs: list[Location]) -> None:
        self._steps, self._options = [as_step(step) for step in steps], options
        self._outputs = outputs  # Of the whole run.
        self._planners: dict[str, Planner] = {}
        self._shared: dict[Any, Any] = {}

    def plan(
        self,
        dataset: Dataset,
        output: Location,
        pairs: Sequence[ArrayPair],
        inputs: Mapping[str, Location],
        mask: Location | None,
        interrupt: InterruptCheck,
    ) -> list[PlannedJob]:
        """The jobs of a dataset, given a pair for each data variable. If one variable is refused, all are."""
        if not self._options["overwrite"]:
            dataset = replace(dataset, copied_earlier=copied_arrays(store_at(output)))
        group = _VariableGroup(dataset, store_at(output))
        if dataset.store.contains(group.output):
            raise RefusedError(
                f"The output {group.output} is the source {dataset.store}, or lies inside it. Put it beside the source."
            )
        members = {pair.path: replace(pair, group=group) for pair in pairs}
        jobs: dict[str, tuple[Planner, Job, Shape | None]] = {}
        for name, (steps, options) in self._processed(dataset, members, inputs).items():
            interrupt()
            planner = self._planner(steps, options)
            with _naming_variable(dataset, name):
                jobs[name] = planner, *planner.plan(members[name], inputs, mask if options["mask"] else None)
        processed = list(jobs)

        carried = dataset.carried(group.results)
        zarr_format = group.results[processed[0]].metadata.layout.zarr_format
        copying = {"zarr_format": zarr_format, **{key: self._options[key] for key in ("overwrite", "accept", "memory")}}
        for name, pair in members.items():
            if (
                name in carried
                and (carried[name].numeric_bytes or 0) > LARGE_BYTES
                and name not in dataset.copied_earlier
            ):
                planner = self._planner([copy], with_defaults(copying))
                with _naming_variable(dataset, name):
                    jobs[name] = planner, *planner.plan(replace(pair, reading=DEFAULT_READING), {})

        outputs = {name: job.output for name, (_, job, _) in jobs.items()}
        stored = Group(group.output, dataset.store, outputs, dataset.group_contents(group.results))
        stored.inspect()  # Refuses an output that holds something else.
        log.info(_summary(dataset, processed, carried))
        planned = []
        for planner, job, tile in jobs.values():
            job = replace(job, output=replace(job.output, group=stored))
            planned.append(PlannedJob(job.output.store.root, job, tile, functools.partial(planner.replan, job)))
        return planned

    def _processed(
        self, dataset: Dataset, members: Mapping[str, ArrayPair], inputs: Mapping[str, Location]
    ) -> dict[str, tuple[Sequence[Step], RunOptions]]:
        """The variables that the steps apply to, with the steps and the options as each takes them."""
        only_copies = all(step.type is copy for step in self._steps)
        opened = {}
        for name, pair in members.items():
            array = dataset.arrays[name]
            can_be_copied = array.dimensions and array.numeric_bytes is not None
            if dataset.holds_measurements(name) or (only_copies and can_be_copied):
                with _naming_variable(dataset, name):
                    opened[name] = open_array(pair.source, store_at(pair.output), reading=pair.reading)
        if not opened:
            raise RefusedError(
                f"{dataset.store} has no variable to compute with: {_listed(dataset.variables)} are text, dates, "
                "bounds or single values."
            )
        pair = members[next(iter(opened))]
        further = {
            name: open_array(input_for(pair, location), store_at(pair.output), reading=pair.reading).description
            for name, location in inputs.items()
        }

        trials: list[Trial] = []

        def attempt(name: str) -> Trial:
            tile = None if self._options["tile"] is None else 1  # Its lengths do not affect the choice.
            with _naming_variable(dataset, name):
                reads_details = any(step.type.reads_details for step in self._steps)
                description = (opened[name].with_details(None) if reads_details else opened[name]).description
                if self._options["nodata"] is not None:  # It takes the place of what the metadata says.
                    description = replace(description, nodata=None, more_nodata=())
                step_input = StepInput(description, further, tile, self._shared)
                trials.append(_try_steps(self._steps, step_input, trials[0] if trials else None))
                return trials[-1]

        descriptions = {name: array.description for name, array in opened.items()}
        chosen = choose_variables(descriptions, attempt, only_copies=only_copies)
        return {
            name: (
                variable.steps,
                options_for(self._options, variable, opened[name].metadata.layout.chunks, chosen.values()),
            )
            for name, variable in chosen.items()
        }

    def _planner(self, steps: Sequence[Step | StepType], options: RunOptions) -> Planner:
        """A planner for these steps and options. Like variables share one, and with it the resolved steps."""
        key = repr((steps, options))
        if key not in self._planners:
            self._planners[key] = Planner(steps, options)
            self._planners[key].outputs = self._outputs
        return self._planners[key]


def _try_steps(steps: Sequence[Step], step_input: StepInput, first: Trial | None) -> Trial:
    """Resolves the steps against a variable, to see along which of its axes they work.

    Their values for each axis are for those of the `first` variable. Any other skips a `reduce` along axes that it
    lacks, as it would if that were a job of its own.
    """
    source = array = step_input.array
    axes: set[str | None] = set()
    reduced: dict[int, set[str | None]] = {}
    taken = []
    for position, given in enumerate(steps):
        step = step_for(given, first.steps[position][1], array.axes) if first else given
        if first and position in first.reduced and first.reduced[position].isdisjoint(array.axes):
            continue
        resolved = step.resolve(replace(step_input, array=array))
        if step.type is reduce:
            reduced[position] = set(array.axes) - set(resolved.result.axes)
        taken.append((step, array))
        for operation in resolved.operations:
            axes.update(axis for axis, halo in zip(array.axes, operation.halo, strict=False) if halo)
        if resolved.ends_chain:
            axes.update(axis for axis, spatial in zip(array.axes, array.spatial, strict=True) if spatial)
        array = resolved.result
    if len(taken) < len(steps) and all(step.type is select for step, _ in taken):  # Carrying it over cuts it too.
        raise MissingAxisError("It has none of the axes to reduce.")
    unchanged = {axis.origin for axis in array.from_source.axes if axis.is_unchanged}
    axes.update(axis for number, axis in enumerate(source.axes) if number not in unchanged)
    return Trial(array, axes.intersection(source.axes), taken, reduced)


@contextlib.contextmanager
def _naming_variable(dataset: Dataset, name: str) -> Iterator[None]:
    """Puts a variable's path before a refusal that lacks it."""
    path = dataset.store.path(name)
    try:
        yield
    except RefusedError as error:
        if path in str(error):
            raise
        raise type(error)(f"{path}: {error}") from None


def _summary(dataset: Dataset, processed: Sequence[str], carried: Mapping[str, object]) -> str:
    """What becomes of each of a dataset's variables."""
    others = [name for name in dataset.arrays if name not in processed]
    lines = [f"{dataset.store}: processing {_listed(processed)}."]
    variables = [name for name in others if name in carried and name in dataset.variables]
    cut = [name for name in variables if isinstance(carried[name], SlicedArray)]
    if unchanged := [name for name in variables if name not in cut]:
        lines.append(f"  Carried over unchanged: {_listed(unchanged)}.")
    if cut:
        lines.append(f"  Cut to the selection: {_listed(cut)}.")
    if left_out := [name for name in others if name not in carried]:
        lines.append(f"  Left out, since they do not fit the new grid: {', '.join(left_out)}.")
    if dataset.groups:
        lines.append(f"  Left out, since they are groups of their own: {', '.join(dataset.groups)}.")
    if dataset.unstorable:
        lines.append(f"  Left out, since Zarr has no type for records or lists: {', '.join(dataset.unstorable)}.")
    return "\n".join(lines)


def _listed(names: Sequence[str]) -> str:
    return format_first_few(names, len(names), 50)
