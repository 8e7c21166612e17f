"""The only way to change an output: through a staging folder, whose removal fences its writer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

import xxhash

from tilewright.core.errors import FencedError
from tilewright.storage.stores.disk import BytesLike
from tilewright.storage.stores.retry import retrying
from tilewright.storage.stores.store import Store, Version

CHECKPOINT = ".tilewright"  # The folder of an output that holds its checkpoint.
STAGING = f"{CHECKPOINT}/tmp"  # Holds a staging folder for each run.
MEETING_PLACE = f"{CHECKPOINT}/join"  # Where the copies of a command with --join find each other.


class Draft(Protocol):
    """An object being written. Readers see all of it or none."""

    size: int  # The bytes appended so far.

    def append(self, data: BytesLike) -> None:
        """Adds bytes to the object's end."""

    def commit(self) -> tuple[Version, int]:
        """Puts the object in place, and returns its version and checksum. Durable after `sync`."""

    def close(self) -> None:
        """Drops the object unless it was committed."""


class Staging(ABC):
    """One writer's means to change a store. Every change raises FencedError once its folder is closed."""

    store: Store
    folder: str  # The key of the staging folder.

    @property
    def name(self) -> str:
        """The folder's name, which is that of the run or worker that writes through it."""
        return self.folder.rpartition("/")[2]

    @abstractmethod
    def open(self) -> None:
        """Makes a run's staging folder."""

    @abstractmethod
    def close(self) -> None:
        """Fences this writer and its delegates."""

    @abstractmethod
    def is_open(self) -> bool:
        """Whether this writer may still write."""

    def check(self) -> None:
        """Raises FencedError if this writer has been fenced."""
        if not self.is_open():
            raise FencedError(f"Another run has taken over {self.store}, so this one has stopped.") from None

    @abstractmethod
    def delegate(self, name: str) -> "Staging":
        """Makes a staging for another writer. It is fenced with this one, or alone by `revoke`."""

    @abstractmethod
    def revoke(self, other: "Staging") -> None:
        """Fences a delegate, or an older run."""

    @abstractmethod
    def signal(self, name: str) -> None:
        """Leaves an empty object in this folder, for its run to find."""

    @abstractmethod
    def claim(self, key: str, data: bytes) -> bool:
        """Makes an object unless there is one. Of many contenders, just one is told True."""

    @abstractmethod
    def draft(self, key: str) -> Draft:
        """Begins an object that is written piece by piece."""

    @abstractmethod
    def put(self, key: str, data: BytesLike) -> None:
        """Replaces one object, atomically and durably."""

    def add(self, key: str, data: BytesLike) -> None:
        """Stores an object like `put`, but is quicker in a bucket if the key is new."""
        self.put(key, data)

    @abstractmethod
    def remove(self, key: str) -> None:
        """Removes an object, if it is there. Durable after `sync`."""

    @abstractmethod
    def remove_all(self, keys: Sequence[str]) -> None:
        """Removes objects, durably."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Removes a folder and all that it holds."""

    @abstractmethod
    def clear(self, folder: str, keep: Collection[str]) -> None:
        """Removes all that a folder holds but these names, durably."""

    @abstractmethod
    def sync(self, keys: Iterable[str]) -> None:
        """Makes the placing or removal of these objects durable, with any new folders above them."""


def read_checksum(store: Store, key: str) -> tuple[Version, int] | None:
    """The version and checksum of an object as it is now, or None if it is absent."""
    step = 4 << 20

    def attempt() -> tuple[Version, int] | None:
        if (reader := store.open(key, (0, step))) is None:
            return None
        with reader:
            digest = xxhash.xxh3_64()
            for _, piece in reader.pieces(step):
                digest.update(piece)
            return reader.version, digest.intdigest()

    return retrying(attempt)
