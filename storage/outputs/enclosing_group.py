"""What an output array needs of the group that its job writes around it. `group.Group` provides it."""

import threading
from collections.abc import Callable
from typing import Protocol

from tilewright.storage.checkpoint.dependencies import Dependencies
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.outputs.overwriting.overwrite_guard import Replacement
from tilewright.storage.stores.store import Store


class EnclosingGroup(Protocol):
    """A group whose arrays are the outputs of several jobs of one run."""

    store: Store
    lock: threading.Lock  # Held while the group's own files are read or written.

    @property
    def size(self) -> int:
        """The number of arrays that jobs write in it, pyramid levels aside."""

    @property
    def contents(self) -> GroupContents:
        """What it is to hold besides the arrays that jobs write."""

    def is_first(self, array: Store) -> bool:
        """Whether this is the array whose job record stands for the group."""

    def inspect(self) -> Replacement | None:
        """Returns what must be replaced, if anything. Refuses what may not be, and writes nothing."""

    def is_up_to_date(self) -> bool:
        """Whether the group's own files are already what this run would write."""

    def prepare(self, interrupt: Callable[[], None]) -> None:
        """Claims the folder for this run, and writes the group's own files."""

    def require_unchanged(self) -> None:
        """Raises FencedError if another job has taken the group over."""

    def dependencies(self) -> Dependencies:
        """The files and libraries that the tasks were seen to use for the first array."""

    def vanished_chunks(self) -> list[str]:
        """The keys of coordinate chunks that the output has, and the source no longer does."""
