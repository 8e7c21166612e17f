"""`run`, `submit`, `measure` and `stats`: the functions that start jobs."""

from collections.abc import Mapping, Sequence
from typing import Literal, Unpack

from tilewright._callback import ProgressCallback
from tilewright._launch import run_here, run_summary, submit_arrays
from tilewright.cluster.submit.client import require_no_local_options
from tilewright.core.errors import without_own_frames
from tilewright.core.result import Result
from tilewright.storage.locations import Location
from tilewright.tasks.analysis.statistics import DEFAULT_BINS, DEFAULT_PERCENTILES
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.options import RunOptions, SubmitOptions, SummaryOptions, with_defaults
from tilewright.tasks.planning.patterns import Sources, source_list
from tilewright.tasks.planning.tables.summary_request import MeasureRequest, StatsRequest
from tilewright.tasks.steps.step import Step, StepType


@without_own_frames
def run(
    source: Sources,
    output: Location,
    *steps: Step | StepType,
    progress: ProgressCallback | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Applies the steps to the Zarr array `source`, and writes `output`. The same call resumes.

    source: may also be a list or a glob, if `output` is a pattern such as "out/{name}.zarr".
    output: a .csv or .parquet file if the last step is a task with table=True.
    progress: is called with a `ProgressUpdate`, up to ten times a second. If it raises, the run suspends with its
        work kept, and that error is raised.
    options: those that `tilewright run --help` lists, such as chunks=(64, 256, 256) or dry_run=True.

    Returns only if the output is complete, or for a dry run. Otherwise raises RefusedError, FailedError or
    SuspendedError.

    Among the options, None means the default and "none" means none. --input is inputs={"NAME": path}, `accept` may be a
    list, `pyramid` is True or a number, and `region` may be np.s_[100:164, :, 2000:].

    `progress` is called at the start and the end of each stage that has work too, and the run waits for each call. A
    run of many arrays reports them as one stage, from another thread.

    Messages go to the `logging` logger "tilewright", at INFO and WARNING. Add a handler there to keep them, since it
    does not pass them on to the root logger. In Jupyter, progress is a live bar and the result shows as a table.

    Several threads may call `run`, `measure` and `stats` at once. They share one private Ray, and each waits for a GPU
    that another holds. A call waits for the others to end if it names another address, or needs GPUs while that Ray was
    started for CPUs.
    """
    request = ArrayRequest(sources=source_list(source), output=output, steps=steps, options=with_defaults(options))
    return run_here(request, callback=progress)


@without_own_frames
def submit(
    source: Sources,
    output: Location,
    *steps: Step | StepType,
    server: str | None = None,
    slurm: int | None = None,
    sbatch: str | Sequence[str] | None = None,
    wait: bool = False,
    **options: Unpack[SubmitOptions],
) -> Result:
    """Has a Ray cluster or Slurm do what `run` would, with no need for this machine to stay on.

    server: Ray's job server, such as http://HEAD:8265. By default RAY_API_SERVER_ADDRESS.
    slurm: instead queue so many single-GPU jobs, which work together and requeue until the output is complete.
    sbatch: options for each of those, such as "--partition=preempt --time=60 --cpus-per-task=8".
    wait: follow the job to its end, then return or raise as `run` does. Otherwise this returns once the
        cluster has accepted the job, with the state "submitted" unless it has ended by then.
    options: the keywords of `run`, but for `address`, `inline` and `join`.
    """
    require_no_local_options(options)
    chosen = with_defaults(options, SubmitOptions)
    request = ArrayRequest(sources=source_list(source), output=output, steps=steps, options=chosen)
    return submit_arrays(request, server, slurm, sbatch, wait=wait)


@without_own_frames
def measure(
    labels: Sources,
    image: Location | None = None,
    *,
    to: Location | None = None,
    stats: Sequence[str] | str | None = None,
    units: Literal["pixel", "physical"] = "pixel",
    pixel_size: str | Mapping[str, float | str] | None = None,
    background: int | Literal["none"] | None = 0,
    submit: bool = False,
    server: str | None = None,
    wait: bool = False,
    **options: Unpack[SummaryOptions],
) -> Result:
    """Writes a table of each object's size, box and centroid, and its mean in `image`. The same call resumes.

    labels: an array, or a list or a glob of them. For many, `to` and `image` may have {name} in them.
    image: its missing values, which `nodata` may name, count for nothing.
    to: a .csv or .parquet file. By default NAME-objects.csv in the current folder.
    stats: some of mean, min, max, sum and std of the image, in place of its mean alone. They come with a count.
    units: "physical" gives physical centroids, and adds each object's area or volume.
    pixel_size: the sizes for those, as for `run`, if neither array states them.
    background: the label that is no object, or None if all are.
    submit: have a Ray cluster do it. `server`, which implies that, and `wait` are as for `submit`.
    options: nodata, stored_values, device, workers, address, inline, memory, priority, accept, overwrite and quiet,
        as for `run`.

    Rows are in rising order of label, and unnamed axes go by number. If the image has one more axis than the labels,
    each intensity has a column for each position N along it, as in mean_intensity_N. With two more it is
    mean_intensity_N_M. With no valid pixel the sum is 0, and the others are NaN, or missing if they are integers. With
    a background other than 0, 0 is a label even if it is the labels' no-data value. Other missing labels are never
    objects.

    Physical units come from an OME-Zarr scale and translation, a file's pixel sizes, a raster's transform, or evenly
    spaced coordinates, and are in `result.table["units"]`. With `pixel_size`, positions count from the first pixel's
    centre.

    Adding or dropping min, max or std, or another background, makes another job. Other changes just write the file
    again. A file that the job did not write is replaced only with `overwrite`, and an edited one only with
    accept="lost-edits". For many sources, each one's `table` is in the result's `outputs`.
    """
    chosen = with_defaults(options, SummaryOptions)
    request = MeasureRequest(
        sources=source_list(labels),
        image=image,
        output=to,
        stats=stats,
        units=units,
        pixel_size=pixel_size,
        background=background,
        options=chosen,
    )
    return run_summary(request, server, submit=submit, wait=wait)


@without_own_frames
def stats(
    source: Sources,
    *,
    to: Location | None = None,
    percentiles: Sequence[float] | str = DEFAULT_PERCENTILES,
    bins: int = DEFAULT_BINS,
    channel_axis: int | str | None = None,
    submit: bool = False,
    server: str | None = None,
    wait: bool = False,
    **options: Unpack[SummaryOptions],
) -> Result:
    """Finds each channel's count, range, mean, deviation, histogram and percentiles. The same call resumes.

    source: an array, or a list or a glob of them. For many, `to` needs {name} in it.
    to: a JSON file to write them to. Without one, the checkpoint is hidden in the current folder until the job ends.
    channel_axis: by number or name, if not the metadata's; or "none" to take all values together.
    submit: have a Ray cluster do it. `server`, which implies that, and `wait` are as for `submit`.
    options: nodata, stored_values, device, workers, address, inline, memory, priority, accept, overwrite and quiet,
        as for `run`.

    The result's `statistics` has, for each channel, its `channel`, any `name`, `count`, `missing`, `min`, `max`,
    `mean`, `std`, `percentiles` and `histogram`, which has `edges` and `counts`. They are NumPy's by default, of the
    physical values as float64. A mean or deviation whose sums overflow is None. There may be up to 101 percentiles,
    16,384 bins and 16,384 channels.
    """
    request = StatsRequest(
        sources=source_list(source),
        output=to,
        percentiles=percentiles,
        bins=bins,
        channel_axis=channel_axis,
        options=with_defaults(options, SummaryOptions),
    )
    return run_summary(request, server, submit=submit, wait=wait)
