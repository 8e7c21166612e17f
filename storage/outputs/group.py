"""An output that is a Zarr group: the files around its arrays, each of which has its own checkpoint."""

import contextlib
import json
import os
import posixpath
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import xxhash

from tilewright.core.errors import FencedError, RefusedError
from tilewright.storage.arrays.documents import attributes_of, sound_document
from tilewright.storage.arrays.metadata import Document, documents, dump
from tilewright.storage.checkpoint.dependencies import Dependencies, DependencyNotes
from tilewright.storage.checkpoint.lease import LEASES, Lease, require_vacant
from tilewright.storage.checkpoint.marks import has_record, listed_arrays, mark_of
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.conventions.attributes import ATTRIBUTE
from tilewright.storage.conventions.group_contents import GroupContents, group_documents
from tilewright.storage.outputs.added_arrays import require_room, require_same_format, with_needed_coordinates
from tilewright.storage.outputs.consolidated import ZARR2_LISTING, withdraw
from tilewright.storage.outputs.output import Output, clear_checkpoint, require_known_format
from tilewright.storage.outputs.overwrite_guard import Replacement, in_the_way, nodes_in, occupants, survey
from tilewright.storage.outputs.provenance import require_no_link, require_unrelated
from tilewright.storage.outputs.unfinished_fill import with_missing_fill
from tilewright.storage.stores.staging import CHECKPOINT, STAGING, Staging
from tilewright.storage.stores.store import ABSENT, ARRAY_FILES, METADATA_FILES, Store

REPLACING = f"{CHECKPOINT}/replacing.json"


