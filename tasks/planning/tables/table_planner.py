"""Plans a `run` whose last step is a table task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.conventions.regridding import regridded
from tilewright.storage.formats.reading import Reading
from tilewright.storage.locations import Location, store_at
from tilewright.storage.outputs.files import table_files
from tilewright.storage.outputs.files.result_file import ResultFile
from tilewright.tasks.analysis.rows.stages import TileRows, default_tile
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.planning.array_pairs import ArrayPair, input_for
from tilewright.tasks.planning.memory_remedies import Alternative
from tilewright.tasks.planning.option_values import parse_shape
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.planning.planner import PlannedSteps, Planner
from tilewright.tasks.planning.request import PlannedJob
from tilewright.tasks.planning.tables.file_job import require_free, table_job
from tilewright.tasks.steps.step import Step

_ARRAY_OPTIONS = ("name", "pyramid", "chunks", "shards", "compressor", "zarr_format", "emit")


class TablePlanner:
    """Plans the same steps, of which one returns a table, for any number of sources."""

    def __init__(self, planner: Planner, steps: Sequence[Step], options: RunOptions) -> None:
        self._planner, self._options = planner, options
        self._names = [step.type.name for step in steps]
        if early := next((step for step in steps[:-1] if step.type.makes_table), None):
            raise RefusedError(f"{early.type.name} returns a table, so it must be the last step.")
        if option := next((name for name in _ARRAY_OPTIONS if options.get(name) not in (None, False)), None):
            raise RefusedError(
                f"--{option.replace('_', '-')} is for an array, and {self._names[-1]} returns a table. Leave it out."
            )

    def plan(
        self, source: Location, output: Location, inputs: Mapping[str, Location], mask: Location | None
    ) -> PlannedJob:
        """The job of one source. Refuses it if its checkpoint or its file holds something else."""
        file = ResultFile(store_at(output), "OUTPUT")
        table_files.require_format(file.name)
        file.checkpoint.require_writable()
        pair = ArrayPair(source, file.checkpoint.root, reading=Reading(stored_values=self._options["stored_values"]))
        pair = replace(pair, source=input_for(pair, source))

        def prepare(alternative: Alternative) -> tuple[PlannedSteps, TileRows, list[Stage]]:
            planner = self._planner.trying(alternative)
            planned = planner.plan_steps(pair, inputs)
            self._require_one_pass(planned)
            default = default_tile(planned.chain, _task_input_layout(planned))
            tile = parse_shape("--tile", self._options["tile"], planned.result, default) or default
            if planned.follows_tile:
                planned = planner.plan_steps(pair, inputs, tile=tile)
            selection = planner.selector(pair, planned.main, mask)(planned.result)
            rows = TileRows.of(planned.chain, tile, selection)
            return planned, rows, rows.stages(" ".join(self._names), planned.sources, selection, file.checkpoint)

        planned, rows, stages = prepare(Alternative())
        identity = planned.identity(None) | {"tile": list(rows.tile)}
        if region := rows.placing.region:
            identity["rows within"] = str(region)
        result = table_job(identity, stages, file, rows.whole_table, self._options, lambda other: prepare(other)[2])
        assert result.job
        output_with_others = replace(result.job.output, run_outputs=self._planner.run_outputs)
        result.job = replace(result.job, output=output_with_others)
        require_free(result.job)
        return result

    def _require_one_pass(self, planned: PlannedSteps) -> None:
        """Refuses a step before the task that has stages of its own."""
        for name, step in zip(self._names[:-1], planned.steps.values(), strict=False):
            if step.ends_chain:
                raise RefusedError(f"{name} needs the whole array. Store its result first, as a job of its own.")


def _task_input_layout(planned: PlannedSteps) -> Layout:
    """The layout that the task's input would have as an output."""
    result, given = planned.result, planned.main.description
    shape, itemsize = result.shape, result.dtype.itemsize
    return regridded(planned.main.metadata, result.from_source, shape, itemsize, given.axes, given.types).layout
