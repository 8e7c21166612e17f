"""The state of one output, from its ledger, its lease and a listing of its chunks. No chunk is read."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_first_few
from tilewright.core.redaction import map_strings, redact
from tilewright.core.result import MAX_MISSING_KEYS, Counts, OutputResult, StageResult
from tilewright.storage.arrays.documents import read_document
from tilewright.storage.arrays.listing.objects import presence_mask
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.target import Target, recorded_target
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.ledger import OUTSIDE, Ledger
from tilewright.storage.checkpoint.marks import is_marked_complete, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.outputs.files.result_file import ResultFile
from tilewright.storage.outputs.overwriting.provenance import recorded_sources
from tilewright.storage.stores.store import SIBLING_PREFIX, Store


def recorded_stages(store: Store, record: JobRecord) -> Iterator[tuple[str, Target, Ledger]]:
    """The name, the target and the ledger of each stage of an output's job."""
    for number, stage in enumerate(record.stages):
        target = recorded_target(stage)
        yield stage["name"], target, Ledger(store, record.job_id, number, target.layout.grid)


def last_run(holder: lease.Holder | None, record: JobRecord | None) -> RunStatus:
    """What the latest run has said about itself."""
    status = holder.status if holder else RunStatus()
    if record and record.format_version == 1:  # Those runs did not keep secrets out of it.
        return RunStatus.decode(map_strings(status.encode(), redact))
    return status


def output_status(store: Store) -> tuple[OutputResult, RunStatus]:
    """The state of an output array, and the status of its latest run."""
    record = read_record(store)
    holder = lease.latest_holder(store)
    run = last_run(holder, record)
    is_live = holder is not None and holder.seems_live

    stages = []
    missing_count = 0
    missing_keys: list[str] = []
    for name, target, ledger in recorded_stages(store, record) if record else ():
        done = ledger.recorded()
        # A live run has just looked, and may be removing what is outdated. Temporary arrays are meant to go.
        if not is_live and not target.is_temporary:
            present = presence_mask(store.child(target.folder), target.layout)
            missing = np.flatnonzero(done & ~present & ~ledger.known_absent())
            done[missing] = False
            missing_count += len(missing)
            missing_keys += target.keys(missing[: MAX_MISSING_KEYS - len(missing_keys)])
        outside = int(ledger.omissions()[OUTSIDE].sum())
        done_count = int(done.sum()) - outside
        counts = Counts(ledger.total - outside, done_count, 0, done_count, run.failed.get(name, 0))
        stages.append(StageResult(name, counts))

    all_done = all(stage.objects.done == stage.objects.total for stage in stages)
    says_complete = record is not None and is_marked_complete(store, record)
    if says_complete and all_done:
        file = ResultFile.written_by(store)
        if file and file.is_gone():
            missing_count = 1
            missing_keys = [SIBLING_PREFIX + file.name]

    error = None
    if is_live:
        state = "running"
    elif record and (source := _source_read_as_fill(store, record)):
        state = "failed"
        error = (
            f"An earlier version of Tilewright did not find the nested chunks of {source}, and read them as fill. "
            "So this output is wrong. Run the job again with --overwrite."
        )
    elif says_complete and missing_count:
        state = "failed"
        error = f"Missing, though recorded as written: {format_first_few(missing_keys, missing_count, 3)}."
    elif says_complete and all_done:
        state = "complete"
    elif run.state == "failed":
        state = "failed"
        error = run.error
    elif run.state == "suspended":
        state = "suspended"
    else:
        state = "interrupted"
    result = OutputResult(
        store.root,
        state,
        stages,
        run.failures,
        missing=missing_keys,
        code_changes=record.code_changes if record else [],
        earlier_meaning=record.earlier_meaning if record else None,
        command=run.command,
        error=error,
    )
    return result, run


def _source_read_as_fill(store: Store, record: JobRecord) -> Store | None:
    """A Zarr 2 source with nested chunks and no stated separator, which a job of format 1 took for an empty one."""
    if record.format_version != 1:  # No run migrates such a job.
        return None
    for name, source in recorded_sources(store, record):
        if record.identity["inputs"][name]["keys"] == "0.0":
            with contextlib.suppress(RefusedError, OSError):  # `status` does not need the source.
                document = read_document(source, ".zarray")
                states_none = document and not document.get("dimension_separator")
                if states_none and read_metadata(source).layout.separator == "/":
                    return source
    return None
