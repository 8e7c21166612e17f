"""The output of a job that began in checkpoint format 1. It keeps the keys and the metadata that it was given then."""

from dataclasses import replace

from tilewright.core.errors import none_if_invalid
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import Metadata, read_metadata
from tilewright.storage.checkpoint.marks import mark_of, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, decoding_attributes, json_safe
from tilewright.storage.conventions.nodata import FILL_VALUE_ATTRIBUTE
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.outputs.format_1_group import listed_attributes
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.store import SIBLING_PREFIX, Store
from tilewright.tasks.compute.job import Job, sources_of
from tilewright.tasks.planning.format_1.nodata import with_recorded_fill
from tilewright.tasks.planning.inputs.sources import OpenedArray

_REFERENCES = ("grid_mapping", "coordinates")  # Format 1 wrote no array that a file's result could refer to by these.


def with_format_1_keys(output: OutputDescription, source: Layout) -> OutputDescription:
    """The output and its levels with the separator of format 1: in Zarr 2 the source's, or else a dot."""
    if output.metadata.layout.zarr_format != 2:
        return output
    separator = source.separator if source.zarr_format == 2 else "."

    def rekeyed(metadata: Metadata) -> Metadata:
        return replace(metadata, layout=replace(metadata.layout, separator=separator))

    levels = [replace(level, metadata=rekeyed(level.metadata)) for level in output.levels]
    return replace(output, metadata=rekeyed(output.metadata), levels=levels)


def with_format_1_record(job: Job, source: OpenedArray | None = None) -> Job:
    """The job with a record that says that it began in format 1. A job whose result is a table gives no `source`."""
    record = replace(job.output.record, began_in_format_1=True)
    stored = none_if_invalid(lambda: read_record(job.output.store))
    if stored:
        identity = record.identity | {"inputs": dict(record.identity["inputs"])}
        for name, each in sources_of(job.stages).items():
            if each.store.is_virtual and (recorded := stored.identity.get("inputs", {}).get(name)):
                identity["inputs"][name] = with_recorded_fill(each.layout, [recorded]).describe()
        if source:
            identity["attribute"] = _as_recorded(identity["attribute"], stored.identity.get("attribute", {}), source)
        record = replace(record, identity=identity)
    return replace(job, output=replace(job.output, record=record))


def _as_recorded(planned: Document, recorded: Document, source: OpenedArray) -> Document:
    """The attributes that say what the result's values stand for: the recorded ones, unless the source has changed."""
    if source.source.store.is_virtual:  # Its reader may now state more than it did, or state it in another form.
        scales = {name: value for name, value in planned.items() if name in recorded and isinstance(value, int | float)}
        others = {name: value for name, value in recorded.items() if name != FILL_VALUE_ATTRIBUTE}
        return others | scales | {name: value for name, value in planned.items() if name == FILL_VALUE_ATTRIBUTE}
    stated = json_safe({"as text": source.metadata.attributes})["as text"]
    return planned | {name: value for name, value in recorded.items() if stated.get(name) == value}


def with_stored_metadata(job: Job, source: OpenedArray) -> Job:
    """The job with the axis names and attributes that its array and levels have in the store, where they have any."""
    output = job.output
    record = own_record(output)

    def as_stored(folder: str, planned: Metadata) -> Metadata:
        metadata = _stored_metadata(output.store.child(folder), record, planned) if record else None
        if metadata is None:
            left_out = _REFERENCES if source.source.store.is_virtual else ()
            metadata = replace(planned, attributes={k: v for k, v in planned.attributes.items() if k not in left_out})
        # The record has the job's own no-data value, whatever a user has since made of the stored one.
        replaced = {TILEWRIGHT_ATTRIBUTE, *decoding_attributes(metadata)}
        attributes = {name: value for name, value in metadata.attributes.items() if name not in replaced}
        return Metadata(planned.layout, metadata.names, attributes | output.record.identity["attribute"])

    levels = {name: as_stored(SIBLING_PREFIX + name, level) for name, level in output.levels.items()}
    return replace(job, output=replace(output, metadata=as_stored("", output.metadata), levels=levels))


def own_record(output: Output) -> JobRecord | None:
    """The record in an output's folder if it is this job's, new code aside."""
    stored = none_if_invalid(lambda: read_record(output.store))
    return stored if stored and not stored.differences(output.comparable_record(stored)) else None


def _stored_metadata(array: Store, record: JobRecord, planned: Metadata) -> Metadata | None:
    """The metadata that the job of this record has given an array, or None if it has given it none yet."""
    if mark_of(array).get("job_id") == record.job_id and (stored := none_if_invalid(lambda: read_metadata(array))):
        return stored
    attributes = listed_attributes(array)
    return None if attributes is None else replace(planned, attributes=attributes)