class _Plan(NamedTuple):
    """How a group replaces what its folder holds."""

    reused: list[str]  # The arrays that are this job's already, with their levels.
    replacement: Replacement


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
        self._digest = digest.hexdigest()
        self._coordinates = {key.partition("/")[0] for key in contents.consolidated or ()}.difference(arrays)
        self._replacement: Replacement | None = None
        self.lock = threading.Lock()
        self._inspected = self._ready = False
        self._refusal: RefusedError | None = None

    def inspect(self) -> Replacement | None:
        """What must be replaced, if anything. Refuses what may not be; writes nothing."""
        with self.lock:
            if not self._inspected:
                try:
                    plan = self._survey()
                    self._replacement = plan.replacement if plan else None
                except RefusedError as error:  # Kept, or each of a plate's arrays would look at all the others.
                    self._refusal = error
                self._inspected = True
        if self._refusal:
            raise self._refusal
        return self._replacement

    def _survey(self) -> _Plan | None:
        """How to replace what the folder holds, or None if nothing must be. It may refuse."""
        store = self.store
        store.require_writable()
        listed, names = listed_arrays(store), occupants(store)
        problems, reused = [], []
        if has_record(store):
            problems.append(f"{store} holds a different job, whose output is one array.")
        elif listed is None and names:
            if self._has_lost_its_metadata():
                listed = list(self._arrays)
            else:
                problems.append(f"{store} already exists, and is not the output of this job.")
        elif listed and (others := [path for path in listed if path not in self._arrays]):
            problems.append(f"{store} holds a different job, which wrote {others[0]}.")
        if taken := names & self._coordinates.difference(mark_of(store).get("coordinates", self._coordinates)):
            problems.append(f"{store.path(min(taken))} is an array that this job did not write.")
        for path, output in self._arrays.items():
            if path.partition("/")[0] in names or output.levels:
                record, problem = output.compare()
                if record:
                    reused += [path, *(_beside(path, name) for name in output.levels)]
                elif problem:
                    problems.append(problem)
        begun = sound_document(store, REPLACING)
        if not problems and "names" not in begun:
            return None
        require_known_format(store)
        sources = {source.root: source for output in self._arrays.values() for source in output.sources}
        require_unrelated(sources.values(), store)
        if "names" not in begun:
            replacement = survey(store, listed, reused)
            if replacement.deleted == [""] and self._source.contains(store) and not has_record(store):
                raise RefusedError(f"{store} is a part of the source {self._source}. Choose another output.")
        elif added := names.difference(begun["names"], METADATA_FILES, [ZARR2_LISTING]):
            raise RefusedError(f"{min(added)} was put in {store} while that was being replaced. Move it away.")
        else:  # What an interrupted replacement has left no longer looks like Zarr, but was sorted before it began.
            deleted = [path for path in begun.get("deleted", listed or ()) if path not in reused]
            replacement = Replacement(deleted, begun.get("kept", []))
        if replacement.kept:
            replacement = self._keeping(replacement)
        if problems and not self._first.overwrite:
            raise in_the_way(problems[0], replacement)
        require_no_link([self._source.root, *(path for path in sources if not self._source.holds(path))], store)
        return _Plan(reused, replacement)

    def _keeping(self, replacement: Replacement) -> Replacement:
        """Adds to what is kept the coordinates that it needs. Refuses if it cannot be kept."""
        levels = (_beside(path, name) for path, output in self._arrays.items() for name in output.levels)
        require_room(self.store, replacement.kept, {*self._arrays, *levels, *self._contents.documents})
        require_same_format(self.store, replacement.kept, self._format)
        return with_needed_coordinates(self.store, replacement, self._contents.arrays(self.store))

    def vanished_chunks(self) -> list[str]:
        """The keys of the coordinates' chunks that the output has, and the source no longer does."""
        stored = (key for key in self._contents.chunks if self.store.version(key) != ABSENT)
        return [key for key in stored if self._contents.chunks[key]() is None]

    def dependencies(self) -> Dependencies:
        """What the tasks were seen to use for the array that stands for the group."""
        record = self._first.compare().record
        return DependencyNotes(self._first.store, record.job_id).read() if record else Dependencies()

    @property
    def size(self) -> int:
        """How many arrays the job has in it, levels aside."""
        return len(self._arrays)

    def is_first(self, array: Store) -> bool:
        """Whether this is the array whose job record stands for the group."""
        return array == self._first.store

    def _has_lost_its_metadata(self) -> bool:
        return not attributes_of(self.store) and self._first.compare().record is not None

    def prepare(self, interrupt: Callable[[], None]) -> None:
        """Makes the folder this job's, and its files right. A rerun finishes whatever a crash interrupted."""
        with self.lock:
            if not self._ready and not self.is_settled():
                lease = Lease(self.store, RunStatus(), interrupt)
                try:
                    self._settle(lease.staging, interrupt)
                except BaseException:
                    lease.release("interrupted")
                    raise
                _vacate(self.store, lease)
            self._ready = True

    def require_unchanged(self) -> None:
        if self._first.compare(code=False).record is None:
            raise FencedError(f"Another job has taken over {self.store}, so this one has stopped.")

    def is_settled(self) -> bool:
        if CHECKPOINT in self.store.names() or self._survey() is not None or self._first.compare().record is None:
            return False
        return next(self._changes(), None) is None

    def _settle(self, staging: Staging, interrupt: Callable[[], None]) -> None:
        # Epochs begin again once a group is vacated, so the lease has not fenced every earlier writer.
        staging.clear(STAGING, keep=[staging.name])
        plan = self._survey()
        if self._first.compare().record:
            self._open_first(interrupt)
        if plan is not None:
            self._clear(staging, plan, interrupt)
        for key, data in self._changes():
            if data is None:
                staging.remove_all([key])
            else:
                staging.put(key, data)
        self._open_first(interrupt)

    def _open_first(self, interrupt: Callable[[], None]) -> None:
        lease, first = Lease(self._first.store, RunStatus(), interrupt), replace(self._first, overwrite=False)
        try:
            first.mark(lease.staging, first.open(lease.staging), complete=False)
        finally:
            lease.release("interrupted")

    def _clear(self, staging: Staging, plan: _Plan, interrupt: Callable[[], None]) -> None:
        store, (deleted, kept) = self.store, plan.replacement
        inner = [path for path in deleted if path]
        for path in dict.fromkeys([*inner, *self._arrays]):
            if path not in plan.reused:
                require_vacant(store.child(path), interrupt)
        staging.put(REPLACING, dump({"names": store.names(), "deleted": deleted, "kept": kept}))
        withdraw(staging, [store.child(path) for path in deleted])
        # First what makes them groups and arrays: no reader may meet one that is half deleted.
        arrays = (f"{path}/{name}" for path in inner for name in ARRAY_FILES)
        staging.remove_all([key for key in arrays if store.get(key) is not None])
        staging.remove_all([ZARR2_LISTING, *METADATA_FILES])
        _prune(staging, "", [CHECKPOINT, *plan.reused, *kept])
        clear_checkpoint(staging, REPLACING)
        for key, data in self._root(self._claim(), kept).items():  # So that what was kept is known for what it is.
            staging.put(key, data)
        staging.remove_all([REPLACING])

    def _claim(self) -> Document:
        """The group's attribute, which says what the job writes in it. It gets its digest once that is written."""
        if self._contents.consolidated is None:
            return {"arrays": list(self._arrays)}
        earlier = set(mark_of(self.store).get("coordinates", ())) & set(self.store.names())
        return {"arrays": list(self._arrays), "coordinates": sorted(self._coordinates | earlier)}

    def _changes(self) -> Iterator[tuple[str, bytes | None]]:
        """The files to write or remove. A user's edits of metadata stay, for as long as the source's is the same."""
        store, contents, found, claim = self.store, self._contents, mark_of(self.store), self._claim()
        # This claims the folder and its coordinates. The digest comes last, since it vouches for the rest.
        if not found or not self._coordinates.issubset(found.get("coordinates", self._coordinates)):
            yield from self._root(claim).items()
        outdated = (found.get("arrays"), found.get("digest")) != (claim["arrays"], self._digest)
        keys = list(contents.documents)
        for key, present in zip(keys, store.map(store.get, keys), strict=True):
            if present is None or (outdated and present != contents.documents[key]):
                yield key, contents.documents[key]
        for key, read in contents.chunks.items():
            if (data := read()) != store.get(key):
                yield key, data
        for key, data in reversed(self._root(claim | {"digest": self._digest}).items()):
            if outdated or store.get(key) is None:
                yield key, data

    def _root(self, mark: Document, kept: Collection[str] = ()) -> dict[str, bytes]:
        """The group's own metadata, with what others have added. The file that has the mark is first.

        Consolidated metadata lists the arrays and groups in `kept` afresh.
        """
        attributes = {**attributes_of(self.store), **self._contents.attributes, ATTRIBUTE: mark}
        files = group_documents("", attributes, self._format)
        if self._contents.consolidated is None:
            return files
        entries = _metadata_within(self.store, kept, self._format)
        entries |= {key: json.loads(data) for key, data in self._contents.consolidated.items()}
        for path, output in self._arrays.items():  # Each is incomplete now, and lists its own state from then on.
            unfinished = with_missing_fill(output.metadata)
            unfinished = replace(unfinished, attributes=unfinished.attributes | {ATTRIBUTE: {"state": "incomplete"}})
            entries |= {f"{path}/{key}": json.loads(data) for key, data in documents(unfinished).items()}
        if self._format == 2:
            entries = (sound_document(self.store, ZARR2_LISTING).get("metadata") or {}) | entries
            shown = {key: value for key, value in attributes.items() if key != ATTRIBUTE}
            entries |= {".zgroup": {"zarr_format": 2}, ".zattrs": shown}
            return files | {ZARR2_LISTING: dump({"zarr_consolidated_format": 1, "metadata": entries})}
        present = sound_document(self.store, "zarr.json").get("consolidated_metadata") or {}
        nodes = present.get("metadata") or {}
        nodes |= {key.removesuffix("/zarr.json"): entry for key, entry in entries.items()}
        listing = {"kind": "inline", "must_understand": False, "metadata": nodes}
        return {"zarr.json": dump(json.loads(files["zarr.json"]) | {"consolidated_metadata": listing})}


def _metadata_within(store: Store, paths: Collection[str], zarr_format: int) -> dict[str, Document]:
    """The metadata files of every array and group at or below these paths, by key."""
    names = ("zarr.json",) if zarr_format == 3 else (".zarray", ".zgroup", ".zattrs")
    nodes = (posixpath.join(path, inner) for path in paths for inner, _ in nodes_in(store.child(path)))
    keys = (posixpath.join(node, name) for node in nodes for name in names)
    return {key: document for key in keys if (document := sound_document(store, key))}


def _beside(path: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(path), name)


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
