"""A call of `run`: steps to apply to one array, or to many."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from tilewright.core.control import InterruptCheck
from tilewright.core.errors import RefusedError
from tilewright.storage.conventions.datasets.variables import Dataset
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import Location, store_at
from tilewright.storage.outputs.files.result_file import ResultFile
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.planning.array_pairs import array_pairs
from tilewright.tasks.planning.datasets.planner import DatasetPlanner
from tilewright.tasks.planning.format_1.choice import plan_as_begun
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.planning.output_plan import is_named_as_image
from tilewright.tasks.planning.patterns import named_sources, require_apart, with_name
from tilewright.tasks.planning.planner import Planner
from tilewright.tasks.planning.request import PlannedJob, Request, recording_refusal
from tilewright.tasks.planning.result_name import parse_name
from tilewright.tasks.planning.tables.table_planner import TablePlanner
from tilewright.tasks.steps.step import as_step


@dataclass(frozen=True, kw_only=True)
class ArrayRequest(Request):
    """Applies steps to each source, and writes an array, a group or a table for each."""

    output: Location

    @property
    def title(self) -> str:
        return " ".join(as_step(step).type.name for step in self.steps)

    def plan(self, interrupt: InterruptCheck) -> list[PlannedJob]:
        planner, mask = Planner(self.steps, self.options), self.options["mask"]
        inputs, sources = named_inputs(self.options), named_sources(self.sources, self.output)
        result_name = parse_name(self.options["name"])
        steps = list(map(as_step, self.steps))
        tables = TablePlanner(planner, steps, self.options) if any(step.type.makes_table for step in steps) else None
        outputs = [with_name(self.output, name) for name in sources]
        planner.outputs += [ResultFile(store_at(each)).checkpoint.root for each in outputs] if tables else outputs
        if len(sources) > 1:
            further = [*inputs.values(), *([] if mask is None else [mask])]
            places = [
                (with_name(self.output, name), [with_name(each, name) for each in (source, *further)])
                for name, source in sources.items()
            ]
            require_apart(places, overwrite=self.options["overwrite"])

        datasets = DatasetPlanner(self.steps, self.options, planner.outputs)

        def plan_source(name: str, reading: Reading) -> list[PlannedJob]:
            own_inputs = {key: with_name(location, name) for key, location in inputs.items()}
            output = with_name(self.output, name)
            as_image = bool(planner.pyramid) or is_named_as_image(output, reading)
            pairs = array_pairs(sources[name], output, as_image=as_image, reading=reading, name=result_name)
            if (group := pairs[0].group) and isinstance(group.origin, Dataset):
                return datasets.plan(group.origin, output, pairs, own_inputs, with_name(mask, name), interrupt)
            jobs: list[PlannedJob] = []
            for array in pairs:
                interrupt()
                with recording_refusal(array.output, jobs):
                    job, tile = planner.plan(array, own_inputs, with_name(mask, name))
                    jobs.append(PlannedJob(job.output.store.root, job, tile, functools.partial(planner.replan, job)))
            return jobs

        planned: list[PlannedJob] = []
        for name in sources:
            with recording_refusal(output := with_name(self.output, name), planned):
                if tables:
                    interrupt()
                    own_inputs = {key: with_name(location, name) for key, location in inputs.items()}
                    planned.append(tables.plan(sources[name], output, own_inputs, with_name(mask, name)))
                    continue
                for each in plan_as_begun(store_at(output), self.options, functools.partial(plan_source, name)):
                    interrupt()
                    with recording_refusal(each.path, planned):
                        if each.job:
                            each.job.output.inspect()  # Refuses an output that holds something else.
                        planned.append(each)
        return planned

    def with_inputs_at(self, respell: Callable[[Location], str]) -> Self:
        options = self.options.copy()
        options["inputs"] = {name: respell(location) for name, location in named_inputs(self.options).items()}
        options["mask"] = options["mask"] and respell(options["mask"])
        return replace(self, options=options)


def named_inputs(options: RunOptions) -> Mapping[str, Location]:
    """The further arrays of --input, by name."""
    inputs = options["inputs"] or {}
    if not isinstance(inputs, Mapping):
        raise RefusedError('inputs maps names to paths, as in inputs={"mask": "mask.zarr"}.')
    if reserved := {SOURCE, "context"} & set(inputs):
        raise RefusedError(f"An input cannot be named {reserved.pop()}. Give it another name.")
    return inputs
