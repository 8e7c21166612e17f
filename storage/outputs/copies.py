"""Checksums of the arrays that a dataset's job copies rather than computes. They are kept in the group's mark."""

import warnings
from collections.abc import Iterable

import xxhash

from tilewright.core.formatting import format_first_few
from tilewright.storage.checkpoint.marks import mark_of
from tilewright.storage.conventions.raw_array import read_array_if_valid
from tilewright.storage.stores.store import Store


class CopyChecksums:
    """A checksum for each of some arrays, of its stored chunks in the order of its grid."""

    def __init__(self, names: Iterable[str]) -> None:
        self._digests = {name: xxhash.xxh3_64() for name in sorted(names)}

    def add(self, key: str, data: bytes | None) -> None:
        """Takes in the next chunk, whose key begins with its array's name. An absent one has no data."""
        if data is not None:
            digest = self._digests[key.partition("/")[0]]
            digest.update(key.encode())
            digest.update(data)

    def by_array(self) -> dict[str, str]:
        """The checksums, by the arrays' names."""
        return {name: digest.hexdigest() for name, digest in self._digests.items()}


def copy_damage(outputs: Iterable[Store], *, read_chunks: bool) -> str | None:
    """A message that names the copies beside these outputs that are missing, or with `read_chunks` damaged too."""
    damaged = []
    for group in dict.fromkeys(output.split()[0] for output in outputs):
        checksums = mark_of(group).get("checksums")
        for name, checksum in checksums.items() if isinstance(checksums, dict) else ():
            if not _is_intact(group, name, checksum if read_chunks else None):
                damaged.append(group.path(name))
    if not damaged:
        return None
    return f"Damaged or missing: {format_first_few(damaged, len(damaged))}. Run the job again to copy just those."


def _is_intact(group: Store, name: str, checksum: str | None) -> bool:
    """Whether a copied array is there, and has this checksum if one is given."""
    array = read_array_if_valid(group.child(name))
    if array is None or checksum is None:
        return array is not None
    try:
        with warnings.catch_warnings(action="ignore"):
            keys = array.chunk_keys()
    except Exception:  # zarr-python raises many kinds for damaged metadata.
        return False
    found = CopyChecksums([name])
    for key in keys:
        found.add(f"{name}/{key}", array.read_chunk(key))
    return found.by_array()[name] == checksum
