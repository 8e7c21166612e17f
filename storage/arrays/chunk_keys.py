"""Finds chunks that are stored under other keys than an array's metadata gives. They must not pass for fill."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Index, unravel
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.stores.store import ABSENT, METADATA_FILES, Store

# The key prefixes and separators that Zarr 2 and 3 define.
_ENCODINGS = (("", "."), ("", "/"), ("c/", "/"), ("c.", "."))
# A key of any of them, of a mix or a draft of them, or from a zip made on Windows. Or else a folder of such keys.
_ANY_KEY = re.compile(r"c|(c[./\\]?)?[0-9]+([./\\][0-9]+)*")
_SAMPLE_COUNT = 16  # Chunks that are looked for where a store cannot be listed.


def with_stored_separator(store: Store, layout: Layout) -> Layout:
    """The layout of a Zarr 2 array that states no separator. That means ".", but nested stores once stated none.

    The first chunk that is found decides. `require_no_stray` checks the others, when the array is listed.
    """
    if len(layout.shape) < 2 or not 0 < layout.total <= sys.maxsize:  # A larger array is refused for its size.
        return layout
    nested = replace(layout, separator="/")
    for number in [0] if store.listable else sample(range(layout.total)):
        for candidate in (layout, nested):
            if store.version(candidate.key(unravel(number, layout.grid))) != ABSENT:
                return candidate
    if store.listable:
        for name, _ in store.walk_root():
            if layout.number(name) is not None:
                return layout
            if name.isdecimal() and any(nested.number(key) is not None for key in _keys_at(store, layout, name)):
                return nested
    return layout


def sample(numbers: range) -> list[int]:
    """A few of these numbers, evenly spread, with the first and the last."""
    places = {(len(numbers) - 1) * i // (_SAMPLE_COUNT - 1) for i in range(_SAMPLE_COUNT)} if numbers else ()
    return [numbers[place] for place in sorted(places)]


def require_no_stray(store: Store, layout: Layout, paths: Iterable[str], own_key: str | None) -> None:
    """Refuses an array with a chunk under a wrong key, at or below these paths.

    `own_key` is that of some chunk which is stored rightly, if any is.
    """
    for path in paths:
        for key in _keys_at(store, layout, path):
            if layout.number(key) is None and store.version(key) != ABSENT:
                raise _stray_error(store, layout, key, own_key)


def probe_for_strays(store: Store, layout: Layout, absent: Iterable[int], own_key: str | None) -> None:
    """Does as `require_no_stray` where nothing can be listed, by asking for absent chunks under their other keys."""
    layouts = [replace(layout, key_prefix=prefix, separator=separator) for prefix, separator in _ENCODINGS]

    def other_keys(index: Index) -> list[str]:
        return sorted({other.key(index) for other in layouts} - {layout.key(index)})

    keys = (key for number in absent for key in other_keys(unravel(number, layout.grid)))
    for key, version in store.map(lambda key: (key, store.version(key)), keys):
        if version != ABSENT:
            raise _stray_error(store, layout, key, own_key)


def may_be_key(layout: Layout, path: str) -> bool:
    """Whether a path looks like a chunk's key or its start. What a shrunken array has left behind does not."""
    if not _ANY_KEY.fullmatch(path):
        return False
    return all(position < length for position, length in zip(_index_in(path), layout.grid, strict=False))


def _index_in(key: str) -> Index:
    return tuple(map(int, re.findall("[0-9]+", key)))


def _keys_at(store: Store, layout: Layout, path: str) -> Iterator[str]:
    """The keys at or below a path that look like those of chunks. A folder is listed only when it is reached."""
    if not may_be_key(layout, path):
        return
    names = store.names(path)
    if not names:
        if not store.is_folder(path):
            yield path
    elif set(METADATA_FILES).isdisjoint(names):  # Otherwise it is another array.
        for name in sorted(names):
            yield from _keys_at(store, layout, f"{path}/{name}")


def _stray_error(store: Store, layout: Layout, key: str, own_key: str | None) -> RefusedError:
    """The refusal of an array that has a chunk at `key`, where its metadata puts none."""
    if own_key is not None:
        return RefusedError(
            f"{store} has {layout.noun}s under two kinds of key, such as {own_key} and {key}, and one kind would be "
            "read as fill. Rename those that belong to the array, and move the others away."
        )
    index = _index_in(key)
    expected = layout.key(index if len(index) == len(layout.grid) else (0,) * len(layout.grid))
    setting = "dimension_separator in .zarray" if layout.zarr_format == 2 else "chunk_key_encoding in zarr.json"
    return RefusedError(
        f"{store} has a {layout.noun} at {key}, but its metadata gives keys such as {expected}, so it would be read "
        f"as fill. Correct {setting}, or rename the {layout.noun}s."
    )
