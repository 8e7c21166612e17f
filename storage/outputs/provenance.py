"""Finds the stores that belong to a source, and those that it was made from. No job may delete either."""

import contextlib
import errno
import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright.core.errors import RefusedError, UnreadableError
from tilewright.storage.arrays.documents import group_attributes, is_inner_path
from tilewright.storage.checkpoint.marks import listed_arrays, mark_of, read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.raw_array import referenced, with_coordinates
from tilewright.storage.stores.folder import Folder
from tilewright.storage.stores.store import Store

GROUP_SIDECARS = (".zmetadata", "pam.aux.xml")
_LEVEL_DEPTH = 3  # A level may lie in a subgroup of its image, as "scale0/image" does.


class Protected(NamedTuple):
    """A store or file that a source needs, or needed."""

    path: str
    role: str  # Completes the sentence "PATH is ...".


def require_unrelated(sources: Iterable[Store], target: Store) -> None:
    """Refuses to replace a part of a source, or what a source was made from."""
    for path, role in protected(sources, target):
        if target.holds(path) or f"{target.root}/".startswith(f"{path}/"):
            raise RefusedError(f"{path} is {role}, so {target} will not be overwritten. Choose another output.")


def protected(sources: Iterable[Store], output: Store) -> Iterator[Protected]:
    """The parts of these sources, and through any chain of job records their own sources, with the parts of those."""
    for source in sources:
        yield from _parts(source, f"the source {source}")
        queue, seen = [source], {source.root}
        for made in queue:
            for path in made_from(made):
                if path not in seen:
                    seen.add(path)
                    yield Protected(path, f"what the source {source} was made from (are the two swapped?)")
                    if origin := _reachable(path, [source, output]):
                        queue.append(origin)
                        with _passing_over_unreadable():
                            yield from _parts(origin, f"{origin}, from which the source {source} was made")


def made_from(store: Store) -> list[str]:
    """Where the sources of an output were, and where they are if they have moved with it."""
    paths = []
    with _passing_over_unreadable():
        for array, record in _records(store):
            for place in record.sources.values():
                paths.append(_resolved(place["path"]))
                if "://" not in place["relative"] and not os.path.isabs(place["relative"]):
                    scheme, separator, root = array.root.rpartition("://")
                    paths.append(_resolved(scheme + separator + posixpath.normpath(f"{root}/{place['relative']}")))
    return paths


def image_levels(store: Store) -> tuple[Store, list[Store]] | None:
    """The OME-Zarr image that lists an array as a level, and all the levels of that image."""
    image = store
    for _ in range(_LEVEL_DEPTH):
        image = image.split()[0]
        if (attributes := group_attributes(image, optional=True)) is None:
            return None
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            scales = attributes.get("ome", attributes)["multiscales"]
            paths = [level["path"].removeprefix("./").rstrip("/") for scale in scales for level in scale["datasets"]]
            levels = [image.child(path) for path in paths if is_inner_path(path)]
            return (image, levels) if store in levels else None
    return None


def require_no_link(sources: Iterable[str], store: Store) -> None:
    """Refuses to replace a store that a symbolic link within a source leads into."""
    for link, target in () if store.remote else itertools.chain.from_iterable(map(links_in, sources)):
        if store.holds(target):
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


def _parts(array: Store, owner: str) -> Iterator[Protected]:
    """The other levels of an array's image, and the coordinates of a variable."""
    group, name = array.split()
    if array.decoded or not array.listable or (attributes := group_attributes(group, optional=True)) is None:
        return
    if image := image_levels(array):
        for level in image[1]:
            if level != array:
                yield Protected(_resolved(level.root), f"a level of the same image as {owner}")
    for other in with_coordinates(group, [name, *referenced(attributes)]):
        if other != name:
            yield Protected(_resolved(group.path(other)), f"a coordinate, bounds or grid mapping of {owner}")
    for sidecar in GROUP_SIDECARS:
        yield Protected(_resolved(group.path(sidecar)), f"metadata of {owner}")


def _records(store: Store) -> Iterator[tuple[Store, JobRecord]]:
    """The records of the job that wrote an array, a pyramid's level or a group, each with the array that has it."""
    if store.decoded or not store.listable:
        return
    if record := read_record(store):
        yield store, record
        return
    if listed := listed_arrays(store):
        arrays = [store.child(path) for path in listed]
    elif "job_id" in mark_of(store) and (image := image_levels(store)):
        arrays = image[1]
    else:
        return
    for array, record in zip(arrays, store.map(read_record, arrays), strict=True):
        if record:
            yield array, record


def _reachable(path: str, known: Iterable[Store]) -> Store | None:
    """The store at a recorded path. A record is only data, so it sends no request to a bucket that is not in use."""
    if "://" not in path:
        return Folder(path) if os.path.isdir(path) else None
    bucket = path.split("/")[:3]
    return next((replace(store, root=path) for store in known if store.root.split("/")[:3] == bucket), None)


def _resolved(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)


@contextlib.contextmanager
def _passing_over_unreadable() -> Iterator[None]:
    """Ends a search at a store that is damaged or closed to this user. An outage is raised, since it will pass."""
    try:
        yield
    except UnreadableError as error:
        if getattr(error.__cause__, "errno", None) not in (errno.EACCES, errno.EPERM):
            raise
    except RefusedError:
        pass
