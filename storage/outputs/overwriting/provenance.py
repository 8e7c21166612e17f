"""Finds the stores that belong to a source, and those that it was made from. No job may delete either."""

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright.core.errors import RefusedError, UnreadableError
from tilewright.storage.arrays.documents import Document, group_attributes, is_inner_path
from tilewright.storage.checkpoint.marks import listed_arrays, mark_of, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.raw_array import read_with_coordinates, referenced_arrays
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.store import Store

GROUP_SIDECARS = (".zmetadata", "pam.aux.xml")  # Files in a group that describe its arrays.
_LEVEL_DEPTH = 3  # A level may lie in a subgroup of its image, as "scale0/image" does.


class ProtectedPath(NamedTuple):
    """A store or file that a source needs, or needed."""

    path: str
    role: str  # Completes the sentence "PATH is ...".


class ImageLevels(NamedTuple):
    """An OME-Zarr image, and the arrays of its resolutions."""

    group: Store
    levels: list[Store]


def require_unrelated(sources: Iterable[Store], target: Store) -> None:
    """Refuses to replace a part of a source, or what a source was made from."""
    for path, role in protected_paths(sources, target):
        target_is_within = f"{target.root}/".startswith(f"{path}/")
        if target.contains_path(path) or target_is_within:
            raise RefusedError(f"{path} is {role}, so {target} will not be overwritten. Choose another output.")


def protected_paths(sources: Iterable[Store], output: Store) -> Iterator[ProtectedPath]:
    """All that a job which reads these sources must not delete: their parts, and what they were made from."""
    for source in sources:
        yield from _parts(source, f"the source {source}")
        yield from _origins(source, output)


def _origins(source: Store, output: Store) -> Iterator[ProtectedPath]:
    """All that a source was made from, through any chain of job records, with the parts of each."""
    queue = [source]
    seen = {source.root}
    for store in queue:  # It grows as the loop goes.
        for path in recorded_source_paths(store):
            if path in seen:
                continue
            seen.add(path)
            yield ProtectedPath(path, f"what the source {source} was made from (are the two swapped?)")
            if origin := _reachable(path, [source, output]):
                queue.append(origin)
                with _skipping_unreadable():
                    yield from _parts(origin, f"{origin}, from which the source {source} was made")


def recorded_source_paths(store: Store) -> list[str]:
    """The paths of an output's sources: where they were, and where they are if they have moved with it."""
    paths: list[str] = []
    with _skipping_unreadable():
        for array, record in _records(store):
            for source in record.sources.values():
                paths += _paths_of(source, array)
    return paths


def recorded_sources(array: Store, record: JobRecord) -> Iterator[tuple[str, Store]]:
    """The name and the store of each source of a job, at each of its recorded paths that can be reached."""
    for name, source in record.sources.items():
        for path in dict.fromkeys(_paths_of(source, array)):
            if store := _reachable(path, [array]):
                yield name, store


def _paths_of(source: Document, array: Store) -> Iterator[str]:
    """Where a recorded source was, and where it is if it has moved with the array that records it."""
    yield _resolved(source["path"])
    relative = source["relative"]
    if "://" not in relative and not os.path.isabs(relative):
        scheme, separator, root = array.root.rpartition("://")
        yield _resolved(scheme + separator + posixpath.normpath(f"{root}/{relative}"))


def image_of_level(store: Store) -> ImageLevels | None:
    """The OME-Zarr image that lists an array as one of its levels, if there is one."""
    group = store
    for _ in range(_LEVEL_DEPTH):
        group = group.split()[0]
        attributes = group_attributes(group, optional=True)
        if attributes is None:
            return None
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            scales = attributes.get("ome", attributes)["multiscales"]
            paths = [level["path"].removeprefix("./").rstrip("/") for scale in scales for level in scale["datasets"]]
            levels = [group.child(path) for path in paths if is_inner_path(path)]
            return ImageLevels(group, levels) if store in levels else None
    return None


def require_no_link(sources: Iterable[str], store: Store) -> None:
    """Refuses to replace a store that a symbolic link within a source leads into."""
    if store.remote:
        return
    for source in sources:
        for link, target in links_in(source):
            if store.contains_path(target):
                raise RefusedError(f"{link} is a link into {store}, so overwriting would destroy the source.")


def links_in(path: str) -> Iterator[tuple[str, str]]:
    """Each symbolic link within a local folder, and where it leads."""
    if os.path.isabs(path) and os.path.isdir(path):
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield entry.path, os.path.realpath(entry.path)
                elif entry.is_dir():
                    yield from links_in(entry.path)


def _parts(array: Store, owner: str) -> Iterator[ProtectedPath]:
    """What belongs with an array: the other levels of its image, its coordinates, and its group's sidecar files.

    `owner` is what a message calls the array.
    """
    group, name = array.split()
    if array.is_virtual or not array.listable:
        return
    attributes = group_attributes(group, optional=True)
    if attributes is None:
        return
    if image := image_of_level(array):
        for level in image.levels:
            if level != array:
                yield ProtectedPath(_resolved(level.root), f"a level of the same image as {owner}")
    for other in read_with_coordinates(group, [name, *referenced_arrays(attributes)]):
        if other != name:
            yield ProtectedPath(_resolved(group.path(other)), f"a coordinate, bounds or grid mapping of {owner}")
    for sidecar in GROUP_SIDECARS:
        yield ProtectedPath(_resolved(group.path(sidecar)), f"metadata of {owner}")


def _records(store: Store) -> Iterator[tuple[Store, JobRecord]]:
    """The records of the job that wrote an array, a pyramid's level or a group, each with the array that has it."""
    if store.is_virtual or not store.listable:
        return
    if record := read_record(store):
        yield store, record
        return
    if listed := listed_arrays(store):
        arrays = [store.child(path) for path in listed]
    elif "job_id" in mark_of(store) and (image := image_of_level(store)):
        arrays = image.levels
    else:
        return
    for array, record in zip(arrays, store.map(read_record, arrays), strict=True):
        if record:
            yield array, record


def _reachable(path: str, known: Iterable[Store]) -> Store | None:
    """The store at a recorded path, if it is a folder or lies in the bucket of a `known` store.

    A record is only data, so it sends no request to a bucket that is not in use.
    """
    if "://" not in path:
        return FolderStore(path) if os.path.isdir(path) else None
    for store in known:
        if _scheme_and_bucket(store.root) == _scheme_and_bucket(path):
            return replace(store, root=path)
    return None


def _scheme_and_bucket(url: str) -> list[str]:
    return url.split("/")[:3]


def _resolved(path: str) -> str:
    """A local path with its links followed, or a URL as it is."""
    return path if "://" in path else os.path.realpath(path)


@contextlib.contextmanager
def _skipping_unreadable() -> Iterator[None]:
    """Ends a search at a store that is damaged or closed to this user. An outage is raised, since it will pass."""
    try:
        yield
    except UnreadableError as error:
        if getattr(error.__cause__, "errno", None) not in (errno.EACCES, errno.EPERM):
            raise
    except RefusedError:
        pass
