"""Keeps the copies of an output's metadata true, in the consolidated metadata of the groups above it.

A stale copy would say "complete" when the array has ceased to be, or keep the fill value of an unfinished one.
A "listing" here is the consolidated metadata of one group.
"""

import errno
import functools
import json
import posixpath
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from tilewright.storage.arrays.documents import Document, dump_json, group_attributes, read_document_or_empty
from tilewright.storage.checkpoint.marks import mark_of
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE
from tilewright.storage.outputs.overwriting.folder_contents import metadata_within
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import SIBLING_PREFIX, Store

ZARR2_LISTING = ".zmetadata"
Files = Mapping[str, Document]  # An array's metadata files, by name.

_ARRAY_FILES = {2: (".zattrs", ".zarray"), 3: ("zarr.json",)}
_EDIT_LOCK = threading.Lock()  # The arrays of one run share a listing.
_REFRESH_ATTEMPTS = 5
_FEW_ARRAYS = 16
# A user may have the right to write the array alone, or have mounted just that.
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EXDEV)


@dataclass
class _Listing:
    """The consolidated metadata of one group."""

    group: Store
    key: str  # The key of the listing's file, relative to the store that is being written.
    document: Document
    zarr_format: int
    is_output: bool  # Whether a job wrote the group.

    @property
    def entries(self) -> Document:
        """The listed documents, by path in Zarr 3 and by key in Zarr 2. Changing them changes `document`."""
        section = self.document if self.zarr_format == 2 else self.document.get("consolidated_metadata")
        entries = section.get("metadata") if isinstance(section, dict) else None
        return entries if isinstance(entries, dict) else {}

    def path_of(self, array: Store) -> str:
        """An array's path within the group."""
        return array.root.removeprefix(self.group.root).strip("/")

    def get(self, path: str) -> Files:
        """A listed array's files. There are none if it is not listed."""
        files = {name: self.entries.get(self._entry_key(path, name)) for name in _ARRAY_FILES[self.zarr_format]}
        return {name: document for name, document in files.items() if isinstance(document, dict)}

    def set(self, path: str, files: Files) -> None:
        """Replaces a listed array's files. In a group of the user's, only a copy of a job's output is touched."""
        listed = self.get(path)
        may_change = self.is_output or bool(_mark_in(listed))
        same_format = set(files) == set(_ARRAY_FILES[self.zarr_format])
        if listed and may_change and same_format:
            self.add(path, files)

    def add(self, path: str, files: Files) -> None:
        """Lists an array's files."""
        self.entries.update({self._entry_key(path, name): document for name, document in files.items()})

    def has_group(self, path: str) -> bool:
        """Whether a group is listed, or is the listing's own."""
        return not path or self._entry_key(path, ".zgroup") in self.entries

    def replace_tree(self, path: str, files: Files) -> None:
        """Lists these files, by their keys, in place of all that is listed at a path or below it."""
        entries = {key: each for key, each in self.entries.items() if path and not f"{key}/".startswith(f"{path}/")}
        for key, document in files.items():
            if entry_key := key if self.zarr_format == 2 else posixpath.dirname(key):
                entries[entry_key] = {
                    name: value for name, value in document.items() if name != "consolidated_metadata"
                }
        if entries != self.entries:
            self.entries.clear()
            # zarr-python needs the members of a group to follow each other.
            self.entries.update(sorted(entries.items(), key=lambda entry: posixpath.split(entry[0])))

    def outputs_beside(self, path: str) -> list[str]:
        """The listed outputs of jobs that lie in the same group as this path, itself included."""
        paths = {posixpath.dirname(key) if self.zarr_format == 2 else key for key in self.entries}
        beside = (other for other in paths if other and posixpath.dirname(other) == posixpath.dirname(path))
        return [other for other in beside if "state" in _mark_in(self.get(other))]

    def _entry_key(self, path: str, name: str) -> str:
        """The key in `entries` of one of an array's files."""
        return f"{path}/{name}" if self.zarr_format == 2 else path


def announce(staging: Staging, arrays: Mapping[Store, Mapping[str, bytes]]) -> None:
    """Lists the metadata files that these arrays are about to be given."""

    def edit(listing: _Listing) -> None:
        for array, files in arrays.items():
            listing.set(listing.path_of(array), {name: json.loads(data) for name, data in files.items()})

    _edit_listings(staging, edit)


