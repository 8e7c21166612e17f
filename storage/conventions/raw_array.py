"""Arrays of any type in an xarray or GDAL store, and the references from a variable to its coordinates."""

import functools
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tilewright.core.errors import if_sound
from tilewright.core.grid import count
from tilewright.storage.arrays.documents import is_inner_path
from tilewright.storage.arrays.metadata import XARRAY_NAMES, Document, open_in_memory, read_document
from tilewright.storage.stores.store import Store

REFERENCES = ("coordinates", "grid_mapping", "bounds", "climatology", "cell_measures", "formula_terms")


@dataclass(frozen=True)
class RawArray:
    """An array as its metadata files describe it. It may have any type: coordinates may be dates or text."""

    store: Store
    document: Document
    attributes: Document
    chunks: dict[str, bytes] | None = None  # In place of the store's.

    @classmethod
    def at(cls, store: Store) -> "RawArray | None":
        document = read_document(store, "zarr.json") or read_document(store, ".zarray")
        if document is None or "shape" not in document:
            return None
        attributes = document.get("attributes") if document.get("zarr_format") == 3 else read_document(store, ".zattrs")
        return cls(store, document, attributes or {})

    @classmethod
    def of(cls, store: Store, files: dict[str, bytes]) -> "RawArray":
        document = json.loads(files.get("zarr.json") or files[".zarray"])
        return cls(store, document, document.get("attributes") or json.loads(files.get(".zattrs", "{}")), files)

    @property
    def dimensions(self) -> list[Any]:
        names = self.document.get("dimension_names") or self.attributes.get(XARRAY_NAMES)
        return names if isinstance(names, list) else []

    def keys(self) -> list[str]:
        array = open_in_memory(self.document, {})
        grid = count(array.shape, tuple(max(n, 1) for n in array.shards or array.chunks))
        return [array.metadata.encode_chunk_key(index) for index in itertools.product(*map(range, grid))]

    def get(self, key: str) -> bytes | None:
        return self.store.get(key) if self.chunks is None else self.chunks.get(key)

    def opened(self) -> Any:
        return open_in_memory(self.document, {key: data for key in self.keys() if (data := self.get(key)) is not None})


def sound_array(store: Store) -> RawArray | None:
    """The array at a path, or None if there is none or its metadata is damaged."""
    return if_sound(functools.partial(RawArray.at, store))


def referenced(attributes: Document) -> list[str]:
    """The names of the arrays that CF attributes refer to. Some have the form "crs: x y"."""
    values = (attributes.get(key) for key in REFERENCES)
    return [word.rstrip(":") for value in values if isinstance(value, str) for word in value.split()]


def with_coordinates(group: Store, names: Iterable[str]) -> dict[str, RawArray]:
    """These arrays of a group, with the coordinates, bounds and grid mappings that they refer to."""
    found: dict[str, RawArray] = {}
    queue, seen = list(names), set()
    for name in queue:
        if name not in seen and "/" not in name and is_inner_path(name) and (array := sound_array(group.child(name))):
            found[name] = array
            queue += [*map(str, array.dimensions), *referenced(array.attributes)]
        seen.add(name)
    return found
