"""Joins the segments at seams into objects, from the surest evidence to the weakest.

1. Links always join.
2. Likely pairs join, the weightiest first, unless a tile has a segment in both groups, and so has told them apart.
3. A *sliver* is a group that holds at most half of what one of its tiles saw of it. The rest lies in other tiles'
   objects, so it is no object by itself, and joins the one that it overlaps most. It never joins two.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilewright.core.digest import Integers
from tilewright.core.grid import Mask
from tilewright.tasks.analysis.instances.matching import components
from tilewright.tasks.analysis.instances.runs import totals


@dataclass(frozen=True)
class Evidence:
    """What is known of the segments at seams. A pair is a column of two segments' places in the first three arrays."""

    tiles: Integers  # The number of each segment's tile.
    seen: Integers  # Its pixels, halo included.
    held: Integers  # Those of them that are in its tile's core, or that it claims of another.
    links: Integers  # The pairs that are one object.
    overlaps: Integers  # The other pairs that overlap.
    weights: NDArray[np.float32]  # For each of those. The greater, the likelier that it is one object.
    are_likely: Mask


def join(evidence: Evidence) -> Integers:
    """For each segment, the number of its object. The numbers begin at 0, and have no gaps."""
    groups = _Groups(evidence.seen, evidence.held, 2 * evidence.held <= evidence.seen, np.arange(len(evidence.seen)))
    groups = groups.joined(evidence.links)
    order = np.lexsort((-evidence.weights, ~evidence.are_likely))
    overlaps = evidence.overlaps[:, order]
    likely = groups.of_segments[overlaps[:, : np.count_nonzero(evidence.are_likely)]]
    groups = groups.joined(_uncontradicted(likely, groups, evidence.tiles))

    # Each round at least halves the slivers that overlap anything.
    choices = overlaps.T.ravel(), overlaps[::-1].T.ravel()  # Each pair both ways, still the best first.
    while True:
        pairs = groups.of_segments[np.stack(choices)]
        is_open = groups.is_sliver[pairs[0]] & (pairs[0] != pairs[1])
        if not is_open.any():
            return groups.of_segments
        pairs, choices = pairs[:, is_open], (choices[0][is_open], choices[1][is_open])
        groups = groups.joined(pairs[:, np.unique(pairs[0], return_index=True)[1]])


@dataclass(frozen=True)
class _Groups:
    """Segments that have been joined so far."""

    seen: Integers  # For each group, the most pixels that one of its segments has.
    held: Integers  # The pixels that all of them hold.
    is_sliver: Mask
    of_segments: Integers  # The group of each segment.

    def joined(self, pairs: Integers) -> "_Groups":
        """The groups once these pairs of them are one. Only slivers together can make a sliver."""
        new = components(pairs, len(self.seen))
        held = totals(new, self.held, 0)
        seen, is_sliver = np.zeros_like(held), np.ones(len(held), bool)
        np.maximum.at(seen, new, self.seen)
        is_sliver[new[~self.is_sliver]] = False
        return _Groups(seen, held, is_sliver & (2 * held <= seen), new[self.of_segments])


def _uncontradicted(pairs: Integers, groups: _Groups, tiles: Integers) -> Integers:
    """Of these pairs of groups, which come best first, those to join.

    The pairs connect the groups into clusters, most of which are one object. Only a cluster in which two groups share
    a tile is looked at pair by pair.
    """
    pairs = pairs[:, pairs[0] != pairs[1]]
    clusters = components(pairs, len(groups.seen))
    segment_groups, segment_clusters = groups.of_segments, clusters[groups.of_segments]
    order = np.lexsort((tiles, segment_clusters))
    segment_groups, segment_clusters, tiles = segment_groups[order], segment_clusters[order], tiles[order]
    shares_tile = (np.diff(segment_clusters) == 0) & (np.diff(tiles) == 0) & (np.diff(segment_groups) != 0)
    disputed = np.unique(segment_clusters[1:][shares_tile])

    pair_order = np.argsort(clusters[pairs[0]], kind="stable")
    pairs = pairs[:, pair_order]
    is_joined = np.ones(pairs.shape[1], bool)
    for own, segments in zip(_spans(clusters[pairs[0]], disputed), _spans(segment_clusters, disputed), strict=True):
        is_joined[own] = list(_in_turn(pairs[:, own], groups, segment_groups[segments], tiles[segments]))
    return pairs[:, is_joined]


def _spans(rising: Integers, values: Integers) -> Iterator[slice]:
    """Where each of these values lies in a sorted array."""
    return map(slice, np.searchsorted(rising, values), np.searchsorted(rising, values, "right"))


@dataclass
class _Part:
    """Groups of one cluster that have been joined so far."""

    seen: int
    held: int
    is_sliver: bool
    groups: list[int]
    tiles: set[int]


def _in_turn(pairs: Integers, groups: _Groups, segment_groups: Integers, tiles: Integers) -> Iterator[bool]:
    """Whether each pair of one cluster is joined, given the pairs before it and the tiles of the cluster's segments."""
    parts: dict[int, _Part] = {}
    for group, tile in zip(segment_groups.tolist(), tiles.tolist(), strict=True):
        if group not in parts:
            parts[group] = _Part(groups.seen[group], groups.held[group], groups.is_sliver[group], [group], set())
        parts[group].tiles.add(tile)
    for pair in pairs.T.tolist():
        small, large = sorted(map(parts.__getitem__, pair), key=lambda part: len(part.groups) + len(part.tiles))
        joins = small is not large and (small.is_sliver or large.is_sliver or small.tiles.isdisjoint(large.tiles))
        if joins:
            large.seen, large.held = max(large.seen, small.seen), large.held + small.held
            large.is_sliver = large.is_sliver and small.is_sliver and 2 * large.held <= large.seen
            large.groups += small.groups
            large.tiles |= small.tiles
            parts.update(dict.fromkeys(small.groups, large))
        yield joins