def enter(staging: Staging, arrays: Mapping[Store, Mapping[str, bytes]]) -> None:
    """Lists these arrays in the group that a job wrote around them, unless they are listed there."""

    def edit(listing: _Listing) -> None:
        for array, files in arrays.items():
            path = listing.path_of(array)
            if listing.is_output and "/" not in path and not listing.get(path):
                listing.add(path, {name: json.loads(data) for name, data in files.items()})

    _edit_listings(staging, edit)


def mark_incomplete(staging: Staging, arrays: Collection[Store]) -> None:
    """Lists these arrays as incomplete, before they are deleted."""

    def edit(listing: _Listing) -> None:
        for array in arrays:
            mark = _mark_in(listing.get(listing.path_of(array)))
            if "state" in mark:
                mark["state"] = "incomplete"

    _edit_listings(staging, edit)


def refresh(staging: Staging) -> None:
    """Lists the metadata that an array and the outputs beside it have now.

    Jobs that write into one group share no lock, so one may undo another's edit. Each therefore ends by looking
    at its neighbours too, until it finds nothing to change. The arrays of one run do share a lock, so if they are
    many, only the first and the last look at the others.
    """

    def edit(listing: _Listing) -> None:
        own_path = listing.path_of(staging.store)
        if not listing.get(own_path):
            return
        paths = {own_path, *listing.outputs_beside(own_path)}
        if listing.is_output and len(paths) > _FEW_ARRAYS:
            of_run = mark_of(listing.group).get("arrays") or []
            if own_path in of_run[1:-1]:
                paths = {own_path, *paths.difference(of_run)}
        for path in paths:
            array = listing.group.child(path)
            files = {name: read_document_or_empty(array, name) for name in _ARRAY_FILES[listing.zarr_format]}
            if all(files.values()):
                listing.set(path, files)

    for _ in range(_REFRESH_ATTEMPTS):
        if not _edit_listings(staging, edit):
            return


def mirror(staging: Staging, group: Store, *, without: str | None = None) -> bool:
    """Lists a group above the store, with all its members but one, as it is now. Returns whether that was new."""

    def edit(listing: _Listing) -> None:
        if not listing.group.contains(group):
            return
        path = listing.path_of(group)
        if not listing.has_group(posixpath.dirname(path)):
            return
        files = metadata_within(listing.group, [path], listing.zarr_format)
        nodes = {posixpath.dirname(key).rstrip("/") for key in files}
        if without:
            nodes.discard(posixpath.join(path, without))
        for node in sorted(nodes - {path}):  # Parents come first. Readers fail on a node that has none.
            if posixpath.dirname(node) not in nodes:
                nodes.discard(node)
        listing.replace_tree(
            path, {key: document for key, document in files.items() if posixpath.dirname(key) in nodes}
        )

    return _edit_listings(staging, edit)


def _edit_listings(staging: Staging, edit: Callable[[_Listing], None]) -> bool:
    """Applies an edit to each listing above the store. Returns whether that changed any."""
    changed = False
    for read in _listing_readers(staging.store):
        with _EDIT_LOCK:
            listing = read()
            before = dump_json(listing.document)
            edit(listing)
            after = dump_json(listing.document)
            if after == before:
                continue
            try:
                staging.put(listing.key, after)
                changed = True
            except OSError as error:
                if listing.is_output or error.errno not in _NOT_WRITABLE:
                    raise
    return changed


def _listing_readers(store: Store) -> Iterator[Callable[[], _Listing]]:
    """For each group above a store that has consolidated metadata, a function that reads it afresh."""
    group = store
    prefix = ""  # Leads from the store up to the group.
    while True:
        parent, _ = group.split()
        if parent == group:
            return
        attributes = group_attributes(parent, optional=True)
        if attributes is None:
            return
        group = parent
        prefix += SIBLING_PREFIX
        for zarr_format, name in ((3, "zarr.json"), (2, ZARR2_LISTING)):
            read = functools.partial(
                _read_listing, group, prefix, name, zarr_format, TILEWRIGHT_ATTRIBUTE in attributes
            )
            if read().entries:
                yield read


def _read_listing(group: Store, prefix: str, name: str, zarr_format: int, is_output: bool) -> _Listing:
    return _Listing(group, prefix + name, read_document_or_empty(group, name), zarr_format, is_output)


def _mark_in(files: Files) -> Document:
    """The `tilewright` attribute in an array's files, which is empty if it has none. It is not a copy."""
    attributes = files["zarr.json"].get("attributes") if "zarr.json" in files else files.get(".zattrs")
    mark = attributes.get(TILEWRIGHT_ATTRIBUTE) if isinstance(attributes, dict) else None
    return mark if isinstance(mark, dict) else {}
