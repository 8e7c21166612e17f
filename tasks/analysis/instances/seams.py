"""The second stage, which matches each tile with its neighbours, and so knows which segment each pixel belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.core.digest import Integers, Spans
from tilewright.core.grid import Box, Index, Mask, Shape, ravel
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.analysis.blocks import BlockComputation
from tilewright.tasks.analysis.instances.matching import Claims, match
from tilewright.tasks.analysis.instances.runs import Runs, ranges, totals
from tilewright.tasks.analysis.instances.segmenting import Segments, Tiles
from tilewright.tasks.compute.arrays import to_host
from tilewright.tasks.compute.computation import Read

SEGMENTS = "segments"  # The name of the input that is the first stage's tables.
SELECTED = "selected"  # And of the array that has a 1 for each selected chunk or shard of the output.
NO_JOINS: Table = {  # The columns about pairs of segments, with no pair.
    "links": np.zeros((2, 0), np.int64),
    "overlaps": np.zeros((2, 0), np.int64),
    "weight": np.zeros(0, np.float32),
    "likely": np.zeros(0, bool),
}
_LABEL_BITS = 32
_BYTES_PER_PIXEL = 24  # Of a tile's extent: runs, and the arrays that settle claims.


@dataclass(frozen=True)
class MatchSeams(BlockComputation):
    """Makes a table for each tile that has a segment, of its own or of a neighbour's.

    A segment's key is its tile's number and its label, in one integer. The table has these columns.

        inner                    For each label from 0, whether it is an object by itself, and large enough.
        seam, seam size          The labels whose objects lie in other tiles too, and their pixels in this core.
        seen, held               Their pixels with the halo; and those in the core or claimed, selected or not.
        guest, guest size        The keys of neighbours' segments that claim pixels of this core, and how many.
        links                    Pairs of keys that are one object, in two rows.
        overlaps                 Other pairs of keys that overlap. Each has a "weight", and may be "likely".
        run length, run label    If there are guests, which of them has each pixel, counted from 1.
    """

    blocks: Tiles
    min_size: int
    selected_shape: Shape | None  # The shape of the output's chunks or shards, if only some are selected.

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        if name == SELECTED:
            assert self.selected_shape
            start, stop = self.blocks.spans(axis, spans)
            return start // self.selected_shape[axis], -(-stop // self.selected_shape[axis])
        step = min(self.blocks.halo[axis], 1)
        return (spans[0] - step).clip(0), (spans[1] + step).clip(max=self.blocks.grid[axis])

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return _BYTES_PER_PIXEL * self.blocks.extent_size

    def table(self, index: Index, read: Read) -> Table:
        tiles = self.blocks
        own = Segments.of(tiles, index, next(read(SEGMENTS, Box.single(index))))
        least_halo = min(filter(None, tiles.halo))
        is_seam = np.zeros(len(own.size), bool)
        held, joins, claims = own.core_size, [NO_JOINS], []
        around = tiles.around(index)
        for neighbour, table in zip(around.indices(), read(SEGMENTS, around), strict=True):
            if neighbour == index or not (table or own.table):
                continue
            other, side = Segments.of(tiles, neighbour, table), int(neighbour < index)
            found = match(other, own, least_halo) if side else match(own, other, least_halo)
            own_claims = found.claims[side]
            is_seam[np.hstack([found.links[side], found.overlaps[side], own_claims.labels])] = True
            held = held + totals(own_claims.labels, own_claims.lengths, len(held))
            if not side:  # Otherwise the neighbour lists them.
                keys = np.stack([self._keys(each, np.zeros(1, np.int64)) for each in (index, neighbour)])
                pairs = {"links": keys + found.links, "overlaps": keys + found.overlaps}
                joins.append(pairs | {"weight": found.weights, "likely": found.are_likely})
            if len((claimed := found.claims[1 - side]).labels):
                claims.append(claimed._replace(labels=self._keys(neighbour, claimed.labels)))
        if not (own.table or claims):
            return {}
        sizes, guests = self._settle(own, claims, self._selected(own.core, read))
        is_inner = ~is_seam & (sizes >= self.min_size)
        is_inner[0] = False
        seam = np.flatnonzero(is_seam)
        table = {"inner": is_inner, "seam": seam, "seam size": sizes[seam], "seen": own.size[seam], "held": held[seam]}
        return table | guests | {name: np.hstack([each[name] for each in joins]) for name in NO_JOINS}

    def _keys(self, index: Index, labels: Integers) -> Integers:
        return segment_keys(ravel(index, self.blocks.grid), labels)

    def _selected(self, core: Box, read: Read) -> Mask | None:
        """The pixels of a core that the output is to have, or None if it has all."""
        if self.selected_shape is None:
            return None
        covering = core.covering(self.selected_shape)
        is_selected: Mask = to_host(read(SELECTED, covering)) != 0
        if is_selected.all():
            return None
        axes = zip(core.start, core.stop, self.selected_shape, covering.start, strict=True)
        return is_selected[np.ix_(*(np.arange(start, stop) // step - first for start, stop, step, first in axes))]

    def _settle(self, own: Segments, claims: list[Claims], is_selected: Mask | None) -> tuple[Integers, Table]:
        """The pixels that each label keeps in the core, and the table's columns about guests."""
        if not claims and is_selected is None:
            return own.core_size, {"guest": np.zeros(0, np.int64), "guest size": np.zeros(0, np.int64)}
        keys = np.unique(np.concatenate([np.zeros(0, np.int64), *(each.labels for each in claims)]))
        guests = np.zeros(own.core.shape, np.int32)
        for starts, lengths, claimants in claims:
            guests.ravel()[ranges(starts, lengths)] = np.repeat(np.searchsorted(keys, claimants) + 1, lengths)
        labels = own.runs(own.core).paint(np.arange(len(own.size), dtype=np.int32))
        labels[guests > 0] = 0
        if is_selected is not None:
            labels[~is_selected] = guests[~is_selected] = 0
        guest_runs = Runs.encode(own.core, guests)
        columns = {"guest": keys, "guest size": guest_runs.sizes(len(keys))[1:]}
        sizes = Runs.encode(own.core, labels).sizes(len(own.size) - 1)
        return sizes, columns | (guest_runs.to_table() if claims else {})


def segment_keys(tile_number: int, labels: Integers) -> Integers:
    """The keys of these segments of a tile. They rise with the tile's number, and then with the label."""
    return (tile_number << _LABEL_BITS) + labels


def tile_numbers(keys: Integers) -> Integers:
    """The number of each segment's tile."""
    return keys >> _LABEL_BITS
