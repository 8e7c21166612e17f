"""Calls of `measure` and `stats`: jobs whose result is a file, with their checkpoint beside it."""

import functools
import logging
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import xxhash

from tilewright.core.control import InterruptCheck
from tilewright.core.errors import RefusedError, none_if_invalid
from tilewright.core.result import OutputResult
from tilewright.core.validation import parse_choice
from tilewright.storage.arrays.documents import dump_json
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.conventions.grids.physical_frame import PhysicalFrame
from tilewright.storage.formats.reading import Reading
from tilewright.storage.formats.slices.pattern import without_fields
from tilewright.storage.locations import Location, store_at
from tilewright.storage.outputs.files import table_files
from tilewright.storage.outputs.files.result_file import CHECKPOINT_SUFFIX, ResultFile
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import BlockComputation, Blocks, merged_tables, table_stage
from tilewright.tasks.analysis.measuring import IMAGE, MeasurePlan, parse_background, plan_measure, with_zero_as_label
from tilewright.tasks.analysis.object_sums import parse_statistics
from tilewright.tasks.analysis.statistics import DEFAULT_BINS, DEFAULT_PERCENTILES, plan_stats
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import choose_block
from tilewright.tasks.planning.array_pairs import ArrayPair, input_for
from tilewright.tasks.planning.format_1.choice import plan_as_begun
from tilewright.tasks.planning.format_1.nodata import with_format_1_nodata
from tilewright.tasks.planning.format_1.output import with_format_1_record
from tilewright.tasks.planning.inputs.axis_pairing import image_axes
from tilewright.tasks.planning.inputs.input_grids import require_image_on_grid
from tilewright.tasks.planning.inputs.pixel_size import PixelSizes
from tilewright.tasks.planning.inputs.sources import OpenedArray, open_array
from tilewright.tasks.planning.memory_remedies import Alternative
from tilewright.tasks.planning.patterns import NAME, is_many, is_pattern, named_sources, require_apart, with_name
from tilewright.tasks.planning.request import PlannedJob, Request, recording_refusal
from tilewright.tasks.planning.tables.file_job import file_job, require_free, table_job
from tilewright.tasks.planning.tables.measure_units import physical_frame
from tilewright.tasks.steps.decoding import decoding_identity
from tilewright.tasks.usercode.identity.fingerprint import describe_value

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _SummaryRequest(Request):
    """Reduces each source to tables, and makes a file of those. `output` is --to."""

    def plan(self, interrupt: InterruptCheck) -> list[PlannedJob]:
        output, many = self.output, is_many(self.sources)
        if many and output is None:
            output = self._default_pattern
        elif many and not is_pattern(output):
            raise RefusedError("Many sources need a file each. Put {name} in --to, or leave --to out.")
        if output is not None:
            sources = named_sources(self.sources, output)
        else:  # A glob is expanded against a pattern of outputs. This one is hidden, so it matches no source.
            sources = named_sources(self.sources, f".{NAME}-stats" if many else "")
        if len(sources) > 1 and output is not None:
            places = [(with_name(output, name), self._reads(name, source)) for name, source in sources.items()]
            require_apart(places, overwrite=self.options["overwrite"])
        planned: list[PlannedJob] = []
        for name, source in sources.items():
            interrupt()
            file = with_name(output, name)
            with recording_refusal(source if file is None else file, planned):
                planned.append(self._plan_checked(name, source, file))
        return planned

    def _plan_checked(self, name: str, source: Location, to: Location | None) -> PlannedJob:
        """The job of one source. Refuses it if its checkpoint or its file holds something else."""

        def plan(reading: Reading) -> list[PlannedJob]:
            planned = self._plan_one(name, source, to, reading)
            return [
                replace(planned, job=planned.job and with_format_1_record(planned.job)) if reading.format_1 else planned
            ]

        (planned,) = plan_as_begun(self._checkpoint(source, to), self.options, plan)
        if planned.error:
            raise planned.error
        assert planned.job
        require_free(planned.job)
        return planned

    @abstractmethod
    def _checkpoint(self, source: Location, to: Location | None) -> Store:
        """The place of the checkpoint of one source's job."""

    @property
    def _default_pattern(self) -> str | None:
        """The files of many sources without --to."""
        return None

    def _reads(self, name: str, source: Location) -> list[Location]:
        """All the arrays that the job of this source reads."""
        return [source]

    @abstractmethod
    def _plan_one(self, name: str, source: Location, to: Location | None, reading: Reading) -> PlannedJob:
        """The job of one source, which goes by `name` in patterns."""

    def _identity(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The identity of a job whose tables these parameters decide."""
        return {"steps": {self.title: {"version": 1, "parameters": parameters}}}


@dataclass(frozen=True, kw_only=True)
class MeasureRequest(_SummaryRequest):
    """Writes a table of the objects in each array of labels."""

    image: Location | None = None  # For many sources it may be a pattern.
    stats: Sequence[str] | str | None = None
    units: str = "pixel"
    pixel_size: str | Mapping[str, float | str] | None = None
    background: int | str | None = 0

    @property
    def title(self) -> str:
        return "measure"

    def with_inputs_at(self, respell: Callable[[Location], str]) -> Self:
        return self if self.image is None else replace(self, image=respell(self.image))

    @property
    def _default_pattern(self) -> str:
        return f"{NAME}-objects.csv"

    def _reads(self, name: str, source: Location) -> list[Location]:
        return [source] if self.image is None else [source, with_name(self.image, name)]

    def _file(self, source: Location, to: Location | None) -> ResultFile:
        return ResultFile(store_at(with_name(self._default_pattern, _stem(source)) if to is None else to))

    def _checkpoint(self, source: Location, to: Location | None) -> Store:
        return self._file(source, to).checkpoint

    def _plan_one(self, name: str, source: Location, to: Location | None, reading: Reading) -> PlannedJob:
        nodata = self.options["nodata"]
        for option, value in (("--nodata", nodata), ("--stats", self.stats)):
            if value is not None and self.image is None:
                raise RefusedError(
                    f"{option} is for the image, and none was given. Name one after the labels, or leave it out."
                )
        file = self._file(source, to)
        table_files.require_format(file.name)
        arrays = {SOURCE: _open(source, file.checkpoint, None, reading)}
        if self.image is not None:
            arrays[IMAGE] = _open(with_name(self.image, name), file.checkpoint, nodata, reading)
        named = image_axes(arrays[SOURCE], arrays[IMAGE]) if IMAGE in arrays and not reading.format_1 else None
        background = parse_background(self.background, arrays[SOURCE].description)
        labels = arrays[SOURCE].description if background == 0 else with_zero_as_label(arrays[SOURCE].description)
        measuring = plan_measure(labels, arrays[IMAGE].description if IMAGE in arrays else None, named)
        if IMAGE in arrays and not reading.format_1:
            require_image_on_grid(arrays[SOURCE], arrays[IMAGE], measuring.image_axes)
            _warn_if_swapped(arrays[SOURCE], arrays[IMAGE])
        frame = self._frame(arrays, measuring)
        measuring = replace(measuring, statistics=parse_statistics(self.stats), background=background, frame=frame)
        inputs = {key: array.source for key, array in arrays.items()}
        if not reading.format_1 and not _began_without_slabs(file.checkpoint, measuring, inputs):
            measuring = measuring.in_slabs(inputs)
        stages = measuring.stages(inputs, file.checkpoint)
        parameters = {f"{key} nodata": describe_value(array.description.nodata) for key, array in arrays.items()}
        parameters |= _decodings(arrays)
        if measuring.named_axes:
            parameters["image axes"] = list(measuring.named_axes)
        # The other options only change the file, so the same sums serve.
        if further := measuring.intensities.further_columns:
            parameters["stats"] = further
        if measuring.background != 0:
            parameters["background"] = "none" if measuring.background is None else measuring.background
        identity = self._identity(parameters | {"channel_axis": measuring.channel})
        details = {"units": measuring.units} if measuring.frame else {}
        replan = functools.partial(_replan, stages)
        return table_job(identity, stages, file, measuring.whole_table, self.options, replan, details)

    def _frame(self, arrays: dict[str, OpenedArray], measuring: MeasurePlan) -> PhysicalFrame | None:
        """The frame that --units asks for, if it is not that of the pixels."""
        sizes = PixelSizes.parse(self.pixel_size)
        if parse_choice("--units", self.units, ("pixel", "physical")) == "physical":
            return physical_frame(arrays[SOURCE], arrays.get(IMAGE), measuring.image_axes, sizes)
        if sizes:
            raise RefusedError("--pixel-size is for physical units. Add --units physical, or leave it out.")
        return None


@dataclass(frozen=True, kw_only=True)
class StatsRequest(_SummaryRequest):
    """Finds the statistics of each source. Without a file, its checkpoint is hidden, and deleted in the end."""

    percentiles: Sequence[float] | str = DEFAULT_PERCENTILES
    bins: int = DEFAULT_BINS
    channel_axis: int | str | None = None

    @property
    def title(self) -> str:
        return "stats"

    def with_inputs_at(self, respell: Callable[[Location], str]) -> Self:
        return self

    def _checkpoint(self, source: Location, to: Location | None) -> Store:
        return self._hidden_checkpoint(source) if to is None else ResultFile(store_at(to)).checkpoint

    def _plan_one(self, name: str, source: Location, to: Location | None, reading: Reading) -> PlannedJob:
        file = None if to is None else ResultFile(store_at(to))
        if file and file.name.lower().endswith((".csv", ".parquet")):  # As `measure` takes.
            raise RefusedError(f"Statistics are written as JSON, but --to is {file.name}. Give a .json file.")
        checkpoint = self._checkpoint(source, to)
        array = _open(source, checkpoint, self.options["nodata"], reading)
        counting = plan_stats(array.with_details(None).description, self.channel_axis, self.bins, self.percentiles)
        parameters = {"channel_axis": counting.channel, "nodata": describe_value(array.description.nodata)}
        parameters |= _decodings({SOURCE: array})
        # Narrower types are counted value by value, so their tables serve any bins and percentiles.
        if counting.needs_second_pass:
            parameters |= {"bins": counting.bins, "percentiles": list(counting.percentiles)}
        statistics: list[dict[str, Any]] = []
        stages = counting.stages(array.source, checkpoint)

        def content(staging: Staging, interrupt: InterruptCheck) -> Iterable[bytes]:
            statistics.extend(counting.describe(*merged_tables(stages, checkpoint)))
            return [dump_json(statistics)]

        def conclude(result: OutputResult) -> OutputResult:
            return replace(result, source=array.source.store.root, statistics=statistics)

        def clean_up() -> None:
            if not file:
                shutil.rmtree(checkpoint.root, ignore_errors=True)

        job = file_job(self._identity(parameters), stages, checkpoint, file, content, self.options)
        return PlannedJob(
            checkpoint.root, job, replan=functools.partial(_replan, stages), conclude=conclude, clean_up=clean_up
        )

    def _hidden_checkpoint(self, source: Location) -> Store:
        """A place in the current folder that only the same question about the same source leads to."""
        asked = repr([store_at(source).root, self.percentiles, self.bins, self.channel_axis, self.options["nodata"]])
        if self.options["stored_values"]:
            asked += " stored values"
        return store_at(f".{_stem(source)}-stats-{xxhash.xxh3_64_hexdigest(asked.encode())}{CHECKPOINT_SUFFIX}")


def _warn_if_swapped(labels: OpenedArray, image: OpenedArray) -> None:
    """Warns if only the image is marked as labels. That is no error, since other programs do not mark theirs."""
    if image.description.categorical and not image.description.binary and not labels.description.categorical:
        log.warning(
            f"The image, {image.source.store}, holds labels, and each value of {labels.source.store} is taken for "
            "an object. If you meant the reverse, give the labels first."
        )


def _began_without_slabs(checkpoint: Store, measuring: MeasurePlan, inputs: dict[str, Source]) -> bool:
    """Whether a checkpoint is that of these arrays, and has all of the image's channels in each block."""
    stored = none_if_invalid(lambda: read_record(checkpoint))
    layouts = {name: each.layout.describe() for name, each in inputs.items()}
    if stored is None or stored.identity.get("inputs") != layouts:
        return False
    return bool(stored.stages[0]["layout"] == measuring.stages(inputs, checkpoint)[0].target.layout.describe())


def _stem(location: Location) -> str:
    """The name of a source, up to its first dot."""
    name = store_at(location).split()[1]
    return (without_fields(name) if "{" in name else name).partition(".")[0] or "array"


def _open(location: Location, checkpoint: Store, nodata: float | str | None, reading: Reading) -> OpenedArray:
    """Opens an array of real values, or an image's full resolution."""
    pair = ArrayPair(location, checkpoint.root, reading=reading)
    array = open_array(input_for(pair, location), checkpoint, missing=nodata, reading=reading)
    if reading.format_1:
        array = with_format_1_nodata(array, nodata, checkpoint)
    if array.description.dtype.kind == "c":
        raise RefusedError(f"{array.source.store} holds complex numbers. Use a task to take their magnitude first.")
    return array


def _decodings(arrays: dict[str, OpenedArray]) -> dict[str, Any]:
    """The part of a job's identity that says how those of its arrays that need it are decoded."""
    encoded = {key: array.description for key, array in arrays.items() if array.description.is_encoded}
    return {f"{key} decoding": decoding_identity(description) for key, description in encoded.items()}


def _replan(planned: Sequence[Stage], alternative: Alternative) -> list[Stage]:
    """Those of a job's stages that read arrays, with other chunks of those."""
    stages = []
    for stage in planned:
        if isinstance(stage.computation, BlockComputation):
            inputs = {name: alternative.rechunked(name, source) for name, source in stage.inputs.items()}
            before, block = stage.computation.blocks, choose_block(inputs[SOURCE].layout)
            blocks = Blocks(before.shape, before.block[: -len(block)] + block)  # Any slabs come first, and stay.
            stages.append(table_stage(stage.name, inputs, replace(stage.computation, blocks=blocks), blocks.grid))
    return stages
