"""Compares the segments of two neighbouring tiles, in the margin that both have segmented.

A tile's own answer holds in its core. So only segments with pixels in their own tile's core matter, and the question
arises mainly where one *crosses*: it also has pixels in the other tile's core. What a model does at the far edge of its
halo, where it sees objects cut off, therefore joins nothing.

- Two segments are *linked* if they are alike and overlap no third, or if each clearly overlaps the other most and
  neither is a mere sliver in its core. A link is final.
- A concave object may be one segment in one tile and several in the other, which does not see where they meet. So
  the same rules are applied to the connected pieces that the segments have in the margin.
- Every other overlap is passed on with a weight, since it takes all the tiles around to judge it. See `joining`.
- If one tile has drawn two objects where the other has one, the tile that holds most of the lesser decides.
- An object that the other tile did not find is kept whole, so that no seam cuts it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Box, Mask
from tilewright.tasks.analysis.instances.runs import totals
from tilewright.tasks.analysis.instances.segmenting import Segments

_LEAST_OVERLAP = 1 / 4  # Of the larger of two segments, for them to be alike.
_CLEAR_OVERLAP = 2 / 3  # Of all that a segment shares with the other tile's, for one of those to be its clear choice.
_BORDER_OF_WHOLE = 1 / 3  # Two whole segments only touch if they share less than this of the larger,
_BORDER_OF_MARGIN = 3 / 4  # and less than this of what either has in the margin.
_SIDES = (0, 1)  # The two tiles. Arrays with a row for each have them in this order.


class Claims(NamedTuple):
    """Runs in one tile's core that go to segments of the other tile."""

    starts: Integers  # Flat indices within that core.
    lengths: Integers
    labels: Integers  # The other tile's.


class Match(NamedTuple):
    """How two tiles' segments make up objects. Pairs of labels have a row for each tile."""

    links: Integers  # The pairs that are one object.
    overlaps: Integers  # The other pairs that overlap.
    weights: NDArray[np.float32]  # For each of those. The greater, the likelier that it is one object.
    are_likely: Mask  # For each of those, whether it is one object unless a tile says otherwise.
    claims: list[Claims]  # What each tile's segments take of the other's core.


def match(first: Segments, second: Segments, least_halo: int) -> Match:
    """Compares two neighbouring tiles. Both do so, and agree as long as they give the same one first."""
    tiles = first, second
    margin = _Margin(first, second)
    overlaps = _Overlaps(margin.labels, margin.lengths)

    exits = [margin.at_edge_towards(tile.extent) for tile in tiles]  # Where each tile's view goes on, as runs.

    # These have, for each tile, a value for each of its labels.
    crosses, is_cut, is_unseen = [], [], []
    for side, tile in enumerate(tiles):
        count, is_found = len(tile.size), margin.labels[1 - side] != 0
        abroad = margin.pixels(side, margin.in_core[1 - side], count)  # Its pixels in the other tile's core.
        crosses.append((abroad > 0) & (tile.core_size > 0))
        is_cut.append(margin.pixels(side, exits[1 - side], count) > 0)
        found, missed = margin.pixels(side, is_found, count), margin.pixels(side, ~is_found, count)
        # Of an object deep in the other core, a tile sees only the fringe, which may lie beside the other tile's.
        is_fringe = is_cut[side] & (abroad > tile.core_size) & (found > 0)
        is_unseen.append(crosses[side] & (missed > found) & ~is_fringe)

    # These have a column for each pair of segments that overlap, and some a row for each tile.
    shared, sizes, crossing = overlaps.shared, overlaps.sizes, overlaps.of_pairs(crosses)
    core_size = overlaps.of_pairs([tile.core_size for tile in tiles])
    whole_sizes = overlaps.of_pairs([tile.size for tile in tiles])
    whole_size = whole_sizes.max(axis=0)
    in_cores = (core_size > 0).all(axis=0)
    matters = crossing.any(axis=0) & in_cores
    # Two neighbours, of which each tile found one, have no rival in the margin. But each tile saw where its own ends.
    only_touch = ~overlaps.of_pairs(is_cut).any(axis=0) & (shared < _BORDER_OF_WHOLE * whole_size)
    only_touch &= shared < _BORDER_OF_MARGIN * sizes.min(axis=0)
    is_solid = margin.is_at_face & (2 * core_size >= shared).all(axis=0) & ~only_touch
    linked = overlaps.are_identical | (overlaps.are_unrivalled & ~only_touch)
    linked |= is_solid & (overlaps.are_clear | (2 * shared > sizes).all(axis=0))
    are_likely = overlaps.are_alike
    if (undecided := matters & ~linked).any():
        same_pieces, unrivalled_arm, clear_arm = _compare_pieces(margin, overlaps, undecided, least_halo)
        # A piece can meet the rest of its segment only beyond the margin. One that does not get there is a crumb.
        same_pieces &= ((shared == sizes) | np.stack([overlaps.with_any(runs) for runs in exits])).all(axis=0)
        linked |= same_pieces | (unrivalled_arm & ~only_touch) | (clear_arm & is_solid)
        are_likely = are_likely | clear_arm
    are_likely = are_likely & ~only_touch & (matters | (2 * shared > whole_size))
    weights = (shared / (sizes.sum(axis=0) - shared) * shared).astype(np.float32)

    is_inside = crossing & (2 * shared > sizes) & (2 * core_size >= whole_sizes)
    claims = []
    for side in _SIDES:
        own, other = margin.labels[side], margin.labels[1 - side]
        stays_apart = overlaps.of_runs(is_inside[side] & ~linked & ~are_likely)
        is_claimed = margin.in_core[1 - side] & (stays_apart | (is_unseen[side][own] & (other == 0)))
        starts = margin.starts_within(tiles[1 - side].core, is_claimed)
        claims.append(Claims(starts, margin.lengths[is_claimed], own[is_claimed]))
    linked &= matters
    others = in_cores & ~linked
    return Match(overlaps.pairs[:, linked], overlaps.pairs[:, others], weights[others], are_likely[others], claims)


