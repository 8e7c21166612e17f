"""The last two stages, which give every object its number, and write those numbers."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers, Spans
from tilewright.core.errors import FailedError
from tilewright.core.grid import Box
from tilewright.storage.arrays.tables import Table
from tilewright.tasks.analysis.blocks import TABLES, GlobalComputation
from tilewright.tasks.analysis.instances.joining import Evidence, join
from tilewright.tasks.analysis.instances.runs import Runs, totals
from tilewright.tasks.analysis.instances.seams import NO_JOINS, SEGMENTS, segment_keys, tile_numbers
from tilewright.tasks.analysis.instances.segmenting import Segments, Tiles
from tilewright.tasks.compute.arrays import Array, DType, integer_range
from tilewright.tasks.compute.computation import Computation, Evaluate, Read
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.device import Device

SEAMS = "seams"  # The name of the input that is the second stage's tables.
_BYTES_PER_PIXEL = 16  # Of a tile's extent, for its runs and their numbers.
_TILES_CHANGED = "The stored tiles changed between two passes over them."


@dataclass(frozen=True)
class NumberObjects(GlobalComputation):
    """Joins the segments at seams into objects, and numbers all objects, tile by tile in C order.

    It holds the segments at seams, and of the inner ones only each tile's count. A tile's table gets the numbers of its
    "seam" and "guest" segments, and the "first" number of its inner ones.
    """

    min_size: int
    dtype: DType

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: self._tables(_Seams(read(TABLES, Box.whole(self.grid)), math.prod(self.grid)))

    def _tables(self, seams: "_Seams") -> Iterator[Table]:
        objects = join(seams.evidence)
        sizes = totals(objects, seams.sizes, 0)
        sizes += totals(objects[seams.guests], seams.guest_sizes, len(sizes))
        # An object at a seam is numbered with the tile of its first segment, before that tile's inner objects.
        _, firsts = np.unique(objects, return_index=True)
        firsts = np.sort(firsts[sizes >= self.min_size])
        homes = tile_numbers(seams.keys[firsts])
        if len(firsts) + int(seams.inner_counts.sum()) > integer_range(self.dtype)[1]:
            raise FailedError(
                f"There are more objects than {self.dtype} can number. Declare a wider @tw.task(dtype=...)."
            )
        inner_before = np.cumsum(seams.inner_counts) - seams.inner_counts
        numbers = np.zeros(len(sizes), self.dtype)
        numbers[objects[firsts]] = 1 + np.arange(len(firsts)) + inner_before[homes]
        first_inner = 1 + inner_before + np.cumsum(np.bincount(homes, minlength=len(inner_before)))

        for tile, has_table in enumerate(seams.has_table):
            if not has_table:
                yield {}
                continue
            own, guests = (slice(offsets[tile], offsets[tile + 1]) for offsets in (seams.offsets, seams.guest_offsets))
            yield {
                "seam": numbers[objects[own]],
                "guest": numbers[objects[seams.guests[guests]]],
                "first": first_inner[tile : tile + 1] if seams.inner_counts[tile] else np.zeros(1, np.int64),
            }


class _Seams:
    """The segments at the seams of all tiles. Evidence and guests name them by their places in `keys`."""

    def __init__(self, tables: Iterable[Table], count: int) -> None:
        columns = {
            name: [np.zeros(0, np.int64)] for name in ("seam", "seam size", "seen", "held", "guest", "guest size")
        }
        columns |= {name: [empty] for name, empty in NO_JOINS.items()}
        self.has_table = np.zeros(count, bool)
        self.inner_counts, seam_counts, guest_counts = np.zeros((3, count), np.int64)
        for tile, table in enumerate(tables):
            if table:
                self.has_table[tile] = True
                self.inner_counts[tile] = np.count_nonzero(table["inner"])
                seam_counts[tile], guest_counts[tile] = len(table["seam"]), len(table["guest"])
                for name, column in (table | {"seam": segment_keys(tile, table["seam"])}).items():
                    if name in columns and column.size:
                        columns[name].append(column)

        def joined(name: str) -> NDArray[Any]:
            return np.concatenate(columns.pop(name), axis=-1)

        self.keys, self.sizes = joined("seam"), joined("seam size")
        self.guests, self.guest_sizes = self._places(joined("guest")), joined("guest size")
        self.evidence = Evidence(
            tiles=tile_numbers(self.keys),
            seen=joined("seen"),
            held=joined("held"),
            links=self._places(joined("links")),
            overlaps=self._places(joined("overlaps")),
            weights=joined("weight"),
            are_likely=joined("likely"),
        )
        # Where each tile's segments, and its guests, begin. The last entry is where they all end.
        self.offsets, self.guest_offsets = (np.append(0, np.cumsum(each)) for each in (seam_counts, guest_counts))

    def _places(self, keys: Integers) -> Integers:
        places = np.searchsorted(self.keys, keys)
        if keys.size and (places.max() == len(self.keys) or (self.keys[places] != keys).any()):
            raise FailedError(_TILES_CHANGED)
        return places


@dataclass(frozen=True)
class WriteObjects(Computation):
    """Paints the stored segments of each tile's core with their objects' numbers."""

    tiles: Tiles
    dtype: DType

    @property
    def splittable(self) -> bool:
        return False

    def reach(self, name: str, axis: int, spans: Spans) -> Spans:
        return self.tiles.covering(axis, spans)

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return _BYTES_PER_PIXEL * self.tiles.extent_size + box.size * self.dtype.itemsize

    def start(self, device: Device) -> Evaluate:
        return self._labels

    def _labels(self, box: Box, read: Read, run: TileRun) -> Array:
        covering = box.covering(self.tiles.block)
        labels = np.zeros(box.shape, self.dtype)
        tables = (read(name, covering) for name in (SEGMENTS, SEAMS, TABLES))
        for index, segment_table, seams, final in zip(covering.indices(), *tables, strict=True):
            if not (segment_table or seams or final):
                continue
            segments = Segments.of(self.tiles, index, segment_table)
            part = segments.core.overlap(box)
            painted = labels[part.slices(box)]
            painted[...] = segments.runs(part).paint(self._numbers(segments, seams, final))
            if len(seams["guest"]):
                guests = Runs.from_table(segments.core, seams).cropped(part).paint(np.arange(-1, len(seams["guest"])))
                is_guest = guests >= 0
                painted[is_guest] = final["guest"][guests[is_guest]]
        return run.device.xp.asarray(labels)

    def _numbers(self, segments: Segments, seams: Table, final: Table) -> Integers:
        """The final number for each of a tile's labels. One whose object is dropped gets 0."""
        fits = seams and final and all(len(seams[name]) == len(final[name]) for name in ("seam", "guest"))
        if not fits or len(seams["inner"]) != len(segments.size):
            raise FailedError(_TILES_CHANGED)
        numbers = np.zeros(len(segments.size), self.dtype)
        numbers[seams["inner"]] = final["first"] + np.arange(np.count_nonzero(seams["inner"]))
        numbers[seams["seam"]] = final["seam"]
        return numbers
