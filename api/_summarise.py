"""`tw.measure` and `tw.stats`: jobs whose result is a file, with their checkpoint beside it."""

import contextlib
import functools
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

import numpy as np
import xxhash

from tilewright._run import execute, with_defaults
from tilewright._terminal.progress import Display
from tilewright.cluster.driver.batch import PlannedJob, require_some
from tilewright.cluster.driver.memory_plan import plan_memory
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.core.errors import RefusedError, refusing_unreadable
from tilewright.core.formatting import format_shape
from tilewright.core.result import Result
from tilewright.core.values import parse_size, whole_number
from tilewright.storage.arrays.metadata import EMPTY, dump
from tilewright.storage.arrays.tables import Table
from tilewright.storage.checkpoint.consent import Accepted
from tilewright.storage.conventions.description import ArrayInfo
from tilewright.storage.locations import Location, store_at
from tilewright.storage.outputs import table_files
from tilewright.storage.outputs.result_file import SUFFIX, ResultFile
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.blocks import Merge, result_of
from tilewright.tasks.analysis.measuring import IMAGE, Measuring
from tilewright.tasks.analysis.statistics import Counting
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Job, Stage
from tilewright.tasks.planning import options as _options
from tilewright.tasks.planning.array_jobs import ArrayJob, input_for
from tilewright.tasks.planning.memory_remedies import replan_summary
from tilewright.tasks.planning.options import Device, Nodata
from tilewright.tasks.planning.sources import Opened, open_array
from tilewright.tasks.planning.stages import assemble
from tilewright.tasks.steps.step import axis_number
from tilewright.tasks.usercode.fingerprint import describe_value

BINS = 256
PERCENTILES = (1.0, 5.0, 25.0, 50.0, 75.0, 95.0, 99.0)
_MOST_BINS = _MOST_CHANNELS = 1 << 14
_MOST_PERCENTILES = 101


class SummaryOptions(TypedDict, total=False):
    """The keywords of `run` that `measure` and `stats` take too."""

    nodata: Nodata | None
    device: Device
    workers: int | None
    address: str | None
    inline: bool
    memory: int | str | None
    accept: str | Sequence[str] | None
    overwrite: bool
    quiet: bool


OPTIONS = list(SummaryOptions.__annotations__)


def measure(
    labels: Location,
    image: Location | None = None,
    *,
    to: Location | None = None,
    **options: Unpack[SummaryOptions],
) -> Result:
    """Writes a table of each object's size, box and centroid, and its mean in `image`. The same call resumes.

    image: its missing cells, which `nodata` may name, count for nothing.
    to: a .csv or .parquet file. By default NAME-objects.csv in the current folder.
    options: nodata, device, workers, address, inline, memory, accept, overwrite and quiet, as for `run`.
    """
    chosen = with_defaults(options, OPTIONS)
    nodata = chosen.pop("nodata")
    if nodata is not None and image is None:
        raise RefusedError("--nodata is for the image, and none was given. Name one after the labels, or leave it out.")
    with refusing_unreadable():
        file = ResultFile(store_at(f"{_stem(labels)}-objects.csv" if to is None else to))
        table_files.require_format(file.name)
        store = file.checkpoint
        arrays = {SOURCE: _open(labels, store, None)} | ({} if image is None else {IMAGE: _open(image, store, nodata)})
        measuring = _measuring(arrays[SOURCE].info, arrays[IMAGE].info if image is not None else None)
        stages = measuring.stages({name: array.source for name, array in arrays.items()}, store)
    parameters = {f"{name} nodata": describe_value(array.info.nodata) for name, array in arrays.items()}
    table: dict[str, Any] = {"path": file.place.root}

    def content(tables: list[Table]) -> Iterable[bytes]:
        columns = measuring.columns(*tables)
        table["rows"] = len(columns["label"])
        return table_files.encoded(file.name, columns)

    summary = _Summary("measure", parameters | {"channel_axis": measuring.channel}, stages, store, file, content)
    return replace(summary.run(**chosen), table=table)


def stats(
    source: Location,
    *,
    to: Location | None = None,
    percentiles: Sequence[float] | str = PERCENTILES,
    bins: int = BINS,
    channel_axis: int | str | None = None,
    **options: Unpack[SummaryOptions],
) -> Result:
    """Finds each channel's count, range, mean, deviation, histogram and percentiles. The same call resumes.

    to: a JSON file to write them to. Without one, the checkpoint is hidden in the current folder until the job ends.
    channel_axis: by number or name, if not the metadata's; or "none" to take all cells together.
    options: nodata, device, workers, address, inline, memory, accept, overwrite and quiet, as for `run`.
    """
    chosen = with_defaults(options, OPTIONS)
    nodata = chosen.pop("nodata")
    with refusing_unreadable():
        file = None if to is None else ResultFile(store_at(to))
        if file and file.name.lower().endswith((".csv", ".parquet")):  # As `measure` takes.
            raise RefusedError(f"Statistics are written as JSON, but --to is {file.name}. Give a .json file.")
        asked = repr([store_at(source).root, percentiles, bins, channel_axis, nodata])
        hidden = f".{_stem(source)}-stats-{xxhash.xxh3_64_hexdigest(asked.encode())}{SUFFIX}"
        store = file.checkpoint if file else store_at(hidden)
        array = _open(source, store, nodata)
        counting = _counting(array.info, channel_axis, bins, percentiles)
        stages = counting.stages(array.source, store)
    parameters = {"channel_axis": counting.channel, "nodata": describe_value(array.info.nodata)}
    if counting.wide:  # Of a narrower type, the counts answer any such question.
        parameters |= {"bins": counting.bins, "percentiles": list(counting.percentiles)}
    found: list[dict[str, Any]] = []

    def content(tables: list[Table]) -> Iterable[bytes]:
        found.extend(counting.describe(*tables))
        return [dump(found)]

    summary = _Summary("stats", parameters, stages, store, file, content)
    chosen["overwrite"] = chosen["overwrite"] or not file  # A hidden checkpoint is nobody's to keep.
    result = summary.run(**chosen)
    if not file:
        shutil.rmtree(store.root, ignore_errors=True)
    return replace(result, statistics=found)


