"""The payload of ARRAY frames: what a receiver needs to make a Zarr array of the chunks."""

import json
import math
from dataclasses import replace
from typing import Any

from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.layout import Compressor, Layout
from tilewright.storage.arrays.metadata import AxisNames, Metadata, layout_of
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.arrays.output_layout import COMPRESSORS
from tilewright.storage.conventions.attributes import json_safe
from tilewright.storage.stream.wire import MAX_STORED_OBJECTS

MAX_DESCRIPTION_BYTES = 64 << 10
_MAX_JSON_DEPTH = 32


def encode_description(metadata: Metadata) -> bytes:
    """An array's description as JSON. Its attributes are left out if they are more than a receiver takes."""
    layout = metadata.layout
    fields = {**layout.describe(), "settings": layout.compressor.settings, "axes": metadata.names}
    encoded = json.dumps({**fields, "attributes": metadata.attributes}).encode()
    if len(encoded) <= MAX_DESCRIPTION_BYTES and _json_depth(metadata.attributes) < _MAX_JSON_DEPTH:
        return encoded
    return json.dumps({**fields, "attributes": {}}).encode()


def decode_description(data: bytes) -> Metadata:
    """The metadata in a description from the network. Raises ValueError for anything invalid or beyond the limits.

    A chunk's key is made of its index alone, whatever `data` says.
    """
    try:
        fields = json.loads(data)
        layout = Layout.from_description(fields)
        names = tuple(fields["axes"] or ())
        if _is_acceptable(fields, layout, names):
            layout = replace(layout, compressor=Compressor(layout.compressor.name, dict(fields["settings"])))
            metadata = Metadata(layout, names or None, json_safe(dict(fields["attributes"])))
            if _survives_round_trip(metadata):
                return metadata
    except Exception as error:  # Whatever a stranger's JSON makes Python or zarr-python raise.
        raise ValueError(f"an unsound description ({type(error).__name__})") from None
    raise ValueError("an unsound description")


def _is_acceptable(fields: Document, layout: Layout, names: AxisNames) -> bool:
    """Whether a description has values of the right types, and is of an array that a receiver can hold."""
    lengths = (*layout.shape, *layout.chunks, *layout.stored_object_shape)
    return (
        _json_depth(fields) <= _MAX_JSON_DEPTH
        and all(type(length) is int and 0 <= length < 1 << 62 for length in lengths)
        and len(names) in (0, len(fields["shape"]))
        and all(isinstance(name, str | None) for name in names)
        and layout.dtype.kind in "biufc"
        and layout.compressor.name in (*COMPRESSORS, "zlib", "bz2")
        and layout.chunk_bytes < 1 << 31
        and layout.total <= MAX_STORED_OBJECTS
        and math.prod(layout.chunks_per_object) <= MAX_STORED_OBJECTS
    )


def _survives_round_trip(metadata: Metadata) -> bool:
    """Whether the metadata file that would be written is read back as the same layout."""
    *_, array_document = encode_metadata(metadata).values()
    return layout_of(json.loads(array_document)).reads_like(metadata.layout)


def _json_depth(value: Any) -> int:
    """How deeply a JSON value is nested. That of a number or a string is 1."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 1
    return 1 + max(map(_json_depth, value), default=0)
