"""The files of an output group, other than those of the arrays that jobs write."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.storage.arrays.metadata import Document, Metadata, documents, dump
from tilewright.storage.conventions.raw_array import RawArray
from tilewright.storage.stores.store import Store


@dataclass
class GroupContents:
    """What a group holds besides its jobs' arrays."""

    attributes: Document
    documents: dict[str, bytes] = field(default_factory=dict)  # Parents first.
    chunks: dict[str, Callable[[], bytes | None]] = field(default_factory=dict)  # None is an absent one.
    consolidated: dict[str, bytes] | None = None  # The metadata files to list, for readers that want that.

    def consolidate(self, name: str, result: Metadata) -> None:
        """Lists the documents so far, with those of the job's own array."""
        self.consolidated = self.documents | {f"{name}/{key}": data for key, data in documents(result).items()}

    def arrays(self, store: Store) -> dict[str, RawArray]:
        """A dataset's variable and coordinates as they will be in `store`, by name. An image has none."""
        files: dict[str, dict[str, bytes]] = {}
        for key, data in (self.consolidated or {}).items():
            name, _, file = key.partition("/")
            files.setdefault(name, {})[file] = data
        for key, read in self.chunks.items():
            name, _, chunk = key.partition("/")
            if (stored := read()) is not None:
                files[name][chunk] = stored
        return {name: RawArray.of(store.child(name), each) for name, each in files.items()}


def group_documents(path: str, attributes: Document, zarr_format: int) -> dict[str, bytes]:
    prefix = f"{path}/" if path else ""
    if zarr_format == 2:
        return {f"{prefix}.zattrs": dump(attributes), f"{prefix}.zgroup": dump({"zarr_format": 2})}
    return {f"{prefix}zarr.json": dump({"zarr_format": 3, "node_type": "group", "attributes": attributes})}
