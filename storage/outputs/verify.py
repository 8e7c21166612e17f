"""Checks the stored objects of one output against their checksums, for `tilewright verify`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.core.errors import FailedError, RefusedError, SuspendedError, UnreadableError
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Document, Metadata, read_metadata
from tilewright.storage.checkpoint.audit import Audit, deletions_are_edits
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.marks import is_unfinished, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.outputs.output import Output
from tilewright.storage.outputs.result_file import ResultFile
from tilewright.storage.outputs.status import last_run, recorded_stages
from tilewright.storage.outputs.unfinished_fill import with_true_fill
from tilewright.storage.stores.retry import unwritable
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import BESIDE, Store


class Damage(NamedTuple):
    """The keys of the objects that are not as they were recorded."""

    damaged: list[str]  # Or missing.
    edited: list[str]  # By another program, on purpose.


def find_damage(store: Store, record: JobRecord) -> Damage:
    """Reads every stored object. Unless the store is read-only, damaged ones lose their records, to be recomputed."""
    metadata = _described(store, record.main)
    levels = {name: _described(store.child(stage["folder"]), stage) for name, stage in record.levels.items()}
    try:
        lease = Lease(store, RunStatus(), lambda: None)
    except OSError as error:
        if not unwritable(error, store.root):
            raise
        return _audit(store, record, metadata, None)

    before = last_run(lease.previous, record)
    state = "interrupted" if before.state == "running" else before.state
    try:
        lease.status = replace(before, state="running")  # `status` goes on showing the last run.
        found = _audit(store, record, metadata, lease.staging)
        if found.damaged:
            Output(store, metadata, record, False, levels=levels).mark(lease.staging, record, complete=False)
            count, example = len(found.damaged), found.damaged[0]
            message = f"`tilewright verify` found {count:,} damaged or missing, such as {example}."
            state, lease.status = "failed", replace(lease.status, error=message)
    finally:
        lease.release(state)
    return found


def _audit(store: Store, record: JobRecord, metadata: Metadata, staging: Staging | None) -> Damage:
    """Audits every stage by checksum. With `staging`, it drops the records that no longer hold."""
    if read_record(store) != record:
        raise SuspendedError(f"{store} was overwritten meanwhile. Verify it again.")
    damage, unfinished = Damage([], []), is_unfinished(metadata)
    erasable = deletions_are_edits(metadata, record.completed or not unfinished)
    for _, target, ledger in recorded_stages(store, record):
        found = Audit(target, ledger, None, lambda: None, erasable=erasable)
        if staging:
            found.commit(staging)
        # In a complete output, an object whose record was lost cannot be trusted either.
        bad = found.missing | found.damaged | found.unwanted if unfinished else ~found.done
        damage.damaged.extend(target.keys(np.flatnonzero(bad & ~found.edited)))
        damage.edited.extend(target.keys(np.flatnonzero(found.edited)))
    if not unfinished and (file := ResultFile.written_by(store)) and not file.is_intact():
        damage.damaged.append(BESIDE + file.name)
    return damage


def _described(store: Store, stage: Document | None) -> Metadata:
    """An array's metadata with its true fill value. Fails if it no longer fits what the stage recorded."""
    try:
        metadata = read_metadata(store)
    except UnreadableError:
        raise
    except RefusedError as error:
        raise FailedError(f"{error} Run the job again to restore its metadata.") from None
    if stage:
        metadata = with_true_fill(metadata, Layout.described(stage["layout"]))
    if stage and metadata.layout.describe() != stage["layout"]:
        raise FailedError(f"The Zarr metadata of {store} no longer describes its chunks. Run the job with --overwrite.")
    return metadata
