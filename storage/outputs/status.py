"""The state of one output, from its ledger, its lease and a listing of its chunks. No chunk is read."""

from collections.abc import Iterator

import numpy as np

from tilewright.core.formatting import format_some
from tilewright.core.redaction import map_text, redact
from tilewright.core.result import Counts, OutputResult, StageResult
from tilewright.storage.arrays.source import presence
from tilewright.storage.arrays.target import Target, recorded_target
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.ledger import OUTSIDE, Ledger
from tilewright.storage.checkpoint.marks import is_marked_complete, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.outputs.result_file import ResultFile
from tilewright.storage.stores.store import BESIDE, Store

_LISTED = 10_000  # Keys of missing objects.


def recorded_stages(store: Store, record: JobRecord) -> Iterator[tuple[str, Target, Ledger]]:
    """The name, the target and the ledger of each stage of an output's job."""
    for number, stage in enumerate(record.stages):
        target = recorded_target(stage)
        yield stage["name"], target, Ledger(store, record.job_id, number, target.layout.grid)


def last_run(holder: lease.Holder | None, record: JobRecord | None) -> RunStatus:
    """What the latest run has said about itself."""
    status = holder.status if holder else RunStatus()
    if record and record.format_version == 1:  # Those runs did not keep secrets out of it.
        return RunStatus.decode(map_text(status.encode(), redact))
    return status


def output_status(store: Store) -> tuple[OutputResult, RunStatus]:
    """The state of an output array, and the status of its latest run."""
    record, holder = read_record(store), lease.holder(store)
    run, is_live = last_run(holder, record), bool(holder and holder.seems_live)
    stages, gone, missing = [], 0, list[str]()
    for name, target, ledger in recorded_stages(store, record) if record else ():
        done = ledger.recorded()
        if not is_live:  # A run has just looked, and may be removing what is outdated.
            present = presence(store.child(target.folder), target.layout)
            lost = np.flatnonzero(done & ~present & ~ledger.rightly_absent())
            done[lost], gone = False, gone + len(lost)
            missing += target.keys(lost[: _LISTED - len(missing)])
        outside = int(ledger.omissions()[OUTSIDE].sum())
        count = int(done.sum()) - outside
        stages.append(StageResult(name, Counts(ledger.total - outside, count, 0, count, run.failed.get(name, 0))))

    all_done = all(stage.objects.done == stage.objects.total for stage in stages)
    says_complete = bool(record and is_marked_complete(store, record))
    if says_complete and all_done and (file := ResultFile.written_by(store)) and file.is_gone():
        gone, missing = 1, [BESIDE + file.name]
    error = None
    if is_live:
        state = "running"
    elif says_complete and gone:
        state, error = "failed", f"Missing, though recorded as written: {format_some(missing, gone, 3)}."
    elif says_complete and all_done:
        state = "complete"
    else:
        state = run.state if run.state in ("suspended", "failed") else "interrupted"
        error = run.error if state == "failed" else None
    changes = record.code_changes if record else []
    result = OutputResult(
        store.root, state, stages, run.failures, missing=missing, code_changes=changes, command=run.command, error=error
    )
    return result, run
