"""Checks the stored objects of one output against their checksums, for `tilewright verify`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.core.errors import FailedError, RefusedError, SuspendedError, UnreadableError
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.checkpoint.audit import Audit, deletions_are_edits
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.marks import is_unfinished, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.outputs.files.result_file import ResultFile
from tilewright.storage.outputs.output import Output
from tilewright.storage.outputs.status import last_run, recorded_stages
from tilewright.storage.outputs.unfinished_fill import with_true_fill
from tilewright.storage.stores.retry import fatal_write_message
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import SIBLING_PREFIX, Store


class Damage(NamedTuple):
    """The keys of the stored objects that are not as they were recorded."""

    damaged: list[str]  # Damaged or missing.
    edited: list[str]  # Changed on purpose by another program.


def find_damage(store: Store, record: JobRecord) -> Damage:
    """Checks every stored object of an output against its record.

    Unless the store is read-only, damaged ones lose their records, so that the next run computes them again.
    """
    metadata = _checked_metadata(store, record.main_stage)
    levels = {name: _checked_metadata(store.child(stage["folder"]), stage) for name, stage in record.levels.items()}
    try:
        lease = Lease(store, RunStatus(), lambda: None)
    except OSError as error:
        if not fatal_write_message(error, store.root):
            raise
        return _audit(store, record, metadata, staging=None)

    previous = last_run(lease.previous, record)
    state = "interrupted" if previous.state == "running" else previous.state
    try:
        lease.status = replace(previous, state="running")  # `status` goes on showing the last run.
        damage = _audit(store, record, metadata, lease.staging)
        if damage.damaged:
            output = Output(store, metadata, record, overwrite=False, levels=levels)
            output.mark(lease.staging, record, complete=False)
            count, example = len(damage.damaged), damage.damaged[0]
            message = f"`tilewright verify` found {count:,} damaged or missing, such as {example}."
            state = "failed"
            lease.status = replace(lease.status, error=message)
    finally:
        lease.release(state)
    return damage


def _audit(store: Store, record: JobRecord, metadata: Metadata, staging: Staging | None) -> Damage:
    """Audits every stage by checksum. With `staging`, it drops the records that no longer hold."""
    if read_record(store) != record:
        raise SuspendedError(f"{store} was overwritten meanwhile. Verify it again.")
    damage = Damage(damaged=[], edited=[])
    unfinished = is_unfinished(metadata)
    erasable = deletions_are_edits(metadata, record.completed or not unfinished)
    for _, target, ledger in recorded_stages(store, record):
        audit = Audit(target, ledger, None, lambda: None, erasable=erasable)
        if staging:
            audit.commit(staging)
        # In a complete output, a stored object whose record was lost cannot be trusted either.
        bad = (audit.missing | audit.damaged | audit.unwanted) if unfinished else ~audit.done
        damage.damaged.extend(target.keys(np.flatnonzero(bad & ~audit.edited)))
        damage.edited.extend(target.keys(np.flatnonzero(audit.edited)))
    if not unfinished:
        file = ResultFile.written_by(store)
        if file and not file.is_intact():
            damage.damaged.append(SIBLING_PREFIX + file.name)
    return damage


def _checked_metadata(store: Store, stage: Document | None) -> Metadata:
    """An array's metadata with its true fill value. Fails if it no longer fits what the stage recorded."""
    try:
        metadata = read_metadata(store)
    except UnreadableError:
        raise
    except RefusedError as error:
        raise FailedError(f"{error} Run the job again to restore its metadata.") from None
    if not stage:  # The job's result is a table.
        return metadata
    metadata = with_true_fill(metadata, Layout.from_description(stage["layout"]))
    if metadata.layout.describe() != stage["layout"]:
        raise FailedError(f"The Zarr metadata of {store} no longer describes its chunks. Run the job with --overwrite.")
    return metadata
