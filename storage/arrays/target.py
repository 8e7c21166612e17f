"""What a stage writes: an array, or a grid of tables."""

from dataclasses import dataclass

import numpy as np

from tilewright.core.digest import Integers
from tilewright.core.grid import Index
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import TableGrid, TableSource
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import Store

TEMPORARY = f"{CHECKPOINT}/temporary"  # Where in an output its job keeps the arrays between its passes.


@dataclass(frozen=True)
class Target:
    """An array that a stage writes: the output itself, or a folder within it."""

    layout: Layout
    folder: str = ""  # Its folder within the output, or "" for the output itself.

    @property
    def is_temporary(self) -> bool:
        """Whether it is deleted when its job is complete. Its records stay, and stand for it."""
        return self.folder.startswith(f"{TEMPORARY}/")

    def key(self, index: Index) -> str:
        """The key, within the output, of the stored object at this index."""
        return f"{self.folder}/{self.layout.key(index)}" if self.folder else self.layout.key(index)

    def keys(self, numbers: Integers) -> list[str]:
        """The keys, within the output, of the stored objects with these numbers."""
        if not len(numbers):  # Then the grid may be empty, which NumPy refuses.
            return []
        indices = np.stack(np.unravel_index(numbers, self.layout.grid), axis=-1).tolist()
        return [self.key(tuple(index)) for index in indices]

    def example_keys(self, numbers: Integers) -> str:
        """The keys of the first few of these stored objects, for a message."""
        keys = self.keys(numbers[:3])
        return ", ".join([*keys, "..."] if len(numbers) > 3 else keys)

    def source(self, output: Store) -> Source:
        """What this target holds in a job's output, for a later stage to read."""
        return Source(output.child(self.folder), self.layout, is_intermediate=True)


class TableTarget(Target):
    """A grid of tables that a stage writes, in a folder of the checkpoint."""

    def source(self, output: Store) -> TableSource:
        return TableSource(output.child(self.folder), self.layout, is_intermediate=True)


def recorded_target(stage: Document) -> Target:
    """The target of a stage in a job record. It locates stored objects, but cannot decode an array's."""
    layout, folder = stage["layout"], stage["folder"]
    if layout["compressor"] == TableGrid.RECORDED_AS:
        return TableTarget(TableGrid.of(tuple(layout["shape"])), folder)
    return Target(Layout.from_description(layout), folder)
