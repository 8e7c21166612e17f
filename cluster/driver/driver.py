"""The driver: runs a request, be it for one array, for many, for `measure` or for `stats`."""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from tilewright.cluster.driver import summary
from tilewright.cluster.driver.batch import Batch
from tilewright.cluster.driver.dry_run import dry_run
from tilewright.cluster.driver.memory_plan import MemoryPlan, plan_memory
from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.driver.outcome import output_result, refuse_whole_groups, require_any_job, run_result
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.engine.engine import Engine
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.pools.pool import Pool
from tilewright.cluster.pools.preemption import WARNING_SECONDS, Preemption
from tilewright.core.control import PREEMPTION_REASON, SuspendControl
from tilewright.core.errors import RefusedError, TilewrightError, refusing_unreadable
from tilewright.core.formatting import format_nouns
from tilewright.core.result import Result
from tilewright.core.validation import parse_choice, parse_size, require_positive
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.tasks.planning.format_1.choice import log_earlier_meanings
from tilewright.tasks.planning.limits import require_gpu_codecs, require_streamable
from tilewright.tasks.planning.option_values import parse_stream
from tilewright.tasks.planning.options import DeviceChoice, RunOptions
from tilewright.tasks.planning.request import PlannedJob, Request

log = logging.getLogger(__name__)


def drive(request: Request, progress: Progress, command: str | None = None, keep_for: float = 0.0) -> Result:
    """Plans a request, and runs its jobs. Returns only if every output is complete, or for a dry run.

    `command` is the command line that made the request, for `status` to print. A private Ray is kept for `keep_for`
    seconds afterwards.
    """
    began, options = time.monotonic(), request.options
    settings, preemption = parse_settings(options), parse_preemption(options)
    with suspending() as control, refusing_unreadable(), contextlib.ExitStack() as stack:
        planned = plan_jobs(request, settings, control)  # Before any remark about devices, so a refusal stands alone.
        log_earlier_meanings(planned)
        pool = open_pool(
            control.check,
            device=options["device"],
            workers=options["workers"] and int(options["workers"]),
            address=options["address"],
            inline=options["inline"],
            gpu_fraction=options["gpu_fraction"],
            preemption=preemption,
            priority=int(options["priority"]),
            grace=settings.grace,
            keep_for=keep_for,
        )
        stack.callback(pool.close)
        memory = fit_to_pool(planned, pool, settings)
        if options["dry_run"]:
            if settings.check:
                log.info("A dry run computes nothing, so the halo was not checked. Try --check with --region.")
            return dry_run(planned, settings, control, command, pool, memory)

        for note in memory.notes:
            log.info(note)
        if preemption:
            stack.enter_context(preemption.watching(lambda: control.suspend(PREEMPTION_REASON)))
        result, _ = run_jobs(planned, pool, settings, control, progress, began, command)
        for each in planned:
            each.clean_up()
        return result


def plan_jobs(request: Request, settings: EngineSettings, control: SuspendControl) -> list[PlannedJob]:
    """Plans a request, and refuses it unless some job can run. It writes nothing."""
    planned = request.plan(control.check)
    require_any_job(planned)
    if settings.stream:
        require_streamable(next(each.job for each in planned if each.job), len(planned))
        if not request.options["dry_run"]:
            settings.stream.require_reachable(control.check)
    return planned


def fit_to_pool(planned: Sequence[PlannedJob], pool: Pool, settings: EngineSettings) -> MemoryPlan:
    """Plans the workers' memory, and refuses the jobs that this pool cannot run."""
    jobs = [each.job for each in planned if each.job]
    memory = plan_memory(planned, pool, settings.memory)
    refuse_whole_groups(planned)
    require_any_job(planned)
    if settings.codec_device == "gpu":
        for job in jobs:
            require_gpu_codecs(job, gpu=pool.gpu)
    return memory


def run_jobs(
    planned: Sequence[PlannedJob],
    pool: Pool,
    settings: EngineSettings,
    control: SuspendControl,
    progress: Progress,
    began: float,
    command: str | None = None,
) -> tuple[Result, RunStats]:
    """Runs planned jobs on a pool that the caller owns. `began` is the run's start, by `time.monotonic`."""
    if len(planned) > 1:
        batch = Batch(planned, pool, settings, control, progress)
        return batch.run(command, began), batch.stats

    # A job that is alone has the whole pool, shows each stage's progress, and raises its own error.
    (only,) = planned
    assert only.job
    engine = Engine(only.job, pool, replace(settings, tile=only.tile), control, progress)
    nouns = format_nouns(stage.target.layout.noun for stage in only.job.stages)

    def conclude(state: str, error: str | None = None) -> Result:
        progress.end()
        outcome = output_result(engine.stats, only.path, state, command, error)
        outputs = [only.conclude(outcome) if state == "complete" else outcome]
        result = run_result(engine.stats, outputs, state, time.monotonic() - began, error)
        if engine.stats.workers or not error:
            log.info("\n".join(summary.closing_lines(result, engine.stats, nouns)))
        return result

    try:
        engine.run(RunStatus(command=command))
    except RefusedError:
        raise
    except TilewrightError as error:
        error.result = conclude(error.state, str(error))
        raise
    finally:
        progress.end()
    return conclude("complete"), engine.stats


def parse_settings(options: RunOptions) -> EngineSettings:
    """Checks the options that say how a job runs, and returns those that the engine acts on."""
    parse_choice("--device", options["device"], get_args(DeviceChoice))
    workers = require_positive("--workers", options["workers"])
    if workers and not isinstance(workers, int | np.integer):
        raise RefusedError(f"--workers must be a whole number, but is {workers!r}.")
    if not isinstance(options["priority"], int | np.integer):
        raise RefusedError(f"--priority must be a whole number, but is {options['priority']!r}.")
    require_positive("--gpu-fraction", options["gpu_fraction"])
    return EngineSettings(
        memory=parse_size("--memory", options["memory"]),
        codec_device=parse_choice("--codec-device", options["codec_device"], get_args(DeviceChoice)),
        tile_timeout=require_positive("--tile-timeout", options["tile_timeout"]),
        grace=require_positive("--grace", options["grace"]),
        check=options["check"],
        stream=parse_stream(options["emit"], options["emit_rate"], options["emit_mtu"]),
    )


def parse_preemption(options: RunOptions) -> Preemption | None:
    """The watch that --preemption asks for."""
    cloud = parse_choice("--preemption", options["preemption"] or None, WARNING_SECONDS)
    return Preemption.for_cloud(cloud) if cloud else None
