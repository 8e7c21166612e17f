"""Makes a job whose result is a file, with its checkpoint beside it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tilewright.core.control import InterruptCheck
from tilewright.core.logs import job_logger
from tilewright.core.result import OutputResult
from tilewright.storage.arrays.metadata import EMPTY_METADATA
from tilewright.storage.arrays.tables import Table, row_count
from tilewright.storage.checkpoint.consent import AcceptOption
from tilewright.storage.outputs.files.result_file import ResultFile
from tilewright.storage.outputs.files.table_files import FileTable, encode_file
from tilewright.storage.outputs.files.table_sorting import sorting_folder
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Job, Stage, sources_of
from tilewright.tasks.planning.assemble import assemble
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.planning.request import PlannedJob, Replan

log = job_logger(__name__)

_ROWS_PER_MESSAGE = 10_000_000


def file_job(
    identity: dict[str, Any],
    stages: Sequence[Stage],
    checkpoint: Store,
    file: ResultFile | None,
    content: Callable[[Staging, InterruptCheck], Iterable[bytes]],
    options: RunOptions,
) -> Job:
    """A job that runs these stages, and then writes `content` to the file."""
    overwrite = options["overwrite"] or not file  # A hidden checkpoint is nobody's to keep.
    # A checkpoint is kept in an array, whose attributes say whether its job is complete.
    job = assemble(checkpoint, EMPTY_METADATA, stages, identity, overwrite, AcceptOption.parse(options["accept"]))

    def finish(staging: Staging, interrupt: InterruptCheck) -> None:
        parts = content(staging, interrupt)
        if file:
            with sorting_folder(staging):
                file.write(staging, parts, interrupt, overwrite=overwrite)

    return replace(job, finish=finish, file=file)


def table_job(
    identity: dict[str, Any],
    stages: Sequence[Stage],
    file: ResultFile,
    whole_table: Callable[[Sequence[Stage], Staging, InterruptCheck], FileTable],
    options: RunOptions,
    replan: Replan,
    details: dict[str, Any] | None = None,
) -> PlannedJob:
    """A job whose file is a table. The `table` of its result has the path, the number of rows, and these details."""
    described: dict[str, Any] = {"path": file.location.root, "rows": 0, **(details or {})}

    def counted(parts: Iterable[Table]) -> Iterator[Table]:
        rows = 0
        for part in parts:
            yield part
            before, rows = rows, rows + row_count(part)
            if rows // _ROWS_PER_MESSAGE > before // _ROWS_PER_MESSAGE:
                log.info(f"{rows:,} rows of {file.name} are written.")
        described["rows"] = rows

    def content(staging: Staging, interrupt: InterruptCheck) -> Iterable[bytes]:
        table = whole_table(stages, staging, interrupt)
        return encode_file(file.name, table._replace(parts=counted(table.parts)))

    def conclude(result: OutputResult) -> OutputResult:
        return replace(result, source=stages[0].inputs[SOURCE].store.root, table=described)

    job = file_job(identity, stages, file.checkpoint, file, content, options)
    return PlannedJob(file.checkpoint.root, job, replan=replan, conclude=conclude)


def require_free(job: Job) -> None:
    """Refuses a job whose checkpoint or file holds something else."""
    found = job.output.inspect()
    if isinstance(job.file, ResultFile):
        sources = [source.store for source in sources_of(job.stages).values()]
        job.file.require_free(sources, overwrite=job.output.overwrite, resumes=found is not None)
