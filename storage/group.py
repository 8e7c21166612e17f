"""An output that is a Zarr group: the files around its arrays, each of which has its own checkpoint."""

import contextlib
import json
import os
import posixpath
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import xxhash

from tilewright.storage.errors import FencedError, RefusedError, if_sound
from tilewright.storage.lease import LEASES, Lease, require_vacant
from tilewright.storage.leftovers import in_the_way, occupants, require_no_link, require_no_stray
from tilewright.storage.metadata import Document, Metadata, documents, dump, read_document
from tilewright.storage.output import ATTRIBUTE, Output, clear_checkpoint, read_record
from tilewright.storage.staging import CHECKPOINT, STAGING, Staging
from tilewright.storage.store import ARRAY_FILES, METADATA_FILES, Store

REPLACING = f"{CHECKPOINT}/replacing.json"
_CONSOLIDATED = ".zmetadata"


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


def group_documents(path: str, attributes: Document, zarr_format: int) -> dict[str, bytes]:
    prefix = f"{path}/" if path else ""
    if zarr_format == 2:
        return {f"{prefix}.zattrs": dump(attributes), f"{prefix}.zgroup": dump({"zarr_format": 2})}
    return {f"{prefix}zarr.json": dump({"zarr_format": 3, "node_type": "group", "attributes": attributes})}


def listed_arrays(store: Store) -> list[str] | None:
    """The paths of a job's arrays, if this is the group that it wrote."""
    arrays = _mark(store).get("arrays")
    return arrays if isinstance(arrays, list) and arrays and all(map(is_inner_path, arrays)) else None


def require_known_format(store: Store) -> None:
    """Refuses the group of a newer Tilewright. It has no version of its own, but its first array does."""
    if listed := listed_arrays(store):
        _has_record(store.child(listed[0]))


def is_inner_path(path: object) -> bool:
    return isinstance(path, str) and all(part and not part.startswith(".") for part in path.split("/"))


def _readable(store: Store, key: str) -> Document:
    return if_sound(lambda: read_document(store, key)) or {}


def _attributes(store: Store) -> Document:
    document = _readable(store, "zarr.json")
    attributes = document.get("attributes") if document else _readable(store, ".zattrs")
    return attributes if isinstance(attributes, dict) else {}


def _mark(store: Store) -> Document:
    mark = _attributes(store).get(ATTRIBUTE)
    return mark if isinstance(mark, dict) else {}


