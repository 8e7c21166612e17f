"""`status`, `verify` and `pause`, which need nothing but the output."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.errors import (
    FailedError,
    RefusedError,
    SuspendedError,
    TilewrightError,
    UnreadableError,
    refusing_unreadable,
)
from tilewright.core.formatting import format_some
from tilewright.core.redaction import map_text, redact
from tilewright.core.result import Counts, OutputResult, Result, StageResult, TileFailure
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Document, Metadata, read_metadata
from tilewright.storage.arrays.source import presence
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.audit import Audit, deletions_are_edits
from tilewright.storage.checkpoint.ledger import OUTSIDE, Ledger
from tilewright.storage.checkpoint.marks import INTENT, JOB, is_marked_complete, is_unfinished, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.sink import Target
from tilewright.storage.locations import Location, store_at
from tilewright.storage.outputs.output import Output
from tilewright.storage.outputs.result_file import ResultFile
from tilewright.storage.outputs.unfinished_fill import with_true_fill
from tilewright.storage.stores.retry import unwritable
from tilewright.storage.stores.store import BESIDE, Store
from tilewright.tasks.planning.array_jobs import outputs_in
from tilewright.tasks.planning.patterns import is_pattern, matching

_PAUSE_SECONDS = 60.0
_LISTED = 10_000  # Keys of missing objects.
_LAST_RUNS_NOTES = ("command", "failures", "failed", "devices", "error", "batch")


def _outputs(output: Location) -> list[Store]:
    """The arrays that the OUTPUT of a run stands for."""
    if not (store := store_at(output)).listable:
        raise RefusedError("A checkpoint cannot be read over HTTP, which has no listings. Give the URL of its bucket.")
    if not is_pattern(output) and not store.get(JOB) and (beside := ResultFile(store).checkpoint).get(JOB):
        store = beside
    found = [array for each in (matching(output) if is_pattern(output) else [store]) for array in outputs_in(each)]
    begun = {array for array in found if read_record(array) or lease.holder(array)}
    if not begun:
        problem = "is not the output of a Tilewright job" if store.exists() else "does not exist"
        many = ", with {name} in place of a wildcard" * ("*" in store.root)
        raise RefusedError(f"{store} {problem}. Give the OUTPUT of a `tilewright run`{many}.")
    # A pattern may match other things too, the sources among them.
    return [array for array in found if array in begun or not (is_pattern(output) and array.exists())]


def _ledgers(store: Store, record: JobRecord) -> list[Ledger]:
    grids = (Layout.described(stage["layout"]).grid for stage in record.stages)
    return [Ledger(store, record.job_id, number, grid) for number, grid in enumerate(grids)]


def _notes(holder: lease.Holder | None, record: JobRecord | None) -> dict[str, Any]:
    """What the last run has noted. In format 1 that may quote secrets."""
    notes = holder.details if holder else {}
    return map_text(notes, redact) if record and record.format_version == 1 else notes


def _target(stage: Document) -> Target:
    return Target(Layout.described(stage["layout"]), stage["folder"])


@refusing_unreadable()
def status(output: Location) -> Result:
    """The state of an output as its ledger tells it, less the recorded chunks that are gone. `verify` reads them."""
    stores = _outputs(output)
    found = list(stores[0].map(_status, stores))
    states = {result.state for result, _ in found}
    state = next(each for each in ("running", "failed", "interrupted", "suspended", "complete") if each in states)
    devices = max((result.devices for result, _ in found), key=len)
    whole = Result(state=state, devices=devices, outputs=[result.outputs[0] for result, _ in found])
    batches = [batch for _, batch in found]
    if is_pattern(output) and (unbegun := max(batches)[1] - batches.count(max(batches))) > 0:
        error = f"The last run refused, or did not reach, {unbegun:,} of its arrays."
        return replace(whole, state=state.replace("complete", "interrupted"), error=error)
    return replace(whole, error=found[0][0].error) if len(found) == 1 else whole


def _status(store: Store) -> tuple[Result, list[int]]:
    """With when its last run of many arrays began, and how many it had."""
    record, holder = read_record(store), lease.holder(store)
    notes, is_live = _notes(holder, record), bool(holder and holder.seems_live)
    stages, gone, missing = [], 0, list[str]()
    for stage, ledger in zip(record.stages, _ledgers(store, record), strict=True) if record else ():
        target, done = _target(stage), ledger.recorded()
        if not is_live:  # A run has just looked, and may be removing what is outdated.
            present = presence(store.child(target.folder), target.layout)
            lost = np.flatnonzero(done & ~present & ~ledger.rightly_absent())
            done[lost], gone = False, gone + len(lost)
            missing += target.keys(lost[: _LISTED - len(missing)])
        outside, failed = int(ledger.omissions()[OUTSIDE].sum()), notes.get("failed", {}).get(stage["name"], 0)
        count = int(done.sum()) - outside
        stages.append(StageResult(stage["name"], Counts(ledger.total - outside, count, 0, count, failed)))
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
        state = notes["state"] if notes.get("state") in ("suspended", "failed") else "interrupted"
        error = notes.get("error") if state == "failed" else None
    outcome = OutputResult(
        store.root,
        state,
        stages,
        [TileFailure(**failure) for failure in notes.get("failures", [])],
        missing=missing,
        code_changes=record.code_changes if record else [],
        command=notes.get("command"),
        error=error,
    )
    result = Result(state=state, devices=notes.get("devices", []), outputs=[outcome], error=error)
    return result, notes.get("batch", [0, 0])


@refusing_unreadable()
def pause(output: Location) -> Result:
    """Asks the run that holds an output to suspend, waits until it has, and returns the output's state."""
    deadline = time.monotonic() + _PAUSE_SECONDS
    runs: set[str] = set()
    # A run of many arrays moves on from one to the next, so it is known by its process.
    while live := [holder for store in _outputs(output) if (holder := _ask_to_pause(store, runs))]:
        runs = set(map(str, live))
        if time.monotonic() > deadline:
            raise SuspendedError(f"The run ({live[0]}) was asked to suspend, but has not done so yet.")
        time.sleep(0.5 if live[0].store.remote else 0.1)
    return status(output)


