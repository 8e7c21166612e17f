"""Continues a trial whose --region was dropped.

A job that computes only a part has other stages, and may have another type or no-data value, so that the rest reads as
missing. To keep its chunks, the whole is planned as such a job too, with everything selected.
"""

from collections.abc import Callable
from dataclasses import replace

from tilewright.core.errors import none_if_invalid
from tilewright.core.grid import Shape
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.checkpoint.regions import REGION
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning.format_1.choice import is_replaced_for_new_code
from tilewright.tasks.planning.format_1.output import own_record

PlannedArray = tuple[Job, Shape | None, OutputDescription]  # With its --tile.


def plan_after_trial(output: Store, plan: Callable[[bool], PlannedArray]) -> PlannedArray:
    """Plans a job that has no --region or --mask. `plan` is told whether to plan it as one that computes a part."""
    stored = none_if_invalid(lambda: read_record(output))
    continued = none_if_invalid(lambda: plan(True)) if stored and REGION in stored.identity else None
    if continued is None or not own_record(continued[0].output):
        return plan(False)
    if not is_replaced_for_new_code(continued[0].output) or continued[0].output.record.began_in_format_1:
        return continued
    job, tile, description = plan(False)  # Nothing of the trial is kept.
    return replace(job, replaces=continued[0]), tile, description