class _Margin:
    """The box that two tiles share, as runs along which neither's label changes and no core ends.

    Runs that are background to both are left out.
    """

    def __init__(self, first: Segments, second: Segments) -> None:
        self.box = box = first.extent.overlap(second.extent)
        width, cores = box.shape[-1], (first.core, second.core)
        self.is_at_face = np.count_nonzero(np.subtract(first.core.start, second.core.start)) == 1
        both = first.runs(box), second.runs(box)
        core_ends = {corner[-1] - box.start[-1] for core in cores for corner in core}
        cuts = [np.arange(column, box.size, width) for column in core_ends if 0 < column < width]
        starts = np.sort(np.concatenate([both[0].starts, both[1].starts, *cuts]), kind="stable")
        lengths = np.diff(starts, append=box.size)
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        labels = np.stack([runs.labels[np.searchsorted(runs.starts, starts, "right") - 1] for runs in both])
        is_kept = labels.any(axis=0)
        self.starts: Integers = starts[is_kept]  # Flat indices within the box.
        self.lengths: Integers = lengths[is_kept]
        self.labels: Integers = labels[:, is_kept].astype(np.int64)  # A row for each tile.
        self.in_core = [self._lie_in(core) for core in cores]  # For each tile, the runs in its core.

    def _lie_in(self, core: Box) -> Mask:
        is_inside = np.zeros(self.box.shape, bool)
        is_inside[core.overlap(self.box).slices(self.box)] = True
        return is_inside.ravel()[self.starts]

    def at_edge_towards(self, extent: Box) -> Mask:
        """The runs at those of the margin's edges beyond which one tile's extent goes on, and the other's does not."""
        firsts = np.unravel_index(self.starts, self.box.shape)
        lasts = *firsts[:-1], firsts[-1] + self.lengths - 1
        is_at_edge = np.zeros(len(self.starts), bool)
        for axis, length in enumerate(self.box.shape):
            if extent.start[axis] < self.box.start[axis]:
                is_at_edge |= firsts[axis] == 0
            if extent.stop[axis] > self.box.stop[axis]:
                is_at_edge |= lasts[axis] == length - 1
        return is_at_edge

    def pixels(self, side: int, runs: Mask, count: int) -> Integers:
        """For each of one tile's `count` labels, its pixels in these runs. The background has none."""
        counts = totals(self.labels[side][runs], self.lengths[runs], count)
        counts[0] = 0
        return counts

    def starts_within(self, box: Box, runs: Mask) -> Integers:
        """Where these runs begin, as flat indices within another box that holds them."""
        positions = np.unravel_index(self.starts[runs], self.box.shape)
        shifts = np.subtract(self.box.start, box.start)
        return np.asarray(np.ravel_multi_index(tuple(map(np.add, positions, shifts)), box.shape))

    def touching(self, runs: Mask) -> Integers:
        """Of these runs, the pairs that share a face, in two rows. They are given by their places among those runs."""
        shape, starts = self.box.shape, self.starts[runs]
        stops = starts + self.lengths[runs]
        before = np.flatnonzero((stops[:-1] == starts[1:]) & (starts[1:] % shape[-1] > 0))
        pairs = [np.stack([before, before + 1])]
        # Of two runs that touch from one row to the next, one begins beside the other.
        for axis, length in enumerate(shape[:-1]):
            stride = math.prod(shape[axis + 1 :])
            position = starts // stride % length
            for step, has_neighbour in ((-stride, position > 0), (stride, position < length - 1)):
                found = np.searchsorted(starts, starts + step, "right") - 1
                touches = np.flatnonzero(has_neighbour & (found >= 0) & (starts + step < stops[found]))
                pairs.append(np.stack([touches, found[touches]]))
        return np.concatenate(pairs, axis=1)