def _ask_to_pause(store: Store, runs: set[str]) -> lease.Holder | None:
    """The holder that was asked: a live one, and one of these runs if any are named."""
    holder = lease.holder(store)
    if not (holder and holder.seems_live) or (runs and str(holder) not in runs):
        return None
    try:
        lease.request_pause(store, holder)
    except OSError as error:
        raise FailedError(f"Cannot leave the request in {store}: {error.strerror}.") from None
    return holder


@refusing_unreadable()
def verify(output: Location) -> Result:
    """Checks every stored object against its checksum, and sees to it that the next run recomputes bad ones.

    Returns only for a complete, undamaged output. The sources are not looked at: a rerun does that.
    """
    began, damaged, edited, stores = time.monotonic(), {}, {}, _outputs(output)
    for store in stores:
        if (record := read_record(store)) and not store.get(INTENT):
            try:
                damaged[store.root], edited[store.root] = _damaged(store, record)
            except OSError as error:
                raise FailedError(f"A storage error stopped the check: {error}.") from None
    if not damaged:
        raise SuspendedError(f"The job in {stores[0]} has not computed anything yet.")
    result = replace(status(output), seconds=round(time.monotonic() - began, 3))
    lines = _findings("Damaged or missing", damaged, "Run the job again to recompute just those.")
    lines += _findings("Edited", edited, "A run keeps those edits, unless it has --accept lost-edits.")
    if lines:
        problem: TilewrightError = FailedError("\n".join(lines))
        marked = [
            replace(o, state="failed", damaged=damaged[o.path], edited=edited[o.path])
            if damaged.get(o.path) or edited.get(o.path)
            else o
            for o in result.outputs
        ]
        result = replace(result, state="failed", outputs=marked)
    elif result.state != "complete":
        counts = result.objects
        problem = SuspendedError(
            f"Nothing is damaged, but the job is unfinished: {counts.done:,} of {counts.total:,} done."
        )
    else:
        return result
    problem.result = replace(result, error=str(problem))
    raise problem


def _findings(kind: str, found: dict[str, list[str]], remedy: str) -> list[str]:
    lines = [f"{kind} in {path}: {format_some(keys, len(keys))}." for path, keys in found.items() if keys]
    return [*lines[:-1], f"{lines[-1]} {remedy}"] if lines else []


def _described(store: Store, stage: Document | None) -> Metadata:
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


def _damaged(store: Store, record: JobRecord) -> tuple[list[str], list[str]]:
    """The keys of damaged objects, and of edited ones. The former lose their records, unless the store is read-only."""
    metadata = _described(store, record.main)
    levels = {name: _described(store.child(stage["folder"]), stage) for name, stage in record.levels.items()}
    try:
        held = lease.Lease(store, {}, lambda: None, lambda text: None)
    except OSError as error:
        if not unwritable(error, store.root):
            raise
        held = None
    before = _notes(held.previous if held else None, record)
    state, damaged, edited = before.get("state", "running").replace("running", "interrupted"), [], []
    erasable = deletions_are_edits(metadata, record.completed or not is_unfinished(metadata))
    try:
        if held:
            held.note(**{key: before[key] for key in _LAST_RUNS_NOTES if key in before})
        if read_record(store) != record:
            raise SuspendedError(f"{store} was overwritten meanwhile. Verify it again.")
        for stage, ledger in zip(record.stages, _ledgers(store, record), strict=True):
            target = _target(stage)
            found = Audit(target, ledger, None, lambda: None, erasable=erasable)
            if held:
                found.commit(held.staging)
            # In a complete output, an object whose record was lost cannot be vouched for either.
            bad = found.missing | found.damaged | found.unwanted if is_unfinished(metadata) else ~found.done
            damaged += target.keys(np.flatnonzero(bad & ~found.edited))
            edited += target.keys(np.flatnonzero(found.edited))
        if not is_unfinished(metadata) and (file := ResultFile.written_by(store)) and not file.is_intact():
            damaged.append(BESIDE + file.name)
        if damaged and held:
            Output(store, metadata, record, False, levels=levels).mark(held.staging, record, complete=False)
            state = "failed"
            held.note(error=f"`tilewright verify` found {len(damaged):,} damaged or missing, such as {damaged[0]}.")
    finally:
        if held:
            held.release(state)
    return damaged, edited
