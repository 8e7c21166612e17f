"""Labels as runs along the last axis. They are far fewer than pixels, to store and to compare."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.core.digest import Integers
from tilewright.core.grid import Box
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.compute.arrays import Array, array_module, to_host


@dataclass(frozen=True)
class Runs:
    """The labels of a box, background included. No run goes on into the next row."""

    box: Box
    starts: Integers  # The flat index of each run's first pixel, within the box.
    labels: Integers

    @classmethod
    def encode(cls, box: Box, labels: Array) -> "Runs":
        """The runs of an array on any device. Only they are copied to the host."""
        xp = array_module(labels)
        begins = xp.ones(labels.shape, bool)
        begins[..., 1:] = labels[..., 1:] != labels[..., :-1]
        starts = xp.flatnonzero(begins)
        return cls(box, to_host(starts), to_host(labels.ravel()[starts]))

    @classmethod
    def background(cls, box: Box) -> "Runs":
        """The runs of a box with no label."""
        starts = np.arange(0, box.size, box.shape[-1])
        return cls(box, starts, np.zeros_like(starts))

    @classmethod
    def from_table(cls, box: Box, table: Table) -> "Runs":
        """The inverse of `to_table`."""
        lengths = table["run length"]
        return cls(box, np.cumsum(lengths, dtype=np.int64) - lengths, table["run label"])

    def to_table(self) -> Table:
        """The runs as two columns, of the narrowest types."""
        columns = {"run length": self.lengths, "run label": self.labels}
        return {name: column.astype(np.min_scalar_type(column.max())) for name, column in columns.items()}

    @cached_property
    def lengths(self) -> Integers:
        """The pixels of each run."""
        return np.diff(self.starts, append=self.box.size)

    def renumbered(self) -> "Runs":
        """The same runs, with labels from 1 in the order of their first pixels. 0 stays 0."""
        values, firsts, places = np.unique(self.labels, return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        order = order[values[order] != 0]
        numbers = np.zeros(len(values), np.int64)
        numbers[order] = np.arange(1, len(order) + 1)
        return Runs(self.box, self.starts, numbers[places])

    def cropped(self, box: Box) -> "Runs":
        """The runs of a box within this one."""
        if box == self.box:
            return self
        *rows, columns = box.slices(self.box)
        first_pixels = np.ix_(*(np.arange(row.start, row.stop) for row in rows), [columns.start])
        row_starts = np.ravel_multi_index(first_pixels, self.box.shape).ravel()
        width = box.shape[-1]
        first = np.searchsorted(self.starts, row_starts, "right") - 1
        counts = np.searchsorted(self.starts, row_starts + width) - first
        taken = ranges(first, counts)
        row = np.repeat(np.arange(len(counts)), counts)
        starts = row * width + (self.starts[taken] - row_starts[row]).clip(0)
        return Runs(box, starts, self.labels[taken])

    def sizes(self, count: int) -> Integers:
        """The pixels of each label from 0 to `count`."""
        return totals(self.labels, self.lengths, count + 1)

    def paint(self, numbers: Integers) -> Integers:
        """An array of the box, which has `numbers[label]` for each label."""
        return np.repeat(numbers[self.labels], self.lengths).reshape(self.box.shape)


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """The integers of each range, laid end to end."""
    shifts: Integers = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return shifts + np.arange(len(shifts))


def totals(groups: Integers, values: Integers, count: int) -> Integers:
    """The sum of the values in each of at least `count` groups."""
    return np.bincount(groups, values, count).astype(np.int64)
