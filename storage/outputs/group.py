"""An output that is a Zarr group: the files around its arrays, each of which has its own checkpoint.

The group's attribute `tilewright` has `arrays`, the paths of the job's arrays, and a `digest` of the metadata that was
written. A dataset's has `coordinates`, the names of the arrays copied from the source. One of several variables also
has `checksums`: for each copied array, the XXH3 of its chunks' keys and bytes. A variable that `--name` added to
another job's dataset has an empty file `.tilewright/added`.

A group has no state or version of its own. The first array's job record stands for it, and that array is absent or
incomplete while the group's files change. They change under a lease in the group's own `.tilewright/`, which is removed
afterwards, since readers warn about it there. While a group replaces what was there, `replacing.json` in that folder
lists the `names` that were found, the arrays to be `deleted`, and the additions to be `kept`.
"""

import json
import posixpath
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import xxhash

from tilewright.core.errors import FencedError, RefusedError
from tilewright.storage.arrays.documents import Document, attributes_of, dump_json, read_document_or_empty
from tilewright.storage.arrays.metadata_writer import encode_metadata
from tilewright.storage.checkpoint.dependencies import Dependencies, DependencyNotes
from tilewright.storage.checkpoint.lease import Lease, fence_last_holder
from tilewright.storage.checkpoint.marks import has_record, listed_arrays, mark_of
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE
from tilewright.storage.conventions.group_contents import GroupContents, group_documents
from tilewright.storage.conventions.images.label_image import LABEL_IMAGE
from tilewright.storage.outputs import label_listing
from tilewright.storage.outputs.consolidated import ZARR2_LISTING, mark_incomplete
from tilewright.storage.outputs.copies import CopyChecksums
from tilewright.storage.outputs.format_1_group import contents_as_stored
from tilewright.storage.outputs.output import Output, clear_checkpoint, require_known_format
from tilewright.storage.outputs.overwriting.added_arrays import (
    require_room,
    require_same_format,
    with_needed_coordinates,
)
from tilewright.storage.outputs.overwriting.folder_contents import metadata_within
from tilewright.storage.outputs.overwriting.overwrite_guard import (
    Replacement,
    needs_overwrite_error,
    occupants,
    plan_replacement,
)
from tilewright.storage.outputs.overwriting.provenance import require_no_link, require_unrelated
from tilewright.storage.outputs.unfinished_fill import with_missing_fill
from tilewright.storage.stores.staging import CHECKPOINT, MEETING_PLACE, STAGING, Staging
from tilewright.storage.stores.store import ABSENT, ARRAY_FILES, METADATA_FILES, Store

REPLACING = f"{CHECKPOINT}/replacing.json"  # What a replacement under way deletes and keeps, for a rerun.
_MEETING_PLACE_NAME = posixpath.basename(MEETING_PLACE)


class _Comparison(NamedTuple):
    """What a group's folder holds, compared with what the job would write."""

    names: set[str]  # The occupants of the folder.
    listed: list[str] | None  # The arrays of the job that wrote the group, if one did.
    reused: list[str]  # The arrays that are this job's already, with their levels.
    problems: list[str]  # What is in the way, in words.


class _Plan(NamedTuple):
    """How a group replaces what its folder holds."""

    reused: list[str]  # The arrays that are this job's already, with their levels.
    replacement: Replacement