class Group:
    """Shared by the outputs of its arrays, on any threads.

    The first array's job record stands for the whole group, so that two jobs never share one. That array is
    incomplete whenever the group's own files are being written.
    """

    def __init__(self, store: Store, source: Store, arrays: Mapping[str, Output], contents: GroupContents) -> None:
        self.store, self._source, self._arrays, self._contents = store, source, arrays, contents
        self._first = next(iter(arrays.values()))
        self._format = self._first.metadata.layout.zarr_format
        digest = xxhash.xxh3_64(dump([list(arrays), contents.attributes]))
        for key, data in {**contents.documents, **(contents.consolidated or {})}.items():
            digest.update(key.encode() + data)
        self._mark = {"arrays": list(arrays), "digest": digest.hexdigest()}
        self._lock = threading.Lock()
        self._inspected = self._ready = False
        self._refusal: RefusedError | None = None

    def inspect(self) -> None:
        """Refuses what may not be replaced; writes nothing."""
        with self._lock:
            if not self._inspected:
                try:
                    self._survey()
                except RefusedError as error:  # Kept, or each of a plate's arrays would look at all the others.
                    self._refusal = error
                self._inspected = True
        if self._refusal:
            raise self._refusal

    def _survey(self) -> list[str] | None:
        """None if nothing must be replaced, or else the arrays to keep, which are this job's. It may refuse."""
        store = self.store
        store.require_writable()
        listed, names = listed_arrays(store), occupants(store)
        problems, kept = [], []
        if _has_record(store):
            problems.append(f"{store} holds a different job, whose output is one array.")
        elif listed is None and names and not self._has_lost_its_metadata():
            problems.append(f"{store} already exists, and is not the output of this job.")
        elif listed and (others := [path for path in listed if path not in self._arrays]):
            problems.append(f"{store} holds a different job, which wrote {others[0]}.")
        for path, output in self._arrays.items():
            if path.partition("/")[0] in names:
                record, problem = output.compare()
                if record:
                    kept.append(path)
                elif problem:
                    problems.append(problem)
        # What an interrupted replacement has left no longer looks like Zarr, but was checked before it began.
        checked = _readable(store, REPLACING).get("names")
        if not problems and checked is None:
            return None
        require_known_format(store)
        if checked is None:
            require_no_stray(store, is_array=_has_record(store))
        elif added := names.difference(checked, METADATA_FILES):
            raise RefusedError(f"{min(added)} was put in {store} while that was being replaced. Move it away.")
        if problems and not self._first.overwrite:
            raise in_the_way(problems[0])
        inputs = {source["path"] for output in self._arrays.values() for source in output.record.sources.values()}
        require_no_link([self._source.root, *(path for path in inputs if not self._source.holds(path))], store)
        return kept

    def _has_lost_its_metadata(self) -> bool:
        return not _attributes(self.store) and self._first.compare().record is not None

    def prepare(self, interrupt: Callable[[], None], say: Callable[[str], None]) -> None:
        """Makes the folder this job's, and its files right. A rerun finishes whatever a crash interrupted."""
        with self._lock:
            if not self._ready and not self.is_settled():
                lease = Lease(self.store, {}, interrupt, say)
                try:
                    self._settle(lease.staging, interrupt, say)
                except BaseException:
                    lease.release("interrupted")
                    raise
                _vacate(self.store, lease)
            self._ready = True

    def require_unchanged(self) -> None:
        if self._first.compare().record is None:
            raise FencedError(f"Another job has taken over {self.store}, so this one has stopped.")

    def is_settled(self) -> bool:
        if CHECKPOINT in self.store.names() or self._survey() is not None or self._first.compare().record is None:
            return False
        return next(self._changes(), None) is None

    def _settle(self, staging: Staging, interrupt: Callable[[], None], say: Callable[[str], None]) -> None:
        # Epochs begin again once a group is vacated, so the lease has not fenced every earlier writer.
        staging.clear(STAGING, keep=[staging.name])
        kept = self._survey()
        if self._first.compare().record:
            self._open_first(interrupt, say)
        if kept is not None:
            self._clear(staging, kept, interrupt, say)
        for key, data in self._changes():
            if data is None:
                staging.remove_all([key])
            else:
                staging.put(key, data)
        self._open_first(interrupt, say)

    def _open_first(self, interrupt: Callable[[], None], say: Callable[[str], None]) -> None:
        lease, first = Lease(self._first.store, {}, interrupt, say), replace(self._first, overwrite=False)
        try:
            first.mark(lease.staging, first.open(lease.staging), complete=False)
        finally:
            lease.release("interrupted")

    def _clear(
        self, staging: Staging, kept: Collection[str], interrupt: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        store = self.store
        doomed = [path for path in dict.fromkeys([*(listed_arrays(store) or ()), *self._arrays]) if path not in kept]
        for path in doomed:
            require_vacant(store.child(path), interrupt, say)
        staging.put(REPLACING, dump({"names": store.names()}))
        # First what makes them groups and arrays: no reader may meet one that is half deleted.
        levels = [level for path in doomed for level in _recorded_levels(store, path)]
        arrays = (f"{path}/{name}" for path in (*doomed, *levels) for name in ARRAY_FILES)
        staging.remove_all([key for key in arrays if store.get(key) is not None])
        staging.remove_all([_CONSOLIDATED, *METADATA_FILES])
        spared = (_beside(path, name) for path in kept for name in self._arrays[path].levels)
        _prune(staging, "", [CHECKPOINT, *kept, *spared])
        clear_checkpoint(staging, REPLACING)
        key, data = next(iter(self._root({"arrays": self._mark["arrays"]}).items()))
        staging.put(key, data)  # So that the arrays that were kept are known as this job's.
        staging.remove_all([REPLACING])

    def _changes(self) -> Iterator[tuple[str, bytes | None]]:
        """The files to write or remove. A user's edits of metadata stay, for as long as the source's is the same."""
        store, contents, found = self.store, self._contents, _mark(self.store)
        if not found:  # This claims the folder. The digest comes last, since it vouches for the rest.
            yield from self._root({"arrays": self._mark["arrays"]}).items()
        outdated = found != self._mark
        keys = list(contents.documents)
        for key, present in zip(keys, store.map(store.get, keys), strict=True):
            if present is None or (outdated and present != contents.documents[key]):
                yield key, contents.documents[key]
        for key, read in contents.chunks.items():
            if (data := read()) != store.get(key):
                yield key, data
        for key, data in reversed(self._root(self._mark).items()):
            if outdated or (present := store.get(key)) is None or b'"job_id"' in present:
                yield key, data

    def _root(self, mark: Document) -> dict[str, bytes]:
        """The group's own metadata, with what others have added. The file that has the mark is first."""
        attributes = {**_attributes(self.store), **self._contents.attributes, ATTRIBUTE: mark}
        files = group_documents("", attributes, self._format)
        if self._contents.consolidated is None:
            return files
        entries = {key: json.loads(data) for key, data in self._contents.consolidated.items()}
        if self._format == 2:
            entries = _without_states(_readable(self.store, _CONSOLIDATED).get("metadata") or {}) | entries
            entries |= {".zgroup": {"zarr_format": 2}, ".zattrs": _without_states(attributes)}
            return files | {_CONSOLIDATED: dump({"zarr_consolidated_format": 1, "metadata": entries})}
        present = _readable(self.store, "zarr.json").get("consolidated_metadata") or {}
        nodes = _without_states(present.get("metadata") or {})
        nodes |= {key.removesuffix("/zarr.json"): entry for key, entry in entries.items()}
        listing = {"kind": "inline", "must_understand": False, "metadata": nodes}
        return {"zarr.json": dump(json.loads(files["zarr.json"]) | {"consolidated_metadata": listing})}


def _without_states(document: Document) -> Document:
    """Consolidated metadata is a copy, which would go on saying "complete" when the array has ceased to."""
    inner = {key: value for key, value in document.items() if key != ATTRIBUTE}
    return {key: _without_states(value) if isinstance(value, dict) else value for key, value in inner.items()}


def _has_record(store: Store) -> bool:
    """A damaged one counts."""
    return not if_sound(lambda: read_record(store) is None)


def _beside(path: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(path), name)


def _recorded_levels(store: Store, path: str) -> list[str]:
    record = if_sound(lambda: read_record(store.child(path)))
    return [_beside(path, name) for name in record.levels] if record else []


def _prune(staging: Staging, folder: str, kept: Collection[str]) -> None:
    """Removes all within a folder but these paths."""
    inner: dict[str, list[str]] = {}
    for path in kept:
        name, _, rest = path.partition("/")
        inner.setdefault(name, []).append(rest)
    staging.clear(folder, keep=inner)
    for name, paths in inner.items():
        if "" not in paths:
            _prune(staging, posixpath.join(folder, name), paths)


def _vacate(store: Store, lease: Lease) -> None:
    """Leaves no checkpoint folder in the group, since readers warn about one."""
    lease.stop()
    lease.staging.remove_folder(LEASES)
    lease.staging.close()
    if not store.remote:
        with contextlib.suppress(OSError):  # Not empty if another run has just come.
            os.rmdir(store.path(STAGING))
            os.rmdir(store.path(CHECKPOINT))