@dataclass(frozen=True)
class _Summary:
    name: str
    parameters: dict[str, Any]
    stages: list[Stage]
    store: Store
    file: ResultFile | None
    content: Callable[[list[Table]], Iterable[bytes]]  # Of the file, from the merged tables.

    def run(
        self,
        *,
        device: Device,
        workers: int | None,
        address: str | None,
        inline: bool,
        memory: int | str | None,
        accept: str | Sequence[str] | None,
        overwrite: bool,
        quiet: bool,
    ) -> Result:
        began, display = time.monotonic(), Display(quiet=quiet, plain=inline)
        _options.require_workers(device, workers)
        options = EngineSettings(memory=parse_size("--memory", memory))
        with suspending() as control, refusing_unreadable():
            job = self._job(overwrite, Accepted.parse(accept))
            count = workers and int(workers)
            pool = open_pool(display.say, control.check, device=device, workers=count, address=address, inline=inline)
            with contextlib.closing(pool):
                items = [PlannedJob(self.store.root, job)]
                fitted = plan_memory(items, replan_summary, pool, options.memory)
                require_some(items)
                for note in fitted.notes:
                    display.say(note)
                return execute(job, pool, options, control, display, began)[0]

    def _job(self, overwrite: bool, accepted: Accepted) -> Job:
        identity = {"steps": {self.name: {"version": 1, "parameters": self.parameters}}}
        # A checkpoint is kept in an array, whose attributes say whether its job is complete.
        job = assemble(self.store, EMPTY, self.stages, identity, overwrite, accepted)
        found = job.output.inspect()
        if self.file:
            sources = [source.store for stage in self.stages for source in stage.inputs.values()]
            self.file.require_free(sources, overwrite=overwrite, resumes=found is not None)
        return replace(job, finish=functools.partial(self._finish, overwrite), file=self.file)

    def _finish(self, overwrite: bool, staging: Staging) -> None:
        merges = [stage for stage in self.stages if isinstance(stage.computation, Merge)]
        parts = self.content([self._merged(stage) for stage in merges])
        if self.file:
            self.file.write(staging, parts, overwrite=overwrite)

    def _merged(self, stage: Stage) -> Table:
        source = result_of(stage, self.store)
        return source.table((0,), source.read([(0,)])[0])


def _stem(location: Location) -> str:
    return store_at(location).split()[1].partition(".")[0] or "array"


def _open(location: Location, store: Store, nodata: float | str | None) -> Opened:
    array = open_array(input_for(ArrayJob(location, store.root), location), store, missing=nodata)
    if array.info.dtype.kind == "c":
        raise RefusedError(f"{array.source.store} holds complex numbers. Use a task to take their magnitude first.")
    return array


def _measuring(labels: ArrayInfo, image: ArrayInfo | None) -> Measuring:
    if labels.dtype.kind == "f":
        raise RefusedError(f"Labels must be integers, but these are {labels.dtype}. Run `label` or `cast` first.")
    if image is None or image.shape == labels.shape:
        return Measuring(labels, image, None)
    for axis in (image.channel, 0, len(image.shape) - 1):
        if axis is not None and (*image.shape[:axis], *image.shape[axis + 1 :]) == labels.shape:
            return Measuring(labels, image, axis)
    raise RefusedError(
        f"The labels have shape {format_shape(labels.shape)}, and the image {format_shape(image.shape)}. It needs their shape, "
        "with at most one more axis, of channels."
    )


def _counting(array: ArrayInfo, channel_axis: int | str | None, bins: int, percentiles: Any) -> Counting:
    channel = array.channel if channel_axis is None else None
    if channel_axis not in (None, "none"):
        numeric = isinstance(channel_axis, str) and channel_axis.lstrip("-").isdecimal()
        channel = axis_number("--channel-axis", int(str(channel_axis)) if numeric else channel_axis, array)
    if channel is not None and array.shape[channel] > _MOST_CHANNELS:
        raise RefusedError(f"There are {array.shape[channel]:,} channels, and the limit is {_MOST_CHANNELS:,}.")
    if whole_number("--bins", bins, least=1) > _MOST_BINS:
        raise RefusedError(f"--bins is {bins:,}, and the limit is {_MOST_BINS:,}.")
    with contextlib.suppress(TypeError, ValueError):
        wanted = tuple(map(float, percentiles.split(",") if isinstance(percentiles, str) else np.ravel(percentiles)))
        if len(wanted) <= _MOST_PERCENTILES and all(0 <= percent <= 100 for percent in wanted):
            return Counting(array, channel, int(bins), wanted)
    raise RefusedError(f"--percentiles takes up to {_MOST_PERCENTILES} numbers from 0 to 100, not {percentiles!r}.")
