"""The payload of ARRAY: what a receiver needs to make a Zarr array of the chunks."""

import json
import math
from dataclasses import replace
from typing import Any

from tilewright.storage.arrays.layout import Compressor, Layout
from tilewright.storage.arrays.metadata import Metadata, documents, layout_of
from tilewright.storage.arrays.output_layout import COMPRESSORS
from tilewright.storage.conventions.attributes import json_safe
from tilewright.storage.stream.wire import MOST_OBJECTS

MOST_BYTES = 64 << 10
_MOST_DEPTH = 32


def describe(metadata: Metadata) -> bytes:
    """Without the attributes, if they are more than a receiver takes."""
    layout = metadata.layout
    facts = {**layout.describe(), "settings": layout.compressor.settings, "axes": metadata.names}
    whole = json.dumps({**facts, "attributes": metadata.attributes}).encode()
    fits = len(whole) <= MOST_BYTES and _depth(metadata.attributes) < _MOST_DEPTH
    return whole if fits else json.dumps({**facts, "attributes": {}}).encode()


def described(data: bytes) -> Metadata:
    """Raises ValueError for anything unsound. A chunk's key is made of its index alone, whatever `data` says."""
    try:
        facts = json.loads(data)
        layout = Layout.described(facts)
        lengths, names = (layout.shape, layout.chunks, layout.objects), tuple(facts["axes"] or ())
        sound = (
            _depth(facts) <= _MOST_DEPTH
            and all(type(n) is int and 0 <= n < 1 << 62 for each in lengths for n in each)
            and len(names) in (0, len(facts["shape"]))
            and all(isinstance(name, str | None) for name in names)
            and layout.dtype.kind in "biufc"
            and layout.compressor.name in (*COMPRESSORS, "zlib", "bz2")
            and layout.chunk_bytes < 1 << 31
            and layout.total <= MOST_OBJECTS
            and math.prod(layout.per_object) <= MOST_OBJECTS
        )
        if sound:
            layout = replace(layout, compressor=Compressor(layout.compressor.name, dict(facts["settings"])))
            metadata = Metadata(layout, names or None, json_safe(dict(facts["attributes"])))
            if layout_of(json.loads([*documents(metadata).values()][-1])).reads_like(layout):
                return metadata
    except Exception as error:  # Whatever a stranger's JSON makes Python or zarr-python raise.
        raise ValueError(f"an unsound description ({type(error).__name__})") from None
    raise ValueError("an unsound description")


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)
