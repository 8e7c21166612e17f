"""The driver's part in `--emit`. Workers send the chunks that they compute, and the driver ends the stream."""

import contextlib

import numpy as np

from tilewright.cluster.engine.failures import storage_failure
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.core.control import InterruptCheck
from tilewright.core.logs import job_logger
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stream.emit import Emitter, StreamSettings
from tilewright.tasks.compute.job import Job

log = job_logger(__name__)


def job_stream(job: Job, record: JobRecord, settings: EngineSettings) -> StreamSettings | None:
    """The stream of this job's result, or None if the run sends none."""
    if settings.stream is None:
        return None
    return settings.stream.for_job(record.job_id, job.output.metadata)


def end_stream(
    job: Job, record: JobRecord, settings: EngineSettings, stats: RunStats, interrupt: InterruptCheck
) -> None:
    """Tells the receiver, if there is one, what the complete result holds. Over TCP it then gets what it lacks."""
    stream = job_stream(job, record, settings)
    if stream is None:
        return
    store = job.output.store
    layout = job.output.metadata.layout
    result_stage = next(number for number, stage in enumerate(job.stages) if not stage.target.folder)
    checksums = Ledger(store, record.job_id, result_stage, layout.grid).checksums()
    reused = int(np.count_nonzero(checksums[~stats.stages[result_stage].computed]))
    if reused and not stream.address.reliable:
        log.info(f"{reused:,} {layout.noun}s were finished before this run, and only tcp:// sends those again.")
    try:
        with contextlib.closing(Emitter(stream, interrupt)) as emitter:
            emitter.finish(store, layout, checksums)
    except OSError as error:
        raise storage_failure(job, error) from error
