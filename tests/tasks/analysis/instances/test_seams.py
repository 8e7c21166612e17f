"""Tiles that disagree at a seam. Each case gives the answer of each tile for the whole array."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.tasks.analysis.instances.joining import Evidence, join
from tilewright.tasks.compute.arrays import to_host

TILE = 24


def joined(answers, halo):
    """The result for a grid of tiles. Each tile's answer lists its objects, each a box or a list of boxes."""
    shape = TILE * len(answers), TILE * len(answers[0])

    @tw.task(halo=halo, instances=True, version=1)
    def segment(tile, context):
        row, column = ((start + halo) // TILE for start in context.origin)
        labels = np.zeros(shape, np.uint8)
        for label, boxes in enumerate(answers[row][column], 1):
            for box in boxes if isinstance(boxes, list) else [boxes]:
                labels[box] = label
        return labels[tuple(slice(start, start + n) for start, n in zip(context.origin, tile.shape, strict=True))]

    return to_host(tw.preview(np.zeros(shape, np.uint8), segment, tile=TILE))


def test_a_sliver_that_barely_overlaps_its_object_joins_it():
    labels = joined([[[np.s_[5:15, 5:21]], [np.s_[5:15, 9:25]]]], halo=4)
    assert labels.max() == labels[10, 10] == labels[10, 24] == 1


def test_neighbours_that_each_one_tile_found_stay_apart():
    labels = joined([[[np.s_[5:15, 5:25]], [np.s_[5:15, 23:43]]]], halo=4)
    assert (labels.max(), labels[10, 10], labels[10, 40]) == (2, 1, 2)


def test_a_sliver_at_a_corner_joins_no_two_objects():
    # In each margin the first tile's sliver covers just one of the objects, and all that shows of it.
    right, below = np.s_[4:23, 23:40], np.s_[23:40, 4:23]
    labels = joined([[[np.s_[21:28, 21:28]], [right, below]], [[right, below], [right, below]]], halo=4)
    assert labels.max() == 2 and labels[10, 30] != labels[30, 10]


def test_an_object_in_four_tiles_of_which_two_drew_it_larger_is_one():
    small, large = [np.s_[20:28, 20:28]], [np.s_[18:30, 18:30]]
    assert joined([[small, large], [large, small]], halo=12).max() == 1


def test_a_long_object_with_a_sliver_beyond_the_seam_is_one():
    labels = joined([[[np.s_[:, 10:23]], [np.s_[:, 12:25]]]] * 4, halo=4)
    assert labels.max() == 1 and labels[:, 24].all()


@pytest.mark.parametrize(("weights", "expected"), [((2, 1), [0, 0, 1]), ((1, 2), [0, 1, 1])])
def test_likely_pairs_never_join_what_one_tile_told_apart(weights, expected):
    sizes, pairs = np.full(3, 100), np.array([[0, 1], [1, 2]])
    evidence = Evidence(np.array([0, 1, 0]), sizes, sizes, pairs[:, :0], pairs, np.float32(weights), np.ones(2, bool))
    assert join(evidence).tolist() == expected


def test_a_crumb_that_the_tiles_give_to_different_objects_joins_none():
    upper, lower, crumb = np.s_[2:9, 18:30], np.s_[13:20, 18:30], np.s_[10:12, 23:25]
    labels = joined([[[[upper, crumb], lower], [upper, [lower, crumb]]]], halo=8)
    assert labels.max() == 2 and labels[5, 20] != labels[15, 20]
