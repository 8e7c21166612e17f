"""`tw.run`."""

import contextlib
import inspect
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal, get_args

from tilewright._terminal.progress import Display
from tilewright.cluster.driver import dry_run as _dry_run
from tilewright.cluster.driver import outcome as _outcome
from tilewright.cluster.driver.batch import Batch, PlannedJob, require_some
from tilewright.cluster.driver.memory_plan import plan_memory
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.driver.summary import closing_lines
from tilewright.cluster.engine.engine import Engine
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.pools.pool import Pool
from tilewright.cluster.pools.preemption import WARNING_SECONDS, Preemption
from tilewright.core.control import Control
from tilewright.core.errors import RefusedError, TilewrightError, refusing_unreadable, suggest
from tilewright.core.result import Result
from tilewright.core.values import ShapeLike, choice, parse_size, positive
from tilewright.storage.checkpoint.consent import Accepted
from tilewright.storage.locations import Location, store_at
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning import options as _options
from tilewright.tasks.planning import patterns
from tilewright.tasks.planning.array_jobs import array_jobs
from tilewright.tasks.planning.limits import require_gpu_codecs, require_streamable
from tilewright.tasks.planning.options import Device, Nodata, Region
from tilewright.tasks.planning.patterns import Sources
from tilewright.tasks.planning.planner import Format, Planner, Pyramid, checked_inputs
from tilewright.tasks.steps.step import Step, StepType
from tilewright.tasks.usercode.importing import require_not_importing

# The command line that made this call, for `status` to print.
COMMAND: ContextVar[str | None] = ContextVar("command", default=None)
# Takes the place of the terminal's display, in a submitted job.
DISPLAY: ContextVar[Display | None] = ContextVar("display", default=None)


