"""The files of an output group, other than those of the arrays that jobs write."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.storage.arrays.documents import Document, dump_json
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.conventions.raw_array import RawArray
from tilewright.storage.stores.store import Store


@dataclass
class GroupContents:
    """What a group holds besides its jobs' arrays. Files are keyed by their paths within the group."""

    attributes: Document  # The group's own attributes.
    # The metadata files of its subgroups and coordinates, and sidecar files. Parents come first.
    documents: dict[str, bytes] = field(default_factory=dict)
    # For each chunk of a coordinate, a function that gives its bytes, or None if it is absent.
    chunks: dict[str, Callable[[], bytes | None]] = field(default_factory=dict)
    # The metadata files to list in consolidated metadata, for readers that want that. With None there is none.
    consolidated: dict[str, bytes] | None = None
    checks_copies: bool = False  # Whether the group's mark has checksums of the copied arrays, since some are data.

    def add_array(self, name: str, metadata_files: dict[str, bytes], chunks: dict[str, bytes]) -> None:
        """Adds an array that is in memory. Its files are keyed by their paths within the array."""
        self.documents |= {f"{name}/{key}": data for key, data in metadata_files.items()}
        self.chunks |= {f"{name}/{key}": functools.partial(chunks.get, key) for key in chunks}

    def consolidate(self, name: str, result: Metadata) -> None:
        """Lists as consolidated metadata the documents so far, and those of a job's own array at `name`."""
        files = {f"{name}/{key}": data for key, data in encode_metadata(result).items()}
        self.consolidated = (self.consolidated or {}) | self.documents | files

    def arrays(self, store: Store) -> dict[str, RawArray]:
        """A dataset's variable and coordinates as they will be in `store`, by name. An image has none."""
        files_by_array: dict[str, dict[str, bytes]] = {}
        for path, data in (self.consolidated or {}).items():
            name, _, key = path.partition("/")
            files_by_array.setdefault(name, {})[key] = data
        return {
            name: RawArray.from_files(store.child(name), files, functools.partial(self._read_chunk, name))
            for name, files in files_by_array.items()
            if "" not in files  # A sidecar file is no array.
        }

    def _read_chunk(self, name: str, key: str) -> bytes | None:
        read = self.chunks.get(f"{name}/{key}")
        return read() if read else None


def group_documents(path: str, attributes: Document, zarr_format: int) -> dict[str, bytes]:
    """The metadata files of a Zarr group at `path`, by key. The one that makes it a group comes last."""
    prefix = f"{path}/" if path else ""
    if zarr_format == 2:
        return {f"{prefix}.zattrs": dump_json(attributes), f"{prefix}.zgroup": dump_json({"zarr_format": 2})}
    return {f"{prefix}zarr.json": dump_json({"zarr_format": 3, "node_type": "group", "attributes": attributes})}
