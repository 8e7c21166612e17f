"""`status`, `verify` and `pause`, which need nothing but the output."""

import os
import time
from dataclasses import replace

from tilewright.cluster.join.meeting_place import MeetingPlace
from tilewright.core.errors import (
    FailedError,
    RefusedError,
    SuspendedError,
    TilewrightError,
    none_if_invalid,
    refusing_unreadable,
    without_own_frames,
)
from tilewright.core.formatting import format_first_few
from tilewright.core.result import Result
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.marks import INTENT, JOB, read_record
from tilewright.storage.locations import Location, store_at
from tilewright.storage.outputs.copies import copy_damage
from tilewright.storage.outputs.files.result_file import CHECKPOINT_SUFFIX, ResultFile
from tilewright.storage.outputs.status import output_status
from tilewright.storage.outputs.verify import find_damage
from tilewright.storage.stores.store import Store
from tilewright.tasks.planning.array_pairs import outputs_in
from tilewright.tasks.planning.patterns import is_pattern, matching_outputs

_PAUSE_SECONDS = 60.0


def _outputs(output: Location) -> list[Store]:
    """The arrays that the OUTPUT of a run stands for."""
    if not (store := store_at(output)).listable:
        raise RefusedError("A checkpoint cannot be read over HTTP, which has no listings. Give the URL of its bucket.")
    if not is_pattern(output) and not store.get(JOB) and (beside := ResultFile(store).checkpoint).get(JOB):
        store = beside
    places = [store]
    if is_pattern(output):  # The files of `measure` and `stats` have their checkpoints beside them.
        places = matching_outputs(f"{os.fspath(output)}{CHECKPOINT_SUFFIX}") or matching_outputs(output)
    found = [array for place in places for array in outputs_in(place)]
    begun = {array for array in found if read_record(array) or lease.latest_holder(array)}
    if not begun:
        problem = "is not the output of a Tilewright job" if store.exists() else "does not exist"
        many = ", with {name} in place of a wildcard" if "*" in store.root else ""
        raise RefusedError(f"{store} {problem}. Give the OUTPUT of a `tilewright run`{many}.")
    # A pattern may match other things too, the sources among them.
    return [array for array in found if array in begun or not (is_pattern(output) and array.exists())]


@without_own_frames
@refusing_unreadable()
def status(output: Location) -> Result:
    """The state of an output, from its ledger and a listing of its chunks. It reads no chunk: `verify` does."""
    stores = _outputs(output)
    outputs, runs = zip(*stores[0].map(output_status, stores), strict=True)
    states = {each.state for each in outputs}
    state = next(each for each in ("running", "failed", "interrupted", "suspended", "complete") if each in states)
    result = Result(state=state, devices=max((run.devices for run in runs), key=len), outputs=list(outputs))
    if state == "complete" and (damage := copy_damage(stores, read_chunks=False)):
        return replace(result, state="failed", error=damage)
    batches = [run.batch for run in runs]
    _, arrays_in_last_run = last = max(batches)
    if is_pattern(output) and (unbegun := arrays_in_last_run - batches.count(last)) > 0:
        error = f"The last run refused, or did not reach, {unbegun:,} of its arrays."
        return replace(result, state="interrupted" if state == "complete" else state, error=error)
    return replace(result, error=outputs[0].error) if len(outputs) == 1 else result


@without_own_frames
@refusing_unreadable()
def pause(output: Location) -> Result:
    """Asks the run that holds an output to suspend, waits until it has, and returns the output's state."""
    deadline = time.monotonic() + _PAUSE_SECONDS

    def require_time_left() -> None:
        if time.monotonic() > deadline:
            raise SuspendedError("The copies were asked to suspend, but have not done so yet.")

    had_copies = store_at(output).listable and MeetingPlace(output).pause_copies(require_time_left)
    if had_copies and none_if_invalid(lambda: _outputs(output)) is None:  # They had not begun it yet.
        return Result(state="suspended")
    runs: set[str] = set()
    # A run of many arrays moves on from one to the next, so it is known by its process.
    while live := [holder for store in _outputs(output) if (holder := _ask_to_pause(store, runs))]:
        runs = set(map(str, live))
        if time.monotonic() > deadline:
            raise SuspendedError(f"The run ({live[0]}) was asked to suspend, but has not done so yet.")
        time.sleep(0.5 if live[0].store.remote else 0.1)
    return status(output)


def _ask_to_pause(store: Store, runs: set[str]) -> lease.Holder | None:
    """Asks an output's live holder to pause, and returns it. If `runs` names any, it must be one of those."""
    holder = lease.latest_holder(store)
    if not (holder and holder.seems_live) or (runs and str(holder) not in runs):
        return None
    try:
        lease.request_pause(store, holder)
    except OSError as error:
        raise FailedError(f"Cannot leave the request in {store}: {error.strerror}.") from None
    return holder


@without_own_frames
@refusing_unreadable()
def verify(output: Location) -> Result:
    """Checks every chunk or shard against its checksum, and sees to it that the next run recomputes bad ones.

    Returns only for a complete, undamaged output. The sources are not looked at: a rerun does that.
    """
    began, damaged, edited, stores = time.monotonic(), {}, {}, _outputs(output)
    for store in stores:
        if (record := read_record(store)) and not store.get(INTENT):
            try:
                damaged[store.root], edited[store.root] = find_damage(store, record)
            except OSError as error:
                raise FailedError(f"A storage error stopped the check: {error}.") from None
    if not damaged:
        raise SuspendedError(f"The job in {stores[0]} has not computed anything yet.")
    result = replace(status(output), seconds=round(time.monotonic() - began, 3))
    lines = _findings("Damaged or missing", damaged, "Run the job again to recompute just those.")
    lines += _findings("Edited", edited, "A run keeps those edits, unless it has --accept lost-edits.")
    if damage := copy_damage(stores, read_chunks=True):
        lines.append(damage)
    if lines:
        problem: TilewrightError = FailedError("\n".join(lines))
        marked = [
            replace(o, state="failed", damaged=damaged[o.path], edited=edited[o.path])
            if damaged.get(o.path) or edited.get(o.path)
            else o
            for o in result.outputs
        ]
        result = replace(result, state="failed", outputs=marked)
    elif result.state == "failed" and result.error and result.objects.done == result.objects.total:
        problem = FailedError(result.error)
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
    """A line for each output that has keys of this kind, with the remedy after the last."""
    lines = [f"{kind} in {path}: {format_first_few(keys, len(keys))}." for path, keys in found.items() if keys]
    return [*lines[:-1], f"{lines[-1]} {remedy}"] if lines else []
