"""Reads what shows a store to be a job's output: the `tilewright` attribute and the job record."""

from tilewright.core.errors import if_sound
from tilewright.storage.arrays.metadata import Document, Metadata, read_document, read_metadata
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import Store

JOB = f"{CHECKPOINT}/job.json"
INTENT = f"{CHECKPOINT}/intent.json"
ATTRIBUTE = "tilewright"


def is_unfinished(metadata: Metadata) -> bool:
    """Whether an array is the output of a job that is not complete."""
    mark = metadata.attributes.get(ATTRIBUTE)
    return isinstance(mark, dict) and mark.get("state") != "complete"


def read_record(store: Store) -> JobRecord | None:
    """The record of the job that an array belongs to, or is being cleared for."""
    return JobRecord.read(store, INTENT) or JobRecord.read(store, JOB)


def has_record(store: Store) -> bool:
    """Whether a folder has a job record, sound or damaged."""
    return not if_sound(lambda: read_record(store) is None)


def sound_document(store: Store, key: str) -> Document:
    """A JSON file's content, which is empty if the file is missing or damaged."""
    return if_sound(lambda: read_document(store, key)) or {}


def attributes_of(store: Store) -> Document:
    """The attributes of an array or a group, which are empty if they are missing or damaged."""
    document = sound_document(store, "zarr.json")
    attributes = document.get("attributes") if document else sound_document(store, ".zattrs")
    return attributes if isinstance(attributes, dict) else {}


def mark_of(store: Store) -> Document:
    """The `tilewright` attribute of an array or a group, which is empty if it has none."""
    mark = attributes_of(store).get(ATTRIBUTE)
    return mark if isinstance(mark, dict) else {}


def is_marked_complete(store: Store, record: JobRecord) -> bool:
    """Whether an array says that this job has completed it."""
    mark = if_sound(lambda: read_metadata(store).attributes.get(ATTRIBUTE))
    return bool(mark == {"state": "complete", "job_id": record.job_id})


def listed_arrays(store: Store) -> list[str] | None:
    """The paths of a job's arrays, if this is the group that it wrote."""
    arrays = mark_of(store).get("arrays")
    return arrays if isinstance(arrays, list) and arrays and all(map(is_inner_path, arrays)) else None


def is_inner_path(path: object) -> bool:
    """Whether a path from metadata stays within its group, and out of hidden folders."""
    return isinstance(path, str) and all(part and not part.startswith(".") for part in path.split("/"))
