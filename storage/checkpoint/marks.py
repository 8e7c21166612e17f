"""Reads what shows a store to be a job's output: its mark and its job record.

The mark is the Zarr attribute `tilewright`. An array's has its state and job id, and a group's lists the job's arrays.

An array's has `state` and `job_id`. While it is incomplete, `run` names the staging folder of the run that last said
so. A run changes that before it rewrites anything, so in a bucket an older run's late `complete` fails its condition.
Each level of a pyramid has a mark too, and says `complete` before the full resolution does.

An incomplete array's Zarr metadata has a fill value that means missing, if the type has one. The job record always has
the true one. In Zarr 2, `.zarray` gets the true fill value before `.zattrs` says `complete`, and loses it only after
`.zattrs` says `incomplete`. Consolidated metadata that lists the array says `incomplete` before the array does, gets
the true fill value before the array does, and says `complete` last.
"""

from tilewright.core.errors import none_if_invalid
from tilewright.storage.arrays.documents import Document, attributes_of, is_inner_path
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import Store

JOB = f"{CHECKPOINT}/job.json"
INTENT = f"{CHECKPOINT}/intent.json"  # The record of a job that is still clearing the folder for itself.


def is_unfinished(metadata: Metadata) -> bool:
    """Whether an array is the output of a job that is not complete."""
    mark = metadata.attributes.get(TILEWRIGHT_ATTRIBUTE)
    return isinstance(mark, dict) and mark.get("state") != "complete"


def read_record(store: Store) -> JobRecord | None:
    """The record of the job that an array belongs to, or is being cleared for."""
    return JobRecord.read(store, INTENT) or JobRecord.read(store, JOB)


def has_record(store: Store) -> bool:
    """Whether a folder has a job record, sound or damaged. Refuses one of a newer format."""
    is_absent = none_if_invalid(lambda: read_record(store) is None)
    is_damaged = is_absent is None
    return is_damaged or not is_absent


def mark_of(store: Store) -> Document:
    """The `tilewright` attribute of an array or a group, which is empty if it has none."""
    mark = attributes_of(store).get(TILEWRIGHT_ATTRIBUTE)
    return mark if isinstance(mark, dict) else {}


def is_marked_complete(store: Store, record: JobRecord) -> bool:
    """Whether an array says that this job has completed it."""
    mark = none_if_invalid(lambda: read_metadata(store).attributes.get(TILEWRIGHT_ATTRIBUTE))
    return bool(mark == {"state": "complete", "job_id": record.job_id})


def copied_arrays(store: Store) -> frozenset[str]:
    """The names of the arrays that a job has copied into its group whole, with no checkpoint of their own."""
    names = mark_of(store).get("coordinates")
    return frozenset(map(str, names if isinstance(names, list) else ())).difference(listed_arrays(store) or ())


def listed_arrays(store: Store) -> list[str] | None:
    """The paths of a job's arrays within the group that it wrote, or None if this is no such group."""
    arrays = mark_of(store).get("arrays")
    if isinstance(arrays, list) and arrays and all(map(is_inner_path, arrays)):
        return arrays
    return None
