"""Many sources, as a list or a glob, and the pattern that names their outputs.

A glob leaves out the run's own outputs. In a URL, only `*` is a wildcard. Two sources with one name are refused, and so
is an output that overlaps another, or anything that the run reads.
"""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeVar

from tilewright.core.errors import RefusedError
from tilewright.core.redaction import redact_word
from tilewright.storage.checkpoint.marks import has_record
from tilewright.storage.formats.detect import INNER_PATH_SUFFIXES, SOURCE_SUFFIXES
from tilewright.storage.formats.slices.pattern import split_pattern, without_fields
from tilewright.storage.locations import Location, source_at, store_at
from tilewright.storage.outputs.files.result_file import CHECKPOINT_SUFFIX, ResultFile
from tilewright.storage.outputs.overwriting.provenance import (
    ProtectedPath,
    links_in,
    protected_paths,
    recorded_source_paths,
)
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import METADATA_FILES, Store
from tilewright.tasks.planning.array_pairs import outputs_in

T = TypeVar("T")
NAME = "{name}"
NEEDS_PATTERN = "Many sources need an output pattern with {name} in it, such as 'out/{name}.zarr'."
Sources = Location | Iterable[Location]

_SUFFIX = "|".join(map(re.escape, (".zarr", ".n5", *SOURCE_SUFFIXES)))
_ENDINGS = re.compile(rf"(?<=[^/])(\.ome)?({_SUFFIX})(?=/|$)", re.IGNORECASE)


def is_pattern(location: object) -> bool:
    """Whether a location has {name} in it."""
    return isinstance(location, str | os.PathLike) and NAME in os.fspath(location)


def with_name(location: T, name: str) -> T | str:
    """The location with this name in place of {name}."""
    return os.fspath(location).replace(NAME, name) if is_pattern(location) else location  # type: ignore[call-overload]


def source_list(sources: Any) -> list[Location]:
    """The sources that a caller gave, as a list. A generator such as `Path.glob` gives will do."""
    return list(sources) if isinstance(sources, list | tuple | Set | Iterator) else [sources]


def is_many(sources: Sequence[Location]) -> bool:
    """Whether these are several sources, or a glob."""
    return len(sources) > 1 or any(map(_is_glob, sources))


def named_sources(sources: Sources, output: Location) -> dict[str, Location]:
    """Expands globs, and gives each source by the name that goes into the output's pattern.

    Without a pattern there must be one source, and its name is "".
    """
    if not (given := source_list(sources)):
        raise RefusedError("The list of sources is empty.")
    if not is_pattern(output):
        if is_many(given):
            raise RefusedError(NEEDS_PATTERN)
        return {"": given[0]}
    found = [(name, match, match is not source) for source in given for name, match in _expanded(source)]
    outputs = {store_at(with_name(output, name)).root for name, _, _ in found}
    outputs |= {root + CHECKPOINT_SUFFIX for root in outputs}  # Beside the file of `measure` or `stats`.
    folders = {folder for root in outputs for folder in _parents(root)}
    names: dict[str, Location] = {}
    for name, source, globbed in found:
        if globbed:  # It may also match what an earlier run of the same command wrote.
            store = store_at(source)
            if (store.root in outputs and _is_written(store)) or (store.root in folders and not _is_zarr(store)):
                continue
        if names.setdefault(name, source) != source:
            raise RefusedError(
                f"{store_at(names[name])} and {store_at(source)} are both named {name}, so they would share an output. "
                "Give a glob in quotes, whose names begin at its first wildcard, or run them apart."
            )
    if not names:
        raise RefusedError("The glob matches only outputs of this run. Check the path.")
    return names


def require_apart(jobs: Sequence[tuple[Location, Sequence[Location]]], *, overwrite: bool) -> None:
    """Refuses a run in which a job writes where another reads or writes. `jobs` has each one's output and inputs."""
    outputs = [store_at(output).root for output, _ in jobs]
    job_at_or_below = {folder: number for number, root in enumerate(outputs) for folder in (root, *_parents(root))}
    job_at = {root: number for number, root in enumerate(outputs)}
    for number, (_, reads) in enumerate(jobs):
        paths = [(root, root) for root in (store_at(each).root for each in reads)]
        paths += [link for root, _ in paths for link in links_in(root)] if overwrite else []
        for shown, path in [(outputs[number],) * 2, *paths]:
            # The jobs that write within this path, at it or around it.
            others = {job_at[folder] for folder in (path, *_parents(path)) if folder in job_at}
            others = (others | {job_at_or_below.get(path, number)}) - {number}
            if others:
                raise RefusedError(
                    f"{shown} overlaps {outputs[min(others)]}, the output of another source. "
                    "Choose a pattern that puts each output in a place of its own."
                )
    if overwrite:
        _require_unrelated(jobs, job_at)


def _require_unrelated(jobs: Sequence[tuple[Location, Sequence[Location]]], job_at: Mapping[str, int]) -> None:
    """Refuses to overwrite a part of another job's source, or what that was made from.

    `job_at` gives the number of the job that writes to a path. A job's own source is checked when it is planned.
    """
    for number, (output, reads) in enumerate(jobs):
        needed: list[ProtectedPath] = []
        with contextlib.suppress(RefusedError, OSError):  # That job is refused when it is planned, and the rest go on.
            needed += protected_paths(map(source_at, reads), store_at(output))
        for path, role in needed:
            for other in {job_at[folder] for folder in (path, *_parents(path)) if folder in job_at} - {number}:
                target, source = store_at(jobs[other][0]), store_at(jobs[other][1][0])
                written_by_this_command = any(map(source.contains_path, recorded_source_paths(target)))
                if target.exists() and not written_by_this_command:
                    raise RefusedError(
                        f"{path} is {role}, so {target} will not be overwritten. Choose another pattern."
                    )


