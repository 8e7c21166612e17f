"""Chooses the meaning under which an output is planned: today's, or that of the job which began it in format 1.

The same holds for `measure` and `stats`. In the rarer cases:

- A complete output keeps its meaning, also for chunks that are recomputed later.
- Images of a plate that were not begun get the meaning of the others.
- One of many sources that was not begun is a new job. So is one whose run was killed before it recorded any job.
- A command that differs, or has --name or --pixel-size, is another job, which --overwrite makes with today's meaning.
- If a task's code or files have changed, `--accept new-code` keeps the meaning. --overwrite alone starts afresh with
  today's.
- If a library's version has changed, the job keeps its meaning, even if --overwrite starts it afresh.
- If the source's pixel size, CRS or other metadata has changed, the output keeps its own. Only the values of a
  dataset's coordinates follow the source.
- The earlier version read Zarr 2 with nested chunks and no `dimension_separator` as all fill. `status` and `verify`
  fail for such a job if they can reach the source, and --overwrite computes it rightly.
"""

import functools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewright.core.errors import RefusedError, UnreadableError, none_if_invalid, refusing_unreadable
from tilewright.core.formatting import format_first_few
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.checkpoint.marks import listed_arrays, read_record
from tilewright.storage.checkpoint.regions import REGION
from tilewright.storage.formats.reading import Reading
from tilewright.storage.outputs.format_1_group import holds_other_files
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning.format_1.output import own_record
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.planning.request import PlannedJob

log = logging.getLogger(__name__)

# Plans all the jobs of one output, without looking at what that holds. It may raise, or give jobs that have errors.
Plan = Callable[[Reading], list[PlannedJob]]

_KEPT = "An earlier version of Tilewright began this job, so it keeps that version's meaning and layout."
_REMEDY = "For today's result, choose a new output or delete this one, since --overwrite resumes it."


def plan_as_begun(output: Store, options: RunOptions, plan: Plan) -> list[PlannedJob]:
    """The jobs of one output, be it an array, a group or a checkpoint. All of them have the same meaning."""
    reading = Reading(stored_values=options.get("stored_values", False))
    today = _attempt(plan, reading, output)
    has_later_option = options.get("name") is not None or options.get("pixel_size") is not None
    if has_later_option or not _began_in_format_1(output, today):
        return today

    earlier = _attempt(plan, Reading(format_1=True), output)
    if any(isinstance(each.error, UnreadableError) for each in earlier):  # An outage must not pass for another job.
        return earlier
    begun = [job for job in _jobs(earlier) if own_record(job.output)]
    if begun and not all(is_replaced_for_new_code(job.output) for job in begun):
        note = _note(today, earlier)
        return [replace(each, job=each.job and _with_note(each.job, note)) for each in earlier]

    today = _attempt(plan, reading, output)  # Again, since a planner remembers its last plan of each output.
    by_path = {job.output.store.root: job for job in begun}
    return [replace(each, job=each.job and replace(each.job, replaces=by_path.get(each.path))) for each in today]


def log_earlier_meanings(planned: Sequence[PlannedJob]) -> None:
    """Says which outputs of a run are not what it would make of them today."""
    paths: dict[str, list[str]] = {}
    for job in _jobs(planned):
        if note := job.output.record.earlier_meaning:
            paths.setdefault(note, []).append(job.output.store.root)
    for note, each in paths.items():
        log.warning(f"{format_first_few(each, len(each), 1)}: {note}")


def _attempt(plan: Plan, reading: Reading, output: Store) -> list[PlannedJob]:
    """The jobs under one reading. A refusal of them all becomes one job that has that error."""
    try:
        with refusing_unreadable():
            return plan(reading)
    except RefusedError as error:
        return [PlannedJob(output.root, error=error)]


def _jobs(planned: Sequence[PlannedJob]) -> list[Job]:
    return [each.job for each in planned if each.job]


def _began_in_format_1(output: Store, today: Sequence[PlannedJob]) -> bool:
    """Whether the first record in an output is that of a job which began in format 1."""
    if not output.listable:
        return False
    arrays = [output.child(path) for path in listed_arrays(output) or ()]
    if not arrays:
        members = [job.output.store for job in _jobs(today) if job.output.group]
        arrays = [output, *members] if members and output.names() else [output]  # A group may have lost its list.
    for array in arrays:
        if record := none_if_invalid(functools.partial(read_record, array)):
            return record.began_in_format_1
    return False


def is_replaced_for_new_code(output: Output) -> bool:
    """Whether --overwrite starts this job afresh, since its task has changed."""
    if not output.overwrite or output.accepted.mentions("new-code"):
        return False
    record = own_record(output)
    change = record and output.code_change(record)
    return bool(record and change and not output.accepted.covers(change, record))


def _with_note(job: Job, note: str | None) -> Job:
    return replace(job, output=replace(job.output, record=replace(job.output.record, earlier_meaning=note)))


def _note(today: Sequence[PlannedJob], earlier: Sequence[PlannedJob]) -> str | None:
    """What to tell the user about a job that keeps its meaning, or None if today's is the same."""
    if error := next((each.error for each in today if each.error), None):
        return f"{_KEPT} A new job would be refused, so check the result. {error}"
    found = set(_differences([job.output for job in _jobs(today)], [job.output for job in _jobs(earlier)]))
    if not found:
        return None
    *others, last = (aspect for aspect in ("values", "layout", "metadata") if aspect in found)
    aspects = f"{', '.join(others)} and {last}" if others else last
    return f"{_KEPT} A new job could differ in its {aspects}. {_REMEDY}"


def _differences(today: Sequence[Output], earlier: Sequence[Output]) -> Iterator[str]:
    """The aspects in which two plans of one output differ. One may come several times."""
    if [output.store for output in today] != [output.store for output in earlier]:
        yield "layout"
    for new, old in zip(today, earlier, strict=False):
        if _what_decides_values(new) != _what_decides_values(old):
            yield "values"
        if [stage["layout"] for stage in new.record.stages] != [stage["layout"] for stage in old.record.stages]:
            yield "layout"
        if _has_other_attributes(new, old) or new.metadata.names != old.metadata.names:
            yield "metadata"
    group = today[0].group if today else None
    if group and holds_other_files(group.store, group.contents):
        yield "metadata"


def _has_other_attributes(new: Output, old: Output) -> bool:
    """Whether a new job would give an array other attributes. Those that a user has added to it do not count."""
    planned, stored = new.metadata.attributes, old.metadata.attributes
    if not planned.items() <= stored.items():
        return True
    dropped = stored.keys() - planned.keys()
    return bool(dropped and dropped & read_metadata(old.sources[0]).attributes.keys())


def _what_decides_values(output: Output) -> str:
    """A job's identity, less how its sources are stored."""
    identity = output.record.identity
    inputs = {name: [layout["shape"], layout["dtype"]] for name, layout in identity["inputs"].items()}
    return json.dumps(identity | {"inputs": inputs, REGION: identity.get(REGION)}, sort_keys=True)