class Group:
    """A Zarr group that a run writes around its output arrays. Their `Output`s share it, on any threads.

    The first array's job record stands for the whole group, so that two jobs never share one. That array is
    incomplete whenever the group's own files are being written.
    """

    def __init__(self, store: Store, source: Store, arrays: Mapping[str, Output], contents: GroupContents) -> None:
        stored_digest = None
        if any(output.record.began_in_format_1 for output in arrays.values()):
            contents, stored_digest = contents_as_stored(store, source, arrays, contents)
        self.store = store
        self._source = source
        self._arrays = arrays  # By their paths within the group.
        self._contents = contents
        self._first = next(iter(arrays.values()))
        self._format = self._first.metadata.layout.zarr_format
        digest = xxhash.xxh3_64(dump_json([list(arrays), contents.attributes]))
        for key, data in {**contents.documents, **(contents.consolidated or {})}.items():
            digest.update(key.encode() + data)
        self._digest = stored_digest or digest.hexdigest()  # Of all the metadata that the group should have.
        # The names of the arrays that are copied from the source, and not computed.
        self._coordinates = {key.partition("/")[0] for key in contents.consolidated or ()}.difference(arrays)
        self.lock = threading.Lock()
        self._prepared = False
        self._nothing_vanished = False
        self._inspected = False
        # What the inspection found.
        self._replacement: Replacement | None = None
        self._refusal: RefusedError | None = None

    def inspect(self) -> Replacement | None:
        """Returns what must be replaced, if anything. Refuses what may not be, and writes nothing."""
        with self.lock:
            if not self._inspected:
                try:
                    plan = self._plan()
                    self._replacement = plan.replacement if plan else None
                except RefusedError as error:  # Kept, or each of a plate's arrays would look at all the others.
                    self._refusal = error
                self._inspected = True
        if self._refusal:
            raise self._refusal
        return self._replacement

    def _plan(self) -> _Plan | None:
        """Works out how to replace what the folder holds, or returns None if nothing must be. It may refuse."""
        store = self.store
        store.require_writable()
        comparison = self._compare()
        interrupted = read_document_or_empty(store, REPLACING)
        is_interrupted = "names" in interrupted
        if not comparison.problems and not is_interrupted:
            return None

        require_known_format(store)
        sources = {source.root: source for output in self._arrays.values() for source in output.sources}
        require_unrelated(sources.values(), store)
        if is_interrupted:
            replacement = self._resumed_replacement(interrupted, comparison)
        else:
            replacement = plan_replacement(store, comparison.listed, comparison.reused)
            if replacement.deleted == [""] and self._source.contains(store) and not has_record(store):
                raise RefusedError(f"{store} is a part of the source {self._source}. Choose another output.")
        if replacement.kept:
            replacement = self._check_kept(replacement)
        if comparison.problems and not self._first.overwrite:
            raise needs_overwrite_error(comparison.problems[0], replacement)
        other_sources = [path for path in sources if not self._source.contains_path(path)]
        require_no_link([self._source.root, *other_sources], store)
        return _Plan(comparison.reused, replacement)

    def _compare(self) -> _Comparison:
        """Compares what the folder holds with what this job would write."""
        store = self.store
        listed = listed_arrays(store)
        names = occupants(store)
        problems = []
        if has_record(store):
            problems.append(f"{store} holds a different job, whose output is one array.")
        elif listed is None and names:
            if self._has_lost_its_metadata():
                listed = list(self._arrays)
            else:
                problems.append(f"{store} already exists, and is not the output of this job.")
        elif listed:
            others = [path for path in listed if path not in self._arrays]
            if others:
                problems.append(f"{store} holds a different job, which wrote {others[0]}.")

        copied_earlier = mark_of(store).get("coordinates", self._coordinates)
        foreign_coordinates = names & self._coordinates.difference(copied_earlier)
        if foreign_coordinates:
            problems.append(f"{store.path(min(foreign_coordinates))} is an array that this job did not write.")

        reused = []
        for path, output in self._arrays.items():
            if path.partition("/")[0] in names or output.levels:
                record, problem = output.compare()
                if record:
                    reused += [path, *_level_paths(path, output)]
                elif problem:
                    problems.append(problem)
        return _Comparison(names, listed, reused, problems)

    def _resumed_replacement(self, interrupted: Document, comparison: _Comparison) -> Replacement:
        """The replacement that an earlier run began, from its REPLACING file. Refuses if anything was added since.

        What that run has left no longer looks like Zarr, so it cannot be sorted again.
        """
        added = comparison.names.difference(interrupted["names"], METADATA_FILES, [ZARR2_LISTING])
        if added:
            raise RefusedError(f"{min(added)} was put in {self.store} while that was being replaced. Move it away.")
        deleted = interrupted.get("deleted", comparison.listed or ())
        return Replacement([path for path in deleted if path not in comparison.reused], interrupted.get("kept", []))

    def _check_kept(self, replacement: Replacement) -> Replacement:
        """Refuses if the added arrays cannot be kept. Returns the replacement with their coordinates kept too."""
        levels = (level for path, output in self._arrays.items() for level in _level_paths(path, output))
        require_room(self.store, replacement.kept, {*self._arrays, *levels, *self._contents.documents})
        require_same_format(self.store, replacement.kept, self._format)
        return with_needed_coordinates(self.store, replacement, self._contents.arrays(self.store))

    def vanished_chunks(self) -> list[str]:
        """The keys of the coordinates' chunks that the output has, and the source no longer does."""
        if self._nothing_vanished:  # Or each of a dataset's variables would read all the copies again.
            return []
        stored = (key for key in self._contents.chunks if self.store.version(key) != ABSENT)
        vanished = [key for key in stored if self._contents.chunks[key]() is None]
        self._nothing_vanished = not vanished
        return vanished

    def dependencies(self) -> Dependencies:
        """The files and libraries that the tasks were seen to use for the array that stands for the group."""
        record = self._first.compare().record
        return DependencyNotes(self._first.store, record.job_id).read() if record else Dependencies()

    @property
    def size(self) -> int:
        """The number of arrays that jobs write in the group, pyramid levels aside."""
        return len(self._arrays)

    @property
    def contents(self) -> GroupContents:
        """What the group is to hold besides the arrays that jobs write."""
        return self._contents

    def is_first(self, array: Store) -> bool:
        """Whether this is the array whose job record stands for the group."""
        return array == self._first.store

    def _has_lost_its_metadata(self) -> bool:
        """Whether the group has no attributes, though its first array is this job's."""
        return not attributes_of(self.store) and self._first.compare().record is not None

    def prepare(self, interrupt: Callable[[], None]) -> None:
        """Makes the folder this job's, and its files right. A rerun finishes whatever a crash interrupted."""
        with self.lock:
            if not self._prepared and not self.is_up_to_date():
                self._require_sources_of_copies()
                lease = Lease(self.store, RunStatus(), interrupt)
                try:
                    self._update(lease.staging, interrupt)
                except BaseException:
                    lease.release("interrupted")
                    raise
                lease.remove()  # Readers warn about a checkpoint folder in a group.
            self._prepared = True

    def _require_sources_of_copies(self) -> None:
        """Refuses to remove copied chunks without consent. An array that has not begun asks for none itself."""
        if self.size == 1 or self._replacement or self._first.accepted.mentions("missing-source"):
            return
        if vanished := self.vanished_chunks():
            raise RefusedError(
                f"{self._source.path(vanished[0])} is gone, so its copy in {self.store} would be removed. "
                "Restore it, or add --accept missing-source."
            )

    def require_unchanged(self) -> None:
        """Raises FencedError if another job has taken the group over."""
        if self._first.compare(code=False).record is None:
            raise FencedError(f"Another job has taken over {self.store}, so this one has stopped.")

    def is_up_to_date(self) -> bool:
        """Whether the group's own files are already what this run would write."""
        was_interrupted = CHECKPOINT in self.store.names() and self.store.names(CHECKPOINT) != [_MEETING_PLACE_NAME]
        if was_interrupted or self._plan() is not None or self._first.compare().record is None:
            return False
        return not self._to_be_widened() and next(self._pending_writes(), None) is None

    def _to_be_widened(self) -> list[Output]:
        """The arrays whose region this run widens. None of them may stay complete once another has been finished."""
        return [output for output in self._arrays.values() if output.is_to_be_widened()] if self.size > 1 else []

    def _update(self, staging: Staging, interrupt: Callable[[], None]) -> None:
        """Under the group's lease: deletes what must be replaced, and writes the group's own files."""
        # Epochs begin again once a group's checkpoint is removed, so the lease has not fenced every earlier writer.
        staging.clear(STAGING, keep=[staging.name])
        plan = self._plan()
        if LABEL_IMAGE in self._first.record.identity:
            label_listing.update(staging, withdraw=True)
        if self._first.compare().record:
            _open_as_incomplete(self._first, interrupt)
        if plan is not None:
            self._clear(staging, plan, interrupt)
        for key, data in self._pending_writes():
            if data is None:
                staging.remove_all([key])
            else:
                staging.put(key, data)
        for output in (self._first, *self._to_be_widened()):
            _open_as_incomplete(output, interrupt)

    def _clear(self, staging: Staging, plan: _Plan, interrupt: Callable[[], None]) -> None:
        """Carries out a replacement. It stores the plan first, so that a rerun can finish it."""
        store = self.store
        deleted, kept = plan.replacement
        deleted_within = [path for path in deleted if path]
        for path in dict.fromkeys([*deleted_within, *self._arrays]):
            if path not in plan.reused:
                fence_last_holder(store.child(path), interrupt)
        staging.put(REPLACING, dump_json({"names": store.names(), "deleted": deleted, "kept": kept}))
        mark_incomplete(staging, [store.child(path) for path in deleted])
        # First what makes them groups and arrays: no reader may meet one that is half deleted.
        array_files = (f"{path}/{name}" for path in deleted_within for name in ARRAY_FILES)
        staging.remove_all([key for key in array_files if store.get(key) is not None])
        staging.remove_all([ZARR2_LISTING, *METADATA_FILES])
        _prune(staging, "", [CHECKPOINT, *plan.reused, *kept])
        clear_checkpoint(staging, REPLACING)
        # The mark is back before REPLACING goes, so that a rerun can tell that the kept arrays are additions.
        for key, data in self._root_files(self._mark_without_digest(), kept).items():
            staging.put(key, data)
        staging.remove_all([REPLACING])

    def _mark_without_digest(self) -> Document:
        """The group's mark, which says what the job writes in it. It gets its digest once all that is written."""
        if self._contents.consolidated is None:
            return {"arrays": list(self._arrays)}
        copied_earlier = set(mark_of(self.store).get("coordinates", ())) & set(self.store.names())
        return {"arrays": list(self._arrays), "coordinates": sorted(self._coordinates | copied_earlier)}

    def _pending_writes(self) -> Iterator[tuple[str, bytes | None]]:
        """The key and content of each file to write, in order. A content of None means that the file must go.

        A user's edits of metadata stay, for as long as the source's is the same. The store is read lazily, so each
        item takes account of the writes before it.
        """
        store, contents = self.store, self._contents
        stored_mark = mark_of(store)
        mark = self._mark_without_digest()
        # The mark comes first, to claim the folder and its coordinates.
        if not stored_mark or not self._coordinates.issubset(stored_mark.get("coordinates", self._coordinates)):
            yield from self._root_files(mark).items()
        outdated = stored_mark.get("arrays") != mark["arrays"] or stored_mark.get("digest") != self._digest
        keys = list(contents.documents)
        for key, stored in zip(keys, store.map(store.get, keys), strict=True):
            if stored is None or (outdated and stored != contents.documents[key]):
                yield key, contents.documents[key]
        checksums = CopyChecksums(self._coordinates)
        for key, read_source in contents.chunks.items():
            data = read_source()
            checksums.add(key, data)
            if data != store.get(key):
                yield key, data
        if contents.checks_copies:
            mark["checksums"] = checksums.by_array()
            outdated |= stored_mark.get("checksums") != mark["checksums"]
        # The digest comes last, since it says that all the rest is written.
        for key, data in reversed(self._root_files(mark | {"digest": self._digest}).items()):
            if outdated or store.get(key) is None:
                yield key, data

    def _root_files(self, mark: Document, kept: Collection[str] = ()) -> dict[str, bytes]:
        """The group's own metadata files by key, with what others have added. The file that has the mark is first.

        Consolidated metadata lists the arrays and groups in `kept` afresh.
        """
        attributes = {**attributes_of(self.store), **self._contents.attributes, TILEWRIGHT_ATTRIBUTE: mark}
        files = group_documents("", attributes, self._format)
        if self._contents.consolidated is None:
            return files

        entries = metadata_within(self.store, kept, self._format)
        entries |= {key: json.loads(data) for key, data in self._contents.consolidated.items()}
        for path, output in self._arrays.items():  # Each is incomplete now, and lists its own state from then on.
            unfinished = with_missing_fill(output.metadata)
            unfinished = replace(
                unfinished, attributes=unfinished.attributes | {TILEWRIGHT_ATTRIBUTE: {"state": "incomplete"}}
            )
            entries |= {f"{path}/{key}": json.loads(data) for key, data in encode_metadata(unfinished).items()}
        if self._format == 2:
            return files | {ZARR2_LISTING: dump_json(self._zarr2_listing(entries, attributes))}
        root = json.loads(files["zarr.json"]) | {"consolidated_metadata": self._zarr3_listing(entries)}
        return {"zarr.json": dump_json(root)}

    def _zarr2_listing(self, entries: dict[str, Document], attributes: Document) -> Document:
        """The stored consolidated metadata of Zarr 2, updated with these files and the group's own attributes."""
        listed = read_document_or_empty(self.store, ZARR2_LISTING).get("metadata") or {}
        without_mark = {key: value for key, value in attributes.items() if key != TILEWRIGHT_ATTRIBUTE}
        listed = listed | entries | {".zgroup": {"zarr_format": 2}, ".zattrs": without_mark}
        return {"zarr_consolidated_format": 1, "metadata": listed}

    def _zarr3_listing(self, entries: dict[str, Document]) -> Document:
        """The stored consolidated metadata of Zarr 3, updated with these files."""
        stored = read_document_or_empty(self.store, "zarr.json").get("consolidated_metadata") or {}
        nodes = stored.get("metadata") or {}
        nodes |= {key.removesuffix("/zarr.json"): entry for key, entry in entries.items()}
        return {"kind": "inline", "must_understand": False, "metadata": nodes}


def _open_as_incomplete(output: Output, interrupt: Callable[[], None]) -> None:
    """Makes an array of a group its job's, and marks it incomplete, under a short lease of its own."""
    output = replace(output, overwrite=False)
    lease = Lease(output.store, RunStatus(), interrupt)
    try:
        record = output.open(lease.staging)
        output.mark(lease.staging, record, complete=False)
    finally:
        lease.release("interrupted")


def _level_paths(path: str, output: Output) -> list[str]:
    """The paths within the group of the pyramid levels beside the array at `path`."""
    return [posixpath.join(posixpath.dirname(path), name) for name in output.levels]


def _prune(staging: Staging, folder: str, kept: Collection[str]) -> None:
    """Removes all within a folder but these paths."""
    kept_within: dict[str, list[str]] = {}  # By name in this folder. The path "" keeps the whole of it.
    for path in kept:
        name, _, rest = path.partition("/")
        kept_within.setdefault(name, []).append(rest)
    staging.clear(folder, keep=kept_within)
    for name, paths in kept_within.items():
        if "" not in paths:
            _prune(staging, posixpath.join(folder, name), paths)