def matching_outputs(pattern: Location) -> list[Store]:
    """The stores that an output pattern now matches. A name may have up to four parts, separated by slashes."""
    head, *rest = (glob.escape(part) for part in os.fspath(pattern).split(NAME))
    found, folders = [], [head]
    for _ in range(4):
        found += [path for folder in folders for path in _matches(folder + "*" + "*".join(rest))]
        inner = (path for folder in folders for path in _matches(folder + "*"))
        folders = [glob.escape(path) + "/" for path in inner if not _is_zarr(store_at(path))]
    return [store_at(path) for path in sorted(found)]


def anchored_glob(source: Location) -> Location:
    """A source that is a relative glob, made absolute. Any other is returned as it is."""
    if not _is_glob(source) or "://" in str(source):
        return source
    return os.path.join(glob.escape(os.getcwd()), os.path.expanduser(source))


def _parents(path: str) -> list[str]:
    """The folders above a path or URL."""
    return [path[: found.start()] for found in re.finditer("(?<=[^/:])/", path)]


def _is_zarr(store: Store) -> bool:
    """Whether a folder is a Zarr array or group, or has a checkpoint."""
    with contextlib.suppress(OSError):
        return not {*METADATA_FILES, CHECKPOINT}.isdisjoint(store.names())
    return False


def _is_written(store: Store) -> bool:
    """Whether a job has begun to write this array, group or file."""
    if has_record(ResultFile(store).checkpoint):
        return True
    return outputs_in(store) != [store] or CHECKPOINT in store.names()


def _is_glob(source: object) -> bool:
    """Whether a source has wildcards, other than in a pattern of slices. A local path that exists has none."""
    if not isinstance(source, str | os.PathLike):
        return False
    if "://" in (text := os.fspath(source)):
        return "*" in text.partition("?")[0].partition("://")[2].partition("/")[2]  # Not in a login.
    text = split_pattern(text)[0]
    return glob.has_magic(text) and not any(
        os.path.lexists(each) for each in _path_and_files_above(os.path.expanduser(text))
    )


def _path_and_files_above(path: str) -> list[str]:
    """A path, and any file above it, such as a zip, in which it may name a member."""
    return [path, *(path[: found.start()] for found in re.finditer("/", path) if os.path.isfile(path[: found.start()]))]


def _expanded(source: Location) -> list[tuple[str, Location]]:
    """Each source that a location stands for, with its name. A glob's names begin at its first wildcard."""
    folder, slices = split_pattern(os.fspath(source)) if isinstance(source, str | os.PathLike) else ("", "")
    if slices and _is_glob(folder):  # Each folder's slices are one source.
        folders = [(name, path) for name, path in _expanded(folder) if _may_hold_slices(path)]
        if not folders:
            raise RefusedError(f"No folder matches {redact_word(folder)}. Check the path.")
        return [(name, f"{path}/{slices}") for name, path in folders]
    if slices:
        return [(_ENDINGS.sub("", without_fields(slices)), source)]
    if not _is_glob(source):
        given = os.path.abspath(source) if isinstance(source, str | os.PathLike) else ""
        last = store_at(source).split()[1] if "://" in str(source) or not given else os.path.basename(given)
        return [(_ENDINGS.sub("", last), source)]
    text = os.fspath(source).rstrip("/")
    text = text if "://" in text else re.sub("/+", "/", os.path.expanduser(text))
    if not (found := _matches(text)):
        raise RefusedError(f"Nothing matches {redact_word(text)}. Check the path.")
    unescaped = re.sub(r"\[[*?[]]", "_", text)
    fixed = next((i for i, part in enumerate(unescaped.split("/")) if glob.has_magic(part)), -1)
    return [(_ENDINGS.sub("", "/".join(path.split("/")[fixed:])), path) for path in found]


def _may_hold_slices(path: Location) -> bool:
    """Whether a glob's match is a folder, and no output of an earlier run."""
    return not os.path.isfile(path) and not _is_zarr(store_at(path))


def _matches(pattern: str) -> list[str]:
    """The paths or URLs that a glob matches, sorted."""
    if "://" not in pattern:
        outer, inner = re.split(r"(?<=\.zip)(?=/)|$", os.path.expanduser(pattern), maxsplit=1)  # A path within a zip.
        return sorted(
            {path + inner for path in glob.glob(outer, recursive=True)} | _matches_within_files(outer + inner)
        )
    paths = [""]
    for part in pattern.split("/"):
        if "*" in part:
            paths = [f"{p}{name}/" for p in paths for name in fnmatch.filter(_listed_names(store_at(p)), part)]
        else:
            paths = [f"{path}{part}/" for path in paths]
    return [path.rstrip("/") for path in paths]


def _listed_names(folder: Store) -> list[str]:
    """The names in a bucket's folder that a wildcard may match, sorted: all but Tilewright's own."""
    return sorted(name for name in folder.names() if not name.startswith(CHECKPOINT))


def _matches_within_files(pattern: str) -> set[str]:
    """The matches of a local glob that goes on inside a file, as *.h5/raw does."""
    matches: set[str] = set()
    for outer in _parents(pattern):
        if outer.lower().endswith(INNER_PATH_SUFFIXES):
            files = filter(os.path.isfile, glob.glob(outer, recursive=True))
            matches.update(file + pattern[len(outer) :] for file in files)
    return matches