class _Overlaps:
    """The pairs of labels, one of each tile, that some runs have. The background is in no pair."""

    def __init__(self, labels: Integers, lengths: Integers) -> None:
        self._is_paired: Mask = (labels[0] > 0) & (labels[1] > 0)
        first, second = labels[:, self._is_paired]
        base = int(second.max(initial=0)) + 1
        keys, self._pair_of_run = np.unique(first * base + second, return_inverse=True)
        self.pairs: Integers = np.stack(np.divmod(keys, base))
        self.shared = totals(self._pair_of_run, lengths[self._is_paired], len(keys))  # The pixels of each pair.
        self.sizes = self.of_pairs([totals(own, lengths, 1) for own in labels])  # And those of its two labels.
        self.are_identical = (self.sizes == self.shared).all(axis=0)
        self.is_best = np.stack([_greatest_of_each(own, self.shared) for own in self.pairs])  # For each of its labels.
        self.are_alike = self.is_best.all(axis=0) & (self.shared >= _LEAST_OVERLAP * self.sizes.max(axis=0))
        all_shared = self.of_pairs([totals(own, self.shared, 1) for own in self.pairs])
        self.are_clear = self.are_alike & (self.shared >= _CLEAR_OVERLAP * all_shared.max(axis=0))
        self.are_unrivalled = self.are_alike & (self.shared == all_shared).all(axis=0)

    def of_pairs(self, values: list[NDArray[Any]]) -> NDArray[Any]:
        """From each tile's values by label, those of each pair, with a row for each tile."""
        return np.stack([values[side][self.pairs[side]] for side in _SIDES])

    def of_runs(self, pairs: Mask) -> Mask:
        """The runs of these pairs."""
        runs = np.zeros(len(self._is_paired), bool)
        runs[self._is_paired] = pairs[self._pair_of_run]
        return runs

    def with_any(self, runs: Mask) -> Mask:
        """The pairs that have any of these runs."""
        pairs = np.zeros(len(self.shared), bool)
        pairs[self._pair_of_run[runs[self._is_paired]]] = True
        return pairs


def _compare_pieces(margin: _Margin, overlaps: _Overlaps, undecided: Mask, least_halo: int) -> list[Mask]:
    """Compares the connected pieces that the undecided pairs of segments have in the margin.

    Returns the pairs whose pieces all agree to the pixel, those that share an unrivalled arm, and those that clearly
    share an arm.
    """
    concerned = np.logical_or.reduce([np.isin(margin.labels[side], overlaps.pairs[side, undecided]) for side in _SIDES])
    labels, lengths = margin.labels[:, concerned], margin.lengths[concerned]
    touching = margin.touching(concerned)
    pieces = np.stack([_pieces(own, touching) for own in labels])
    piece_overlaps = _Overlaps(pieces, lengths)

    # An arm that leaves the margin has pixels in both cores, and is longer than the halo. A ragged border's crumbs
    # are neither.
    in_cores = [in_core[concerned] for in_core in margin.in_core]
    spans_seam = [np.logical_and(*(np.bincount(own, in_core) for in_core in in_cores)) for own in pieces]
    is_arm = piece_overlaps.of_pairs(spans_seam).any(axis=0) & (piece_overlaps.shared > least_halo)
    arms = [
        piece_overlaps.of_runs(is_arm & pairs) for pairs in (piece_overlaps.are_unrivalled, piece_overlaps.are_clear)
    ]

    differs = ~piece_overlaps.of_runs(piece_overlaps.are_identical)
    agrees = np.logical_and.reduce([np.bincount(own, differs)[own] == 0 for own in labels])

    runs = np.zeros((3, len(concerned)), bool)
    runs[:, concerned] = agrees, *arms
    return [undecided & overlaps.with_any(each) for each in runs]


def _pieces(labels: Integers, touching: Integers) -> Integers:
    """For each run, a number for the connected piece of its label that it is in, or 0 for background."""
    pairs = touching[:, labels[touching[0]] == labels[touching[1]]]
    return np.where(labels > 0, components(pairs, len(labels)) + 1, 0)


def _greatest_of_each(groups: Integers, values: NDArray[Any]) -> Mask:
    """In each group, the first of its greatest values."""
    order = np.lexsort((-values, groups))
    is_greatest = np.zeros(len(order), bool)
    is_greatest[order[np.diff(groups[order], prepend=-1) != 0]] = True
    return is_greatest


def components(pairs: Integers, count: int) -> Integers:
    """For each of `count` nodes, the number of its component in the graph whose edges are these two rows."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(pairs.shape[1], bool), pairs), shape=(max(count, 1),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][:count], np.int64)