def run(
    source: Sources,
    output: Location,
    *steps: Step | StepType,
    inputs: Mapping[str, Location] | None = None,
    region: Region | None = None,
    mask: Location | None = None,
    nodata: Nodata | None = None,
    pyramid: bool | int = False,
    pyramid_method: Literal["mean", "max", "mode"] | None = None,
    device: Device = "auto",
    workers: int | None = None,
    gpu_fraction: float | None = None,
    address: str | None = None,
    preemption: Literal["aws", "gcp", "azure"] | None = None,
    inline: bool = False,
    tile: ShapeLike | None = None,
    chunks: ShapeLike | None = None,
    shards: ShapeLike | None = None,
    compressor: Literal["zstd", "blosc", "gzip", "none"] | None = None,
    codec_device: Device = "auto",
    zarr_format: Literal[2, 3] | None = None,
    emit: str | None = None,
    emit_rate: int | str | None = None,
    emit_mtu: int | None = None,
    memory: int | str | None = None,
    tile_timeout: float | None = None,
    grace: float = 5.0,
    check: bool | None = None,
    accept: str | Sequence[str] | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> Result:
    """Applies the steps to the Zarr array `source`, and writes `output`. The same call resumes.

    `source` may also be a list or a glob, if `output` is a pattern such as "out/{name}.zarr".
    The keywords are the options of `tilewright run`. Returns only if the output is complete, or for
    a dry run. Otherwise raises RefusedError, FailedError or SuspendedError.
    """
    began = time.monotonic()
    require_not_importing()
    _options.require_workers(device, workers)
    options = EngineSettings(
        memory=parse_size("--memory", memory),
        codec_device=choice("--codec-device", codec_device, get_args(Device)),
        tile_timeout=positive("--tile-timeout", tile_timeout),
        grace=positive("--grace", grace),
        check=check,
        stream=_options.stream(emit, emit_rate, emit_mtu),
    )
    positive("--gpu-fraction", gpu_fraction)
    notice = Preemption.of(choice("--preemption", preemption, WARNING_SECONDS)) if preemption else None
    display = DISPLAY.get() or Display(quiet=quiet, plain=inline)
    with suspending() as control, refusing_unreadable():
        wanted = Format(chunks, shards, compressor, zarr_format)
        levels = Pyramid.parse(pyramid, pyramid_method)
        planner = Planner(
            steps,
            tile=tile,
            wanted=wanted,
            overwrite=overwrite,
            accepted=Accepted.parse(accept),
            region=region,
            nodata=nodata,
            pyramid=levels,
        )
        # Before any remark about devices, so that a refusal stands alone.
        items = plan_items(planner, source, output, checked_inputs(inputs or {}), mask, control)
        jobs = [item.job for item in items if item.job]
        if options.stream:
            require_streamable(jobs[0], len(items))
            if not dry_run:
                options.stream.require_open(control.check)
        pool = open_pool(
            display.say,
            control.check,
            device=device,
            workers=workers and int(workers),
            address=address,
            inline=inline,
            gpu_fraction=gpu_fraction,
            preemption=notice,
        )
        with contextlib.closing(pool), contextlib.ExitStack() as stack:
            fitted = plan_memory(items, planner.replan, pool, options.memory)
            require_some(items)
            for job in jobs if codec_device == "gpu" else ():
                require_gpu_codecs(job, gpu=pool.gpu)
            if dry_run:
                if check:
                    display.say("A dry run computes nothing, so the halo was not checked. Try --check with --region.")
                return _dry_run.dry_run(items, options, control, COMMAND.get(), pool, fitted)
            for note in fitted.notes:
                display.say(note)
            if notice:
                stack.enter_context(notice.watched(lambda: control.suspend("a preemption notice"), display.say))
            if len(items) > 1:
                return Batch(items, pool, options, control, display).run({"command": COMMAND.get()}, began)
            return execute(jobs[0], pool, replace(options, tile=items[0].tile), control, display, began)[0]


DEFAULTS = {name: p.default for name, p in inspect.signature(run).parameters.items() if p.kind is p.KEYWORD_ONLY}


def with_defaults(given: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """For a function that takes some of the keywords of `run`."""
    require_not_importing()
    for name in given:
        if name not in names:
            raise RefusedError(f"There is no option '{name}'. {suggest(name, names)}")
    return {name: given.get(name, DEFAULTS[name]) for name in names}


def plan_items(
    planner: Planner,
    sources: Sources,
    output: Location,
    inputs: Mapping[str, Location],
    mask: Location | None,
    control: Control,
) -> list[PlannedJob]:
    """One item for each array. Refuses the run only if no array can be processed."""
    items: list[PlannedJob] = []

    @contextlib.contextmanager
    def set_aside(location: Location) -> Iterator[None]:
        try:
            with refusing_unreadable():
                yield
        except RefusedError as error:
            items.append(PlannedJob(store_at(location).root, error=error))

    named = patterns.named(sources, output)
    planner.outputs += [patterns.filled(output, name) for name in named]
    if len(named) > 1:
        read = [*inputs.values(), *([] if mask is None else [mask])]
        places = [[patterns.filled(each, name) for each in (output, source, *read)] for name, source in named.items()]
        patterns.require_apart([(target, reads) for target, *reads in places], overwrite=planner.overwrite)
    for name, source in named.items():
        further = {key: patterns.filled(location, name) for key, location in inputs.items()}
        with set_aside(target := patterns.filled(output, name)):
            for member in array_jobs(source, target, as_image=bool(planner.pyramid)):
                control.check()
                with set_aside(member.output):
                    job, tile = planner.plan(member, further, patterns.filled(mask, name))
                    job.output.inspect()
                    items.append(PlannedJob(job.output.store.root, job, tile))
    require_some(items)
    return items


def execute(
    job: Job, pool: Pool, options: EngineSettings, control: Control, display: Display, began: float
) -> tuple[Result, RunStats]:
    """Runs a job on workers that the caller owns."""
    engine, command = Engine(job, pool, options, control, display), COMMAND.get()
    nouns = {stage.target.layout.noun for stage in job.stages}
    noun = nouns.pop() if len(nouns) == 1 else "stored object"

    def conclude(state: str, error: str | None = None) -> Result:
        display.close()
        outcome = _outcome.output_of(engine.stats, job.output.store.root, state, command, error)
        result = _outcome.result_of(engine.stats, [outcome], state, time.monotonic() - began, error)
        if engine.stats.workers or not error:
            display.say("\n".join(closing_lines(result, engine.stats, noun)))
        return result

    try:
        engine.run({"command": command})
    except RefusedError:
        raise
    except TilewrightError as error:
        error.result = conclude(error.state, str(error))
        raise
    finally:
        display.close()
    return conclude("complete"), engine.stats
