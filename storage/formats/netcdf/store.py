"""Presents a NetCDF file as the Zarr 3 group that xarray would write, so that a variable has its coordinates."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Self

from tilewright.core.errors import CorruptChunkError, FailedError, RefusedError, refusing_unreadable
from tilewright.storage.arrays.documents import dump_json
from tilewright.storage.conventions.raw_array import NoZarrTypeError
from tilewright.storage.formats.array_file import format_listing, refusing_corrupt_file
from tilewright.storage.formats.netcdf.dataset import find_member
from tilewright.storage.formats.netcdf.header import NetcdfGroup, NetcdfVariable
from tilewright.storage.formats.netcdf.reader import NetcdfArray, json_attributes
from tilewright.storage.formats.netcdf.text import TextArray
from tilewright.storage.formats.virtual_zarr import VirtualZarr
from tilewright.storage.stores.memory import BytesReader
from tilewright.storage.stores.readonly import ReadOnlyStore
from tilewright.storage.stores.store import Extent, Reader, Store, Version

_METADATA_KEY = "zarr.json"


@dataclass(frozen=True)
class NetcdfStore(ReadOnlyStore):
    """A NetCDF file, or a group or variable within one, as a store. It holds no open file."""

    file: str  # The file itself, with which `root` begins.
    # The store that makes the chunks, if this is a variable of numbers. It has the layout that a job is planned with.
    numbers: VirtualZarr | None = field(compare=False)

    is_virtual: ClassVar[bool] = True

    @classmethod
    def from_file(cls, path: str, inner_path: str = "") -> Self:
        """The store of a source. Refuses a damaged file, or a name that it lacks."""
        store = cls._at(path, inner_path)
        if store.exists():
            return store
        group_path = posixpath.dirname(inner_path)
        while not isinstance(group := find_member(path, group_path), NetcdfGroup):
            group_path = posixpath.dirname(group_path)
        names = [posixpath.join(group_path, name) for name in (*group.variables, *group.subgroups)]
        raise RefusedError(f"{path} has no variable {inner_path}. Choose from {format_listing(names) or 'none'}.")

    @classmethod
    def _at(cls, path: str, inner_path: str) -> Self:
        """The store at any path within a file. Refuses a variable that cannot be read."""
        numbers = None
        with refusing_unreadable():
            if isinstance(member := find_member(path, inner_path), NetcdfVariable):
                if member.refusal:
                    raise (NoZarrTypeError if member.is_user_defined else RefusedError)(member.refusal)
                if member.dtype.kind not in "OS":
                    numbers = VirtualZarr.from_file(NetcdfArray, path, inner_path)
        return cls(f"{path}/{inner_path}" if inner_path else path, path, numbers)

    def child(self, key: str) -> Self:
        return self._at(self.file, self._inner_path(key))

    def split(self) -> tuple[Store, str]:
        above, name = super().split()
        if self.root == self.file:
            return above, name
        return NetcdfStore(above.root, self.file, None), name

    def contains_path(self, path: str) -> bool:
        """Whether a path lies within the file, whichever of its variables is read."""
        return f"{path}/".startswith(f"{self.file}/")

    def is_backed_by(self, path: str) -> bool:
        return path == self.file

    def exists(self) -> bool:
        return self._member("") is not None

    def open(self, key: str, first: Extent | None = None) -> Reader | None:
        if self.numbers:
            return self.numbers.open(key, first)
        member = self._member("")
        if isinstance(member, NetcdfVariable):
            return self._open_text(TextArray(member), key)
        if member is None:
            return None
        if key == _METADATA_KEY:
            attributes = json_attributes(member.attributes)
            return BytesReader(dump_json({"zarr_format": 3, "node_type": "group", "attributes": attributes}))
        name, _, rest = key.partition("/")
        return self.child(name).open(rest, first) if rest else None

    def names(self, folder: str = "") -> list[str]:
        member = self._member(folder)
        if isinstance(member, NetcdfGroup):
            return sorted([_METADATA_KEY, *member.variables, *member.subgroups])
        return [_METADATA_KEY] if member else []

    def walk(self, folder: str, depth: int) -> Iterator[tuple[str, Version]]:
        """The key and version of every chunk of a variable, which is all that a source is walked for."""
        if self.numbers:
            yield from self.numbers.walk(folder, depth)
        elif isinstance(member := self._member(""), NetcdfVariable):
            yield from ((key, self.version(key)) for key in TextArray(member).chunk_indices())

    def _inner_path(self, key: str) -> str:
        return self.path(key)[len(self.file) + 1 :]

    def _member(self, key: str) -> NetcdfGroup | NetcdfVariable | None:
        """What lies at a key in the file as it is now."""
        try:
            return find_member(self.file, self._inner_path(key))
        except FileNotFoundError:
            return None
        except RefusedError as error:  # The file has changed, or this is a worker without the library.
            raise FailedError(f"On {os.uname().nodename}: {error}") from None

    def _open_text(self, array: TextArray, key: str) -> Reader | None:
        if key == _METADATA_KEY:
            return BytesReader(dump_json(array.document()))
        if (index := array.chunk_indices().get(key)) is None:
            return None
        try:
            with refusing_corrupt_file(self.root):
                return BytesReader(array.read_chunk(index))
        except RefusedError as error:
            raise CorruptChunkError(str(error)) from None
