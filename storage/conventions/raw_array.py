"""Arrays of any type in an xarray or GDAL store, and the references from a variable to its coordinates."""

import contextlib
import functools
import itertools
import json
import math
import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import RefusedError, none_if_invalid
from tilewright.core.grid import count_chunks
from tilewright.storage.arrays.documents import Document, is_inner_path, read_document
from tilewright.storage.arrays.metadata import XARRAY_NAMES, open_in_memory, read_metadata
from tilewright.storage.stores.store import Store

# The attributes by which, in the CF conventions, an array names others in its group.
REFERENCE_ATTRIBUTES = ("coordinates", "grid_mapping", "bounds", "climatology", "cell_measures", "formula_terms")
_TERM_ATTRIBUTES = ("cell_measures", "formula_terms")  # In their "term: name", the term is no array.
# The numeric and boolean types, as Zarr 2 and Zarr 3 spell them.
_NUMERIC_TYPE = re.compile(r"[<>|][biufc](?P<bytes>\d+)|(u?int|float|complex)(?P<bits>\d+)|bool")
LARGE_BYTES = 8 << 20  # An array with more values than fit in this is never held whole to be copied.


class NoZarrTypeError(RefusedError):
    """A file's variable holds records or lists, which Zarr cannot store."""


@dataclass(frozen=True)
class RawArray:
    """An array as its metadata files describe it. It may have any type: coordinates may be dates or text."""

    store: Store
    document: Document  # The content of its `zarr.json` or `.zarray`.
    attributes: Document
    chunk_reader: Callable[[str], bytes | None] | None = None  # If set, it gives the chunks, and the store does not.

    @classmethod
    def read(cls, store: Store) -> "RawArray | None":
        """Reads the metadata of the array at a store. None if there is no array."""
        document = read_document(store, "zarr.json") or read_document(store, ".zarray")
        if document is None or "shape" not in document:
            return None
        if document.get("zarr_format") == 2 and not document.get("dimension_separator"):
            metadata = none_if_invalid(lambda: read_metadata(store))
            if metadata and metadata.layout.separator == "/":  # Its chunks are nested, though it does not say so.
                document["dimension_separator"] = "/"
        attributes = document.get("attributes") if document.get("zarr_format") == 3 else read_document(store, ".zattrs")
        return cls(store, document, attributes or {})

    @classmethod
    def from_files(
        cls, store: Store, files: dict[str, bytes], chunk_reader: Callable[[str], bytes | None]
    ) -> "RawArray":
        """The array that these metadata files and chunks make, whatever `store` holds now."""
        document = json.loads(files.get("zarr.json") or files[".zarray"])
        attributes = document.get("attributes") or json.loads(files.get(".zattrs", "{}"))
        return cls(store, document, attributes, chunk_reader)

    @property
    def dimensions(self) -> list[Any]:
        """The names of its dimensions, unchecked. The list is empty if it states none."""
        names = self.document.get("dimension_names") or self.attributes.get(XARRAY_NAMES)
        return names if isinstance(names, list) else []

    @property
    def lengths(self) -> dict[str, int]:
        """The length of each of its named dimensions."""
        return {name: length for name, length in zip(self.dimensions, self.document["shape"], strict=False) if name}

    @property
    def numeric_bytes(self) -> int | None:
        """The uncompressed size of its values, or None unless they are numbers or booleans."""
        kind = _NUMERIC_TYPE.fullmatch(str(self.document.get("data_type") or self.document.get("dtype")))
        if kind is None:
            return None
        count: int = math.prod(self.document["shape"])
        return count * (int(kind["bytes"]) if kind["bytes"] else int(kind["bits"] or 8) // 8)

    def chunk_keys(self) -> list[str]:
        """The keys of all its chunks, or shards if it has those, whether they are stored or not."""
        array = open_in_memory(self.document, {})
        grid = count_chunks(array.shape, tuple(max(length, 1) for length in array.shards or array.chunks))
        return [array.metadata.encode_chunk_key(index) for index in itertools.product(*map(range, grid))]

    def read_chunk(self, key: str) -> bytes | None:
        """The stored bytes of a chunk or shard, or None if it is absent."""
        return (self.chunk_reader or self.store.get)(key)

    def load(self) -> Any:
        """Reads all its chunks into memory, and opens them as a zarr-python array."""
        chunks = {key: self.read_chunk(key) for key in self.chunk_keys()}
        return open_in_memory(self.document, {key: data for key, data in chunks.items() if data is not None})


def read_array_if_valid(store: Store) -> RawArray | None:
    """The array at a path, or None if there is none or its metadata is damaged."""
    return none_if_invalid(functools.partial(RawArray.read, store))


@contextlib.contextmanager
def refusing_damage(coordinate: RawArray) -> Iterator[None]:
    """Turns a failure to decode a coordinate into a refusal that names it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (OSError, RefusedError):
        raise
    except Exception as error:  # zarr-python raises many kinds.
        raise RefusedError(f"Cannot read the coordinate {coordinate.store}: {error}. Restore it.") from None


def referenced_arrays(attributes: Document) -> list[str]:
    """The names of the arrays that CF attributes refer to. Some have the form "crs: x y"."""
    names = []
    for key in REFERENCE_ATTRIBUTES:
        if isinstance(value := attributes.get(key), str):
            words = re.sub(r"\S+\s*:", " ", value) if key in _TERM_ATTRIBUTES else value.replace(":", " ")
            names += words.split()
    return names


def with_references_to(available: Container[str], attributes: Document) -> Document:
    """The attributes without their references to arrays other than these."""
    kept = dict(attributes)
    for key in REFERENCE_ATTRIBUTES:
        if any(name not in available for name in referenced_arrays({key: kept.get(key)})):
            del kept[key]
    # Unlike the other references, the list of coordinates may be kept in part.
    if coordinates := [name for name in str(attributes.get("coordinates", "")).split() if name in available]:
        kept["coordinates"] = " ".join(coordinates)
    return kept


def read_with_coordinates(group: Store, names: Iterable[str]) -> dict[str, RawArray]:
    """These arrays of a group, with the coordinates, bounds and grid mappings that they refer to, by name."""
    arrays: dict[str, RawArray] = {}
    queue = list(names)
    seen = set()
    for name in queue:  # It grows meanwhile.
        if name in seen or "/" in name or not is_inner_path(name):
            continue
        seen.add(name)
        if array := read_array_if_valid(group.child(name)):
            arrays[name] = array
            queue += [*map(str, array.dimensions), *referenced_arrays(array.attributes)]
    return arrays
